"""What an expert would write with DINOv2-small from timm. Each prints its weighted F1.

python -m tests.benchmarks.peers.dinov2 probe WEIGHTS TRAIN.csv HELD.csv HEIGHT WIDTH
python -m tests.benchmarks.peers.dinov2 fastai WEIGHTS TRAIN.csv HELD.csv HEIGHT WIDTH EPOCHS LR
"""

import os
import sys

import pandas as pd
import timm
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torchvision.transforms import v2

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HAS_BF16 = DEVICE == "cuda" or torch.cpu._is_avx512_bf16_supported()
STATISTICS = timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD


def create(weights, size, classes=0):
    timm.layers.set_fused_attn(DEVICE == "cuda")  # On a CPU, plain products are faster in bf16.
    model = timm.create_model(
        "vit_small_patch14_dinov2",
        pretrained=True,
        pretrained_cfg_overlay={"file": weights},
        img_size=size,
        num_classes=classes,
    )
    model.forward_features = torch.autocast(DEVICE, torch.bfloat16, HAS_BF16)(
        model.forward_features
    )
    return model.to(DEVICE)


@torch.inference_mode()
def probe(weights, train, held, size):
    """The class token and the mean patch, standardised, under logistic regression."""
    model = create(weights, size).eval()
    steps = v2.RGB(), v2.Resize(size), v2.ToImage(), v2.ToDtype(torch.float32, True)
    transform = v2.Compose([*steps, v2.Normalize(*STATISTICS)])

    def embed(paths):
        images = torch.stack([transform(Image.open(path)) for path in paths])
        tokens = model.forward_features(images.to(DEVICE)).float()
        return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1).cpu()

    def features(table):
        return torch.cat([embed(table.image[at : at + 16]) for at in range(0, len(table), 16)])

    classifier = make_pipeline(StandardScaler(), LogisticRegression(alpha=1 / 0.03, max_iter=1000))
    classifier.fit(features(train), train.label)
    return f1_score(held.label, classifier.predict(features(held)), average="weighted")


def fastai(weights, train, held, size, epochs, lr):
    """All layers in one cycle, with lrs that rise from the first layers to the head."""
    from fastai.vision import all as fa

    fa.set_seed(0)
    loaders = fa.ImageDataLoaders.from_df(
        pd.concat([train.assign(held=False), held.assign(held=True)], ignore_index=True),
        path="/",
        valid_col="held",
        item_tfms=fa.Resize(size, method="squish"),
        batch_tfms=[fa.Flip(), fa.Normalize.from_stats(*STATISTICS)],
        bs=16,
        device=torch.device(DEVICE),
        num_workers=len(os.sched_getaffinity(0)) if DEVICE == "cuda" else 0,
    )

    def split(model):
        parts = model.patch_embed, model.blocks[:6], model.blocks[6:], model.head
        return [list(part.parameters()) for part in parts]

    model = create(weights, size, loaders.c)
    torch.nn.init.zeros_(model.head.weight)
    learner = fa.Learner(loaders, model, splitter=split, metrics=fa.F1Score(average="weighted"))

    class ValidateOnce(fa.Callback):
        def before_validate(self):
            if self.epoch + 1 < self.n_epoch:
                raise fa.CancelValidException

    learner.add_cb(ValidateOnce())
    with learner.no_bar():
        learner.fit_one_cycle(int(epochs), [float(lr) / 10, float(lr) / 3, float(lr), 2e-3])
    return learner.recorder.values[-1][-1]


if __name__ == "__main__":
    name, weights, train, held, height, width, *more = sys.argv[1:]
    tables, size = map(pd.read_csv, (train, held)), (int(height), int(width))
    print(f"score {globals()[name](weights, *tables, size, *more)}")
