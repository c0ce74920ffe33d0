"""Crops of regions, for CatNet: its samples, its periods of training, and its detections."""

import zlib
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ...data.cache import key_of
from ...data.detection.dataset import DetectionSet, DetectorOptions
from ...data.detection.proposals import Proposals, are_boxes
from ...data.formats.objects import Objects
from ...data.loader import Loader
from ...data.samplers import balanced, shuffle
from ...data.transforms.pipeline import resize
from ...utils.box_ops import decode, encode, iou, roi_align
from ...utils.evaluation.average_precision import Detections
from ...utils.evaluation.metrics import classification_scores
from ...utils.options import Size
from ...utils.training.losses import DELTA_SCALE, crop_box_loss, crop_class_loss
from ...utils.training.optim import OptimOptions
from ...utils.training.schedules import Schedule
from ...utils.training.stage import Stage
from .postprocess import select_detections, suppress_twice

DEFAULTS = {
    "image_size": (128, 128),
    "search": "thorough",
    "proposals": 2000,
    "epochs": 15,
    "batch_size": 128,
    "lr": 1e-4,
    "val_share": 2 / 9,  # the report's 70 to 20
}
STORED_TIMES = 3  # Images are stored at this times the size of a crop.
CLOSE_IOU, CLOSE_EACH, BACKGROUND_IOU, BACKGROUND_EACH = 0.5, 4, 0.3, 3
WANTED, OTHER, BACKGROUND = range(3)  # the kinds of sample
BOX_LR = 1e-3
LOWEST_SCORE = THRESHOLD = 0.75  # Average precision is that of the whole pipeline.
BATCH_SIZE = 16  # crops, when detecting


@dataclass(frozen=True, kw_only=True)
class CropLoader(Loader):
    """A row is a box in an image. `targets` [N, 5] are its class (0 for none) and its deltas."""

    owners: np.ndarray  # [N] the row of the image
    boxes: np.ndarray  # [N, 4]

    def images(self, draws: np.ndarray, augmented: bool = False) -> Tensor:
        owners, slots = np.unique(self.owners[draws], return_inverse=True)
        crops = torch.empty(
            len(draws), self.store.array.shape[3], *self.size, device=self.runtime.device
        )
        for slot, pixels in enumerate(self.store.read(owners).split(1)):
            (mine,) = np.nonzero(slots == slot)
            boxes = self.runtime.send(self.boxes[draws[mine]][None])
            image = resize(pixels, (pixels.shape[2], pixels.shape[3]))
            crops[self.runtime.send(mine)] = roi_align(image, boxes, self.size)[0].transpose(0, 1)
        return crops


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
    def of(cls, data: DetectionSet, size: Size, batch_size: int, seed: int) -> Self:
        generator = np.random.default_rng(seed)
        samples = [
            (row, *sample)
            for row in np.union1d(data.split.train, data.split.val)
            for sample in image_samples(
                data.objects[row], data.scenes.proposals[row], data.classes, generator
            )
        ]
        owners, boxes, true_boxes, classes, kinds = map(np.array, zip(*samples, strict=True))
        deltas = encode(torch.from_numpy(boxes), torch.from_numpy(true_boxes)) * DELTA_SCALE
        targets = np.column_stack([classes, deltas.numpy()]).astype(np.float32)
        loader = _loader(data.scenes, owners, boxes, targets, size, batch_size)
        train, val = (
            np.flatnonzero(np.isin(owners, rows)) for rows in (data.split.train, data.split.val)
        )
        return cls(loader, kinds, true_boxes, train, val)

    def wanted(self, rows: np.ndarray) -> np.ndarray:
        return rows[self.kinds[rows] == WANTED]

    def class_scores(self, outputs: Tensor, rows: np.ndarray) -> dict[str, float]:
        logits, classes = outputs[:, :-4].numpy(), self.loader.targets[rows, 0].astype(int)
        called = logits.argmax(1) > 0
        return classification_scores(logits, classes) | {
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
            rates=(0, 0, 0, BOX_LR),
            loss=crop_box_loss,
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
    scenes: Proposals,
    owners: np.ndarray,
    boxes: np.ndarray,
    targets: np.ndarray,
    size: Size,
    batch_size: int,
) -> CropLoader:
    digest = key_of(scenes.digest, zlib.crc32(owners.tobytes() + boxes.tobytes()))
    return CropLoader(
        scenes.store, digest, targets, 0, size, batch_size, owners=owners, boxes=boxes
    )


def outputs(data: DetectionSet) -> int:
    return len(data.classes)


def stored_size(size: Size) -> Size:
    return STORED_TIMES * size[0], STORED_TIMES * size[1]


def plan(
    data: DetectionSet,
    options: DetectorOptions,
    size: Size,
    seed: int,
    groups: int,
    pretrained: bool,
) -> tuple[Loader, list[Stage]]:
    crops = Crops.of(data, size, options.batch_size, seed)
    return crops.loader, crops.stages(options)


def detection_loader(scenes: Proposals, size: Size, batch_size: int) -> tuple[Loader, np.ndarray]:
    """A row is one proposal of one image."""
    proposals = scenes.proposals[scenes.rows]
    real = are_boxes(proposals)
    owners = scenes.rows[np.nonzero(real)[0]]
    loader = _loader(scenes, owners, proposals[real], np.zeros_like(owners), size, batch_size)
    return loader, np.arange(len(owners))


def decode_outputs(
    outputs: Tensor, proposals: np.ndarray, classes: int, threshold: float
) -> Detections:
    """From the outputs [proposals, 1 + classes + 4] for `detection_loader`'s rows."""
    real, boxes = torch.from_numpy(are_boxes(proposals)), torch.tensor(proposals)
    scores = torch.zeros(*real.shape, classes)
    scores[real] = outputs[:, :-4].softmax(1)[:, 1:]
    boxes[real] = decode(boxes[real], outputs[:, -4:] / DELTA_SCALE)
    return select_detections(boxes, scores, threshold, suppress_twice)
