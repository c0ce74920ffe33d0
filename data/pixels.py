"""Files to one array [N, H, W, C]: decoded once, in parallel, upright and squashed to one size."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Self

import numpy as np

from ..utils.distributed import Runtime
from ..utils.options import Size
from ..utils.threads import THREADS, thread_map
from .cache import NoRoom, key_of
from .decode import BadImage, ImageLike, name_of, probe, read_image
from .depth import Depth, Peaks, is_narrow, peak_of, summarise
from .readers import Header
from .row_cache import KEY, Part, Problems, Rows, Scattered, cached_rows, row_key
from .scans import joined_crc, scan

CHUNK_BYTES, MOST_CHUNK_ROWS = 32 * 2**20, max(64, 8 * THREADS)
DEPTH_SAMPLE = 32  # files that tell how much of their range a set's 16-bit files use


def _attempt[Result](
    work: Callable[[int], Result], rows: Sequence[int]
) -> tuple[dict[int, Result], Problems]:
    def outcome(row: int) -> Result | BadImage:
        try:
            return work(row)
        except BadImage as error:
            return BadImage(str(error))  # without the traceback, which holds the pixels

    outcomes = dict(zip(rows, thread_map(outcome, rows), strict=True))
    results = {row: each for row, each in outcomes.items() if not isinstance(each, BadImage)}
    return results, {row: str(each) for row, each in outcomes.items() if row not in results}


@dataclass(frozen=True)
class ImageHeaders:
    """What the files' headers say. Files with no readable header are left out."""

    headers: dict[int, Header]

    @classmethod
    def of(cls, paths: Sequence[ImageLike]) -> "ImageHeaders":
        return cls(_attempt(lambda row: probe(paths[row]), range(len(paths)))[0])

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

    @property
    def rows_of_16_bits(self) -> list[int]:
        return [row for row, header in self.headers.items() if header.dtype == np.uint16]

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

    paths: Sequence[ImageLike]
    size: Size
    channels: int
    bands: tuple[int, ...] | None
    dtype: np.dtype
    any_range: bool = False  # Floats keep their values, which integers in 0-1 may not match.
    nodata: bool = True  # whether to fill in a TIFF's no-data value
    depth: Depth = Depth()

    @classmethod
    def for_set(
        cls,
        paths: Sequence[ImageLike],
        headers: ImageHeaders,
        size: Size,
        bands: tuple[int, ...] | None,
        nodata: bool = True,
        check_depth: bool = True,
    ) -> Self:
        """To train at `size`. Where bit depths clash, the rarer kind of file is the one refused."""
        layout = headers.stored_size(size), len(bands) if bands else headers.bands
        decoder = cls(paths, *layout, bands, headers.dtype, headers.all_floats, nodata)
        deep, count = headers.rows_of_16_bits, len(headers.headers)
        if not check_depth or len(deep) in (0, count):
            return decoder
        others, peaks = "the set's other images", decoder._sample_peaks(deep)
        if is_narrow(peaks) and 2 * len(deep) >= count:
            return replace(decoder, depth=Depth(others, only_16_bits=True))
        return replace(decoder, depth=Depth.full_range(others, peaks))

    @classmethod
    def for_run(
        cls,
        config: dict[str, Any],
        paths: Sequence[ImageLike],
        bands: tuple[int, ...] | None,
        nodata: bool = True,
        mean: Sequence[float] = (),
    ) -> Self:
        """To read new images as a run read its own. Its `mean` stands in if it has no "peaks"."""
        headers, others = ImageHeaders.of(paths), "the model's training images"
        layout = tuple(config["stored_size"]), config["channels"]
        decoder = cls(paths, *layout, bands, headers.dtype, config["any_range"], nodata)
        if config["dtype"] == "uint16":
            peaks = config.get("peaks") or (0, 2 * max(mean, default=0), 1)
            return replace(decoder, depth=Depth.like_16_bit(others, peaks))
        peaks = decoder._sample_peaks(headers.rows_of_16_bits)
        return replace(decoder, depth=Depth.full_range(others, peaks))

    def _sample_peaks(self, rows: Sequence[int]) -> Peaks:
        sample = rows[:: len(rows) // DEPTH_SAMPLE + 1]
        peaks, _ = _attempt(lambda row: peak_of(self._read(self.paths[row])), sample)
        return summarise(list(peaks.values()))

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.paths), *self.size, self.channels

    @property
    def row_bytes(self) -> int:
        return int(np.prod(self.shape[1:])) * self.dtype.itemsize

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        pixels, problems = self.decode(rows)
        if problems:
            raise BadImage(next(iter(problems.values())))
        return pixels

    def decode(self, rows: np.ndarray) -> tuple[np.ndarray, Problems]:
        """The pixels of the rows that can be read, and why the others cannot."""
        images, problems = _attempt(lambda at: self._fitted(rows[at]), range(len(rows)))
        pixels = np.array(list(images.values()), self.dtype).reshape(-1, *self.shape[1:])
        return pixels, {int(rows[at]): problems[at] for at in sorted(problems)}

    def _read(self, image: ImageLike) -> np.ndarray:
        bands = self.bands
        # No tag marks an array's last band as transparency, so it is data if the model takes it.
        if isinstance(image, np.ndarray) and image.shape[2:] == (self.channels,):
            bands = bands or tuple(range(self.channels))
        return read_image(image, self.size, bands, self.nodata)

    def _fitted(self, row: int) -> np.ndarray:
        image = self._read(self.paths[row])
        if cause := self._misfit(image):
            raise BadImage(f"{name_of(self.paths[row])} {cause}")
        return _widen(image, self.dtype)

    def _misfit(self, image: np.ndarray) -> str | None:
        if image.shape[2] != self.channels:
            return f"has {image.shape[2]} bands, and the model takes {self.channels}"
        is_float = image.dtype.kind == "f"
        if self.any_range and not is_float:
            return f"has {image.dtype} pixels, and the model was trained on floats"
        if is_float and not self.any_range and np.abs(image - 0.5).max() > 1:
            return (
                f"has float pixels from {image.min():g} to {image.max():g}, and the model's "
                "other images are in 0-1: scale it, or save it as integers like them"
            )
        return self.depth.misfit(image)

    def parts(self, rows: np.ndarray, runtime: Runtime) -> Iterator[Part]:
        """This rank's share of the rows, decoded and scanned."""
        step = int(np.clip(CHUNK_BYTES // np.prod(self.shape[1:]), THREADS, MOST_CHUNK_ROWS))
        for share in runtime.share("decoding", len(rows), runtime.once_here(lambda: step)):
            pixels, problems = self.decode(rows[share])
            yield Part(share.start, pixels, scan(pixels), problems)


@dataclass(frozen=True)
class Pixels:
    """The readable files' pixels. An unreadable file has no row, so it can never get an answer."""

    array: np.ndarray | Scattered | Decoder
    files: np.ndarray  # which of the given paths each row is
    problems: Problems
    digest: str  # of the pixels themselves, so the same on every machine
    any_range: bool
    peaks: Peaks | None = None  # of 16-bit pixels. A run stores them, to judge new files' depth.
    keys: np.ndarray | None = None  # of each row's pixels, to find again what was made of them
    nodata: bool = True  # as in Decoder


def file_stamp(path: Path) -> tuple[Any, ...]:
    try:
        stat = path.stat()
    except OSError:  # The decoder names it.
        return (str(path),)
    return str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _joined(parts: Iterable[Part]) -> Rows:
    _, pixels, scans, problems = zip(*sorted(parts, key=lambda part: part.start), strict=True)
    every_problem = {row: text for part in problems for row, text in part.items()}
    return Rows(np.concatenate(pixels), np.concatenate(scans), every_problem)


def _from_files(decoder: Decoder, paths: Sequence[Path | str], runtime: Runtime) -> Rows:
    """If the pixels do not fit in the cache, the rows are empty, but bad files are still named."""

    def scans(rows: np.ndarray) -> Iterator[Part]:
        for part in decoder.parts(rows, runtime):
            yield part._replace(values=np.empty((len(part.values), 0)))

    how, stamps = replace(decoder, paths=()), (ascii(file_stamp(Path(p))).encode() for p in paths)
    keys = runtime.once_here(lambda: np.fromiter(map(row_key, stamps), KEY))
    try:
        pixels = partial(decoder.parts, runtime=runtime)
        return cached_rows(key_of("pixels", how), keys, decoder.row_bytes, pixels, runtime)
    except NoRoom as error:
        runtime.log(f"note: decoding on the fly, which is slower: {error}")
    with suppress(NoRoom):  # This spares the next run a pass over the files.
        return cached_rows(key_of("scans", how), keys, 0, scans, runtime)
    return _joined(chain(*runtime.gather_here(list(scans(np.arange(len(keys)))))))


def load_pixels(decoder: Decoder, runtime: Runtime) -> Pixels:
    """Every rank must call this, and a machine's ranks share the work.

    Files go through the cache. Images that are in memory have no stamp, and stay in memory.
    """
    paths = [path for path in decoder.paths if isinstance(path, Path | str)]
    array: np.ndarray | Scattered | Decoder
    if len(paths) < len(decoder):
        array, scans, problems = _joined(decoder.parts(np.arange(len(decoder)), runtime.alone()))
    else:
        array, scans, problems = _from_files(decoder, paths, runtime)
    runtime.barrier()
    files = np.setdiff1d(np.arange(len(decoder)), list(problems))
    if array.shape[1] == 0:
        array = replace(decoder, paths=[decoder.paths[file] for file in files.tolist()])
    layout = decoder.shape[1:], decoder.dtype.name, decoder.any_range
    digest = key_of(joined_crc(scans["crc"].tolist(), decoder.row_bytes), len(files), layout)
    peaks = summarise(scans["peak"].tolist()) if len(files) and decoder.dtype == np.uint16 else None
    return Pixels(
        array, files, problems, digest, decoder.any_range, peaks, scans["content"], decoder.nodata
    )
