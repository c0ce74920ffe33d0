"""The usual torchvision loops: a Dataset of files, per-image transforms, a worker for each core.

python -m tests.benchmarks.peers.plain_loop JOB.pt    (`tests.benchmarks.loops` writes the job)
"""

import csv
import os
import sys
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2


class Photos(Dataset):
    def __init__(self, job, table, views):
        with Path(table).open() as file:
            self.rows = list(csv.DictReader(file))
        finish = v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize(*job["statistics"])
        self.transforms = [v2.Compose([*steps, *finish]) for steps in views]
        self.classes = job["classes"]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        image = Image.open(self.rows[index]["image"]).convert("RGB")
        views = [transform(image) for transform in self.transforms]
        return views, self.classes.index(self.rows[index]["label"])


def ships_transform(size):
    """Colour comes before the enlargement, where it is cheapest."""
    return [
        v2.ColorJitter(0.1, 0.1, 0.1, 0.1),
        v2.RandomHorizontalFlip(),
        v2.Resize(size),
        v2.RandomAffine(15, (0.3, 0.3), (0.5, 1.5), interpolation=v2.InterpolationMode.BILINEAR),
    ]


def batches(job, photos, shuffle=False):
    return DataLoader(
        photos,
        job["batch_size"],
        shuffle,
        num_workers=len(os.sched_getaffinity(0)),
        pin_memory=job["device"] == "cuda",
        persistent_workers=shuffle,
    )


def needs_fp16(job):
    return job["device"] == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)


def autocast(job):
    half = torch.float16 if needs_fp16(job) else torch.bfloat16
    return torch.autocast(job["device"], half, enabled=job["amp"])


def train(job, model):
    device = job["device"]
    loader = batches(job, Photos(job, job["train"], [ships_transform(job["size"])]), shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, job["lr"], job["epochs"] * len(loader), pct_start=0.15
    )
    scaler = torch.amp.GradScaler(device, enabled=needs_fp16(job))
    for _ in range(job["epochs"]):
        started = time.perf_counter()
        for (images,), targets in loader:
            with autocast(job):
                outputs = model(images.to(device, non_blocking=True))
                loss = F.cross_entropy(outputs, targets.to(device, non_blocking=True))
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
        loss.item()  # waits for a GPU
        rate = len(loader.dataset) / (time.perf_counter() - started)
    print(f"rate {rate}")


@torch.inference_mode()
def predict(job, model):
    plain = [v2.Resize(job["size"])]
    steps = [plain, [*plain, v2.functional.hflip], *[ships_transform(job["size"])] * job["views"]]
    photos, hits = Photos(job, job["held"], steps[: job["views"]]), 0
    for views, targets in batches(job, photos):
        with autocast(job):
            logits = sum(model(view.to(job["device"], non_blocking=True)) for view in views)
        hits += int((logits.argmax(1).cpu() == targets).sum())
    print(f"accuracy {hits / len(photos)}")


if __name__ == "__main__":
    job = torch.load(sys.argv[1], weights_only=False)
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    model = job["model"].to(job["device"])
    if "train" in job:
        train(job, model.train())
    predict(job, model.eval())
