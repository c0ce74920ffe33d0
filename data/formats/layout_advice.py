"""For a folder that is not sorted into classes: what it is instead, and how to pass that."""

import re
import shlex
from contextlib import suppress
from pathlib import Path, PurePosixPath

from ...utils.errors import some_of
from .folders import Folder
from .roles import sibling_roles

_TABLE = re.compile(
    r".*\.(csv|tsv|jsonl)|.*(train|val|label|list|annotation).*\.txt", re.IGNORECASE
)
_NOT_LABELS = re.compile(r"sample|submission|test|^(detections|predictions)\.", re.IGNORECASE)
_SPLIT_TABLES = ("metadata.jsonl", "metadata.csv", "_classes.csv")
_PATTERNS = (r"^(\D+?)[-_. (]*\d", r"^([^-_. ]+)[-_. ]", r"[-_ ]([^-_. ]+)\.\w+$")
_BOXES = {
    ".txt": ("YOLO", re.compile(rb"\A\s*\d+([ \t]+[01]?\.\d+\S*|[ \t]+[01]){4}")),
    ".xml": ("VOC", re.compile(rb"<bndbox>")),
    ".json": ("COCO", re.compile(rb'"bbox"\s*:')),
}
_FILES_TRIED = 20


def layout_advice(folder: Folder) -> str:
    """A sentence for each other way in which `folder` may hold its labels."""
    if boxes := describe_boxes(folder):
        return f"{boxes}: to learn boxes, use train-detector"
    found = filter(None, (_parquet(folder), _tables(folder), _pattern(folder)))
    return ". ".join(found) or (
        "Put each class in its own folder, or pass --label-pattern for labels in the file names"
    )


def describe_boxes(folder: Folder) -> str:
    """Names a file of YOLO, VOC or COCO boxes, if the images have such annotations."""
    stems = {_stem(file) for file in folder.files}
    for suffix, (name, box) in _BOXES.items():
        files = [file for file in folder.others if file.lower().endswith(suffix)]
        if name != "COCO":  # These have a file for each image, and a few strays are no data set.
            files = [file for file in files if _stem(file) in stems]
            if 4 * len(files) < len(stems):
                continue
        for file in files[:_FILES_TRIED]:
            with suppress(OSError):
                if box.search((folder.root / file).read_bytes()):
                    return f"{folder.root} has {name} boxes, as in {file}"
    return ""


def split_tables(folder: Folder) -> list[Path]:
    """The tables that Hugging Face and Roboflow put in a split's folder to label its images."""
    return [folder.path / name for name in _SPLIT_TABLES if folder.prefix + name in folder.others]


def _stem(file: str) -> str:
    return file.rpartition("/")[2].rpartition(".")[0]


def _parquet(folder: Folder) -> str:
    files = [file for file in folder.others if file.lower().endswith((".parquet", ".arrow"))]
    if not files:
        return ""
    return (
        f"It has Parquet or Arrow tables, which Podium cannot read: {some_of(files, 3)}. Save "
        "their images as files, in class folders or with a CSV of labels"
    )


def _tables(folder: Folder) -> str:
    paths = [PurePosixPath(file) for file in folder.others if _TABLE.fullmatch(Path(file).name)]
    inside = {path.parent.name: path for path in paths if path.name in _SPLIT_TABLES}
    by_role = {role: inside[name] for name, role in sibling_roles(inside).items()}
    if "train" in by_role:
        options = {"train": "--data", "val": "--val-data", "test": "--test-data"}
        words = [
            f"{option} {shlex.quote(str(folder.root / by_role[role]))}"
            for role, option in options.items()
            if role in by_role
        ]
        return f"If the labels are in {by_role['train'].name}, pass {' '.join(words)}"
    stems = {_stem(file) for file in folder.files}
    paths = [path for path in paths if not _NOT_LABELS.search(path.name) and path.stem not in stems]
    tables = [folder.root / path for path in sorted(paths, key=lambda path: len(path.parts))]
    return f"If the labels are in a table, pass that: {some_of(tables)}" if tables else ""


def _pattern(folder: Folder) -> str:
    """A pattern that finds a few labels, each in several of the file names."""
    names = [file.rpartition("/")[2] for file in folder.files]
    for pattern in _PATTERNS:
        matches = [re.search(pattern, name) for name in names]
        labels = sorted({match[1] for match in matches if match})
        if all(matches) and 2 <= len(labels) <= len(names) / 2:
            return (
                f"If the labels are in the file names, pass --label-pattern {shlex.quote(pattern)}"
                f", which gives {some_of(labels)}"
            )
    return ""
