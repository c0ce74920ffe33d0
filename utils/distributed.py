"""Where the work runs: the device, the precision, and the other ranks under torchrun."""

import atexit
import gc
import os
import socket
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, Self, cast

import numpy as np
import torch
import torch.distributed as dist

# This must be imported before the process group exists, or its default arguments keep the group
# alive. The group's threads could then abort the process while Python exits.
import torch.distributed.nn
from torch import Tensor, nn
from tqdm import tqdm

from .devices import DeviceName, find_device, half_precision
from .errors import UserError, require
from .options import Options, option

# A hung rank holds every GPU, so ranks give up soon, unless they wait for work such as decoding.
TIMEOUT, LONG_TIMEOUT = timedelta(minutes=10), timedelta(hours=12)
# The process's gloo groups: "host" for short waits; "all" ranks and this "machine" for long ones.
_groups: dict[str, Any] = {}


@dataclass(frozen=True)
class DeviceOptions(Options):
    device: DeviceName | None = option(None, "default: cuda where there is one, otherwise cpu")
    amp: bool | None = option(
        None, "mixed precision (default: on for cuda and CPUs with bf16, but not for a float32 run)"
    )
    compile: bool = option(False, "train through torch.compile, which only long runs repay")
    cuda_graphs: bool = option(False, "on a GPU, record the training passes once and replay them")
    checkpoint_activations: bool = option(
        False, "train in less memory, by running each layer group again for its gradients"
    )


@dataclass(frozen=True)
class Runtime:
    """Every method also works in a single process, so callers never ask how many there are."""

    device: torch.device
    amp: torch.dtype | None = None
    rank: int = 0
    local_rank: int = 0
    world_size: int = 1
    compile: bool = False
    recompute: bool = False
    cuda_graphs: bool = False
    verbose: bool = True
    amp_is_typed: bool = False
    groups: dict[str, dist.ProcessGroup] = field(default_factory=dict, compare=False)  # if joined

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def place(self) -> tuple[int, int]:
        """This rank's number among its machine's ranks, and how many those are."""
        group = self.groups.get("machine")
        return (group.rank(), group.size()) if group else (0, 1)

    def alone(self) -> Self:
        """The same device, for work that the other ranks take no part in."""
        return replace(self, rank=0, local_rank=0, world_size=1, groups={})

    def for_run(self, config: dict[str, Any]) -> Self:
        """A run that was trained in float32 stays in it, unless --amp is typed."""
        is_mixed = config.get("amp", self.device.type == "cuda")  # Older runs do not say.
        return self if is_mixed or self.amp_is_typed else replace(self, amp=None)

    def describe(self) -> str:
        kind = self.device.type
        name = torch.cuda.get_device_name(self.device) if kind == "cuda" else kind.upper()
        return (
            f"{self.world_size} x {name} in {str(self.amp or torch.float32).removeprefix('torch.')}"
        )

    def log(self, text: str) -> None:
        if self.is_main and self.verbose:
            print(text, flush=True)

    def warn(self, text: str) -> None:
        """A note in a command's output, or a Python warning where nothing is printed."""
        if self.verbose:
            self.log(f"note: {text}")
        else:
            warnings.warn(text, stacklevel=2)

    def bar(self, label: str, total: int, done: int = 0) -> tqdm:
        """A progress bar with time left. In a log file it shows up only for long waits."""
        timing = {"delay": 0.5} if os.isatty(2) else {"delay": 30, "mininterval": 30}
        hidden = not (self.is_main and self.verbose)
        return tqdm(desc=label, total=total, initial=done, leave=False, disable=hidden, **timing)

    def track[Result](self, label: str, items: Sequence[Result]) -> Iterable[Result]:
        """The items, with a progress bar if there are several."""
        if len(items) < 2:
            yield from items
            return
        with self.bar(label, len(items)) as bar:
            for item in items:
                yield item
                bar.update()

    def autocast(self) -> AbstractContextManager:
        return torch.autocast(self.device.type, self.amp, enabled=self.amp is not None)

    def seed(self, seed: int) -> None:
        """As torch.manual_seed, which is too slow to call at every step."""
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        elif self.device.type == "mps":
            torch.mps.manual_seed(seed)

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Seed the generators, and afterwards put them back as they were."""
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            self.seed(seed)
            yield

    def send(self, array: np.ndarray) -> Tensor:
        """Copy to the device without waiting for the work queued on it."""
        tensor = torch.from_numpy(array)
        if self.device.type != "cuda":
            return tensor.to(self.device)
        return tensor.pin_memory().to(self.device, non_blocking=True)

    def wrap(self, model: nn.Module) -> nn.Module:
        """DDP synchronises only what is trainable when it wraps, so wrap again at each stage."""
        if self.compile:
            model = cast(nn.Module, torch.compile(model))
        if not self.groups:
            return model
        ids = [self.device] if self.device.type == "cuda" else None
        wrapped = nn.parallel.DistributedDataParallel(model, ids, gradient_as_bucket_view=True)
        # Training does not read BatchNorm's statistics, so they are sent only after each epoch.
        wrapped.broadcast_buffers = False
        return wrapped

    def sync_gradients(self, model: nn.Module, now: bool) -> AbstractContextManager:
        """While gradients accumulate, ranks exchange them only after the last batch."""
        wrapped = model if isinstance(model, nn.parallel.DistributedDataParallel) else None
        return wrapped.no_sync() if wrapped and not now else nullcontext()

    def broadcast_buffers(self, model: nn.Module) -> None:
        """Give every rank the main rank's BatchNorm statistics, which are the ones saved."""
        if self.groups:
            for buffer in model.buffers():
                dist.broadcast(buffer, 0)

    def gather[Result](self, value: Result) -> list[Result]:
        """Every rank's value, on every rank."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, self.groups["host"])
        return values

    def broadcast(self, value: Any, source: int = 0) -> Any:
        box = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(box, source, self.groups["host"])
        return box[0]

    def any(self, condition: bool) -> bool:
        """Whether it holds on some rank. The all-reduce is on the CPU, so no GPU is synced."""
        count = torch.tensor(int(condition))
        if self.world_size > 1:
            dist.all_reduce(count, group=self.groups["host"])
        return bool(count)

    def barrier(self) -> None:
        """Wait for every rank, even for hours."""
        if self.groups:
            dist.all_reduce(torch.zeros(1), group=self.groups["all"])

    def main_process_first[Result](self, work: Callable[[], Result]) -> Result:
        """The first rank of each machine does the work and fills a cache, before the others."""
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

    # A machine's ranks share long work by the next three methods. Machines may then be hours
    # apart, so all ranks meet at a `barrier` afterwards.

    def share(self, label: str, count: int, step: int) -> Iterator[range]:
        """This rank's turns of `count` rows, `step` at a time, with a bar for the machine."""
        index, ranks = self.place
        with self.bar(label, count) as bar:
            for start in range(index * step, count, ranks * step):
                yield range(count)[start : start + step]
                bar.update(min(ranks * step, count - start))

    def gather_here[Result](self, value: Result) -> list[Result]:
        """The value of each of this machine's ranks."""
        values = [value] * self.place[1]
        if len(values) > 1:
            dist.all_gather_object(values, value, self.groups["machine"])
        return values

    def once_here[Result](self, work: Callable[[], Result]) -> Result:
        """The machine's first rank does the work, and its other ranks get the result."""
        return cast(Result, self.gather_here(None if self.place[0] else work())[0])


