"""Colour operations on float images [B,C,H,W]. Each parameter is a CPU tensor [B].

The first three bands are red, green and blue. Any other band is treated as a grey image.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .rng import send

LUMA = (0.299, 0.587, 0.114)
BINS = 256
TILES = 8


def per_image(values: Tensor, images: Tensor) -> Tensor:
    return send(values, images).view(-1, 1, 1, 1)


def luma(images: Tensor) -> Tensor:
    red, green, blue = images[:, :3].split(1, dim=1)
    return (red * LUMA[0]).add_(green, alpha=LUMA[1]).add_(blue, alpha=LUMA[2])


def own_range(images: Tensor) -> tuple[Tensor, Tensor]:
    """Each band's lowest value and span, [B,C,1,1]. The colour bands share theirs."""
    low, high = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
    if images.shape[1] >= 3:
        low[:, :3] = low[:, :3].amin(1, keepdim=True)
        high[:, :3] = high[:, :3].amax(1, keepdim=True)
    return low, (high - low).clamp_(min=1e-20)


def jitter(
    images: Tensor, brightness: Tensor, contrast: Tensor, saturation: Tensor, hue: Tensor
) -> Tensor:
    """Three factors and a hue shift in turns, folded into one matrix and offset an image."""
    gain = per_image(brightness * contrast, images)
    offset = per_image(brightness * (1 - contrast), images) * images.mean((2, 3), keepdim=True)
    if images.shape[1] < 3:
        return torch.addcmul(offset, images, gain)
    matrix = gain * send(_colour_matrix(saturation, hue), images)[..., None]  # [B,3,3,1]
    colours = (images[:, :1] * matrix[:, :, :1]).add_(luma(offset))
    colours.addcmul_(images[:, 1:2], matrix[:, :, 1:2]).addcmul_(images[:, 2:3], matrix[:, :, 2:])
    return _with_rest(colours, torch.addcmul(offset[:, 3:], images[:, 3:], gain))


def _colour_matrix(saturation: Tensor, hue: Tensor) -> Tensor:
    """[B,3,3]: keeps luma, scales the rest, and turns it about the grey axis."""
    grey = torch.tensor([LUMA] * 3)
    cross = torch.tensor([[0, -1, 1], [1, 0, -1], [-1, 1, 0]]) / math.sqrt(3)
    angle = 2 * math.pi * hue.view(-1, 1, 1)
    chroma = angle.cos() * (torch.eye(3) - grey) + angle.sin() * (cross - grey @ cross)
    return grey + saturation.view(-1, 1, 1) * chroma


def shift_hsv(images: Tensor, hue: Tensor, saturation: Tensor, value: Tensor) -> Tensor:
    """Adds to hue (in turns), saturation and value, for images in 0-1. Grey stays grey."""
    if images.shape[1] < 3:
        return (images + per_image(value, images)).clamp_(0, 1)
    red, green, blue = images[:, :3].split(1, dim=1)
    top = torch.maximum(red, green).clamp_(min=blue)
    chroma = top - torch.minimum(red, green).clamp_(max=blue)
    # Hue in sixths of a turn from red, -3 to 3, without the usual three branches.
    sixths = (green + blue).sub_(red).sub_(top).div_(chroma + 1e-12).add_(2).copysign_(green - blue)
    purity = (chroma / (top + 1e-12)).add_(per_image(saturation, images)).clamp_(0, 1)
    top.add_(per_image(value, images)).clamp_(0, 1)
    chroma.sign_().mul_(purity).mul_(top)
    # A band falls from `top` as the hue moves from one to two sixths away from its own.
    start = send(hue[:, None] - torch.arange(3) / 3, images)[..., None, None]
    turns = torch.add(start, sixths, alpha=1 / 6)
    fall = turns.sub_(turns.round()).abs_().sub_(1 / 6).clamp_(0, 1 / 6)
    return _with_rest(fall.mul_(chroma.mul_(-6)).add_(top), images[:, 3:])


def clahe(images: Tensor, clip: Tensor) -> Tensor:
    """Contrast-limited adaptive histogram equalisation of luma, for images in 0-1."""
    if images.shape[1] < 3:
        return (images + _equalising_change(images, clip)).clamp_(0, 1)
    change = _equalising_change(_with_rest(luma(images), images[:, 3:]), clip)
    return _with_rest(images[:, :3] + change[:, :1], images[:, 3:] + change[:, 1:]).clamp_(0, 1)


def _equalising_change(planes: Tensor, clip: Tensor) -> Tensor:
    """What CLAHE adds to each pixel. Adding it keeps the detail that is finer than a bin."""
    batch, bands, height, width = planes.shape
    tiles = min(TILES, height, width)
    y, x = ((torch.arange(n, device=planes.device) + 0.5) * tiles / n for n in (height, width))
    bins = (planes * (BINS - 1)).round_().nan_to_num_().clamp_(0, BINS - 1)

    cells = bins.long().add_((y.long()[:, None] * tiles + x.long()) * BINS).flatten(2)
    counts = planes.new_zeros(batch, bands, tiles * tiles, BINS)
    counts.flatten(2).scatter_add_(2, cells, planes.new_ones(1).expand_as(cells))
    fractions = counts.div_(counts.sum(3, keepdim=True)).clamp_(max=per_image(clip / BINS, planes))
    fractions += (1 - fractions.sum(3, keepdim=True)) / BINS  # what was clipped is spread evenly
    tables = fractions.cumsum(3) - torch.linspace(0, 1, BINS, device=planes.device)

    # With the bins' tile maps stacked in a column, one bilinear look-up blends four tiles' tables.
    column = tables.mT.reshape(batch * bands, 1, BINS * tiles, tiles)
    y, x = (position.clamp(0.5, tiles - 0.5) / tiles for position in (y, x))
    down = bins.add_(y[:, None]).mul_(2 / BINS).sub_(1).flatten(0, 1)
    grid = torch.stack([(2 * x - 1).expand_as(down), down], dim=1).permute(0, 2, 3, 1)
    return F.grid_sample(column, grid, align_corners=False).view_as(planes)


def _with_rest(colours: Tensor, rest: Tensor) -> Tensor:
    return torch.cat([colours, rest], dim=1) if rest.shape[1] else colours
