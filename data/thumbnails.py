"""Small, smooth versions of images, and the sorting of them, for the searches for copies."""

from collections.abc import Callable, Iterator
from tempfile import TemporaryFile
from typing import Any

import numpy as np

THUMBNAIL_SIDE, DETAIL_SIDE = 12, 48
CHUNK_VALUES, BLOCK_ROWS, MOST_HELD_ROWS = 2**21, 512, 8192


def chunk_rows(pixels: Any) -> int:
    return max(1, CHUNK_VALUES // int(np.prod(pixels.shape[1:])))


def chunks(rows: np.ndarray, pixels: Any) -> Iterator[np.ndarray]:
    step = chunk_rows(pixels)
    return (rows[start : start + step] for start in range(0, len(rows), step))


def blocks(rows: np.ndarray) -> Iterator[np.ndarray]:
    return (rows[start : start + BLOCK_ROWS] for start in range(0, len(rows), BLOCK_ROWS))


def points_of(count: int, signature: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Every row's signature, flattened. Those of a large set are kept in a file, not in memory."""
    shape = count, signature(np.arange(1)).size
    if count <= MOST_HELD_ROWS:
        points: np.ndarray = np.empty(shape, np.float32)
    else:
        with TemporaryFile() as file:
            points = np.memmap(file, np.float32, shape=shape)
    for block in blocks(np.arange(count)):
        points[block] = signature(block).reshape(len(block), -1)
    return points


def as_floats(images: np.ndarray) -> np.ndarray:
    values = images.astype(np.float32, order="C")
    if images.dtype.kind == "f":
        values[~(np.abs(values) < 1e30)] = 0  # no-data marks that no tag names, such as -3.4e38
    return values


def shrink(images: np.ndarray, side: int) -> np.ndarray:
    """[N, H, W, C] of any type to float32 [N, C, h, w], with at most `side` cells each way."""
    count, height, width, bands = images.shape
    lines = _weights(height, side) @ as_floats(images).reshape(count, height, -1)
    planes = np.ascontiguousarray(lines.reshape(count, -1, width, bands).transpose(0, 3, 1, 2))
    return planes @ _weights(width, side).T


def smooth(planes: np.ndarray, side: int = DETAIL_SIDE, reach: int = 1) -> np.ndarray:
    height, width = planes.shape[-2:]
    return _weights(height, side, reach) @ planes @ _weights(width, side, reach).T


def _weights(size: int, side: int, reach: int = 1) -> np.ndarray:
    """A triangle filter [cells, size] that spreads over `reach` cells on either side."""
    cells = min(size, side)
    offsets = (np.arange(size) + 0.5) * cells / size - (np.arange(cells)[:, None] + 0.5)
    weights = np.maximum(reach - np.abs(offsets), 0).astype(np.float32)
    return weights / weights.sum(1, keepdims=True)


def brightness_of(planes: np.ndarray) -> np.ndarray:
    """[..., C, h, w] to [..., h, w]. For RGB this is JPEG's luma, which compression harms least."""
    bands = planes.shape[-3]
    weights = np.array([0.299, 0.587, 0.114] if bands == 3 else [1 / bands] * bands, np.float32)
    return np.einsum("...chw,c->...hw", planes, weights)


def buckets(
    points: np.ndarray, rows: np.ndarray, rng: np.random.Generator, most: int
) -> list[np.ndarray]:
    """Halve at the median of a random projection, so that no crowd can swell a bucket."""
    if len(rows) <= most:
        return [np.sort(rows)]
    direction = rng.standard_normal(points.shape[1], np.float32)
    heights = np.concatenate([points[block] @ direction for block in blocks(rows)])
    halves = np.array_split(rows[heights.argsort(kind="stable")], 2)
    return [bucket for half in halves for bucket in buckets(points, half, rng, most)]