def local_runtime(options: DeviceOptions, local_rank: int = 0, ranks: int = 1) -> Runtime:
    """The device and the precision of one of a machine's `ranks`."""
    device, is_typed = find_device(options.device, local_rank, ranks), options.amp is not None
    half, is_faster = half_precision(device)
    amp = half if (options.amp if is_typed else is_faster) else None
    runtime = Runtime(device, amp, local_rank=local_rank, amp_is_typed=is_typed)
    compile, recompute = options.compile, options.checkpoint_activations
    graphs = device.type == "cuda" and options.cuda_graphs
    require(
        not (graphs and (compile or recompute)),
        "--cuda-graphs does not go with --compile or --checkpoint-activations",
    )
    return replace(runtime, compile=compile, recompute=recompute, cuda_graphs=graphs)


def _join(device: torch.device) -> None:
    """A process group that an earlier call or the user's script has started is used as it is."""
    if not dist.is_initialized():
        _groups.clear()
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=TIMEOUT)
    if not _groups:
        _groups["host"] = dist.new_group(timeout=TIMEOUT, backend="gloo")
        _groups["all"] = dist.new_group(timeout=LONG_TIMEOUT, backend="gloo")
        machines = [(socket.gethostname(), os.environ.get("GROUP_RANK"))] * dist.get_world_size()
        dist.all_gather_object(machines, machines[0], _groups["host"])
        ranks = [[r for r, m in enumerate(machines) if m == one] for one in dict.fromkeys(machines)]
        _groups["machine"], _ = dist.new_subgroups_by_enumeration(ranks, LONG_TIMEOUT, "gloo")


def _leave() -> None:
    _groups.clear()
    gc.collect()  # DDP wrappers hold the group too.
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def open_runtime(options: DeviceOptions, until_exit: bool = False) -> Iterator[Runtime]:
    """Under torchrun, joins the process group. One rank then runs the same code as many do.

    Ranks cannot safely join a second time, so a caller that may come again stays `until_exit`.
    """
    rank, local_rank = (int(os.environ.get(name, 0)) for name in ("RANK", "LOCAL_RANK"))
    world_size, ranks = (int(os.environ.get(n, 1)) for n in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
    runtime = replace(local_runtime(options, local_rank, ranks), rank=rank, world_size=world_size)
    if runtime.device.type == "cuda":
        torch.cuda.set_device(runtime.device)
        torch.backends.cudnn.benchmark = True
    if world_size == 1 and (not dist.is_torchelastic_launched() or runtime.device.type == "mps"):
        yield runtime
        return
    _join(runtime.device)
    atexit.unregister(_leave)
    yield (runtime := replace(runtime, groups=_groups))
    # This is skipped after an error, when the other ranks may never arrive.
    runtime.barrier()
    if until_exit:
        atexit.register(_leave)
    else:
        _leave()
