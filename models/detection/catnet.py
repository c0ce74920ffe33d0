"""CatNet: four convolutions on a crop, under a classifier and a box regressor.

The classifier passes the features on beside its logits. So the groups form a chain, one forward
pass serves both heads, and the regressor can train on a cached prefix like any other head.
"""

import zlib
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from ...data.cache import key_of
from ...data.detection.crops import CropLoader
from ...data.detection.dataset import DetectionSet
from ...data.detection.proposals import Proposals, are_boxes
from ...data.formats.objects import Objects
from ...data.loader import Loader
from ...data.samplers import balanced, shuffle
from ...utils.box_ops import (
    DELTA_SCALE,
    decode,
    delta_loss,
    encode,
    iou,
)
from ...utils.errors import require
from ...utils.evaluation.average_precision import Detections
from ...utils.evaluation.metrics import METRICS
from ...utils.options import Size
from ...utils.training.losses import classification_loss
from ...utils.training.optim import OptimOptions
from ...utils.training.schedules import Schedule
from ...utils.training.stage import Stage
from ..backbones.base import chain
from ..heads import Float32Linear
from ..inference import infer
from ..network import Network
from .base import Detector, DetectorOptions, Pictures
from .postprocess import nms_by_score_and_area, select_detections

STORED_TIMES = 3  # Images are stored at this times the size of a crop.
CLOSE_IOU, CLOSE_EACH, BACKGROUND_IOU, BACKGROUND_EACH = 0.5, 4, 0.3, 3
WANTED, OTHER, BACKGROUND = range(3)  # the kinds of sample
BOX_LR = 1e-3
THRESHOLD = 0.75
BATCH_SIZE = 16  # crops, when detecting


def _convolutions(inputs: int, outputs: int) -> nn.Sequential:
    return chain(
        same=nn.Conv2d(inputs, outputs, 3, padding=1),
        relu1=nn.ReLU(inplace=True),
        valid=nn.Conv2d(outputs, outputs, 3),
        max=nn.MaxPool2d(2),  # before its ReLU: the same result, for less work
        relu2=nn.ReLU(),
        dropout=nn.Dropout(0.25),
    )


