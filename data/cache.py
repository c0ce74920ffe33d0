"""The cache folder: arrays computed once, memory-mapped, shared between runs and bounded in size.

An entry is a folder that appears by one rename, so runs may fill and read the cache at once. An
entry that is evicted while mapped stays readable until its reader ends.
"""

import hashlib
import json
import math
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ..utils.distributed import Runtime
from ..utils.errors import UserError
from ..utils.files import PARTIAL

VERSION = 2  # part of every entry's name: raise it when the same inputs would give other contents
GIGABYTE = 10**9
DEFAULT_LIMIT_GB, DISK_RESERVE = 20, GIGABYTE
ABANDONED_SECONDS = 3600


class NoRoom(UserError):
    """The entry cannot be stored. Callers that can do without it say so, and go on."""


def cache_folder() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("PODIUM_CACHE") or base / "podium").expanduser() / "entries"


def size_limit() -> float:
    text = os.environ.get("PODIUM_CACHE_GB") or DEFAULT_LIMIT_GB
    try:
        return float(text) * GIGABYTE
    except ValueError:
        raise UserError(f"PODIUM_CACHE_GB must be a number of gigabytes, not {text}") from None


def key_of(*parts: object) -> str:
    """Stored runs hold such keys and compare them on --resume, so this must never change."""
    return hashlib.sha256(ascii((1, parts)).encode()).hexdigest()[:32]


def _make_room(needed: int) -> None:
    """Remove what killed runs left, then the entries that were used longest ago."""
    folder, entries = cache_folder(), []
    for entry in folder.glob("*podium-*"):
        with suppress(FileNotFoundError):  # another run removed it
            stats = [path.stat() for path in (entry, *entry.rglob("*"))]
            used = max(stat.st_mtime for stat in stats)
            if not entry.name.startswith(PARTIAL):
                entries.append((used, sum(stat.st_size for stat in stats), entry))
            elif time.time() - used > ABANDONED_SECONDS:
                shutil.rmtree(entry, ignore_errors=True)
    held = sum(size for _, size, _ in entries)
    room = min(size_limit(), held + shutil.disk_usage(folder).free - DISK_RESERVE)
    if needed > room:
        raise NoRoom(
            f"{needed / GIGABYTE:.2g} GB do not fit in {folder.parent} "
            "(see PODIUM_CACHE and PODIUM_CACHE_GB)"
        )
    for _, size, entry in sorted(entries):
        if held + needed > room:
            remove_entry(entry)
            held -= size


def remove_entry(entry: Path) -> None:
    """It is renamed first, so that no reader finds half an entry."""
    with suppress(OSError):
        doomed = entry.rename(entry.with_name(f"{PARTIAL}old-{entry.name}"))
        shutil.rmtree(doomed, ignore_errors=True)


def entry_path(key: str) -> Path:
    return cache_folder() / f"podium-{VERSION}-{key}"


@contextmanager
def _new_entry(entry: Path, needed: int) -> Iterator[Path]:
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        _make_room(needed)
        with tempfile.TemporaryDirectory(prefix=f"{PARTIAL}podium-", dir=entry.parent) as parent:
            draft = Path(parent, "entry")
            draft.mkdir(0o700)  # The files that it copies may be private.
            yield draft
            with suppress(OSError):  # another run was quicker, with the same contents
                draft.rename(entry)
    except OSError as error:
        raise NoRoom(
            f"cannot write to {entry.parent}: {error.strerror} (see PODIUM_CACHE)"
        ) from error


def cached_folder(key: str, needed: int, fill: Callable[[Path], None]) -> Path:
    """The entry's folder. If there is none yet, `fill` writes about `needed` bytes into it."""
    entry = entry_path(key)
    if not entry.is_dir():
        with _new_entry(entry, needed) as draft:
            fill(draft)
    with suppress(OSError):
        os.utime(entry)
    return entry


class Chunk(NamedTuple):
    start: int  # its first row, if no earlier chunk is shorter than planned
    rows: np.ndarray
    note: Any = None


Notes = dict[str, Any]  # stored beside an array: more arrays, and anything that JSON can hold


