"""Rows to batches on the training device.

There are no worker processes. The images are decoded already, so a batch is one copy from a
memory-mapped file. Threads make that copy ahead of a GPU, and decode a set that is not cached.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ..utils.distributed import Runtime
from ..utils.options import Size
from .cache import key_of
from .pixels import Decoder
from .row_cache import KEY, Part, Scattered, cached_rows
from .transforms.pipeline import augment, mix, resize
from .transforms.presets import Augmentation

RESIDENT_FRACTION = 0.2  # of a GPU's free memory, which an array may take
READERS, BATCHES_AHEAD = 2, 4  # Each reader decodes its batch on several threads.


class Batch(NamedTuple):
    inputs: Tensor
    targets: Tensor
    context: tuple[Tensor, ...] = ()  # further inputs of the head
    # Its place in the epoch, which `Epoch` fills in. With --accumulate, a step has several batches.
    positions: slice = slice(None)
    weight: float = 1.0  # turns the sum of its losses into its part of the step's mean
    step: int = 0
    starts_step: bool = True
    ends_step: bool = True

    def part(self, start: int, size: int) -> "Batch":
        """`size` inputs from `start` on. Past the end it repeats the first, with no targets."""

        def inputs(values: Tensor) -> Tensor:
            part = values[start : start + size]
            return part if len(part) == size else torch.cat([part, values[: size - len(part)]])

        targets, first = self.targets[start : start + size], (self.positions.start or 0) + start
        return self._replace(
            inputs=inputs(self.inputs),
            targets=targets,
            context=tuple(map(inputs, self.context)),
            positions=slice(first, first + len(targets)),
            starts_step=self.starts_step and start == 0,
            ends_step=self.ends_step and start + size >= len(self.targets),
        )


@dataclass(frozen=True)
class DeviceArray:
    """An array whose rows are read onto the device. On a GPU it stays there if it is small."""

    array: np.ndarray | Scattered | Decoder
    runtime: Runtime
    _ready: dict[bytes, Future[np.ndarray]] = field(default_factory=dict, compare=False)

    @cached_property
    def _resident(self) -> Tensor | None:
        device = self.runtime.device
        if device.type != "cuda" or isinstance(self.array, Decoder):
            return None
        if self.array.nbytes > RESIDENT_FRACTION * torch.cuda.mem_get_info(device)[0]:
            return None
        *shape, last = self.array.shape  # It is kept as bytes, since CUDA cannot index uint16.
        shape.append(last * self.array.dtype.itemsize)
        resident = torch.empty(shape, dtype=torch.uint8, device=device)
        for start in range(0, len(resident), 256):
            raw = self.array[start : start + 256].view(np.uint8)
            resident[start : start + 256] = torch.tensor(raw)
        return resident

    def read(self, rows: np.ndarray) -> Tensor:
        """Maps are stored [N, H, W, C], and come as channels-last [B, C, H, W]."""
        if self._resident is None:
            ready = self._ready.get(rows.tobytes())
            values = self.runtime.send(ready.result() if ready else self.array[rows])
        else:
            dtype = getattr(torch, self.array.dtype.name)
            values = self._resident[self.runtime.send(rows)].view(dtype)
        return values.permute(0, 3, 1, 2) if values.ndim == 4 else values

    def read_ahead[Item](
        self, items: Iterable[Item], rows_of: Callable[[Item], np.ndarray]
    ) -> Iterator[Item]:
        """The items in turn. While one is in use, `read` has its rows ready."""
        is_quick = self.runtime.device.type == "cpu" and not isinstance(self.array, Decoder)
        if is_quick or self._resident is not None:
            yield from items
            return
        pool = ThreadPoolExecutor(READERS)
        wanted = ((item, rows_of(item)) for item in items)
        reads = ((item, rows, pool.submit(self.array.__getitem__, rows)) for item, rows in wanted)
        try:
            queue = deque(islice(reads, BATCHES_AHEAD))
            while queue:
                item, rows, read = queue.popleft()
                queue.extend(islice(reads, 1))
                self._ready[rows.tobytes()] = read
                yield item
                self._ready.clear()
        finally:
            self._ready.clear()
            pool.shutdown(cancel_futures=True)


@dataclass(frozen=True)
class Features:
    """The output of a model's first `groups` groups, for the sorted `rows`."""

    store: DeviceArray
    rows: np.ndarray
    groups: int

    def stored_rows(self, rows: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.rows, rows)


