"""Activation checkpointing: a layer group keeps only its input, and runs again for backward."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def recomputed(group: nn.Module, x: Tensor) -> Tensor:
    def run(x: Tensor) -> Tensor:
        return group(x.clone())  # The group may start with an in-place layer.

    if torch.compiler.is_compiling():  # The compiler does not repeat side effects.
        return checkpoint(run, x, use_reentrant=False)
    return checkpoint(
        run, x, use_reentrant=False, context_fn=lambda: (nullcontext(), _statistics_held(group))
    )


@contextmanager
def _statistics_held(group: nn.Module) -> Iterator[None]:
    """The second pass must not move BatchNorm's statistics again."""
    norms = [m for m in group.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]
    saved = [(norm.momentum, norm.num_batches_tracked) for norm in norms]
    for norm in norms:
        norm.momentum, norm.num_batches_tracked = 0.0, None
    try:
        yield
    finally:
        for norm, values in zip(norms, saved, strict=True):
            norm.momentum, norm.num_batches_tracked = values
