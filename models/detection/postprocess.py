"""From scored boxes to detections: the threshold and suppression."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ...utils.box_ops import area, covered_share, iou, suppress
from ...utils.evaluation.average_precision import Detections

# (boxes [N, 4], scores [N]) -> the boxes and scores that are kept
Suppression = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
SUPPRESSED_IOU, VOTING_IOU = 0.35, 0.6
BY_SCORE_OVERLAP, BY_AREA_OVERLAP = 0.3, 0.5


def suppress_and_vote(boxes: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    """Each kept box moves to the mean of those like it, weighted by their scores."""
    kept = suppress(boxes, scores.argsort(descending=True, stable=True), SUPPRESSED_IOU)
    votes = (iou(boxes[kept], boxes) > VOTING_IOU) * scores.clamp(min=1e-6) ** 2
    return votes @ boxes / votes.sum(1, keepdim=True), scores[kept]


def suppress_twice(boxes: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    """CatNet's passes: by score, then by area. Both measure the share of the candidate covered."""
    kept = suppress(
        boxes, scores.argsort(descending=True, stable=True), BY_SCORE_OVERLAP, covered_share
    )
    largest_first = kept[area(boxes[kept]).argsort(descending=True, stable=True)]
    kept = suppress(boxes, largest_first, BY_AREA_OVERLAP, covered_share)
    return boxes[kept], scores[kept]


def select_detections(
    boxes: Tensor, scores: Tensor, threshold: float, suppression: Suppression = suppress_and_vote
) -> Detections:
    """From boxes [N, R, 4] and scores [N, R, K]. Each image's detections come best first."""
    passed = (scores >= threshold) & (scores > 0) & (area(boxes) > 1e-6)[..., None]
    parts = [torch.empty(0, 7)]
    for image, label in passed.any(1).nonzero().tolist():
        chosen = passed[image, :, label]
        kept, kept_scores = suppression(boxes[image, chosen], scores[image, chosen, label])
        place = torch.tensor([image, label]).expand(len(kept), 2)
        parts.append(torch.column_stack([place, kept_scores, kept]))
    table = torch.cat(parts).numpy()
    table = table[np.lexsort((-table[:, 2], table[:, 0]))]
    return Detections(table[:, 0].astype(int), table[:, 1].astype(int), table[:, 2], table[:, 3:])
