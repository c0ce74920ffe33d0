"""Where the work runs: the device, the precision, and the other ranks under torchrun."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, TypeVar, cast

import numpy as np
import torch
import torch.distributed as dist

# Imported later, as optimisers do, this module would hold the process group in its default
# arguments. The group's threads would then live on into Python's exit, and at times abort it.
import torch.distributed.nn
from torch import Tensor, nn
from tqdm import tqdm

from .errors import UserError, require
from .memory import keep_freed_memory
from .options import Options, option

Result = TypeVar("Result")
# Ranks wait this long while one of them decodes a large data set.
TIMEOUT = timedelta(hours=12)


@dataclass(frozen=True)
class DeviceOptions(Options):
    device: Literal["cpu", "cuda"] | None = option(None, "default: cuda where there is one")
    amp: bool | None = option(None, "mixed precision (default: on for GPUs, off for CPUs)")
    compile: bool = option(False, "train through torch.compile, which only long runs repay")


@dataclass(frozen=True)
class Runtime:
    """Every method also works in a single process, so callers never ask how many there are."""

    device: torch.device
    amp: torch.dtype | None = None
    rank: int = 0
    local_rank: int = 0
    world_size: int = 1
    compile: bool = False

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def describe(self) -> str:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU"
        return (
            f"{self.world_size} x {name} in {str(self.amp or torch.float32).removeprefix('torch.')}"
        )

    def log(self, text: str) -> None:
        if self.is_main:
            print(text, flush=True)

    def bar(self, label: str, total: int, done: int = 0) -> tqdm:
        """A progress bar with time left. In a log file it shows up only for long waits."""
        timing = {"delay": 0.5} if os.isatty(2) else {"delay": 30, "mininterval": 30}
        return tqdm(
            desc=label, total=total, initial=done, leave=False, disable=not self.is_main, **timing
        )

    def autocast(self) -> AbstractContextManager:
        return torch.autocast(self.device.type, self.amp, enabled=self.amp is not None)

    def seed(self, seed: int) -> None:
        """As torch.manual_seed, which is too slow to call at every step."""
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def send(self, array: np.ndarray) -> Tensor:
        """Copy to the device without waiting for the work queued on it."""
        tensor = torch.from_numpy(array)
        if self.device.type == "cpu":
            return tensor
        return tensor.pin_memory().to(self.device, non_blocking=True)

    def wrap(self, model: nn.Module) -> nn.Module:
        """DDP synchronises only what is trainable when it wraps, so wrap again at each stage."""
        if self.compile:
            model = cast(nn.Module, torch.compile(model))
        if self.world_size == 1:
            return model
        ids = [self.device] if self.device.type == "cuda" else None
        return nn.parallel.DistributedDataParallel(model, ids, gradient_as_bucket_view=True)

    def syncing(self, model: nn.Module, now: bool) -> AbstractContextManager:
        """While gradients accumulate, ranks exchange them only after the last batch."""
        wrapped = model if isinstance(model, nn.parallel.DistributedDataParallel) else None
        return wrapped.no_sync() if wrapped and not now else nullcontext()

    def share_buffers(self, model: nn.Module) -> None:
        """Give every rank the main rank's BatchNorm statistics, which are the ones saved."""
        if self.world_size > 1:
            for buffer in model.buffers():
                dist.broadcast(buffer, 0)

    def gather(self, value: Result) -> list[Result]:
        """Every rank's value, on every rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: Any, source: int = 0) -> Any:
        box = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(box, source)
        return box[0]

    def any(self, condition: bool) -> bool:
        """Whether the condition holds on some rank. Hosts meet here; devices are not waited for."""
        count = torch.tensor(int(condition))
        if self.world_size > 1:
            dist.all_reduce(count)
        return bool(count)

    def barrier(self) -> None:
        self.any(False)

    def main_process_first(self, work: Callable[[], Result]) -> Result:
        """One rank a machine goes first and fills a cache, which the others then find."""
        if self.local_rank != 0:
            self.barrier()
            return work()
        try:
            result = work()
        except UserError:  # The others go on, and meet the same error.
            self.barrier()
            raise
        self.barrier()
        return result


@contextmanager
def open_runtime(options: DeviceOptions) -> Iterator[Runtime]:
    rank, local_rank = (int(os.environ.get(name, 0)) for name in ("RANK", "LOCAL_RANK"))
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    on_gpu = options.device == "cuda" or (options.device is None and torch.cuda.is_available())
    device, half = torch.device("cpu"), torch.bfloat16
    if on_gpu:
        ranks, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1)), torch.cuda.device_count()
        require(
            ranks <= gpus,
            f"{ranks} GPU(s) needed and {gpus} found: lower --nproc_per_node, or pass --device cpu",
        )
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
        if not torch.cuda.is_bf16_supported(including_emulation=False):
            half = torch.float16
    else:
        keep_freed_memory()
    if world_size > 1:
        dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo", timeout=TIMEOUT)
    amp = on_gpu if options.amp is None else options.amp
    runtime = Runtime(device, half if amp else None, rank, local_rank, world_size, options.compile)
    yield runtime
    if world_size > 1:  # Not after an error: the other ranks may never come.
        runtime.barrier()
        gc.collect()  # DDP wrappers hold the group too
        dist.destroy_process_group()
