"""The cache folder: arrays computed once, memory-mapped, shared between runs and bounded in size.

An entry is a folder that appears by one rename, so runs may fill and read the cache at once. An
entry that is evicted while mapped stays readable until its reader ends.
"""

import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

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


def _limit() -> float:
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
    room = min(_limit(), held + shutil.disk_usage(folder).free - DISK_RESERVE)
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


def cached_array(
    key: str, needed: int, chunks: Callable[[dict[str, Any]], Iterable[np.ndarray]]
) -> tuple[np.ndarray, dict[str, Any]]:
    """The chunks joined on their first axis, and the notes that `chunks` made along the way."""

    def fill(folder: Path) -> None:
        notes: dict[str, Any] = {}
        rows = 0
        # Plain writes: a full disk under a writable map would kill the process.
        with (folder / "array").open("wb") as file:
            for chunk in chunks(notes):
                file.write(chunk.tobytes())
                rows += len(chunk)
            file.flush()
            os.fsync(file.fileno())
        layout = {"dtype": chunk.dtype.name, "shape": [rows, *chunk.shape[1:]], "notes": notes}
        (folder / "layout.json").write_text(json.dumps(layout))

    for _ in range(2):
        folder = cached_folder(key, needed, fill)
        try:
            layout = json.loads((folder / "layout.json").read_text())
            if layout["shape"][0] == 0:  # an empty file cannot be mapped
                return np.empty(layout["shape"], layout["dtype"]), layout["notes"]
            array = np.memmap(folder / "array", layout["dtype"], "r", shape=tuple(layout["shape"]))
            return np.asarray(array), layout["notes"]
        except (OSError, ValueError):  # evicted just now, or cut short by a clean-up tool
            shutil.rmtree(folder, ignore_errors=True)
    raise NoRoom(f"cannot read back {folder} (see PODIUM_CACHE)")
