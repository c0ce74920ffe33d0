"""The dense detector's targets and loss.

Cells are assigned as in TOOD (Feng et al. 2021), and scored by the quality focal loss (Li et al.
2020): a score is trained towards its box's IoU, so that tighter boxes rank higher.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ....utils.box_ops import area, covered_fraction, iou, paired_giou, paired_iou, take
from ....utils.options import Size
from .pyramid import grids

CELLS_AN_OBJECT = 9
REACH = 3  # An object looks this many cells from its centre, so its cost is the same at any size.
LEVEL_SIDES = 2.5, 8  # A level of the pyramid learns objects whose side is this many of its cells.
GRADED_IOU = 0.3, 0.9  # A region's target rises from 0 to 1 here.
MATCHED_IOU = 0.4
IN_CROWD = 0.9  # A region with this much of its area in an ignored box may be one of its members.
BOX_WEIGHT = 1.5
LEAST_TARGET = 0.5  # of an object's best cell, or a tiny object would never start to be learned
MOST_BOOST = 4  # of a rare class, and of an object with few cells


def class_weights(counts: np.ndarray, reported: int) -> np.ndarray:
    """From each class's number of objects. mAP counts a rare class in full, so it weighs more."""
    weights = np.sqrt(max(counts[:reported].max(), 1) / counts.clip(1)).clip(1, MOST_BOOST)
    weights[reported:] = 1
    return (weights / np.average(weights, weights=counts.clip(1))).astype(np.float32)


def nearby_cells(objects: Tensor, size: Size) -> tuple[Tensor, Tensor]:
    """Two [B, M, near]: the cells round each object's centre on every level, and a prior for each.

    The prior is 1 at the centre, and 0 outside the object or on a level that does not suit it.
    """
    steps, levels = torch.arange(-REACH, REACH + 1, device=objects.device), grids(size)
    centres, halves = (
        (objects[..., 2:] + objects[..., :2]) / 2,
        (objects[..., 2:] - objects[..., :2]) / 2,
    )

    def along(axis: int, count: int) -> tuple[Tensor, Tensor]:
        centre, half = centres[..., axis, None] * count, halves[..., axis, None] * count
        places = centre.long() + steps
        # Even the smallest object reaches the nearest cells' centres.
        distance = (places + 0.5 - centre).abs() / half.clamp(min=1)
        inside = places.clamp(0, count - 1)
        return inside, (-(distance**2)).exp() * ((distance < 1) & (places == inside))

    cells, priors, first = [], [], 0
    for level, (rows, columns) in enumerate(levels):
        (x, across), (y, down) = along(0, columns), along(1, rows)
        side = (area(objects) * rows * columns).sqrt()
        least = LEVEL_SIDES[0] if level else 0
        most = LEVEL_SIDES[1] if level < len(levels) - 1 else torch.inf
        down = down * ((side > least) & (side < most))[..., None]
        cells.append((first + y[..., None] * columns + x[..., None, :]).flatten(2))
        priors.append((down[..., None] * across[..., None, :]).flatten(2))
        first += rows * columns
    return torch.cat(cells, 2), torch.cat(priors, 2)


def assign(near: Tensor, scores: Tensor, overlaps: Tensor, prior: Tensor, cells: int) -> Tensor:
    """From four [B, M, near]: the target score of each pair, which is 0 for most.

    An object takes the cells that already predict it best. A cell takes one object.
    """
    fit = (scores.sqrt() * overlaps**4 + 1e-12) * prior
    fit = fit * (fit >= fit.topk(CELLS_AN_OBJECT).values[..., -1:])
    claims, near = ((overlaps + 1e-6) * (fit > 0)).flatten(1), near.flatten(1)
    strongest = claims.new_zeros(len(claims), cells).scatter_reduce(1, near, claims, "amax")
    fit = fit * (claims == strongest.gather(1, near)).view_as(fit)
    best_overlap = (overlaps * (fit > 0)).amax(2, keepdim=True).clamp(min=LEAST_TARGET)
    return (fit / fit.amax(2, keepdim=True).clamp(min=1e-30)).sqrt() * best_overlap


