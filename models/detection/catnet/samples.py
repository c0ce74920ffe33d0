"""Which crops CatNet learns from, and its scores on them."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ....data.detection.crops import CropLoader
from ....data.detection.dataset import DetectionSet
from ....data.detection.proposals import Proposals, are_boxes
from ....data.formats.objects import Objects
from ....utils.box_ops import DELTA_SCALE, decode, encode, iou
from ....utils.evaluation.metrics import METRICS
from ....utils.options import Size
from .network import crop_class_loss

CLOSE_IOU, CLOSE_EACH, BACKGROUND_IOU, BACKGROUND_EACH = 0.5, 4, 0.3, 3
NEAR_EACH, FAR_TO_MINE, FAR_TO_SCORE = 32, 128, 32  # an object; an image; a validation image
# The kinds of sample. The report has the first three. The others are further proposals: those
# that fit no wanted object, for mining, and those that fit one, for the regressor.
WANTED, OTHER, BACKGROUND, FAR, NEAR = range(5)
RECALL = 0.8

Sample = tuple[np.ndarray, np.ndarray, int, int]  # box, its true box, class, kind


def image_samples(
    objects: Objects,
    proposals: np.ndarray,
    classes: tuple[str, ...],
    generator: np.random.Generator,
) -> list[Sample]:
    """Each true box, some close proposals, and background."""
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


def further_samples(
    objects: Objects,
    proposals: np.ndarray,
    classes: tuple[str, ...],
    generator: np.random.Generator,
    most_far: int,
) -> list[Sample]:
    """Proposals as detection will meet them, with parts of objects and their surroundings."""
    proposals, wanted = (
        generator.permutation(proposals[are_boxes(proposals)]),
        objects.named(*classes),
    )
    overlaps = iou(torch.from_numpy(proposals), torch.from_numpy(wanted.boxes)).numpy()
    far = proposals[(overlaps < BACKGROUND_IOU).all(1)]
    samples = [(box, box, 0, FAR) for box in far[:most_far]]
    # A proposal between two objects moves to the one that it fits best.
    is_near = overlaps >= overlaps.max(1, keepdims=True, initial=CLOSE_IOU)
    for at in np.flatnonzero(~wanted.difficult):
        label, near = classes.index(wanted.names[at]) + 1, proposals[is_near[:, at]]
        samples += [(box, wanted.boxes[at], label, NEAR) for box in near[:NEAR_EACH]]
    return samples


def margins(outputs: Tensor) -> np.ndarray:
    """Above 0, the net takes the crop for a wanted object."""
    return (outputs[:, 1:-4].amax(1) - outputs[:, 0]).numpy()


def recall_threshold(positives: np.ndarray) -> float:
    """The margin that RECALL of the positives reach."""
    return float(np.sort(positives)[-math.ceil(RECALL * len(positives))])


def false_positive_rate(positives: np.ndarray, negatives: np.ndarray) -> float:
    """At the `recall_threshold`.

    Counts at a fixed threshold also move when a stage only shifts every score up or down.
    """
    if not (len(positives) and len(negatives)):
        return math.nan
    return float((negatives >= recall_threshold(positives)).mean())


@dataclass(frozen=True)
class Crops:
    """The labelled crops of the training and validation images."""

    loader: CropLoader
    kinds: np.ndarray
    true_boxes: np.ndarray
    is_val: np.ndarray

    @classmethod
    def of(
        cls, data: DetectionSet, proposals: Proposals, size: Size, batch_size: int, seed: int
    ) -> Self:
        generator, val = np.random.default_rng(seed), data.split.val
        images = [
            (row, (data.objects[row], proposals.boxes[row], data.classes, generator))
            for row in np.union1d(data.split.train, val)
        ]
        # The report's samples come first: stored checkpoints name them by their rows.
        samples = [(row, *sample) for row, image in images for sample in image_samples(*image)]
        for row, image in images:
            further = further_samples(*image, FAR_TO_SCORE if row in val else FAR_TO_MINE)
            samples += [(row, *sample) for sample in further]
        owners, boxes, true_boxes, classes, kinds = map(np.array, zip(*samples, strict=True))
        deltas = encode(torch.from_numpy(boxes), torch.from_numpy(true_boxes)) * DELTA_SCALE
        targets = np.column_stack([classes, deltas.numpy()]).astype(np.float32)
        loader = CropLoader.of(proposals, owners, boxes, targets, size, batch_size)
        return cls(loader, kinds, true_boxes, np.isin(owners, val))

    def train(self, *kinds: int) -> np.ndarray:
        return np.flatnonzero(~self.is_val & np.isin(self.kinds, kinds))

    def val(self, *kinds: int) -> np.ndarray:
        return np.flatnonzero(self.is_val & np.isin(self.kinds, kinds))

    def class_scores(self, outputs: Tensor, rows: np.ndarray) -> dict[str, float]:
        """The false positive rate is among the far proposals, which the other scores leave out."""
        kinds, margin = self.kinds[rows], margins(outputs)
        rate = false_positive_rate(margin[kinds == WANTED], margin[kinds == FAR])
        outputs, targets = outputs[kinds != FAR], self.loader.targets[rows[kinds != FAR]]
        classes, decisions = targets[:, 0].astype(int), outputs[:, :-4].argmax(1).numpy()
        called = decisions > 0
        return {
            "loss": float(crop_class_loss(outputs, torch.from_numpy(targets))["loss"].mean()),
            **{name: METRICS[name](classes, decisions) for name in ("accuracy", "f1")},
            "false_positives": float((called & (classes == 0)).sum()),
            "misses": float((~called & (classes > 0)).sum()),
            "fpr_at_80_recall": rate,
        }

    def box_scores(self, outputs: Tensor, rows: np.ndarray) -> dict[str, float]:
        boxes, truth = (
            torch.from_numpy(self.loader.boxes[rows]),
            torch.from_numpy(self.true_boxes[rows]),
        )
        moved = decode(boxes, outputs[:, -4:] / DELTA_SCALE)
        before, after = (float(iou(b[:, None], truth[:, None]).mean()) for b in (boxes, moved))
        return {"iou_before": before, "iou_after": after}
