"""PASCAL VOC's matching of detections to objects, and its average precision."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import pairwise

import numpy as np
import torch

from ..box_ops import covered_fraction, iou


@dataclass(frozen=True)
class Detections:
    """What a detector found in a set of images, a row a box."""

    images: np.ndarray  # [N] image index
    classes: np.ndarray  # [N] class index
    scores: np.ndarray  # [N]
    boxes: np.ndarray  # [N, 4]

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: np.ndarray | slice) -> "Detections":
        return Detections(
            self.images[rows], self.classes[rows], self.scores[rows], self.boxes[rows]
        )

    def by_image(self, count: int) -> list["Detections"]:
        """Those of each of `count` images. The rows must be sorted by image."""
        edges = np.searchsorted(self.images, np.arange(count + 1))
        return [self[start:end] for start, end in pairwise(edges)]


class Outcome(IntEnum):
    IGNORED = -1  # on a difficult object
    FALSE = 0
    TRUE = 1


@dataclass(frozen=True)
class ClassScore:
    """One class's result. Its AP is NaN where there was no object to find."""

    outcomes: np.ndarray  # [N] an `Outcome` for each detection, in the order given
    objects: int  # those that are not difficult
    thresholds: np.ndarray  # [K] the scores of the detections that count, highest first
    precision: np.ndarray  # [K] down to each of them
    recall: np.ndarray  # [K]

    @property
    def ap(self) -> float:
        """The area under the interpolated curve, as in VOC 2010 and later."""
        if not self.objects:
            return math.nan
        return float(np.diff(self.recall, prepend=0) @ self.interpolated_precision)

    @property
    def ap_11_point(self) -> float:
        """The mean interpolated precision at recall 0, 0.1, ... 1, as in VOC 2007."""
        if not self.objects:
            return math.nan
        # Divided, not stepped: 3 * 0.1 is a little more than a recall of 3 / 10.
        reached = np.searchsorted(self.recall, np.arange(11) / 10)
        return float(np.pad(self.interpolated_precision, (0, 1))[reached].mean())

    @property
    def interpolated_precision(self) -> np.ndarray:
        """The best precision at each point of the curve or beyond it."""
        return np.maximum.accumulate(self.precision[::-1])[::-1]


def score_class(
    detections: Detections,
    true_boxes: Sequence[np.ndarray],
    difficult: Sequence[np.ndarray],
    min_iou: float = 0.5,
    crowds: bool = False,
) -> ClassScore:
    """Scores one class's detections against its boxes [M, 4] and flags [M] in each image."""
    judge = match_among_crowds if crowds else match
    order = np.argsort(-detections.scores, kind="stable")
    outcomes = np.empty(len(detections), np.int8)
    by_image = order[np.argsort(detections.images[order], kind="stable")]
    images, starts = np.unique(detections.images[by_image], return_index=True)
    for image, rows in zip(images, np.split(by_image, starts)[1:], strict=True):
        outcomes[rows] = judge(detections.boxes[rows], true_boxes[image], difficult[image], min_iou)

    counted = order[outcomes[order] != Outcome.IGNORED]
    hits = np.cumsum(outcomes[counted] == Outcome.TRUE)
    objects = sum(len(flags) - int(np.count_nonzero(flags)) for flags in difficult)
    precision, recall = hits / np.arange(1, len(hits) + 1), hits / max(objects, 1)
    return ClassScore(outcomes, objects, detections.scores[counted], precision, recall)


def mean_scores(classes: Mapping[str, ClassScore]) -> dict[str, float]:
    """AP at IoU 0.5, averaged over the classes that have objects. Empty if none has."""
    found = [(score.ap, score.ap_11_point) for score in classes.values() if score.objects]
    return (
        dict(zip(("ap50", "ap50_11_point"), np.mean(found, 0).tolist(), strict=True))
        if found
        else {}
    )


def best_threshold(classes: Mapping[str, ClassScore]) -> tuple[float, float] | None:
    """The lowest score to keep for the best mean F1 over classes, and that F1. None with no hit."""
    curves = [score for score in classes.values() if score.objects]
    if not any(score.recall.any() for score in curves):
        return None
    candidates = np.unique(np.concatenate([score.thresholds for score in curves]))[::-1]
    mean_f1 = np.zeros(len(candidates))
    for score in curves:
        f1 = 2 * score.precision * score.recall / (score.precision + score.recall).clip(1e-12)
        kept = np.searchsorted(-score.thresholds, -candidates, side="right")
        mean_f1 += np.pad(f1, (1, 0))[kept] / len(curves)
    best = mean_f1.argmax()
    # Halfway to the next score, which leaves a margin for new images and for rounding.
    threshold = np.pad(candidates, (0, 1))[best : best + 2].mean(dtype=float)
    return float(threshold), float(mean_f1[best])


def match(
    boxes: np.ndarray, true_boxes: np.ndarray, difficult: np.ndarray, min_iou: float
) -> np.ndarray:
    """The outcomes of one image's boxes, which come best first.

    Each box goes to the object it overlaps most, even one already found: a second hit is false.
    """
    outcomes = np.full(len(boxes), Outcome.FALSE, np.int8)
    if not len(true_boxes):
        return outcomes
    overlaps = iou(torch.tensor(boxes), torch.tensor(true_boxes)).numpy()
    nearest = overlaps.argmax(axis=1)
    # Fractions are rounded, and an overlap of exactly `min_iou` in pixels must still count.
    (hits,) = (overlaps.max(axis=1) >= min_iou - 1e-5).nonzero()
    _, first_hits = np.unique(nearest[hits], return_index=True)
    outcomes[hits[first_hits]] = Outcome.TRUE
    outcomes[hits[difficult[nearest[hits]].astype(bool)]] = Outcome.IGNORED
    return outcomes


def match_among_crowds(
    boxes: np.ndarray, true_boxes: np.ndarray, crowds: np.ndarray, min_iou: float
) -> np.ndarray:
    """A crowd excuses the boxes that lie inside it and hit nothing, however small they are."""
    outcomes = match(boxes, true_boxes[~crowds], crowds[~crowds], min_iou)
    inside = covered_fraction(torch.tensor(boxes), torch.tensor(true_boxes[crowds])).numpy()
    outcomes[(inside >= min_iou).any(axis=1) & (outcomes == Outcome.FALSE)] = Outcome.IGNORED
    return outcomes
