"""Cutout (DeVries and Taylor 2017, arXiv:1708.04552), with several holes an image."""

import torch
from torch import Tensor

from .rng import send


def cut_holes(images: Tensor, holes: int, side: int) -> Tensor:
    """In place: black squares, centred anywhere and clipped at the border."""
    sides = torch.full((len(images), holes), side)
    rows, columns = (send(draw_spans(sides, n), images) for n in images.shape[2:])
    return images.mul_((rows.mT @ columns).eq_(0)[:, None])


def draw_spans(lengths: Tensor, side: int) -> Tensor:
    """[*lengths.shape, side]: ones on a span of each length, centred anywhere along the side."""
    starts = torch.randint(side, lengths.shape) - lengths // 2
    positions = torch.arange(side) - starts[..., None]
    return ((positions >= 0) & (positions < lengths[..., None])).float()
