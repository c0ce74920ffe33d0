"""The dense detector's targets and loss.

Cells are assigned as in TOOD (Feng et al. 2021), and scored by the quality focal loss (Li et al.
2020): a score is trained towards its box's IoU, so that tighter boxes rank higher.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ....utils.box_ops import area, iou, paired_giou, take

CELLS_AN_OBJECT = 9
LEVEL_SIDES = 2.5, 8  # A level of the pyramid learns objects whose side is this many of its cells.
GRADED_IOU = 0.3, 0.9  # A region's target rises from 0 to 1 here.
MATCHED_IOU = 0.4
BOX_WEIGHT = 2


def centre_prior(cells: Tensor, objects: Tensor) -> Tensor:
    """[B, M, cells]: 1 at an object's centre, and 0 outside it or on a level that does not suit."""
    low, high = objects[:, :, None].chunk(2, 3)
    # Even the smallest object reaches the nearest cells' centres.
    reach = ((high - low) / 2).maximum(0.75 * (cells[:, 2:] - cells[:, :2]))
    x, y = (((cells[:, :2] + cells[:, 2:]) - (low + high)).abs() / 2 / reach).unbind(3)
    areas = area(cells)
    sides = (area(objects)[..., None] / areas).sqrt()
    is_finest, is_coarsest = areas < 2 * areas[0], 2 * areas > areas[-1]
    suits = ((sides > LEVEL_SIDES[0]) | is_finest) & ((sides < LEVEL_SIDES[1]) | is_coarsest)
    return (-(x**2) - y**2).exp() * ((x < 1) & (y < 1) & suits)


def assign(scores: Tensor, overlaps: Tensor, prior: Tensor) -> tuple[Tensor, Tensor]:
    """From three [B, M, cells]: each cell's object, and its target score, 0 for background.

    An object takes the cells that already predict it best. A cell takes one object.
    """
    fit = (scores.sqrt() * overlaps**4 + 1e-12) * prior
    fit = fit * (fit >= fit.topk(CELLS_AN_OBJECT).values[..., -1:])
    owners = ((overlaps + 1e-6) * (fit > 0)).max(1, keepdim=True).indices
    fit = torch.zeros_like(fit).scatter(1, owners, fit.gather(1, owners))
    best_overlap = (overlaps * (fit > 0)).amax(2, keepdim=True).clamp(min=0.1)
    quality = (fit / fit.amax(2, keepdim=True).clamp(min=1e-30)).sqrt() * best_overlap
    return owners[:, 0], quality.amax(1)


def weighted_giou_loss(boxes: Tensor, objects: Tensor, weights: Tensor) -> Tensor:
    return ((1 - paired_giou(boxes, objects)) * weights).sum(1) / weights.sum(1).mean().clamp(min=1)


def cell_losses(outputs: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    logits, boxes, cells = outputs[..., :-8], outputs[..., -8:-4], outputs[0, :, -4:]
    objects, classes, ignored = table[..., :4], table[..., 4].long(), table[..., 5:] > 0
    with torch.no_grad():
        overlaps = iou(objects, boxes)  # [B, M, cells]
        prior = centre_prior(cells, objects) * (area(objects)[..., None] > 0) * ~ignored
        owners, quality = assign(take(logits.sigmoid().mT, classes), overlaps, prior)
        labels = classes.gather(1, owners)[..., None]
        targets = torch.zeros_like(logits).scatter(2, labels, quality[..., None])
        counts = (quality > 0) | ((overlaps * ignored).amax(1) < MATCHED_IOU)
    each = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    focal = (each * (logits.sigmoid() - targets) ** 2).sum(2) * counts
    class_loss = focal.sum(1) / quality.sum(1).mean().clamp(min=1)
    return class_loss, weighted_giou_loss(boxes, take(objects, owners), quality)


def region_losses(outputs: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    logits, boxes, regions = outputs[..., :-8], outputs[..., -8:-4], outputs[..., -4:]
    objects, classes, ignored = (
        table[..., :4],
        table[:, None, :, 4].long(),
        table[:, None, :, 5] > 0,
    )
    with torch.no_grad():
        before, after = iou(regions, objects), iou(boxes, objects)  # [B, regions, M]
        overlap, nearest = (before * ~ignored).max(2)
        quality = torch.zeros_like(logits).scatter_reduce(
            2, classes.expand_as(before), (before + after) / 2 * ~ignored, "amax"
        )
        targets = ((quality - GRADED_IOU[0]) / (GRADED_IOU[1] - GRADED_IOU[0])).clamp(0, 1)
        counts = (before * ignored).amax(2) <= overlap.clamp(min=MATCHED_IOU)
    each = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    box_loss = weighted_giou_loss(boxes, take(objects, nearest), overlap * (overlap > MATCHED_IOU))
    return (each.sum(2) * counts).mean(1), box_loss


def dense_loss(outputs: Tensor, table: Tensor, cells: int) -> dict[str, Tensor]:
    """A value for each image, from the head's outputs and [B, M, 6]: box, class and `ignored`."""
    first, second = cell_losses(outputs[:, :cells], table), region_losses(outputs[:, cells:], table)
    class_loss, box_loss = first[0] + second[0], BOX_WEIGHT * (first[1] + second[1])
    return {"loss": class_loss + box_loss, "class_loss": class_loss, "box_loss": box_loss}
