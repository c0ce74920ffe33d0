"""From scored boxes to detections: the threshold and NMS."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ...utils.box_ops import area, covered_fraction, greedy_nms, iou, take
from ...utils.evaluation.average_precision import Detections

# (boxes [N, 4], scores [N]) -> the boxes and scores that are kept
Suppression = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
SUPPRESSED_IOU, VOTING_IOU = 0.35, 0.6
BY_SCORE_OVERLAP, BY_AREA_OVERLAP = 0.3, 0.5
DENSE_SUPPRESSED_IOU, DENSE_VOTING_IOU = 0.5, 0.7
NMS_ROUNDS = 12


def nms_with_voting(boxes: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
    """Each kept box moves to the mean of those like it, weighted by their scores."""
    from torchvision.ops import nms  # torchvision takes a second to import

    kept = nms(boxes, scores, SUPPRESSED_IOU)
    votes = (iou(boxes[kept], boxes) > VOTING_IOU) * scores.clamp(min=1e-6) ** 2
    return votes @ boxes / votes.sum(1, keepdim=True), scores[kept]


def batched_nms_with_voting(boxes: Tensor, scores: Tensor, most: int) -> Tensor:
    """Boxes [B, R, 4] and scores [B, R, K] -> [B, `most` or fewer, 6]: box, score and class.

    The best come first, and rows that are left over score 0. Every shape is fixed, so this runs on
    a GPU without waiting, and exports. It is Cluster-NMS (Zheng et al. 2020): only a chain of more
    than NMS_ROUNDS boxes, each overlapping the next, can end otherwise than in greedy NMS.
    """
    _, count, classes = scores.shape
    scores, picks = (scores * (area(boxes) > 0)[..., None]).flatten(1).topk(count)
    boxes, labels = take(boxes, picks // classes), picks % classes
    overlaps = iou(boxes, boxes) * (labels[:, :, None] == labels[:, None])
    drops = (overlaps > DENSE_SUPPRESSED_IOU).float().triu(1)  # [B, better box, worse box]
    kept = torch.ones_like(scores[:, None])
    for _ in range(NMS_ROUNDS):
        kept = (kept @ drops == 0).float()
    best, rows = (scores * kept[:, 0]).topk(min(count, most))
    votes = (take(overlaps, rows) > DENSE_VOTING_IOU) * (scores[:, None] ** 2 + 1e-12)
    # Not a matrix product, which autocast would round to half precision.
    corners = torch.stack([(votes * corner[:, None]).sum(2) for corner in boxes.unbind(2)], 2)
    voted = (corners / votes.sum(2, keepdim=True).clamp(min=1e-12)).clamp(0, 1)
    return torch.cat([voted, best[..., None], labels.gather(1, rows)[..., None].float()], 2)


def as_detections(outputs: Tensor, threshold: float) -> Detections:
    """From what `batched_nms_with_voting` gives."""
    table = outputs.numpy()
    passed = (table[..., 4] >= threshold) & (table[..., 4] > 0)
    rows = table[passed]
    return Detections(np.nonzero(passed)[0], rows[:, 5].astype(int), rows[:, 4], rows[:, :4])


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
