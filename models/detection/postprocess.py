"""From scored boxes to detections: the threshold and NMS."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ...utils.box_ops import area, covered_fraction, greedy_nms, iou
from ...utils.evaluation.average_precision import Detections

# (boxes [N, 4], scores [N]) -> the boxes and scores that are kept
Suppression = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
SUPPRESSED_IOU, VOTING_IOU = 0.35, 0.6
BY_SCORE_OVERLAP, BY_AREA_OVERLAP = 0.3, 0.5


def nms_with_voting(boxes: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    """Each kept box moves to the mean of those like it, weighted by their scores."""
    from torchvision.ops import nms  # torchvision takes a second to import

    kept = nms(boxes, scores, SUPPRESSED_IOU)
    votes = (iou(boxes[kept], boxes) > VOTING_IOU) * scores.clamp(min=1e-6) ** 2
    return votes @ boxes / votes.sum(1, keepdim=True), scores[kept]


def nms_by_score_and_area(boxes: Tensor, scores: Tensor, confident: float) -> tuple[Tensor, Tensor]:
    """CatNet's two passes, which measure how much of a candidate is covered, and not IoU.

    The second takes the `confident` boxes largest first. The others follow by score, so that a
    lower threshold only adds boxes.
    """
    best_first = scores.argsort(descending=True, stable=True)
    kept = greedy_nms(boxes, best_first, BY_SCORE_OVERLAP, covered_fraction)
    sizes = area(boxes[kept]) * (scores[kept] >= confident)
    largest_first = kept[sizes.argsort(descending=True, stable=True)]
    kept = greedy_nms(boxes, largest_first, BY_AREA_OVERLAP, covered_fraction)
    return boxes[kept], scores[kept]


def select_detections(
    boxes: Tensor, scores: Tensor, threshold: float, suppression: Suppression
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
