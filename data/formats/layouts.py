"""What the detection formats share: finding their files, their images and their splits."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ...utils.errors import some_of
from .folders import list_images
from .names import NameIndex, composed
from .objects import Entry
from .roles import beside_role, role_in
from .tables import read_text

IMAGE_FOLDER = re.compile(r"image|img|photo|picture", re.IGNORECASE)
_LIST = re.compile(r"(list|split|ids|files|images)?")
# Clutter, and what `detect` writes: its guesses must not pass for annotations.
_NOT_DATA = re.compile(r"\.|__MACOSX|detections\.(coco|results|yolo)")


@dataclass(frozen=True)
class Layout:
    """A data set in any format. Its splits have their own names, and are read on demand."""

    splits: dict[str, Callable[[], list[Entry]]]
    images: list[Path]  # all that lie there, to count those that no split uses
    class_ids: dict[str, int] = field(default_factory=dict)  # the format's own class numbers
    notes: list[str] = field(default_factory=list)
    val_is_test: bool = False  # VOC's custom, where no labelled test list is at hand


def by_role(paths: Iterable[Path], root: Path) -> dict[str, list[Path]]:
    """Files by the split that their folder names. Others are "train", unless a folder is."""
    groups = defaultdict(list)
    for path in paths:
        groups[role_in(path.parent.relative_to(root)) or "other"].append(path)
    if "other" in groups and not groups.keys() & {"train", "trainval"}:
        groups["train"] = groups.pop("other")
    return dict(groups)


def spelling(name: str) -> str:
    """The same for a path from any system."""
    return composed(name.strip()).replace("\\", "/")


def read_lines(path: Path, encoding: str | None) -> list[str]:
    return [line.strip() for line in read_text(path, encoding).splitlines() if line.strip()]


@dataclass(frozen=True)
class Tree:
    """The files under one folder. Each listing is made once, and only if it is needed."""

    root: Path
    encoding: str | None = None  # of its text files

    @cached_property
    def _by_suffix(self) -> dict[str, list[Path]]:
        files = defaultdict(list)
        for folder, children, names in os.walk(self.root, followlinks=True):
            path = Path(folder)
            if path.is_symlink() and any(map(path.samefile, path.absolute().parents)):
                children.clear()  # a link that leads back up
                continue
            children[:] = sorted(name for name in children if not _NOT_DATA.match(name))
            for file in (path / name for name in sorted(names) if not _NOT_DATA.match(name)):
                files[file.suffix.lower()].append(file)
        return files

    def files(self, *suffixes: str) -> list[Path]:
        return [path for suffix in suffixes for path in self._by_suffix.get(suffix, [])]

    def name(self, path: Path) -> str:
        """An id for the file: its path from the root."""
        return spelling(os.path.relpath(path, self.root))

    @cached_property
    def images(self) -> list[Path]:
        return [self.root / file for file in list_images(self.root).files]

    @cached_property
    def _index(self) -> NameIndex:
        return NameIndex([self.name(path) for path in self.images])

    @cached_property
    def _folders(self) -> list[Path]:
        """Each image's folder, from the root."""
        return [path.parent.relative_to(self.root) for path in self.images]

    @cached_property
    def _roles(self) -> set[str | None]:
        return set(map(role_in, set(self._folders)))

    def find_images(self, name: str, near: str) -> list[Path]:
        """The images that `name` may mean in the file with the id `near`, all equally likely."""
        folder, _, file = spelling(name).rpartition("/")
        beside = self._index.find(f"{Path(near).parent}/{folder}/{file}") if "/" in near else []
        found = sorted({*beside, *(self._index.find(name) or self._index.find(file))})
        role = role_in(folder) or role_in(near)
        if role and role in self._roles:  # A namesake in another split is another image.
            found = [at for at in found if role_in(self._folders[at]) in (role, None)]

        def likelihood(at: int) -> tuple[bool, int, bool]:
            theirs, ours = self._folders[at], Path(near).parent
            shared = len(set(theirs.parts) & set(ours.parts)) + (theirs == ours)
            return role_in(theirs) == role, shared, bool(IMAGE_FOLDER.search(str(theirs)))

        scores = {at: likelihood(at) for at in found}
        best = max(scores.values(), default=None)
        return [self.images[at] for at in found if scores[at] == best]

    def split_lists(self) -> dict[str, Path]:
        """Files such as train.txt and val.txt, in the root or in a folder for them."""
        return {
            path.stem: path
            for path in self.files(".txt")
            if role_in(path.stem)
            and _LIST.fullmatch(beside_role(path.stem))
            and len(path.relative_to(self.root).parts) <= 2
            and not any(image.stem == path.stem for image in self.images)
        }


def image_fault(found: list[Path], name: str, source: object) -> str:
    """Why the images found for an annotation are not exactly one; empty if they are."""
    if len(found) > 1:
        return f"{source} fits several images: {some_of(found)}"
    return "" if found else f"{source} is for the image {name}, which is missing"