@dataclass(frozen=True)
class Loader:
    store: DeviceArray
    digest: str  # of what the rows hold
    targets: np.ndarray
    classes: int
    size: Size
    batch_size: int
    augmentation: Augmentation = field(default_factory=Augmentation)
    features: Features | None = None  # stand in for the pixels
    keys: np.ndarray | None = None  # of each row, if its input depends on its own pixels alone

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def runtime(self) -> Runtime:
        return self.store.runtime

    @property
    def start(self) -> int:
        """The layer group that the batches are for."""
        return self.features.groups if self.features else 0

    def stored_rows(self, indices: np.ndarray) -> np.ndarray:
        """The rows of the store that `images` reads. A detector's further views wrap round."""
        return np.where(indices < 0, ~indices, indices) % len(self.store.array)

    def read_ahead[Item](
        self, items: Iterable[Item], indices_of: Callable[[Item], np.ndarray]
    ) -> Iterator[Item]:
        """The items in turn, while threads read the inputs of the next ones."""
        source = self.features or self
        return source.store.read_ahead(items, lambda item: source.stored_rows(indices_of(item)))

    def images(self, indices: np.ndarray, augmented: bool = False) -> Tensor:
        """[B, C, H, W] in 0-1. The index `~row` is that row's image, flipped both ways."""
        copies, pixels = indices < 0, self.store.read(self.stored_rows(indices))
        images = (
            augment(pixels, self.size, self.augmentation)
            if augmented
            else resize(pixels, self.size)
        )
        if copies.any():
            images = torch.where(
                self.runtime.send(copies).view(-1, 1, 1, 1), images.flip(2, 3), images
            )
        return images

    def inputs(self, rows: np.ndarray, augmented: bool = False) -> Tensor:
        if self.features is None:
            return self.images(rows, augmented)
        return self.features.store.read(self.features.stored_rows(rows)).float()

    def views(self, rows: np.ndarray, count: int, seed: int) -> Iterator[Tensor]:
        """The images as they are, mirrored if the augmentation flips, and then augmented."""
        yield (plain := self.inputs(rows))
        if mirrored := count > 1 and self.augmentation.flip > 0:
            yield plain.flip(3)
        if count > 1 + mirrored:
            with self.runtime.seeded(seed):
                yield from (self.images(rows, True) for _ in range(count - 1 - mirrored))

    def context(self, rows: np.ndarray) -> tuple[Tensor, ...]:
        return ()

    def batch(self, indices: np.ndarray, augmented: bool) -> Batch:
        """A training batch."""
        rows = np.where(indices < 0, ~indices, indices)
        inputs, targets = self.inputs(indices, augmented), self.runtime.send(self.targets[rows])
        if augmented:
            inputs, targets = mix(inputs, targets, self.classes, self.augmentation)
        return Batch(inputs, targets, self.context(rows))

    def with_features(
        self, rows: np.ndarray, groups: int, weights_key: str, compute: Callable[[Tensor], Tensor]
    ) -> Self:
        """A loader of what `compute` makes of this one's inputs, kept in the cache as float16.

        Every rank must call this, and a machine's ranks share the work.
        """

        def features(part: np.ndarray) -> np.ndarray:
            with self.runtime.autocast():
                values = compute(self.inputs(part))
            values = values.float().clamp(-65504, 65504).half()
            return (values.permute(0, 2, 3, 1) if values.ndim == 4 else values).cpu().numpy()

        def parts(missing: np.ndarray) -> Iterator[Part]:
            label, wanted = "computing the frozen layers once", rows[missing]
            shares = self.runtime.share(label, len(wanted), self.batch_size)
            for share in self.read_ahead(shares, lambda share: wanted[share]):
                self.runtime.seed(share.start)  # A detector's views draw their colours.
                yield Part(share.start, features(wanted[share]))

        runtime, stored = self.runtime, self.store.array
        how = self.size, self.batch_size, self.start, groups, runtime.device.type, runtime.amp
        kind = key_of("features", weights_key, how, stored.shape[1:], stored.dtype)
        if self.keys is None:  # The rows are then found only all together.
            kind, keys = key_of(kind, self.digest, rows.tolist()), rows.astype(KEY)
        else:
            keys = self.keys[rows]
        array = cached_rows(kind, keys, features(rows[:1]).nbytes, parts, runtime).values
        return replace(self, features=Features(DeviceArray(array, runtime), rows, groups))
