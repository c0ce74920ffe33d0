"""Selective Search over many files: in parallel, and kept in the cache."""

import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from ...utils.distributed import Runtime
from ...utils.interrupts import SIGNALS
from ...utils.options import Options, option
from ...utils.threads import THREADS
from ..cache import NoRoom, cached_array, key_of
from ..decode import read_image
from ..loader import DeviceArray
from ..pixels import Pixels, file_stamp
from .selective_search import SEARCHES, Setting, selective_search

IMAGES_A_WORKER = 4  # Fewer do not repay starting one.
# Any other start imports the program anew, which fails in a checkout or an unguarded script.
START_METHOD = "fork" if sys.platform == "linux" else None


@dataclass(frozen=True)
class SearchOptions(Options):
    search: Setting = option("fast", "Selective Search's setting")
    proposals: int = option(300, "how many of each image's proposals to use", 1)


@dataclass(frozen=True)
class _Searches(Dataset):
    paths: Sequence[Path]
    setting: Setting
    nodata: bool

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> np.ndarray:
        search = SEARCHES[self.setting]
        size = search.side, search.side
        image = read_image(self.paths[index], size, nodata=self.nodata)[..., :3]
        if image.dtype != np.uint8:
            image = (255.0 * (image - image.min()) / max(np.ptp(image), 1e-12)).astype(np.uint8)
        boxes = selective_search(image, self.setting)
        return np.pad(boxes, ((0, search.most_boxes - len(boxes)), (0, 0)))


def _ignore_signals(worker: int) -> None:
    """torchrun signals the whole process group, and the parent must be the one to stop."""
    for number in SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@dataclass(frozen=True)
class Proposals:
    """Decoded images, with the boxes that Selective Search proposes for each."""

    store: DeviceArray
    digest: str
    boxes: np.ndarray  # [N, R, 4]: each image's boxes, best first, then zeros

    @classmethod
    def search(
        cls, pixels: Pixels, paths: Sequence[Path], options: SearchOptions, runtime: Runtime
    ) -> Self:
        """`paths` are the files of the pixels' rows."""

        def chunks(notes: dict) -> Iterator[np.ndarray]:
            workers = min(THREADS, len(paths) // IMAGES_A_WORKER)
            results = DataLoader(
                _Searches(paths, options.search, pixels.nodata),
                num_workers=workers,
                multiprocessing_context=START_METHOD if workers else None,
                generator=torch.Generator(),  # or it would draw from the global one
                collate_fn=np.stack,
                worker_init_fn=_ignore_signals,
            )
            with runtime.bar("proposing regions", len(paths)) as bar:
                for boxes in results:
                    yield boxes
                    bar.update()

        search = SEARCHES[options.search]
        needed, proposals = len(paths) * search.most_boxes * 16, None  # bytes
        if pixels.digest:  # Images that were not worth caching have none.
            key = key_of("proposals", list(map(file_stamp, paths)), search, pixels.nodata)
            with suppress(NoRoom):
                proposals, _ = runtime.main_process_first(lambda: cached_array(key, needed, chunks))
        if proposals is None:
            proposals = np.concatenate(list(chunks({})))
        best = np.array(proposals[:, : options.proposals])
        return cls(DeviceArray(pixels.array, runtime), pixels.digest, best)


def are_boxes(proposals: np.ndarray) -> np.ndarray:
    """False for the padding."""
    return proposals[..., 2] > 0