def shared_array(
    key: str,
    needed: int,
    chunks: Callable[[], Iterable[Chunk]],
    runtime: Runtime,
    merge: Callable[[list[Any]], Notes] = lambda notes: {},
) -> tuple[np.ndarray, Notes]:
    """The chunks of all the machine's ranks as one array, and what `merge` makes of their notes.

    Every rank must call this. The first one makes the entry, and has the others write into it.
    If one gets NoRoom, all of them do.
    """

    def fill(draft: Path) -> None:
        runtime.gather_here(draft)
        _finish(draft, _write_share(draft, chunks(), runtime), merge)

    outcome: Any
    if runtime.place[0] == 0:
        outcome = _made(key, needed, fill)
        runtime.gather_here(outcome if isinstance(outcome, NoRoom) else str(entry_path(key)))
    else:  # It is sent drafts to write into, and then the entry's name or the error.
        while isinstance(outcome := runtime.gather_here(None)[0], Path):
            with suppress(OSError):  # The first rank gets it too.
                _write_share(outcome, chunks(), runtime)
        if isinstance(outcome, str):
            outcome = read_array(Path(outcome)) or NoRoom(
                f"cannot read {outcome} (see PODIUM_CACHE)"
            )
    for error in filter(None, runtime.gather_here(isinstance(outcome, NoRoom) and str(outcome))):
        raise NoRoom(error)
    return outcome


def cached_array(
    key: str, needed: int, chunks: Callable[[Notes], Iterable[np.ndarray]]
) -> tuple[np.ndarray, Notes]:
    """One process's chunks joined on their first axis, and the notes that `chunks` made."""
    notes: Notes = {}

    def numbered() -> Iterator[Chunk]:
        start = 0
        for rows in chunks(notes):
            yield Chunk(start, rows)
            start += len(rows)

    return shared_array(key, needed, numbered, Runtime(torch.device("cpu")), lambda _: notes)


class _Written(NamedTuple):
    start: int
    shape: tuple[int, ...]
    dtype: np.dtype
    note: Any


def _write_share(draft: Path, chunks: Iterable[Chunk], runtime: Runtime) -> list[_Written]:
    """Write this rank's chunks. Returns every rank's, in order."""
    written: list[_Written] | OSError
    try:
        (draft / "array").touch()
        written = []
        # Plain writes: a full disk under a writable map would kill the process.
        with (draft / "array").open("r+b") as file:
            for start, rows, note in chunks:
                file.seek(start * rows.itemsize * math.prod(rows.shape[1:]))
                file.write(rows.tobytes())
                written.append(_Written(start, rows.shape, rows.dtype, note))
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        written = error
    everyone = []
    for share in runtime.gather_here(written):
        if isinstance(share, OSError):
            raise share
        everyone += share
    return sorted(everyone, key=lambda chunk: chunk.start)


def _finish(draft: Path, chunks: list[_Written], merge: Callable[[list[Any]], Notes]) -> None:
    """Close the gaps that short chunks left, and describe the array."""
    dtype, row_shape, rows = chunks[0].dtype, chunks[0].shape[1:], 0
    row_bytes = dtype.itemsize * math.prod(row_shape)
    with (draft / "array").open("r+b") as file:
        for start, (count, *_), _, _ in chunks:
            if start != rows:
                file.seek(start * row_bytes)
                content = file.read(count * row_bytes)
                file.seek(rows * row_bytes)
                file.write(content)
            rows += count
        file.truncate(rows * row_bytes)
        os.fsync(file.fileno())
    notes = merge([chunk.note for chunk in chunks])
    for name in [name for name, note in notes.items() if isinstance(note, np.ndarray)]:
        np.save(draft / f"{name}.npy", notes.pop(name))
    layout: Notes = {"dtype": dtype.name, "shape": [rows, *row_shape], "notes": notes}
    layout["arrays"] = [file.stem for file in draft.glob("*.npy")]
    (draft / "layout.json").write_text(json.dumps(layout))


def _made(key: str, needed: int, fill: Callable[[Path], None]) -> tuple[np.ndarray, Notes] | NoRoom:
    try:
        for _ in range(2):
            if found := read_array(entry := cached_folder(key, needed, fill)):
                return found
            shutil.rmtree(entry, ignore_errors=True)
    except NoRoom as error:
        return error
    return NoRoom(f"cannot read back {entry} (see PODIUM_CACHE)")


def read_array(entry: Path) -> tuple[np.ndarray, Notes] | None:
    try:
        layout = json.loads((entry / "layout.json").read_text())
        shape, dtype, names = tuple(layout["shape"]), layout["dtype"], layout.get("arrays", ())
        notes = layout["notes"] | {name: np.load(entry / f"{name}.npy") for name in names}
        if 0 in shape:  # An empty file cannot be mapped.
            return np.empty(shape, dtype), notes
        return np.asarray(np.memmap(entry / "array", dtype, "r", shape=shape)), notes
    except (OSError, ValueError, EOFError):  # evicted just now, or cut short by a clean-up tool
        return None