def _mlp(widths: tuple[int, ...], dropouts: tuple[float, ...]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for inputs, outputs, dropout in zip(widths, widths[1:], dropouts, strict=False):
        layers += nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(dropout)
    return nn.Sequential(*layers, Float32Linear(widths[-2], widths[-1]))


class Classifier(nn.Module):
    """A map -> [B, logits + features]."""

    def __init__(self, features: int, logits: int) -> None:
        super().__init__()
        self.mlp = _mlp((features, 512, 512, logits), (0.5, 0.5))

    def forward(self, maps: Tensor) -> Tensor:
        features = maps.permute(0, 2, 3, 1).flatten(1)  # free, for channels-last maps
        return torch.cat([self.mlp(features), features], dim=1)


class Regressor(nn.Module):
    """[B, logits + features] -> [B, logits + 4 deltas]."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.features, self.mlp = features, _mlp((features, 512, 128, 4), (0.5, 0))

    def forward(self, x: Tensor) -> Tensor:
        logits, features = x.split([x.shape[1] - self.features, self.features], dim=1)
        return torch.cat([logits, self.mlp(features)], dim=1)


def catnet(classes: int, bands: int, size: Size) -> Network:
    """Class 0 is "none of them". Crops come in 0-1, and are not normalised."""
    height, width = (((side - 2) // 2 - 2) // 2 for side in size)
    features = 64 * height * width  # 57,600 at 128 x 128
    groups = {
        "stem": _convolutions(bands, 32),
        "stage1": _convolutions(32, 64),
        "classifier": Classifier(features, 1 + classes),
        "regressor": Regressor(features),
    }
    model = Network(groups, [0.0] * bands, [1.0] * bands)
    # torch's default start shrinks the signal at each layer, and nothing here normalises it.
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear) and layer.bias is not None:
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
    return model


def crop_class_loss(outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """CatNet's outputs are logits and four deltas, and its targets a class and four deltas."""
    return classification_loss(outputs[:, :-4], targets[:, 0].long())


def crop_box_loss(outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
    return {"loss": delta_loss(outputs[:, -4:], targets[:, 1:])}


def image_samples(
    objects: Objects,
    proposals: np.ndarray,
    classes: tuple[str, ...],
    generator: np.random.Generator,
) -> list[tuple[np.ndarray, np.ndarray, int, int]]:
    """(box, its true box, class, kind) for each true box, some close proposals, and background."""
    proposals = generator.permutation(proposals[are_boxes(proposals)])
    overlaps = iou(torch.from_numpy(proposals), torch.from_numpy(objects.boxes)).numpy()
    wanted = np.isin(objects.names, classes)
    # A person who holds a cat is no negative if the box fits the cat as well.
    clear = iou(torch.from_numpy(objects.boxes), torch.from_numpy(objects.boxes[wanted])).numpy()
    is_clear, proposal_is_clear = ((o < CLOSE_IOU).all(1) for o in (clear, overlaps[:, wanted]))
    samples = []
    for at in np.flatnonzero(~objects.difficult & (wanted | is_clear)):
        close = proposals[(overlaps[:, at] >= CLOSE_IOU) & (wanted[at] | proposal_is_clear)]
        label = (classes.index(objects.names[at]) + 1, WANTED) if wanted[at] else (0, OTHER)
        samples += [
            (box, objects.boxes[at], *label) for box in (objects.boxes[at], *close[:CLOSE_EACH])
        ]
    background = proposals[(overlaps < BACKGROUND_IOU).all(1)]
    count = BACKGROUND_EACH * max(1, len(objects.boxes))
    return samples + [(box, box, 0, BACKGROUND) for box in background[:count]]


@dataclass(frozen=True)
class Crops:
    """The labelled crops of the training and validation images."""

    loader: CropLoader
    kinds: np.ndarray
    true_boxes: np.ndarray
    train: np.ndarray
    val: np.ndarray

    @classmethod
    def of(
        cls, data: DetectionSet, proposals: Proposals, size: Size, batch_size: int, seed: int
    ) -> Self:
        generator = np.random.default_rng(seed)
        samples = [
            (row, *sample)
            for row in np.union1d(data.split.train, data.split.val)
            for sample in image_samples(
                data.objects[row], proposals.boxes[row], data.classes, generator
            )
        ]
        owners, boxes, true_boxes, classes, kinds = map(np.array, zip(*samples, strict=True))
        deltas = encode(torch.from_numpy(boxes), torch.from_numpy(true_boxes)) * DELTA_SCALE
        targets = np.column_stack([classes, deltas.numpy()]).astype(np.float32)
        loader = _loader(proposals, owners, boxes, targets, size, batch_size)
        train, val = (
            np.flatnonzero(np.isin(owners, rows)) for rows in (data.split.train, data.split.val)
        )
        return cls(loader, kinds, true_boxes, train, val)

    def wanted(self, rows: np.ndarray) -> np.ndarray:
        return rows[self.kinds[rows] == WANTED]

    def class_scores(self, outputs: Tensor, rows: np.ndarray) -> dict[str, float]:
        classes = self.loader.targets[rows, 0].astype(int)
        decisions = outputs[:, :-4].argmax(1).numpy()
        loss = crop_class_loss(outputs, torch.from_numpy(self.loader.targets[rows]))["loss"]
        called = decisions > 0
        return {
            "loss": float(loss.mean()),
            **{name: METRICS[name](classes, decisions) for name in ("accuracy", "f1")},
            "false_positives": float((called & (classes == 0)).sum()),
            "misses": float((~called & (classes > 0)).sum()),
        }

    def box_scores(self, outputs: Tensor, rows: np.ndarray) -> dict[str, float]:
        boxes, truth = (
            torch.from_numpy(self.loader.boxes[rows]),
            torch.from_numpy(self.true_boxes[rows]),
        )
        moved = decode(boxes, outputs[:, -4:] / DELTA_SCALE)
        before, after = (float(iou(b[:, None], truth[:, None]).mean()) for b in (boxes, moved))
        return {"iou_before": before, "iou_after": after}

    def mine(self, outputs: Tensor) -> np.ndarray:
        """The positives, and the negatives that the net takes for positives.

        A handful would only be memorised, so the next hardest make up half the positives' number.
        """
        is_negative, positives = self.kinds[self.train] != WANTED, self.wanted(self.train)
        hardness = (outputs[:, 1:-4].amax(1) - outputs[:, 0]).numpy()[is_negative]
        count = max(int((hardness > 0).sum()), len(positives) // 2)
        hardest = self.train[is_negative][np.argsort(-hardness, kind="stable")[:count]]
        return np.concatenate([positives, hardest])

    def stages(self, options: DetectorOptions) -> list[Stage]:
        """The layer groups are two of convolutions, the classifier and the regressor."""
        positives = self.wanted(self.train)
        first = Stage(
            "balanced",
            options.epochs,
            (options.lr, options.lr, options.lr, 0),
            crop_class_loss,
            self.train,
            balanced(self.kinds, (0.5, 0.25, 0.25), 2 * len(positives)),
            self.val,
            self.class_scores,
            Schedule(schedule="constant"),
            OptimOptions(optimizer="rmsprop", weight_decay=0),
        )
        two_to_one = balanced((self.kinds != WANTED).astype(int), (1, 2), 3 * len(positives))
        mining = partial(replace, first, sampler=two_to_one, mine=self.mine)
        is_proposal = (self.loader.boxes != self.true_boxes).any(1)  # True boxes need no moving.
        boxes = replace(
            first,
            name="boxes",
            epochs=options.box_epochs,
            base_lrs=(0, 0, 0, BOX_LR),
            criterion=crop_box_loss,
            rows=positives,
            sampler=shuffle,
            val_rows=self.wanted(self.val[is_proposal[self.val]]),
            score=self.box_scores,
            optim=OptimOptions(optimizer="adam", weight_decay=0),
        )
        return [
            first,
            *(mining(name=f"mining {n + 1}") for n in range(options.mining_rounds)),
            boxes,
        ]


def _loader(
    proposals: Proposals,
    owners: np.ndarray,
    boxes: np.ndarray,
    targets: np.ndarray,
    size: Size,
    batch_size: int,
) -> CropLoader:
    digest = key_of(proposals.digest, zlib.crc32(owners.tobytes() + boxes.tobytes()))
    return CropLoader(
        proposals.store, digest, targets, 0, size, batch_size, owners=owners, boxes=boxes
    )


class CatNet(Detector):
    defaults: ClassVar[dict[str, Any]] = {
        "image_size": (128, 128),
        "search": "thorough",
        "proposals": 2000,
        "epochs": 15,
        "batch_size": 128,
        "lr": 1e-4,
        "val_share": 2 / 9,  # the report's 70 to 20
    }
    threshold = lowest_score = THRESHOLD  # Its average precision is that of the whole pipeline.

    def download_weights(self) -> None:
        require(
            self.config.model.weights in ("default", "none"), "catnet has no pretrained --weights"
        )

    def input_size(self) -> Size:
        return self.config.detector.image_size or self.defaults["image_size"]

    def stored_size(self, size: Size) -> Size:
        return STORED_TIMES * size[0], STORED_TIMES * size[1]

    def outputs(self, data: DetectionSet) -> int:
        return len(data.classes)

    def build(self, classes: int, outputs: int, bands: int, size: Size) -> Network:
        return catnet(outputs, bands, size)

    def plan(self, data: DetectionSet, model: Network, size: Size) -> tuple[Loader, list[Stage]]:
        options, images = self.config.detector, data.images
        proposals = Proposals.search(images.pixels, images.paths, self.config.search, self.runtime)
        crops = Crops.of(data, proposals, size, options.batch_size, self.config.run.seed)
        return crops.loader, crops.stages(options)

    def detect(self, model: Network, images: Pictures, classes: int, lowest: float) -> Detections:
        proposals = Proposals.search(
            images.pixels, images.sources, self.config.search, self.runtime
        )
        boxes = proposals.boxes[images.rows]  # [N, R, 4]
        real = are_boxes(boxes)
        owners, batch_size = images.rows[np.nonzero(real)[0]], images.batch_size or BATCH_SIZE
        loader = _loader(
            proposals, owners, boxes[real], np.zeros_like(owners), images.size, batch_size
        )
        outputs = infer(model, loader, np.arange(len(owners)))  # [crops, 1 + classes + 4]
        moved, scores = torch.from_numpy(boxes), torch.zeros(*real.shape, classes)
        scores[real] = outputs[:, :-4].softmax(1)[:, 1:]
        moved[real] = decode(moved[real], outputs[:, -4:] / DELTA_SCALE)
        nms = partial(nms_by_score_and_area, confident=THRESHOLD)
        found = select_detections(moved, scores, min(lowest, THRESHOLD), nms)
        return found[found.scores >= lowest]
