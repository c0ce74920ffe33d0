"""The one inference loop, which validation, `predict` and `detect` share."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..data.loader import Loader

# On a CPU, more would take memory and gain no speed.
BATCH_SIZES = {"cpu": 16, "cuda": 64, "mps": 32}


@torch.no_grad()
def infer(model: Callable[..., Tensor], loader: Loader, rows: np.ndarray, views: int = 1) -> Tensor:
    """The outputs for `rows`, in order and on every rank, averaged over `views` of each image.

    The model must be in eval mode. Ranks take whole batches in turn, so nothing is padded, and
    the number of ranks does not change the result.
    """
    runtime = loader.runtime
    batches = np.split(rows, range(loader.batch_size, len(rows), loader.batch_size))
    shard, outputs = range(runtime.rank, len(batches), runtime.world_size), torch.empty(0)
    indices = loader.read_ahead(runtime.track("predicting", shard), batches.__getitem__)
    for turn, index in enumerate(indices):
        context, seen = loader.context(batches[index]), []
        for inputs in loader.views(batches[index], views, seed=index):
            with runtime.autocast():
                seen.append(model(inputs, *context, start=loader.start).float())
        if turn == 0:  # Keeping a small tensor from every batch would fragment a CPU's heap.
            outputs = seen[0].new_zeros(len(shard), *seen[0].shape)
        outputs[turn, : len(seen[0])] = torch.stack(seen).mean(0)
    shards = runtime.gather(outputs.cpu())
    if len(shards) == 1:
        return shards[0].flatten(0, 1)[: len(rows)]
    turns = (divmod(index, runtime.world_size) for index in range(len(batches)))
    return torch.cat([shards[rank][turn] for turn, rank in turns])[: len(rows)]
