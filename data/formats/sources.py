"""What a --data path holds: ids, files and labels, from folders or from a table."""

import os
from dataclasses import replace
from itertools import chain, combinations
from pathlib import Path

from ...utils.errors import UserError, require, some_of
from ..decode import starts_like_image
from .base import DataOptions, Source
from .folders import list_images
from .label_tables import from_held_out_table, from_id_table, from_label_table
from .label_tasks import as_task
from .left_out import note_split_lists, note_unlisted, note_unused, photos_only
from .names import has_image_suffix, natural_key
from .split_folders import from_folder, from_held_out_folder, from_new_folder

MAX_CLASSES = 20_000


def find_splits(options: DataOptions) -> dict[str, Source]:
    """Labelled images for "train", and for "val" and "test" where they are given or found."""
    if options.data is None:
        raise UserError("pass --data: a folder of classes, a folder of splits, or a label table")
    named = {"val": options.val_data, "test": options.test_data}
    given = {name: path for name, path in named.items() if path}
    require(
        options.label_pattern is None or any(map(_is_folder, (options.data, *given.values()))),
        f"--label-pattern reads a folder's file names, but {options.data} is a file",
    )
    photos = None
    if _is_folder(options.data):
        photos, notes = photos_only(list_images(options.data), options)
        require(photos.files or not notes, "; ".join(notes))
        splits = from_folder(photos, given, options)
    else:
        splits = from_label_table(_table(options.data), options).by_role()
    train = splits["train"]
    train = replace(train, task=options.task or train.task)
    for name, path in given.items():
        if _is_folder(path):
            splits[name] = from_held_out_folder(list_images(path), splits["train"], options)
        else:
            splits[name] = from_held_out_table(_table(path), options, name, train)
    if given:
        _check_apart(splits)
    if photos:
        notes += note_unused(photos, splits.values()) + note_split_lists(photos, train)
    else:
        notes = note_unlisted(splits.values()) + train.notes
    splits["train"] = replace(splits["train"], notes=notes)
    return {
        name: as_task(splits[name], train, f"the {name} split of {given.get(name, options.data)}")
        for name in ("train", "val", "test")
        if name in splits
    }


def class_names(splits: dict[str, Source]) -> tuple[str, ...]:
    """A name for each output: the titles of the label columns, or the labels in natural order."""
    train = splits["train"]
    if train.task == "regression":
        return train.titles
    classes = train.titles or sorted(_names(train), key=natural_key)
    require(
        len(classes) >= 2 or train.task == "multilabel",
        f"training needs at least 2 classes, but the data has {len(classes)}: {some_of(classes)}",
    )
    require(
        len(classes) <= MAX_CLASSES,
        f"the data has {len(classes):,} classes, over the limit of {MAX_CLASSES:,}. If "
        f"{some_of(classes, 3)} are not the labels, pass --label-column",
    )
    for name, source in splits.items():
        unknown = sorted(_names(source).difference(classes), key=natural_key)
        require(
            not unknown,
            f"the {name} split has classes that the training split lacks: {some_of(unknown)}. "
            f"Training has {some_of(classes, 10)}",
        )
    return tuple(classes)


def find_images(path: Path, options: DataOptions) -> Source:
    """Images to predict on: a folder, a table or list of ids, or one image. Labels are optional."""
    if _is_folder(path):
        source = from_new_folder(list_images(path), options)
        is_class = options.task in (None, "multiclass")  # Folders score only one class an image.
        return source if is_class else replace(source, labels=None)
    if _is_image(path):
        return Source([path.name], [path.absolute()])
    return from_id_table(path, options)


def _names(source: Source) -> set[str]:
    labels = source.labels or ()
    return set(chain.from_iterable(labels) if source.task == "multilabel" else labels)


def _table(path: Path) -> Path:
    require(not _is_image(path), f"{path} is one image; pass a folder of classes or a label table")
    return path


def _is_folder(path: Path) -> bool:
    require(os.access(path, os.F_OK), f"{path} does not exist, or is out of reach")
    return path.is_dir()


def _is_image(path: Path) -> bool:
    return has_image_suffix(path.name) or (path.is_file() and starts_like_image(path))


def _check_apart(splits: dict[str, Source]) -> None:
    files = {name: {path.resolve() for path in source.paths} for name, source in splits.items()}
    for one, other in combinations(files, 2):
        shared = sorted(files[one] & files[other])
        require(
            not shared,
            f"the {one} and {other} splits share {len(shared)} images, which would inflate the "
            f"scores: {some_of(shared, 3)}",
        )
