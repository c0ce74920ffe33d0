"""Listing the images of a folder."""

import os
import re
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...utils.errors import UserError
from ..decode import starts_like_image
from .names import composed, has_image_suffix, natural_key

_CLUTTER = re.compile(
    r"\..*|__MACOSX|__pycache__|@eaDir|\$RECYCLE\.BIN|lost\+found|Icon\r", re.IGNORECASE
)
_OWN_PICTURE = re.compile(r".*\.detected\.jpg|find-lr\.png")
_NOTES = re.compile(
    r"readme|licen[cs]e|copying|notice|notes?|todo|citation|authors|changelog|makefile|.*sums",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Folder:
    """The images at or below `root / prefix`, as paths relative to that, in natural order."""

    root: Path
    files: list[str]
    prefix: str = ""
    others: list[str] = field(default_factory=list)  # every other file, relative to `root`

    @property
    def path(self) -> Path:
        return self.root / self.prefix

    @property
    def loose(self) -> list[str]:
        return [file for file in self.files if "/" not in file]

    def children(self) -> dict[str, "Folder"]:
        inside = defaultdict(list)
        for file in self.files:
            name, _, rest = file.partition("/")
            if rest:
                inside[name].append(rest)
        return {
            name: replace(self, files=files, prefix=f"{self.prefix}{name}/")
            for name, files in inside.items()
        }

    def unwrapped(self, classes: Container[str] = (), levels: int = 1) -> "Folder":
        """Step through folders that only wrap others, as unpacked archives have.

        Stops above a folder named in `classes`, and leaves at least `levels` levels of folders.
        """
        children = self.children()
        if len(children) == 1 and not self.loose:
            ((name, child),) = children.items()
            if composed(name) not in classes and any(f.count("/") >= levels for f in child.files):
                return child.unwrapped(classes, levels)
        return self

    def without(self, files: Container[str]) -> "Folder":
        return replace(self, files=[file for file in self.files if file not in files])


def list_images(root: Path, skip_locked: bool = False) -> Folder:
    """Every image at or below `root`, broken ones included, through symbolic links too."""
    others = []

    def walk(folder: str, prefix: str, above: tuple[Path, ...]) -> Iterator[str]:
        real = Path(folder).resolve()
        if any(path.is_relative_to(real) for path in above):  # A link that leads back up.
            return
        try:
            with os.scandir(folder) as scan:
                entries = [entry for entry in scan if not _CLUTTER.fullmatch(entry.name)]
            for entry in sorted(entries, key=lambda entry: natural_key(entry.name)):
                if entry.is_dir():
                    yield from walk(entry.path, f"{prefix}{entry.name}/", (*above, real))
                elif _is_image(entry):
                    yield prefix + entry.name
                else:
                    others.append(prefix + entry.name)
        except OSError as error:
            if not (skip_locked and above):
                raise UserError(f"cannot list {error.filename}: {error.strerror}") from error

    return Folder(root.absolute(), list(walk(str(root), "", ())), others=others)


def _is_image(entry: os.DirEntry[str]) -> bool:
    if _OWN_PICTURE.fullmatch(entry.name):
        return False
    if has_image_suffix(entry.name):
        return entry.is_file() or entry.is_symlink()  # A dangling link gets named later.
    bare = "." not in entry.name and not _NOTES.fullmatch(entry.name)
    return entry.is_file() and (bare or starts_like_image(entry.path))
