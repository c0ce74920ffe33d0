"""All that the search for duplicates keeps of each image: about 1.6 KB."""

import hashlib
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from ..utils.distributed import Runtime
from . import reframed
from .cache import NoRoom, key_of
from .pixels import Pixels
from .row_cache import Part, cached_rows
from .thumbnails import THUMBNAIL_SIDE, brightness_of, chunk_rows, chunks, shrink


def _rows_a_read(pixels: Any) -> int:
    """Whole chunks, and enough of them to keep a decoder's threads busy."""
    rows = chunk_rows(pixels)
    return rows * min(4, math.ceil(24 / rows))


def _layout(pixels: Any, with_sketch: bool) -> np.dtype:
    _, height, width, _ = pixels.shape
    side = reframed.SKETCH_SIDE * (with_sketch and min(height, width) >= reframed.SMALLEST_SIDE)
    return np.dtype(
        [
            ("thumbnail", np.float32, (min(height, THUMBNAIL_SIDE), min(width, THUMBNAIL_SIDE))),
            ("span", np.float32),  # the thumbnail's range, over all its bands
            ("digest", "V32"),
            ("sketch", np.uint8, (side, side)),
        ]
    )


def fingerprints(pixels: Any, rows: np.ndarray, with_sketch: bool) -> np.ndarray:
    """A record for each of these rows of `pixels`, [N, H, W, C]."""
    prints = np.empty(len(rows), _layout(pixels, with_sketch))
    step = _rows_a_read(pixels)
    for start in range(0, len(rows), step):
        read = np.ascontiguousarray(pixels[rows[start : start + step]])
        for images, part in zip(chunks(read, pixels), chunks(prints[start:], pixels), strict=False):
            small = shrink(images, THUMBNAIL_SIDE)
            part["thumbnail"], part["span"] = brightness_of(small), np.ptp(small, axis=(1, 2, 3))
            part["digest"] = [hashlib.sha256(image).digest() for image in images]
            if part["sketch"].size:
                part["sketch"] = reframed.sketch(images)
    return prints


def shared_fingerprints(pixels: Pixels, with_sketch: bool, runtime: Runtime) -> np.ndarray | None:
    """Taken by all of a machine's ranks, and kept in the cache. None if it has no room."""
    array, layout = pixels.array, _layout(pixels.array, with_sketch)

    def parts(missing: np.ndarray) -> Iterator[Part]:
        for share in runtime.share("looking for duplicates", len(missing), _rows_a_read(array)):
            prints = fingerprints(array, missing[share], with_sketch)
            yield Part(share.start, prints[:, None].view(np.uint8))

    if pixels.keys is not None:
        kind = key_of("fingerprints", array.shape[1:], array.dtype, layout)
        with suppress(NoRoom):
            stored = cached_rows(kind, pixels.keys, layout.itemsize, parts, runtime).values
            return stored[:].view(layout)[:, 0]
    return None
