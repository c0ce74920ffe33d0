"""CUDA graphs: a model's forward and backward passes are recorded once, and then replayed.

A fast card runs most kernels sooner than Python can launch them. A replay is one launch.
torch's `make_graphed_callables` cannot record once DDP holds the model, and the gradients that it
hands out are overwritten by the next pass, which breaks accumulation.
"""

import gc
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


class Recording:
    """Both passes for inputs of one shape. They read and write the same memory at each replay."""

    def __init__(self, model: nn.Module, inputs: tuple[Tensor, ...], start: int) -> None:
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        # Stand-ins share the weights' memory, but not DDP's hooks, which belong to another stream.
        leaves = {name: p.detach().requires_grad_() for name, p in trained.items()}
        self.inputs = tuple(x.clone() for x in inputs)
        self.forward, self.backward = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
        gc.collect()  # An older graph that was collected during the recording would end it.
        # NCCL's watchdog and the readers' threads may go on using CUDA meanwhile.
        record = partial(torch.cuda.graph, capture_error_mode="thread_local")
        with record(self.forward):
            output = torch.func.functional_call(model, leaves, self.inputs, {"start": start})
        self.output, self.output_grad = output.detach(), torch.empty_like(output)
        with record(self.backward, self.forward.pool()), torch.autocast("cuda", enabled=False):
            grads = torch.autograd.grad(
                output, list(leaves.values()), self.output_grad, allow_unused=True
            )
        self.weights = [p for p, g in zip(trained.values(), grads, strict=True) if g is not None]
        self.grads = [grad for grad in grads if grad is not None]

    def __call__(self, inputs: tuple[Tensor, ...]) -> Tensor:
        for recorded, given in zip(self.inputs, inputs, strict=True):
            recorded.copy_(given)
        return Replay.apply(self, *self.weights)


class Replay(torch.autograd.Function):
    """It hands out copies, since the next replay overwrites the recording's own tensors."""

    @staticmethod
    def forward(ctx: Any, recording: Recording, *weights: Tensor) -> Tensor:
        ctx.recording = recording
        recording.forward.replay()
        return recording.output.clone()

    @staticmethod
    def backward(ctx: Any, output_grad: Tensor) -> tuple[Tensor | None, ...]:
        ctx.recording.output_grad.copy_(output_grad)
        ctx.recording.backward.replay()
        return None, *torch._foreach_mul(ctx.recording.grads, 1.0)


class Graphed(nn.Module):
    """Runs the model as it is for `warm_up` passes of one shape, and from a recording after that.

    Python's values are fixed in a recording, so the warm-up must outlast any that change.
    """

    def __init__(self, model: nn.Module, warm_up: int) -> None:
        super().__init__()
        self.model, self.warm_up = model, warm_up
        self.shapes: list[torch.Size] = []
        self.passes = 0
        self.recording: Recording | None = None
        self.can_record = False

    def forward(self, *inputs: Tensor, start: int) -> Tensor:
        if (shapes := [x.shape for x in inputs]) != self.shapes:
            self.shapes, self.passes, self.recording, self.can_record = shapes, 0, None, False
        self.passes += 1
        if self.passes == self.warm_up:
            return self._rehearse(inputs, start)
        if self.can_record and self.recording is None:
            self.recording = Recording(self.model, inputs, start)
        return self.recording(inputs) if self.recording else self.model(*inputs, start=start)

    def _rehearse(self, inputs: tuple[Tensor, ...], start: int) -> Tensor:
        """An ordinary pass, which shows whether a recording would do the same and would fit."""
        before, host_rng = torch.cuda.memory_allocated(), torch.get_rng_state()
        with _host_syncs() as syncs:
            output = self.model(*inputs, start=start)
        activations = torch.cuda.memory_allocated() - before
        room = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - before
        # A recording keeps its memory, so validation and the loader must fit beside it.
        fits = 2 * activations < room
        self.can_record = fits and not syncs and torch.equal(host_rng, torch.get_rng_state())
        return output


@contextmanager
def _host_syncs() -> Iterator[list[warnings.WarningMessage]]:
    """Fills with a warning for each time that the host waits for the GPU."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", ".*called a synchronizing CUDA operation")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield caught
        finally:
            torch.cuda.set_sync_debug_mode(mode)
