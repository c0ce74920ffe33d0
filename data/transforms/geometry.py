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
from .rng import chance, put, send, take, uniform, within

CHUNK_BYTES = 2 << 20  # of output for each CPU thread: temporaries then stay in its cache


def resample(images: Tensor, size: Size) -> Tensor:
    height, width = images.shape[2:]
    if (height, width) == tuple(size):
        return images
    shrinks = bool(height > size[0] or width > size[1])
    return F.interpolate(images, size, mode="bilinear", antialias=shrinks)


def warp(images: Tensor, a: Augmentation, out: Tensor) -> None:
    """Fills `out` with a separately drawn view of each image."""
    count, size = len(images), (out.shape[2], out.shape[3])
    leaves_image = a.rotate or a.shift or a.distort or set(a.scale) != {1}
    if not (leaves_image or a.flip or a.vflip or a.quarter_turns or a.zoom > 1):
        out.copy_(resample(images, size))
        return
    # Zeros would darken the rim of an enlarged view that never left the image.
    fill = "border" if not leaves_image else "reflection" if a.reflect else "zeros"

    maps, details = draw_maps(count, size, a)
    sizes = details.minimum(torch.tensor(images.shape[2:])).tolist()
    groups = defaultdict(list)
    for row, distorted in enumerate(chance(a.distort, count).tolist()):
        groups[tuple(sizes[row]), distorted].append(row)

    step = max(1, CHUNK_BYTES // out[0].nbytes) * torch.get_num_threads() if out.is_cpu else count
    for (detail, distorted), members in groups.items():
        for rows in torch.tensor(members).split(step):
            grid = _affine_grid(send(maps[rows], images), size)
            if distorted:
                moves = send(draw_distortions(len(rows), a.distort_strength), images)
                grid += F.interpolate(moves, size, mode="bilinear", align_corners=True)
            # Point sampling aliases, so detail that the view cannot show is filtered out first.
            sources = resample(take(images, rows), detail)
            views = F.grid_sample(sources, grid.permute(0, 2, 3, 1), "bilinear", fill, False)
            put(out, rows, views)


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
