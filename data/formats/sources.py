"""What a --data path holds: ids, files and labels, from folders or from a table."""

import os
from itertools import combinations
from pathlib import Path

from ...utils.errors import UserError, require, some_of
from ..decode import starts_like_image
from .base import DataOptions, Source
from .folders import Folder, find_split_folders, list_images, split_role
from .label_tables import from_id_table, from_label_table
from .names import has_image_suffix, natural_key

MAX_CLASSES = 50_000


def find_splits(options: DataOptions) -> dict[str, Source]:
    """Labelled images for "train", and for "val" and "test" where they are given or found."""
    if options.data is None:
        raise UserError("pass --data: a folder of classes, a folder of splits, or a label table")
    named = {"val": options.val_data, "test": options.test_data}
    given = {name: path for name, path in named.items() if path}
    if _is_folder(options.data):
        require(not options.group_column, "--group-column needs a label table as --data")
        folders = find_split_folders(list_images(options.data), given)
        splits = {name: _from_folder(folder, folder.labels()) for name, folder in folders.items()}
    else:
        splits = _from_label_table(options.data, options).by_role()
    for name, path in given.items():
        if _is_folder(path):
            require(
                not options.group_column, f"--group-column needs a label table as --{name}-data"
            )
            folder = list_images(path).unwrapped()
            splits[name] = _from_folder(folder, folder.labels())
        else:
            splits[name] = _from_label_table(path, options)
    if given:
        _check_apart(splits)
    return {name: splits[name] for name in ("train", "val", "test") if name in splits}


def class_names(splits: dict[str, Source]) -> tuple[str, ...]:
    """The training labels, in natural order."""
    classes = sorted(set(splits["train"].labels or ()), key=natural_key)
    require(
        len(classes) >= 2,
        f"training needs at least 2 classes, but the data has {len(classes)}: {some_of(classes)}",
    )
    require(
        len(classes) <= MAX_CLASSES,
        f"the data has {len(classes):,} classes, over the limit of {MAX_CLASSES:,}. If "
        f"{some_of(classes, 3)} are not the labels, pass --label-column",
    )
    for name, source in splits.items():
        unknown = sorted(set(source.labels or ()).difference(classes), key=natural_key)
        require(
            not unknown,
            f"the {name} split has classes that the training split lacks: {some_of(unknown)}. "
            f"Training has {some_of(classes, 10)}",
        )
    return tuple(classes)


def find_images(path: Path, options: DataOptions) -> Source:
    """Images to predict on: a folder, a table or list of ids, or one image. Labels are optional."""
    labels = None
    if _is_folder(path):
        folder = list_images(path).unwrapped()
        require(folder.files, f"{path} holds no images")
        names = folder.children()
        roles = {split_role(name) for name in names} - {None}
        if len(names) > 1 and len(roles) < 2 and not folder.loose:
            labels = folder.labels()
        return _from_folder(folder, labels)
    if _is_image(path):
        return Source([path.name], [path.absolute()])
    return from_id_table(path, options)


def _from_label_table(path: Path, options: DataOptions) -> Source:
    require(not _is_image(path), f"{path} is one image; pass a folder of classes or a label table")
    return from_label_table(path, options)


def _is_folder(path: Path) -> bool:
    require(os.access(path, os.F_OK), f"{path} does not exist, or is out of reach")
    return path.is_dir()


def _is_image(path: Path) -> bool:
    return has_image_suffix(path.name) or (path.is_file() and starts_like_image(path))


def _from_folder(folder: Folder, labels: list[str] | None) -> Source:
    ids = [folder.prefix + file for file in folder.files]
    return Source(ids, [folder.root / name for name in ids], labels)


def _check_apart(splits: dict[str, Source]) -> None:
    files = {name: {path.resolve() for path in source.paths} for name, source in splits.items()}
    for one, other in combinations(files, 2):
        shared = sorted(files[one] & files[other])
        require(
            not shared,
            f"the {one} and {other} splits share {len(shared)} images, which would inflate the "
            f"scores: {some_of(shared, 3)}",
        )
