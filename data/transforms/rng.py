"""Per-image random draws. They are made on the CPU, so that no branch waits for a GPU."""

from collections.abc import Callable

import torch
from torch import Tensor


def uniform(low: float, high: float, *shape: int) -> Tensor:
    return torch.empty(shape).uniform_(low, high)


def within(limit: float, *shape: int) -> Tensor:
    return uniform(-limit, limit, *shape)


def chance(probability: float, count: int) -> Tensor:
    return torch.rand(count) < probability


def send(values: Tensor, images: Tensor) -> Tensor:
    """`values` on the device of `images`, without waiting for it."""
    if images.is_cuda:
        return values.pin_memory().to(images.device, non_blocking=True)
    return values.to(images.device)


def take(images: Tensor, rows: Tensor) -> Tensor:
    return images.index_select(0, send(rows, images))


def put(images: Tensor, rows: Tensor, values: Tensor) -> None:
    if images.is_cpu:  # where `index_copy_` goes an element at a time
        for row, value in zip(rows.tolist(), values, strict=True):
            images[row] = value
    else:
        images.index_copy_(0, send(rows, images), values)


def sometimes(images: Tensor, probability: float, *operations: Callable[[Tensor], Tensor]) -> None:
    """In place: each image, with this probability, goes through one of the operations."""
    if not probability:
        return
    choices = (torch.rand(len(images)) * len(operations) / probability).floor()
    for choice, operation in enumerate(operations):
        rows = (choices == choice).nonzero()[:, 0]
        if len(rows):
            put(images, rows, operation(take(images, rows)))
