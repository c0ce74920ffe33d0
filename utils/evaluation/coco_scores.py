"""COCO's mean average precision, as pycocotools computes it, for all images at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .average_precision import ClassScore, Detections, mean_scores, score_class

IOU_THRESHOLDS, RECALLS = np.linspace(0.5, 0.95, 10), np.linspace(0, 1, 101)
MAX_DETECTIONS = 100  # of each class in an image
AREAS = {
    "all": (0, np.inf),
    "small": (0, 32**2),
    "medium": (32**2, 96**2),
    "large": (96**2, np.inf),
}


@dataclass(frozen=True)
class GroundTruth:
    """The objects to find in a set of images, a row a box, in the order of the images."""

    images: np.ndarray  # [M] image index
    classes: np.ndarray  # [M] class index
    boxes: np.ndarray  # [M, 4] as fractions of the image
    difficult: np.ndarray  # [M] bool. COCO's scores treat these as crowds.
    sizes: np.ndarray  # [I, 2] each image's height and width
    names: Sequence[str]  # of the classes
    crowds: bool = False  # whether VOC's scores should do so too


def voc_scores(found: Detections, truth: GroundTruth) -> dict[str, ClassScore]:
    """Each class's precision-recall curve at IoU 0.5, by VOC's matching."""
    scores = {}
    for index, name in enumerate(truth.names):
        rows = truth.classes == index
        edges = np.searchsorted(truth.images[rows], np.arange(1, len(truth.sizes)))
        boxes, difficult = (np.split(a[rows], edges) for a in (truth.boxes, truth.difficult))
        mine = found[found.classes == index]
        scores[name] = score_class(mine, boxes, difficult, crowds=truth.crowds)
    return scores


def detection_scores(found: Detections, truth: GroundTruth) -> dict[str, Any]:
    """VOC's and COCO's means, with each class's under "classes". One with no objects is absent."""
    curves, ap = voc_scores(found, truth), coco_average_precision(found, truth)
    classes = {
        name: mean_scores({name: curves[name]}) | coco_means(ap[index : index + 1])
        for index, name in enumerate(truth.names)
    }
    return mean_scores(curves) | coco_means(ap) | {"classes": classes}


def coco_means(ap: np.ndarray) -> dict[str, float]:
    """The means of `coco_average_precision` over the classes that have objects."""
    parts = {"map50": ap[:, 0, 0], "map50_95": ap[:, 0]}
    parts |= {f"map50_95_{name}": ap[:, at] for at, name in enumerate(AREAS) if at}
    return {key: float(np.nanmean(part)) for key, part in parts.items() if np.isfinite(part).any()}


def coco_average_precision(found: Detections, truth: GroundTruth) -> np.ndarray:
    """[classes, AREAS, IOU_THRESHOLDS], and NaN where there is no object to find."""
    count = len(truth.names)
    groups = found.images.astype(int) * count + found.classes.astype(int)
    order = np.lexsort((-found.scores, groups))
    ranks = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
    order, ranks = order[ranks < MAX_DETECTIONS], ranks[ranks < MAX_DETECTIONS]
    found = found[order]

    ignored = _outside_areas(truth.boxes, truth.images, truth.sizes) | truth.difficult  # [A, M]
    hits, excused = _match(found, groups[order], ranks, truth, ignored)  # [A, T, N]
    outside = _outside_areas(found.boxes, found.images, truth.sizes)
    alarms = ~hits & ~excused & ~outside[:, None]

    ap = np.full((count, len(AREAS), len(IOU_THRESHOLDS)), np.nan)
    best_first = np.argsort(-found.scores, kind="stable")
    for index in range(count):
        rows = best_first[found.classes[best_first] == index]
        objects = (~ignored[:, truth.classes == index]).sum(1)
        for area in np.flatnonzero(objects):
            true, false = hits[area][:, rows].cumsum(1), alarms[area][:, rows].cumsum(1)
            precision = np.pad(true / (true + false).clip(1), ((0, 0), (0, 1)))
            precision = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
            for at, recall in enumerate(true / objects[area]):
                ap[index, area, at] = precision[at, np.searchsorted(recall, RECALLS)].mean()
    return ap


def _outside_areas(boxes: np.ndarray, images: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """[AREAS, N]. Areas are rounded, so that a box of 32x32 pixels lies on the boundary."""
    areas = (_area(boxes.astype(float)) * sizes.prod(1)[images.astype(int)]).round(2)
    low, high = np.array(list(AREAS.values())).T[..., None]
    return (areas < low) | (areas > high)


def _area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).clip(0).prod(1)


def _overlapping_pairs(
    found: Detections, groups: np.ndarray, truth: GroundTruth
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The detection, object and IoU of each pair in one image and class that may match."""
    true_groups = truth.images * len(truth.names) + truth.classes
    order = np.argsort(true_groups, kind="stable")
    starts, ends = (np.searchsorted(true_groups[order], groups, s) for s in ("left", "right"))
    rows = np.repeat(np.arange(len(found)), ends - starts)
    objects = order[starts[rows] + np.arange(len(rows)) - np.searchsorted(rows, rows)]
    ours, theirs = found.boxes[rows].astype(float), truth.boxes[objects].astype(float)
    low, high = np.maximum(ours[:, :2], theirs[:, :2]), np.minimum(ours[:, 2:], theirs[:, 2:])
    shared = _area(np.hstack([low, high]))
    # Against a crowd, what counts is how much of the detection lies inside it.
    union = _area(ours) + np.where(truth.difficult[objects], 0, _area(theirs) - shared)
    # Fractions are rounded, and an overlap of exactly a threshold in pixels must still count.
    overlaps = shared / union.clip(1e-30) + 1e-6
    close = overlaps >= IOU_THRESHOLDS[0]
    return rows[close], objects[close], overlaps[close]


def _match(
    found: Detections,
    groups: np.ndarray,
    ranks: np.ndarray,
    truth: GroundTruth,
    ignored: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Which detections hit an object that counts, and which an ignored one: each [A, T, N].

    From the best score down, each takes the free object that it overlaps most, and an ignored one
    only if there is no other. Step r serves the r-th best detection of every image and class.
    """
    shape = len(AREAS), len(IOU_THRESHOLDS)
    hits, excused = np.zeros((2, *shape, len(found)), bool)
    free = np.ones((*shape, len(truth.boxes)), bool)
    rows, objects, overlaps = _overlapping_pairs(found, groups, truth)
    order = np.lexsort((objects, overlaps, rows))
    for rank in np.unique(ranks[rows]):
        pairs = order[ranks[rows[order]] == rank]
        takers, starts = np.unique(rows[pairs], return_index=True)
        offered = objects[pairs]
        allowed = free[..., offered] & (overlaps[pairs] >= IOU_THRESHOLDS[:, None])
        # A detection's pairs are sorted by overlap, so a later one is better.
        merit = np.arange(len(pairs)) + len(pairs) * ~ignored[:, None, offered]
        best = np.maximum.reduceat(np.where(allowed, merit, -1), starts, axis=2)
        hits[..., takers], excused[..., takers] = (
            best >= len(pairs),
            (best >= 0) & (best < len(pairs)),
        )
        area, threshold, _ = (best >= 0).nonzero()
        taken = offered[best[best >= 0] % len(pairs)]
        free[area, threshold, taken] = truth.difficult[taken]  # A crowd can be hit many times.
    return hits, excused
