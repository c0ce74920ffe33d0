"""Files to one array [N, H, W, C]: decoded once, in parallel, upright and squashed to one size."""

import os
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ..utils.distributed import Runtime
from ..utils.options import Size
from .cache import NoRoom, cached_array, key_of
from .decode import BadImage, Header, probe, read_image

Result = TypeVar("Result")
CHUNK_BYTES = 32 * 2**20
Problems = dict[int, str]  # row -> a message that names the file and the cause
# Threads are enough, since the decoders release the interpreter's lock.
THREADS = min(16, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 4)


def _attempt(
    work: Callable[[int], Result], rows: Sequence[int]
) -> tuple[dict[int, Result], Problems]:
    results: dict[int, Result] = {}
    problems: Problems = {}

    def share(first: int) -> None:
        for row in rows[first::THREADS]:
            try:
                results[row] = work(row)
            except BadImage as error:
                problems[row] = str(error)

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(share, range(THREADS)))
    return dict(sorted(results.items())), problems


@dataclass(frozen=True)
class ImageHeaders:
    """What the files' headers say. Files with no readable header are left out."""

    headers: dict[int, Header]

    @classmethod
    def of(cls, paths: Sequence[Path]) -> "ImageHeaders":
        headers = {}
        for start in range(0, len(paths), 1024):  # in parts, so that Ctrl-C is heard
            rows = range(len(paths))[start : start + 1024]
            headers.update(_attempt(lambda row: probe(paths[row]), rows)[0])
        return cls(headers)

    @property
    def size(self) -> Size:
        """The median height and width."""
        sizes = [(header.height, header.width) for header in self.headers.values()]
        height, width = np.median(sizes or [(1, 1)], axis=0)
        return round(height), round(width)

    @property
    def bands(self) -> int:
        counts = Counter(header.bands for header in self.headers.values())
        return max(counts, key=counts.__getitem__, default=3)

    @property
    def dtype(self) -> np.dtype:
        """The narrowest type that loses nothing."""
        return np.result_type(np.uint8, *{header.dtype for header in self.headers.values()})

    @property
    def all_floats(self) -> bool:
        return all(header.dtype.kind == "f" for header in self.headers.values())

    def stored_size(self, needed: Size) -> Size:
        """No larger than the run needs, nor than nineteen in twenty of the images are."""
        sizes = [(header.height, header.width) for header in self.headers.values()]
        own = np.quantile(sizes or [needed], 0.95, axis=0, method="higher")
        return min(needed[0], int(own[0])), min(needed[1], int(own[1]))


def _widen(image: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The same brightness in a wider type, for sets that mix bit depths."""
    if image.dtype == dtype:
        return image
    if dtype == np.uint16:
        return image.astype(np.uint16) * 257
    return image.astype(np.float32) / np.iinfo(image.dtype).max


@dataclass(frozen=True)
class Decoder:
    """Behaves as the array would, but decodes on each read."""

    paths: Sequence[Path]
    size: Size
    channels: int
    bands: tuple[int, ...] | None
    dtype: np.dtype
    any_range: bool = False  # Floats keep their values, which integers in 0-1 may not match.

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.paths), *self.size, self.channels

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        pixels, problems = self.decode(rows)
        if problems:
            raise BadImage(next(iter(problems.values())))
        return pixels

    def decode(self, rows: np.ndarray) -> tuple[np.ndarray, Problems]:
        """The pixels of the rows that can be read, and why the others cannot."""
        images, problems = _attempt(lambda at: self._read(self.paths[rows[at]]), range(len(rows)))
        pixels = np.array(list(images.values()), self.dtype).reshape(-1, *self.shape[1:])
        return pixels, {int(rows[at]): problems[at] for at in sorted(problems)}

    def _read(self, path: Path) -> np.ndarray:
        image = read_image(path, self.size, self.bands)
        if image.shape[2] != self.channels:
            raise BadImage(
                f"{path} has {image.shape[2]} bands, and the model takes {self.channels}"
            )
        is_float = image.dtype.kind == "f"
        if self.any_range and not is_float:
            raise BadImage(f"{path} has {image.dtype} pixels, and the model was trained on floats")
        if is_float and not self.any_range and np.abs(image - 0.5).max() > 1:
            raise BadImage(
                f"{path} has float pixels from {image.min():g} to {image.max():g}, and the model's "
                "other images are in 0-1: scale it, or save it as integers like them"
            )
        return _widen(image, self.dtype)

    def chunks(self, notes: dict[str, Any], runtime: Runtime) -> Iterator[np.ndarray]:
        """Every readable image. `notes` gets the problems, and a checksum of all the pixels."""
        notes.update(problems=[], checksum=0)
        step = int(np.clip(CHUNK_BYTES // np.prod(self.shape[1:]), THREADS, 8 * THREADS))
        with runtime.bar("decoding", len(self)) as bar:
            for start in range(0, len(self), step):
                rows = np.arange(start, min(start + step, len(self)))
                pixels, problems = self.decode(rows)
                notes["problems"] += problems.items()
                notes["checksum"] = zlib.crc32(pixels.tobytes(), notes["checksum"])
                bar.update(len(rows))
                yield pixels


@dataclass(frozen=True)
class Pixels:
    """The readable files' pixels. An unreadable file has no row, so it can never get an answer."""

    array: np.ndarray | Decoder
    files: np.ndarray  # which of the given paths each row is
    problems: Problems
    digest: str  # of the pixels themselves, so the same on every machine
    any_range: bool


def file_stamp(path: Path) -> tuple[Any, ...]:
    try:
        stat = path.stat()
    except OSError:  # The decoder names it.
        return (str(path),)
    return str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def load_pixels(decoder: Decoder, runtime: Runtime) -> Pixels:
    layout = decoder.shape[1:], decoder.dtype.name, decoder.any_range
    key = key_of("pixels", [file_stamp(path) for path in decoder.paths], decoder.bands, layout)
    needed = int(np.prod(decoder.shape)) * decoder.dtype.itemsize
    array: np.ndarray | Decoder | None
    try:
        array, notes = cached_array(key, needed, lambda notes: decoder.chunks(notes, runtime))
    except NoRoom as error:
        runtime.log(f"note: decoding on the fly, which is slower: {error}")
        array, notes = None, {}
        for _ in decoder.chunks(notes, runtime):  # Bad files are still named before training.
            pass
    problems = dict(notes["problems"])
    files = np.setdiff1d(np.arange(len(decoder)), list(problems))
    if array is None:
        array = replace(decoder, paths=[decoder.paths[file] for file in files])
    return Pixels(
        array, files, problems, key_of(notes["checksum"], len(files), layout), decoder.any_range
    )
