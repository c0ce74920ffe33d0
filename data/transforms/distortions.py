"""Smooth distortions, each drawn on the CPU as a lattice of moves [B,2,NODES,NODES].

A move is (x, y) in coordinates that span -1 to 1, so a distortion suits any image size.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .rng import uniform, within

NODES = 16  # 15 cells, which divide into the grid's 5 steps and into the piecewise map's 3


def draw_distortions(count: int, strength: float) -> Tensor:
    """One of the three kinds for each image."""
    kinds = (optical, stretched_grid, piecewise_affine)
    return torch.cat([kinds[kind](1) for kind in torch.randint(3, (count,)).tolist()]) * strength


def optical(count: int) -> Tensor:
    """Barrel or pincushion: a lens with k1 = k2 up to 0.05, and a focal length of one side."""
    points = _lattice(torch.linspace(-1, 1, NODES).expand(1, 2, -1))
    squared_radius = (points / 2).square().sum(1, keepdim=True)
    return points * (squared_radius + squared_radius**2) * within(0.05, count, 1, 1, 1)


def stretched_grid(count: int) -> Tensor:
    """Each side is cut into 5 steps, stretched by up to 30%, and fitted back into the image."""
    steps = (1 + within(0.3, count, 2, 5)).repeat_interleave(3, dim=2)
    ends = F.pad(steps.cumsum(2), (1, 0))
    return _lattice(2 * (ends / ends[..., -1:] - torch.linspace(0, 1, NODES)))


def piecewise_affine(count: int) -> Tensor:
    """4x4 points move with a deviation of 3-5% of a side; the triangles between them follow."""
    moves = torch.randn(count, 2, 1, 1, 16) * 2 * uniform(0.03, 0.05, count, 1, 1, 1, 1)
    offsets = torch.linspace(0, 3, NODES)[:, None] - torch.arange(4)  # [node, point]
    x, y = offsets[None, :, None, :], offsets[:, None, :, None]
    weights = 1 - torch.maximum(x.abs(), y.abs()).maximum((x - y).abs())  # barycentric
    return (moves * weights.clamp(min=0).flatten(2)).sum(4)


def _lattice(axes: Tensor) -> Tensor:
    """[B,2,NODES] values along x and along y, spread over the plane."""
    return torch.stack(torch.broadcast_tensors(axes[:, 0, None, :], axes[:, 1, :, None]), dim=1)
