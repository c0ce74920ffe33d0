"""Folders of images: listing them, and telling split folders from class folders."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...utils.errors import UserError, require, some_of
from ..decode import starts_like_image
from .names import composed, has_image_suffix, natural_key

_CLUTTER = re.compile(
    r"\..*|__MACOSX|__pycache__|@eaDir|\$RECYCLE\.BIN|lost\+found|Icon\r", re.IGNORECASE
)
_OWN_OUTPUT = ("find-lr.json", "detections.csv")  # Folders with these hold our pictures, not data.
_NOTES = re.compile(
    r"readme|licen[cs]e|copying|notice|notes?|todo|citation|authors|changelog|makefile|.*sums",
    re.IGNORECASE,
)
_SPLIT = re.compile(
    r"(?:.*[-_ ])?(?:(?P<train>train(?:ing)?)|(?P<val>val(?:id|idation)?)|(?P<test>test(?:ing)?)"
    r"|(?P<pred>pred(?:ict|ictions?)?))(?:[-_ ]?(?:set|data|images|imgs|\d+))?",
    re.IGNORECASE,
)
_STORAGE = re.compile(r"(jpeg)?images|imgs|.*part[-_ ]?\d+", re.IGNORECASE)


@dataclass(frozen=True)
class Folder:
    """The images at or below `root / prefix`, as paths relative to that, in natural order."""

    root: Path
    files: list[str]
    prefix: str = ""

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
            name: Folder(self.root, files, f"{self.prefix}{name}/")
            for name, files in inside.items()
        }

    def unwrapped(self) -> "Folder":
        """Step through folders that only wrap others, as unpacked archives have."""
        children = list(self.children().values())
        if len(children) == 1 and not self.loose and children[0].children():
            return children[0].unwrapped()
        return self

    def labels(self) -> list[str]:
        """The class folder of each file."""
        advice = _table_advice(self.root)
        require(self.files, f"{self.path} holds no images")
        require(
            self.children(),
            f"{self.path} has no class folders. {advice or 'Put each class in its own folder'}",
        )
        require(
            not self.loose,
            f"{self.path} has images beside its class folders, so they have no label: "
            f"{some_of(self.loose)}. {advice or 'Move them into a class folder, or away'}",
        )
        return [composed(file.partition("/")[0]) for file in self.files]


def list_images(root: Path, skip_locked: bool = False) -> Folder:
    """Every image at or below `root`, broken ones included, through symbolic links too."""

    def walk(folder: str, prefix: str, above: tuple[Path, ...]) -> Iterator[str]:
        real = Path(folder).resolve()
        if any(path.is_relative_to(real) for path in above):  # A link that leads back up.
            return
        try:
            with os.scandir(folder) as scan:
                entries = [entry for entry in scan if not _CLUTTER.fullmatch(entry.name)]
            if above and any(entry.name in _OWN_OUTPUT for entry in entries):
                return
            for entry in sorted(entries, key=lambda entry: natural_key(entry.name)):
                if entry.is_dir():
                    yield from walk(entry.path, f"{prefix}{entry.name}/", (*above, real))
                elif _is_image(entry):
                    yield prefix + entry.name
        except OSError as error:
            if not (skip_locked and above):
                raise UserError(f"cannot list {error.filename}: {error.strerror}") from error

    return Folder(root.absolute(), list(walk(str(root), "", ())))


def _is_image(entry: os.DirEntry[str]) -> bool:
    if has_image_suffix(entry.name):
        return entry.is_file() or entry.is_symlink()  # A dangling link gets named later.
    bare = "." not in entry.name and not _NOTES.fullmatch(entry.name)
    return entry.is_file() and (bare or starts_like_image(entry.path))


def split_role(name: str) -> str | None:
    """train, val, test or pred, if a folder is named like one."""
    match = _SPLIT.fullmatch(name)
    return match.lastgroup if match else None


def find_split_folders(top: Folder, given: dict[str, Path]) -> dict[str, Folder]:
    """The folder of classes for "train", and for each of "val" and "test" that is not `given`."""
    top = top.unwrapped()
    children = top.children()
    roles = {name: split_role(name) for name in children}
    taken = [
        name
        for name, child in children.items()
        if roles[name] in ("val", "test", "pred")
        and any(path.resolve().is_relative_to(child.path.resolve()) for path in given.values())
    ]
    trains = [children[name] for name in children if roles[name] == "train"]
    beside_other_splits = len(set(roles.values()) - {None}) > 1
    # Alone and flat, train/ is a class like bus/ and car/.
    if not trains or not (beside_other_splits or any(train.children() for train in trains)):
        files = [file for file in top.files if file.partition("/")[0] not in taken]
        return {"train": _checked_classes(Folder(top.root, files, top.prefix))}
    others = [name for name in children if not roles[name]]
    require(
        beside_other_splits or not others,
        f"{trains[0].path} could be the training split, or a class beside {some_of(others)}. "
        "Pass that folder as --data, or rename it if it is a class",
    )
    splits: dict[str, Folder] = {}
    for role, option in (("train", "--data"), ("val", "--val-data"), ("test", "--test-data")):
        found = [children[name] for name in roles if roles[name] == role and name not in taken]
        found = [folder.unwrapped() for folder in found if role not in given]
        if role == "test":
            found = [folder for folder in found if _has_labels(folder, splits["train"])]
        require(
            len(found) <= 1,
            f"{top.path} has several {role} folders: {some_of([f.prefix for f in found])}. "
            f"Choose one with {option}",
        )
        if found:
            splits[role] = _checked_classes(found[0]) if role == "train" else found[0]
    return splits


def _has_labels(test: Folder, train: Folder) -> bool:
    """Not so for test/*.jpg, nor for test/unknown/*.jpg."""
    names = {composed(name) for name in test.children()}
    return len(names) > 1 or bool(names & {composed(name) for name in train.children()})


def _checked_classes(folder: Folder) -> Folder:
    """Refuse subfolders that would silently pass for classes."""
    children = folder.children()
    for name, child in children.items():
        # valid/ beside invalid/ is a class, and so is covid_test/.
        plain_split = name.casefold() in ("val", "validation", "test")
        require(
            not (plain_split or (split_role(name) not in (None, "train") and child.children())),
            f"{child.path} looks like a split, but lies among class folders. Pass it as "
            "--val-data or --test-data, move it away, or rename it if it is a class",
        )
    if len(children) == 1 or any(map(_STORAGE.fullmatch, children)):
        advice = _table_advice(folder.root)
        require(not advice, f"{folder.path} does not hold a folder for each class. {advice}")
    return folder


def _table_advice(root: Path) -> str:
    tables: Sequence[Path] = [
        path
        for depth in ("*", "*/*")
        for path in sorted(root.glob(f"{depth}.[ctCT][sS][vV]"))
        if not re.search(r"^\.|sample|submission|test", path.name, re.IGNORECASE)
    ]
    return f"If the labels are in a table, pass that: {some_of(tables)}" if tables else ""