def covered_cells(boxes: Tensor, size: Size) -> Tensor:
    """[B, cells]: whether a cell's centre lies in any of the boxes [B, M, 4]."""

    def along(axis: int, count: int) -> Tensor:
        centres = (torch.arange(count, device=boxes.device) + 0.5) / count
        return ((boxes[..., axis, None] < centres) & (centres < boxes[..., axis + 2, None])).float()

    levels = [along(1, rows).mT @ along(0, columns) for rows, columns in grids(size)]
    return torch.cat([level.flatten(1) for level in levels], 1) > 0


def box_loss(boxes: Tensor, objects: Tensor, weights: Tensor) -> Tensor:
    """GIoU hardly pulls on a box that is far too large, so the edges' errors count as well."""
    sides = (objects[..., 2:] - objects[..., :2]).clamp(min=1e-3)
    edges = ((boxes - objects).abs() / torch.cat([sides, sides], -1)).log1p().mean(-1)
    losses = ((1 - paired_giou(boxes, objects) + edges) * weights).flatten(1).sum(1)
    return losses / (weights.sum() / len(weights)).clamp(min=1)


def cell_losses(
    outputs: Tensor, table: Tensor, size: Size, weights: Tensor
) -> tuple[Tensor, Tensor]:
    logits, boxes = outputs[..., :-8].contiguous(), outputs[..., -8:-4]
    objects, classes, ignored = table[..., :4], table[..., 4:5].long(), table[..., 5:] > 0
    near, prior = nearby_cells(objects, size)
    predicted = take(boxes, near.flatten(1)).view(*near.shape, 4)
    with torch.no_grad():
        slots = (near * logits.shape[2] + classes).flatten(1)  # of each pair's own logit
        scores = logits.flatten(1).gather(1, slots).view_as(near).sigmoid()
        overlaps = paired_iou(predicted, objects[:, :, None])
        quality = assign(near, scores, overlaps, prior * ~ignored, logits.shape[1])
        # A tiny object has few cells. They weigh more, so that it counts as much as the others.
        shares = quality.sum(2, keepdim=True) / quality.amax(2, keepdim=True).clamp(min=1e-6)
        boosts = (CELLS_AN_OBJECT / 2 / shares).clamp(1, MOST_BOOST) * (quality > 0)
        targets, boosted = (
            torch.zeros_like(logits)
            .flatten(1)
            .scatter_reduce(1, slots, each.flatten(1), "amax")
            .view_as(logits)
            for each in (quality, boosts)
        )
        counts = (targets.sum(2) > 0) | ~covered_cells(objects * ignored, size)
        pairs = quality * boosts * weights[classes]
    each = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    focal = (each * (logits.sigmoid() - targets) ** 2 * boosted.clamp(min=1)) @ weights * counts
    class_loss = focal.sum(1) / (pairs.sum() / len(pairs)).clamp(min=1)
    return class_loss, box_loss(predicted, objects[:, :, None], pairs)


def region_losses(outputs: Tensor, table: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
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
        in_crowd = (covered_fraction(regions, objects) * ignored).amax(2) > IN_CROWD
        counts &= ~in_crowd | (overlap > MATCHED_IOU)
    each = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    matches = overlap * (overlap > MATCHED_IOU) * weights[classes[:, 0].gather(1, nearest)]
    return (each @ weights * counts).mean(1), box_loss(boxes, take(objects, nearest), matches)


def dense_loss(outputs: Tensor, table: Tensor, size: Size, weights: Tensor) -> dict[str, Tensor]:
    """A value for each image, from the head's outputs and [B, M, 6]: box, class and `ignored`."""
    cells = sum(rows * columns for rows, columns in grids(size))
    first = cell_losses(outputs[:, :cells], table, size, weights)
    second = region_losses(outputs[:, cells:], table, weights)
    classes, boxes = first[0] + second[0], BOX_WEIGHT * (first[1] + second[1])
    return {"loss": classes + boxes, "class_loss": classes, "box_loss": boxes}
