"""What decoding notes about each chunk of a set, in a form that several ranks can add up."""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from .depth import peak_of, summarise


class Scan(NamedTuple):
    problems: list[tuple[int, str]]
    checksums: list[int]  # the CRC-32 of each readable image
    peaks: list[float]

    @classmethod
    def of(cls, pixels: np.ndarray, problems: dict[int, str]) -> Self:
        peaks = list(map(peak_of, pixels)) if pixels.dtype == np.uint16 else []
        return cls(list(problems.items()), list(map(zlib.crc32, pixels)), peaks)


def merge(row_bytes: int, scans: Sequence[Scan]) -> dict[str, Any]:
    """The whole set's problems, checksum and peaks, from its chunks' in order."""
    peaks = [peak for scan in scans for peak in scan.peaks]
    return {
        "problems": [problem for scan in scans for problem in scan.problems],
        "checksum": joined_crc((crc for scan in scans for crc in scan.checksums), row_bytes),
        "peaks": summarise(peaks) if peaks else None,
    }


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
