"""Flips, turns, zoom, affine maps, distortions and the resize, as one resampling.

A map [2,3] runs from the output to the source, in coordinates (x, y) that span -1 to 1 on both.
"""

import math
from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor

from ...utils.options import Size
from .distortions import draw_distortions
from .presets import Augmentation
from .rng import chance, put, send, sometimes, take, uniform, within


def resample(images: Tensor, size: Size) -> Tensor:
    height, width = images.shape[2:]
    if (height, width) == tuple(size):
        return images
    shrinks = bool(height > size[0] or width > size[1])
    return F.interpolate(images, size, mode="bilinear", antialias=shrinks)


def warp(images: Tensor, size: Size, a: Augmentation) -> Tensor:
    """A separately drawn view of each image."""
    leaves_image = a.rotate or a.shift or a.distort or set(a.scale) != {1}
    if not (leaves_image or a.flip or a.vflip or a.quarter_turns or a.zoom > 1):
        return resample(images, size)
    # Zeros would darken the rim of an enlarged view that never left the image.
    fill = "border" if not leaves_image else "reflection" if a.reflect else "zeros"

    maps, details = draw_maps(len(images), size, a)
    sizes = details.minimum(torch.tensor(images.shape[2:])).tolist()
    groups = defaultdict(list)
    for row, detail in enumerate(sizes):
        groups[tuple(detail)].append(row)

    def distorted(grid: Tensor) -> Tensor:
        moves = send(draw_distortions(len(grid), a.distort_strength), images)
        return F.interpolate(moves, size, mode="bilinear", align_corners=True).add_(grid)

    def views(rows: Tensor, detail: Size) -> Tensor:
        sometimes(grid := _affine_grid(send(maps[rows], images), size), a.distort, distorted)
        # Point sampling aliases, so detail that the view cannot show is filtered out first.
        sources = resample(take(images, rows), detail)
        return F.grid_sample(sources, grid.permute(0, 2, 3, 1), "bilinear", fill, False)

    if len(groups) == 1:
        return views(torch.arange(len(images)), *groups)
    out = images.new_empty(*images.shape[:2], *size)
    for detail, members in groups.items():
        put(out, rows := torch.tensor(members), views(rows, detail))
    return out


def draw_maps(count: int, size: Size, a: Augmentation) -> tuple[Tensor, Tensor]:
    """Maps [B,2,3], and the source size [B,2] that holds all the detail each view can show."""
    angle, scale = within(math.radians(a.rotate), count), uniform(*a.scale, count)
    cos, sin, aspect = angle.cos() / scale, angle.sin() / scale, size[1] / size[0]
    linear = torch.stack([cos, sin / aspect, -sin * aspect, cos], dim=1).view(count, 2, 2)
    offset = (linear * within(2 * a.shift, count, 1, 2)).sum(2, keepdim=True)
    zoom = uniform(1, a.zoom, count, 1, 1)
    maps = torch.cat([linear, offset + (zoom - 1) * within(1, count, 2, 1)], dim=2) / zoom

    # A quarter turn swaps the axes and negates one; a half turn negates both.
    turns = torch.randint(4 if a.quarter_turns else 1, (count,))
    swapped = turns % 2 == 1
    maps = torch.where(swapped.view(-1, 1, 1), maps.flip(1), maps)
    flip_x = chance(a.flip, count) ^ (turns >= 2) ^ swapped
    flip_y = chance(a.vflip, count) ^ (turns >= 2)
    maps *= 1 - 2 * torch.stack([flip_x, flip_y], dim=1)[..., None]

    # Magnifications are rounded up to half octaves, so that few sizes occur in a batch.
    magnification = 2 ** ((scale * zoom.flatten()).log2().mul(2).ceil() / 2)
    sides = torch.where(swapped[:, None], torch.tensor(size[::-1]), torch.tensor(size))
    return maps, (sides * magnification[:, None]).ceil().long()


def _affine_grid(maps: Tensor, size: Size) -> Tensor:
    """[B,2,H,W], in one pass. `F.affine_grid` is slower, and coarse under TF32."""
    y, x = (torch.linspace(1 / n - 1, 1 - 1 / n, n, device=maps.device) for n in size)
    along_x, along_y, offset = maps[..., None, None].unbind(2)
    return along_x * x + torch.addcmul(offset, along_y, y[:, None])
