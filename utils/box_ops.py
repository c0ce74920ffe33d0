"""Box arithmetic. A box is (xmin, ymin, xmax, ymax), as fractions of the image."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Overlap = Callable[[Tensor, Tensor], Tensor]  # [N, 4] and [M, 4] to [N, M]

SMALLEST_SIDE = 1e-6  # stands in for the side of an empty box, so that nothing divides by zero
DELTA_SCALE = 5.0  # Networks predict box deltas times this, which makes them about 1 in size.
LARGEST_LOG_SCALE = math.log(64)  # an untrained regressor must not overflow


def area(boxes: Tensor) -> Tensor:
    width, height = (boxes[..., 2:] - boxes[..., :2]).clamp(min=0).unbind(-1)
    return width * height


def intersection(boxes: Tensor, others: Tensor) -> Tensor:
    """The area that each pair shares: [..., N, 4] and [..., M, 4] to [..., N, M]."""
    return _shared_area(boxes.unsqueeze(-2), others.unsqueeze(-3))


def _shared_area(boxes: Tensor, others: Tensor) -> Tensor:
    """One axis at a time, which is several times faster than a last axis of length 2."""
    a, b = boxes.movedim(-1, 0).contiguous(), others.movedim(-1, 0).contiguous()
    width, height = (a[i + 2].minimum(b[i + 2]) - a[i].maximum(b[i]) for i in (0, 1))
    return width.clamp(min=0) * height.clamp(min=0)


def iou(boxes: Tensor, others: Tensor) -> Tensor:
    """Intersection over union of each pair, [..., N, M]; 0 for an empty box."""
    return paired_iou(boxes.unsqueeze(-2), others.unsqueeze(-3))


def paired_iou(boxes: Tensor, others: Tensor) -> Tensor:
    """Of each box with its own partner."""
    shared = _shared_area(boxes, others)
    return shared / (area(boxes) + area(others) - shared).clamp(min=SMALLEST_SIDE**2)


def paired_giou(boxes: Tensor, others: Tensor) -> Tensor:
    """Generalised IoU of each box with its own partner. It goes on falling as they part, to -1."""
    shared = _shared_area(boxes, others)
    union = area(boxes) + area(others) - shared + SMALLEST_SIDE**2
    low, high = boxes[..., :2].minimum(others[..., :2]), boxes[..., 2:].maximum(others[..., 2:])
    hull = area(torch.cat([low, high], -1)).maximum(union)
    return shared / union + union / hull - 1


def covered_fraction(candidates: Tensor, others: Tensor) -> Tensor:
    """Intersection over the candidate's own area, [..., N, M]: 1 for a box inside another."""
    own_area = area(candidates).unsqueeze(-1)
    return intersection(candidates, others) / own_area.clamp(min=SMALLEST_SIDE**2)


def encode(boxes: Tensor, targets: Tensor) -> Tensor:
    """The deltas [..., 4] from boxes to targets: centre shift in box sides, then log scale."""
    centre, size = _centre_and_size(boxes)
    target_centre, target_size = _centre_and_size(targets)
    return torch.cat([(target_centre - centre) / size, (target_size / size).log()], dim=-1)


def decode(boxes: Tensor, deltas: Tensor) -> Tensor:
    """The inverse of `encode`, with the scale bounded and the result clipped to the image."""
    centre, size = _centre_and_size(boxes)
    deltas = deltas.to(boxes.dtype)  # half precision is too coarse for corners
    centre = centre + deltas[..., :2] * size
    half = size / 2 * deltas[..., 2:].clamp(-LARGEST_LOG_SCALE, LARGEST_LOG_SCALE).exp()
    return torch.cat([centre - half, centre + half], dim=-1).clamp(0, 1)


def _centre_and_size(boxes: Tensor) -> tuple[Tensor, Tensor]:
    low, high = boxes[..., :2], boxes[..., 2:]
    return (low + high) / 2, (high - low).clamp(min=SMALLEST_SIDE)


def seen_through(boxes: Tensor, windows: Tensor) -> Tensor:
    """The boxes as fractions of the windows, not clipped. A window with xmin > xmax mirrors."""
    origin, sides = windows[..., :2], windows[..., 2:] - windows[..., :2]
    one, other = (boxes[..., :2] - origin) / sides, (boxes[..., 2:] - origin) / sides
    return torch.cat([one.minimum(other), one.maximum(other)], dim=-1)


def take(values: Tensor, rows: Tensor) -> Tensor:
    """Each image's own rows: [B, N, C] and [B, K] to [B, K, C]."""
    return values.gather(1, rows[..., None].expand(-1, -1, values.shape[2]))


def roi_align(maps: Tensor, boxes: Tensor, size: Sequence[int]) -> Tensor:
    """RoI-align with one sample a cell: [B, C, H, W] and [B, R, 4] to [B, C, R, *size].

    It crops images as well as feature maps. What lies beyond the edge is 0.
    """
    down, across = ((torch.arange(n, device=boxes.device) + 0.5) / n for n in size)
    xmin, ymin, xmax, ymax = (2 * boxes[..., None, None] - 1).unbind(2)  # each [B, R, 1, 1]
    x, y = xmin + (xmax - xmin) * across, ymin + (ymax - ymin) * down[:, None]
    grid = torch.stack(torch.broadcast_tensors(x, y), dim=-1).flatten(1, 2)
    return F.grid_sample(maps, grid, align_corners=False).unflatten(2, (-1, size[0]))


def greedy_nms(boxes: Tensor, order: Tensor, threshold: float, overlap: Overlap = iou) -> Tensor:
    """NMS in any order, by any overlap: drops a box if `overlap(box, kept box) > threshold`.

    Returns the kept indices into `boxes` [N, 4], in that order. `order` may leave boxes out.
    """
    ordered = boxes[order]
    # One transfer, since a Python loop over device tensors would wait at every box.
    drops = (overlap(ordered, ordered) > threshold).T.cpu().numpy()  # [kept, candidate]
    keep = np.ones(len(order), bool)
    for place in range(len(order)):
        if keep[place]:
            keep[place + 1 :] &= ~drops[place, place + 1 :]
    return order[torch.from_numpy(keep).to(order.device)]


def delta_loss(deltas: Tensor, targets: Tensor) -> Tensor:
    return F.smooth_l1_loss(deltas, targets, reduction="none", beta=0.2).mean(-1)
