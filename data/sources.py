"""What a --data path holds: ids, files and labels, from folders or from a table."""

import os
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import combinations, compress
from pathlib import Path

from data.decode import starts_like_image
from data.folders import Folder, find_split_folders, list_images, split_role
from data.labels import read_labels
from data.names import NameIndex, has_image_suffix, natural_key
from data.tables import Table, read_table, words
from utils.errors import UserError, require, some_of
from utils.options import Options, option

MAX_CLASSES = 50_000


@dataclass(frozen=True)
class DataOptions(Options):
    data: Path | None = option(None, "a folder or a table; to predict on, also one image")
    val_data: Path | None = option(None, "validation images: a folder of classes, or a table")
    test_data: Path | None = option(None, "labelled test images, scored once at the end")
    image_dir: Path | None = option(None, "where a table's images are, if not under its folder")
    id_column: str | None = option(None, "the column of image ids: its title, or number from 1")
    label_column: str | None = option(None, "the column of labels: its title, or number from 1")
    group_column: str | None = option(
        None, "a column, such as the patient, whose groups stay on one side of a split"
    )
    encoding: str | None = option(None, "a table's encoding, if not UTF-8, UTF-16 or cp1252")
    bands: tuple[int, ...] | None = option(
        None, "the bands to use, in order and counted from 0, such as 3,2,1,7", low=0
    )
    skip_bad: bool = option(False, "carry on without images that are unreadable or missing")


@dataclass(frozen=True)
class Source:
    """`ids` are as a table spells them, or are paths relative to the folder that was given."""

    ids: list[str]
    paths: list[Path]
    labels: list[str] | None = None
    groups: list[str] | None = None
    roles: list[str] | None = None  # train, val or test, from a table's column of splits

    def by_role(self) -> dict[str, "Source"]:
        def part(role: str) -> Source:
            kept = [each == role for each in self.roles or ()]
            columns = (column and list(compress(column, kept)) for column in vars(self).values())
            return Source(*columns)

        return {role: part(role) for role in set(self.roles)} if self.roles else {"train": self}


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
    table, paths = _read_ids(path, options)
    with nullcontext() if options.label_column else suppress(UserError):
        labels = read_labels(table, options.label_column, guess=False)
    # One label throughout is a sample submission's placeholder.
    plain = labels and (len(set(labels)) > 1 or options.label_column)
    return Source(table.cells(table.id_column), paths, labels if plain else None)


def _is_folder(path: Path) -> bool:
    require(os.access(path, os.F_OK), f"{path} does not exist, or is out of reach")
    return path.is_dir()


def _is_image(path: Path) -> bool:
    return has_image_suffix(path.name) or (path.is_file() and starts_like_image(path))


def _from_folder(folder: Folder, labels: list[str] | None) -> Source:
    ids = [folder.prefix + file for file in folder.files]
    return Source(ids, [folder.root / name for name in ids], labels)


def _from_label_table(path: Path, options: DataOptions) -> Source:
    group_column = options.group_column
    require(not _is_image(path), f"{path} is one image; pass a folder of classes or a label table")
    table, paths = _read_ids(path, options)
    group = table.column(group_column, "--group-column") if group_column else None
    ids, labels = table.cells(table.id_column), read_labels(table, options.label_column, group)
    first_row: dict[Path, int] = {}
    for at, row in enumerate(table.rows):
        first = first_row.setdefault(paths[at], at)
        if labels[first] != labels[at]:
            raise UserError(
                f"{path} gives {ids[at]} two labels: {labels[first]!r} in row "
                f"{table.rows[first].number} and {labels[at]!r} in row {row.number}"
            )
        if group is not None and not row.cells[group]:
            raise UserError(f"{path} row {row.number} has an empty {group_column}")
    kept = first_row.values()
    groups = None if group is None else [table.rows[at].cells[group] for at in kept]
    roles = (found := _roles(table)) and [found[at] for at in kept]
    return Source(
        [ids[at] for at in kept], list(first_row), [labels[at] for at in kept], groups, roles
    )


def _roles(table: Table) -> list[str] | None:
    """Each row's split, if a column such as "split" sets some rows apart from the training ones."""
    for column in table.other_columns:
        if words(table.title(column)) in ("split", "set", "subset", "partition"):
            roles = [split_role(cell) or "" for cell in table.cells(column)]
            if "train" in roles and set(roles) <= {"train", "val", "test"}:
                return roles
    return None


def _read_ids(path: Path, options: DataOptions) -> tuple[Table, list[Path]]:
    """A table, and the file of each of its rows."""
    folder = list_images(options.image_dir or path.parent, skip_locked=True)
    index, root = NameIndex(folder.files), folder.root

    def files_named(cell: str) -> list[Path]:
        cell = cell.replace("\\", "/")
        if cell.startswith(("/", "../")) or "/." in cell:  # Perhaps outside of what was listed.
            with suppress(OSError):
                if (root / cell).is_file():
                    return [root / cell]
        return [root / folder.files[at] for at in index.find(cell)]

    elsewhere = "If the images are elsewhere, pass --image-dir"
    no_ids = f"names no image under {root}. {elsewhere}"
    table = read_table(path, files_named, options.encoding, options.id_column, no_ids)
    paths, missing = [], []
    for row, name in zip(table.rows, table.cells(table.id_column), strict=True):
        files = files_named(name)
        if len(files) > 1 and len({file.resolve() for file in files}) > 1:
            raise UserError(
                f"{path} row {row.number}: {name} could be any of {some_of(files)}. "
                "Narrow the search with --image-dir, or give fuller paths"
            )
        if not files:
            missing.append(f"row {row.number} ({name})")
        paths.append(files[0] if files else root / name)  # Reading a missing file names it.
    if missing and (not options.skip_bad or len(missing) == len(paths)):
        first_is_missing = table.header is None and not files_named(table.cells(table.id_column)[0])
        raise UserError(
            f"{path}: no image under {root} for {some_of(missing)}. {elsewhere}; to carry on "
            "without them, pass --skip-bad"
            + ("; if the first is a title, pass it as --id-column" if first_is_missing else "")
        )
    return table, paths


def _check_apart(splits: dict[str, Source]) -> None:
    files = {name: {path.resolve() for path in source.paths} for name, source in splits.items()}
    for one, other in combinations(files, 2):
        shared = sorted(files[one] & files[other])
        require(
            not shared,
            f"the {one} and {other} splits share {len(shared)} images, which would inflate the "
            f"scores: {some_of(shared, 3)}",
        )
