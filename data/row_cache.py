"""Cached arrays whose rows are found again by their keys, so that only new rows are computed.

The rows that one call computes are stored as one entry of the cache, a segment.
"""

import hashlib
import math
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..utils.distributed import Runtime
from .cache import Chunk, Notes, entry_path, read_array, remove_entry, shared_array, size_limit

KEY = np.dtype("S16")
Problems = dict[int, str]  # row -> a message that names the file and the cause
Segment = tuple[np.ndarray, Notes]  # Its notes hold the "keys" and the "facts" of its rows.


def row_key(content: bytes | memoryview) -> bytes:
    return hashlib.sha256(content).digest()[: KEY.itemsize]


class Part(NamedTuple):
    """Some consecutive missing rows, computed."""

    start: int  # among the missing rows
    values: np.ndarray  # of those that have no problem
    facts: np.ndarray | None = None  # a record for each value
    problems: Problems | None = None  # Such rows are not stored, so each call tries them again.


@dataclass(frozen=True)
class Scattered:
    """Rows of several arrays, which read as one."""

    arrays: list[np.ndarray]
    owners: np.ndarray  # [N] the array that holds each row
    places: np.ndarray  # [N] its row there

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.arrays[0].shape[1:]

    @property
    def dtype(self) -> np.dtype:
        return self.arrays[0].dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __len__(self) -> int:
        return len(self.owners)

    def __getitem__(self, rows: np.ndarray | slice) -> np.ndarray:
        owners, places = self.owners[rows], self.places[rows]
        values = np.empty((len(owners), *self.shape[1:]), self.dtype)
        for owner in np.unique(owners):
            values[owners == owner] = self.arrays[owner][places[owners == owner]]
        return values


class Rows(NamedTuple):
    """The rows that have no problem, in order."""

    values: np.ndarray | Scattered
    facts: np.ndarray
    problems: Problems


def cached_rows(
    kind: str,
    keys: np.ndarray,
    row_bytes: int,
    compute: Callable[[np.ndarray], Iterable[Part]],
    runtime: Runtime,
) -> Rows:
    """A row for each of `keys`. `kind` is a key of all else that the rows depend on.

    `compute` gives this rank's share of the missing rows. Every rank must call this.
    """
    entries = runtime.once_here(partial(_useful_entries, kind, keys))
    segments = [segment for entry in entries if (segment := read_array(entry))]
    if not all(runtime.gather_here(len(segments) == len(entries))):  # One was evicted just now.
        segments = []
    owners, places = _locate(keys, segments)
    missing, problems = np.flatnonzero(owners < 0), Problems()
    if len(missing):
        # A set that is too large as a whole would evict its own segments.
        rows = len(keys) if len(keys) * row_bytes > size_limit() else len(missing)
        name = f"{kind}-{row_key(keys[missing].tobytes() + missing.tobytes()).hex()}"
        chunks = partial(_chunks, keys, missing, compute)
        segments.append(shared_array(name, max(1, rows * row_bytes), chunks, runtime, _merge))
        problems = dict(segments[-1][1]["problems"])
        made = np.setdiff1d(missing, list(problems))
        owners[made], places[made] = len(segments) - 1, np.arange(len(made))
        if not len(made):
            runtime.once_here(partial(remove_entry, entry_path(name)))
    owners, places = owners[owners >= 0], places[owners >= 0]
    values = _joined([array for array, _ in segments], owners, places)
    return Rows(values, _joined([n["facts"] for _, n in segments], owners, places)[:], problems)


def _useful_entries(kind: str, keys: np.ndarray) -> list[Path]:
    """Those that hold any of the keys, the largest first. They count as used now."""
    pattern, found = entry_path(f"{kind}-*"), []
    with suppress(OSError):
        for entry in pattern.parent.glob(pattern.name):
            if (segment := read_array(entry)) and (_locate(keys, [segment])[0] == 0).any():
                found.append((-len(segment[0]), entry))
                with suppress(OSError):
                    os.utime(entry)
    return [entry for _, entry in sorted(found)]


def _locate(keys: np.ndarray, segments: list[Segment]) -> tuple[np.ndarray, np.ndarray]:
    """The first segment that holds each key, or -1, and its row there."""
    owners, places = np.full(len(keys), -1), np.arange(len(keys))
    for owner, (_, notes) in enumerate(segments):
        if np.array_equal(held := notes["keys"], keys):
            return np.full(len(keys), owner), np.arange(len(keys))
        if len(held):
            order = held.argsort(kind="stable")
            nearest = order[held.searchsorted(keys, sorter=order).clip(max=len(held) - 1)]
            found = (held[nearest] == keys) & (owners < 0)
            owners[found], places[found] = owner, nearest[found]
    return owners, places


def _chunks(
    keys: np.ndarray, missing: np.ndarray, compute: Callable[[np.ndarray], Iterable[Part]]
) -> Iterator[Chunk]:
    for start, values, facts, problems in compute(missing):
        problems = problems or {}
        rows = np.setdiff1d(missing[start : start + len(values) + len(problems)], list(problems))
        facts = np.zeros(len(values), bool) if facts is None else facts
        yield Chunk(start, values, (keys[rows], facts, problems))


def _merge(notes: list[tuple[np.ndarray, np.ndarray, Problems]]) -> Notes:
    keys, facts, problems = zip(*notes, strict=True)
    listed = [problem for part in problems for problem in part.items()]
    return {"keys": np.concatenate(keys), "facts": np.concatenate(facts), "problems": listed}


def _joined(
    arrays: list[np.ndarray], owners: np.ndarray, places: np.ndarray
) -> np.ndarray | Scattered:
    """A segment that is used whole and in order stays a plain array."""
    whole = arrays[owners[0] if len(owners) else 0]
    if (owners == owners[:1]).all() and np.array_equal(places, np.arange(len(whole))):
        return whole
    return Scattered(arrays, owners, places)
