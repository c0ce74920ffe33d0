"""Finds how many images of a batch fit in a GPU's memory at once, by trying."""

import gc
import math

import numpy as np
import torch

from ..data.loader import Loader
from ..utils.errors import require
from ..utils.training.stage import Stage
from .network import Network

TRIED_ON = ("cuda",)  # Other devices swap, or end the process, and raise nothing.
FEWEST_IMAGES = 2  # which BatchNorm needs
SPARE_FRACTION = 0.08  # of free memory, for fragmentation, NCCL's buffers and the augmentation
# torch's words, and those of cuBLAS and cuDNN when they get no workspace.
OUT_OF_MEMORY = ("out of memory", "ALLOC_FAILED", "unable to find an engine")


def fit_to_memory(model: Network, stage: Stage, loader: Loader, earlier: int = 0) -> int:
    """The images in one forward pass, the same on every rank, or 0 if whole batches fit.

    A resumed stage keeps its `earlier` size, unless that no longer fits.
    """
    runtime = loader.runtime
    if runtime.device.type not in TRIED_ON:
        return earlier
    gc.collect()  # An earlier stage's DDP wrapper is in a cycle, and may still hold its memory.
    torch.cuda.empty_cache()
    size = earlier or loader.batch_size
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    while size and not _fits(model, stage, loader, size):
        size = math.ceil(size / 2) if size > FEWEST_IMAGES else 0
    for buffer, saved in buffers:
        buffer.copy_(saved)
    size = min(runtime.gather(size))
    require(
        size,
        f"not even {min(FEWEST_IMAGES, loader.batch_size)} image(s) at a time fit in the GPU's "
        "free memory: pass --checkpoint-activations, a smaller --image-size or a smaller --arch",
    )
    if size == loader.batch_size:
        return 0
    runtime.log(
        f"note: to fit in memory, each batch of {loader.batch_size} runs in parts of up to {size}"
    )
    return size


def _fits(model: Network, stage: Stage, loader: Loader, size: int) -> bool:
    try:
        _try_pass(model, stage, loader, size)
    except RuntimeError as error:
        if not any(sign in str(error) for sign in OUT_OF_MEMORY):
            raise
        fits = False
    else:
        fits = True
    # The exception held the failed pass's tensors, so they can be freed only now.
    model.zero_grad()
    torch.cuda.empty_cache()
    return fits


def _try_pass(model: Network, stage: Stage, loader: Loader, size: int) -> None:
    runtime = loader.runtime
    batch = loader.batch(np.resize(stage.rows, loader.batch_size), stage.augmented)
    held = torch.empty(
        _needed_later(model, stage, loader), dtype=torch.uint8, device=runtime.device
    )
    part = batch.part(0, size)
    with runtime.autocast():
        outputs = model.train()(part.inputs, *part.context, start=loader.start)
    stage.criterion(outputs.float(), part.targets)["loss"].sum().backward()
    del held


def _needed_later(model: Network, stage: Stage, loader: Loader) -> int:
    """The bytes that training will hold beside one pass."""
    weights = sum(p.nbytes for p in model.parameters())
    trained = sum(p.nbytes for p in model.parameters() if p.requires_grad)
    # Two moments, the earlier passes' gradients and DDP's buckets; and the averaged weights.
    needed = 4 * trained + (weights if stage.optim.ema else 0)
    if (device := loader.runtime.device).type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = torch.cuda.get_per_process_memory_fraction(device) * total
        needed += int(SPARE_FRACTION * min(free, allowed))
    return needed
