"""All that the search for duplicates keeps of each image: about 1.6 KB."""

import hashlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..utils.distributed import Runtime
from . import reframed
from .cache import Chunk, NoRoom, key_of, shared_array
from .pixels import Pixels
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


def fingerprints(pixels: Any, rows: range, with_sketch: bool) -> np.ndarray:
    """A record for each of these rows of `pixels`, [N, H, W, C]."""
    prints = np.empty(len(rows), _layout(pixels, with_sketch))
    step = _rows_a_read(pixels)
    for start in range(0, len(rows), step):
        read = np.ascontiguousarray(pixels[np.array(rows[start : start + step])])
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

    def shares() -> Iterator[Chunk]:
        step = _rows_a_read(array)
        for rows in runtime.share("looking for duplicates", len(array), step):
            yield Chunk(rows.start, fingerprints(array, rows, with_sketch)[:, None].view(np.uint8))

    key = key_of("fingerprints", pixels.digest, layout)
    try:
        stored, _ = shared_array(key, len(array) * layout.itemsize, shares, runtime)
    except NoRoom:
        return None
    return stored.view(layout)[:, 0]
