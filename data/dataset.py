"""Images with their ids and labels. Splits, folds and mining are arrays of its rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ..utils.distributed import Runtime
from ..utils.errors import require
from ..utils.evaluation.predictions import Predictions
from ..utils.options import Options, Size, option
from ..utils.tasks import Task
from .cache import key_of
from .extra import ExtraOptions, read_extra
from .formats.base import DataOptions, Source
from .formats.names import natural_key
from .formats.sources import find_splits
from .formats.targets import find_task
from .loader import DeviceArray, Loader
from .pixels import Decoder, ImageHeaders, Pixels, load_pixels
from .transforms.presets import Augmentation

STATISTICS_IMAGES = 2000


@dataclass(frozen=True)
class PixelOptions(Options):
    mask_nodata: bool = option(True, "fill in the no-data value of GeoTIFFs", neutral=False)
    check_depth: bool = option(
        True, "refuse files whose bit depth does not fit the others", neutral=False
    )


@dataclass(frozen=True)
class Files:
    """Every labelled file, before any is decoded."""

    ids: list[str]
    paths: list[Path]
    task: Task
    targets: np.ndarray  # [N] or [N, K], as the task encodes them
    origins: np.ndarray  # "train", "val", "test" or "extra": where the user put the file
    groups: list[str] | None  # from the group column; "" for a file with none
    folds: list[str] | None = field(default=None, kw_only=True)  # likewise, from the fold column
    notes: list[str] = field(default_factory=list, kw_only=True)  # the readers', for the user

    @property
    def classes(self) -> tuple[str, ...]:
        return self.task.classes

    @property
    def fold_names(self) -> list[str]:
        """A row with no fold, or with -1, is always trained on."""
        return sorted(set(self.folds or ()) - {"", "-1"}, key=natural_key)


@dataclass(frozen=True)
class ImageSet(Files):
    """The readable files, a row each."""

    pixels: Pixels

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def channels(self) -> int:
        return self.pixels.array.shape[3]

    @property
    def stored_size(self) -> Size:
        return self.pixels.array.shape[1], self.pixels.array.shape[2]

    @property
    def strata(self) -> np.ndarray:
        return self.task.strata(self.targets)

    def predictions(self, outputs: Tensor, rows: np.ndarray) -> Predictions:
        """From a network's outputs for these rows."""
        ids, logits = [self.ids[row] for row in rows], self.task.logits(outputs).numpy()
        return Predictions(ids, self.task, logits, self.targets[rows])

    def describe(self, size: Size) -> str:
        return (
            f"{len(self)} images, {self.channels} bands of {self.pixels.array.dtype}, "
            f"seen at {size[0]}x{size[1]}\n{self.task.describe(self.targets)}"
        )

    def metadata(self, size: Size, runtime: Runtime, *identity: object) -> dict[str, Any]:
        """What a run stores, to read new files the same way and to know its data again."""
        return {
            "classes": self.classes,
            "channels": self.channels,
            "dtype": self.pixels.array.dtype.name,
            "any_range": self.pixels.any_range,
            "peaks": self.pixels.peaks,
            "size": size,
            "stored_size": self.stored_size,
            "ranks": runtime.world_size,
            "data": key_of(self.pixels.digest, self.targets.tolist(), identity),
        }

    def listing(self, parts: dict[str, np.ndarray]) -> dict[str, dict[str, str]]:
        """Each part's ids and files."""
        return {
            name: {self.ids[r]: str(self.paths[r]) for r in rows} for name, rows in parts.items()
        }

    def rows_from(self, origin: str) -> np.ndarray:
        return np.flatnonzero(self.origins == origin)

    def loader(
        self, size: Size, batch_size: int, augmentation: Augmentation, runtime: Runtime
    ) -> Loader:
        store, classes = DeviceArray(self.pixels.array, runtime), len(self.classes)
        targets = self.task.training_targets(self.targets)
        settings = classes, size, batch_size, augmentation
        return Loader(store, self.pixels.digest, targets, *settings, keys=self.pixels.keys)

    def statistics_unless_photos(self, rows: np.ndarray) -> tuple[list[float], list[float]] | None:
        """Each band's mean and deviation in 0-1. Ordinary photos take their weights' own."""
        array = self.pixels.array
        if array.dtype == np.uint8 and self.channels <= 3:
            return None
        rows = rows[:: -(-len(rows) // STATISTICS_IMAGES)]
        top = 1 if array.dtype.kind == "f" else np.iinfo(array.dtype).max
        moments = np.zeros((2, self.channels))
        for row in rows:
            values = array[np.array([row])].reshape(-1, self.channels).astype(np.float64) / top
            moments += values.mean(0), np.square(values).mean(0)
        mean, square = moments / len(rows)
        std = np.sqrt((square - mean**2).clip(0))
        return mean.tolist(), np.where(std > 1e-7, std, 1).tolist()


def list_files(options: DataOptions, extra: ExtraOptions | None = None) -> Files:
    """Sorted by path in each split, so that nothing depends on a table's order or spelling."""
    splits: dict[str, Source] = find_splits(options)
    task = find_task(splits)
    if extra and extra.extra_data:
        splits["extra"] = read_extra(extra, options, splits, task)
    rows = []
    for origin, source in splits.items():
        assert source.labels is not None
        groups, folds = (cells or [""] * len(source.ids) for cells in (source.groups, source.folds))
        columns = zip(source.paths, source.ids, source.labels, groups, folds, strict=True)
        rows += [(*row, origin) for row in sorted(columns, key=lambda row: str(row[0]))]
    paths, ids, labels, groups, folds, origins = map(list, zip(*rows, strict=True))
    if len(set(ids)) < len(ids):  # Separate folders may use the same names.
        ids = [f"{origin}/{name}" for origin, name in zip(origins, ids, strict=True)]
    return Files(
        *(ids, paths, task, task.encode(labels), np.array(origins)),
        groups if any(groups) else None,
        folds=folds if any(folds) else None,
        notes=list(dict.fromkeys(note for source in splits.values() for note in source.notes)),
    )


def decode_files(
    paths: Sequence[Path],
    headers: ImageHeaders,
    size: Size,
    options: DataOptions,
    pixel_options: PixelOptions,
    runtime: Runtime,
    known: Sequence[str] = (),
) -> Pixels:
    """Name every unreadable file in one message, which is an error unless they may be skipped."""
    checks = pixel_options.mask_nodata, pixel_options.check_depth
    decoder = Decoder.for_set(paths, headers, size, options.bands, *checks)
    pixels = load_pixels(decoder, runtime)
    if problems := [*known, *pixels.problems.values()]:
        named = "".join(f"\n  {problem}" for problem in problems)
        count = f"{len(problems)} of {len(paths) + len(known)} files cannot be read"
        require(len(pixels.files), f"{count}:{named}")
        require(options.skip_bad, f"{count}; mend them, or pass --skip-bad:{named}")
        runtime.log(f"note: {count}, and are left out:{named}")
    return pixels


def open_images(files: Files, pixels: Pixels) -> ImageSet:
    kept = pixels.files
    return ImageSet(
        [files.ids[file] for file in kept],
        [files.paths[file] for file in kept],
        files.task,
        files.targets[kept],
        files.origins[kept],
        files.groups and [files.groups[file] for file in kept],
        pixels,
        folds=files.folds and [files.folds[file] for file in kept],
    )


def load_images(
    options: DataOptions,
    pixel_options: PixelOptions,
    choose_size: Callable[[Size, int, int], Size],
    runtime: Runtime,
    extra: ExtraOptions | None = None,
) -> tuple[ImageSet, ImageHeaders, Size]:
    """`choose_size` takes the images' size, their number and that of the classes."""
    files = list_files(options, extra)
    for note in files.notes:
        runtime.warn(note)
    headers = ImageHeaders.of(files.paths)
    size = choose_size(headers.size, int((files.origins != "test").sum()), len(files.classes))
    return (
        open_images(
            files, decode_files(files.paths, headers, size, options, pixel_options, runtime)
        ),
        headers,
        size,
    )
