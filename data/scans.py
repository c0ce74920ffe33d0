"""What decoding notes about each image, from which a whole set's digest and peaks follow."""

import zlib
from collections.abc import Iterable

import numpy as np

from .depth import peak_of
from .row_cache import KEY, row_key

SCAN = np.dtype([("content", KEY), ("crc", np.uint32), ("peak", np.float64)])


def scan(pixels: np.ndarray) -> np.ndarray:
    """A record for each of [N, H, W, C]. Only 16-bit images need a peak."""
    is_deep = pixels.dtype == np.uint16
    return np.array(
        [(row_key(x.data), zlib.crc32(x), peak_of(x) if is_deep else 0) for x in pixels], SCAN
    )


def joined_crc(checksums: Iterable[int], length: int) -> int:
    """The CRC-32 of blocks of one `length` laid end to end, from each block's own.

    A CRC is linear in its starting value, so a table tells what a block does to each byte of it.
    """
    zeros, tables = bytes(length), []
    blank = zlib.crc32(zeros)
    for byte in range(4):
        table = [0]
        for bit in range(8 * byte, 8 * byte + 8):
            effect = zlib.crc32(zeros, 1 << bit) ^ blank
            table += [entry ^ effect for entry in table]
        tables.append(table)
    joined = 0
    for checksum in checksums:
        for table, byte in zip(tables, joined.to_bytes(4, "little"), strict=True):
            checksum ^= table[byte]
        joined = checksum
    return joined
