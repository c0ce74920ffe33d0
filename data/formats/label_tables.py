"""A table as a data set: each row's file, label, group and split."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from ...utils.errors import UserError, require, some_of
from .base import DataOptions, Source
from .folders import Folder, list_images
from .label_tasks import with_targets
from .labels import named_columns
from .masks import find_masks
from .names import NameIndex, words
from .table_splits import (
    fold_column,
    folder_roles,
    group_columns,
    read_folds,
    read_groups,
    read_roles,
    split_columns,
)
from .tables import Table, read_table

_CORNER = re.compile(
    r"(b?box |bounding box )?([xy] ?(min|max|[012]|cent(er|re))|(min|max|cent(er|re)) ?[xy]|c?[xy]"
    r"|left|top)"
)
_BOXES = re.compile(r"b?box(es)?|bounding ?box(es)?|prediction string|region shape attributes")
_NESTED_BOXES = re.compile(r'"(bbox|rectanglelabels|polygonlabels)"')
_ANNOTATIONS = re.compile(r"annotations?|masks|trimaps|segmentations", re.IGNORECASE)


def from_label_table(path: Path, options: DataOptions) -> Source:
    """The table that is given as --data."""
    table, source, origin = _read(path, options)
    if not (source.roles or options.split_column):
        source = replace(source, roles=folder_roles(table, source.paths))
        origin = "its images' folders"
    return _own_split(path, without_repeats(table, source), origin, options)


def from_held_out_table(path: Path, options: DataOptions, role: str, train: Source) -> Source:
    """A table that is given as the split `role`. Its labels are read as those of `train` were."""
    options = replace(options, task=train.task, fold_column="none")
    has_lists = train.task == "multilabel" and not train.titles
    table, source, origin = _read(path, options, train.separator if has_lists else None)
    return _own_split(path, without_repeats(table, source), origin, options, role)


def _read(
    path: Path, options: DataOptions, separator: str | None = None
) -> tuple[Table, Source, str]:
    """The table, all its rows, and the columns that hold its split, in words."""
    table, paths, folder = read_ids(path, options)
    if options.class_level != 0:  # 0 keeps every file, as in a folder.
        _refuse_masks(table, paths, folder, look_above=not options.image_dir)
    if not options.task:
        _refuse_boxes(table)
    named = named_columns(table, options.label_column)
    splits = split_columns(table, options.split_column, named)
    fold = fold_column(table, options.fold_column, named + splits)
    taken = splits if fold is None else [*splits, fold]
    group = group_columns(table, options, named + taken)
    source = Source(table.cells(table.id_column), paths)
    source = with_targets(source, table, options, taken + group, separator)
    if splits:
        source = replace(source, roles=read_roles(table, splits, bool(options.split_column)))
    if fold is not None:
        source = replace(source, folds=read_folds(table, fold, source.roles))
    if group:
        source = replace(source, groups=read_groups(table, group, bool(options.group_column)))
        if not options.group_column:
            source.notes.append(
                f"images with the same {table.describe(group)} stay on one side of the split "
                "(--no-group-patients turns this off)"
            )
    return table, source, f"column {table.describe(splits)}"


def without_repeats(table: Table, source: Source) -> Source:
    """The first row of each file. Its other rows must agree with it, but lists of tags add up."""
    first_row: dict[Path, int] = {}
    firsts = [first_row.setdefault(path, at) for at, path in enumerate(source.paths)]
    if source.task == "multilabel" and not source.titles:
        tags: dict[int, dict[str, None]] = defaultdict(dict)
        for first, some in zip(firsts, source.labels or (), strict=True):
            tags[first] |= dict.fromkeys(some)
        source = replace(source, labels=[tuple(tags[first]) for first in firsts])
    for kind, values in {
        "labels": source.labels,
        "splits": source.roles,
        "folds": source.folds,
    }.items():
        for at, first in enumerate(firsts):
            if values and values[first] != values[at]:
                may_be_tags = kind == "labels" and source.task == "multiclass"
                raise UserError(
                    f"{table.path} gives {source.ids[at]} two {kind}: {values[first]!r} in row "
                    f"{table.rows[first].number} and {values[at]!r} in row {table.rows[at].number}"
                    + (". If both are right, pass --task multilabel" if may_be_tags else "")
                )
    return source.select([first == at for at, first in enumerate(firsts)])


def _own_split(
    path: Path, source: Source, origin: str, options: DataOptions, role: str | None = None
) -> Source:
    """The rows of a table that has its own split, less those that an option replaces."""
    roles = source.roles or []
    found = set(roles)
    if not found or (role and (len(found) == 1 or options.split_column == "plain")):
        return replace(source, roles=None)
    require(
        (role or "train") in found,
        f"{path} has no {role or 'train'} rows, by {origin}. To use all its rows, pass "
        "--split-column none",
    )
    given = {"train": None, "val": options.val_data, "test": options.test_data}
    kept = {role} if role else {name for name in found if given[name] in (None, path)}
    if len(found) > 1 and not (role and path == options.data):
        counts = [
            f"{roles.count(name)} {name}" + ("" if name in kept else " (left out)")
            for name in given
            if name in found
        ]
        source.notes.append(f"{path} is split by {origin}: {', '.join(counts)}")
    return source.select([name in kept for name in roles])


def _refuse_boxes(table: Table) -> None:
    columns = table.other_columns
    corners = table.titled(columns, _CORNER)
    sized = len(table.titled(columns, r"(b?box )?(w|h|width|height)")) > 1
    nested = _NESTED_BOXES.search("".join(cell for row in table.rows[:20] for cell in row.cells))
    ids = table.cells(table.id_column)
    # With one row an image, x, y and a size may as well be a tile's place in a slide.
    plain = len(set(ids)) == len(ids) and all(len(words(table.title(at))) == 1 for at in corners)
    has_corners = len(corners) > 3 or (len(corners) > 1 and sized and not plain)
    require(
        not (has_corners or nested or table.titled(columns, _BOXES) or _has_bare_corners(table)),
        f"{table.path} holds boxes. To find objects, use train-detector, with the boxes in "
        "VOC, YOLO or COCO form; to learn from whole images, pass --task",
    )


def _has_bare_corners(table: Table) -> bool:
    """Whether a table with no header has x1, y1, x2, y2 side by side in every row."""

    def is_box(cells: list[str]) -> bool:
        with suppress(ValueError):
            x1, y1, x2, y2 = map(float, cells)
            return x1 < x2 and y1 < y2
        return False

    return not table.header and any(
        all(is_box(row.cells[at : at + 4]) for row in table.rows) for at in table.other_columns
    )


def _refuse_masks(table: Table, paths: Sequence[Path], folder: Folder, look_above: bool) -> None:
    names = paths[0].parts[len(folder.root.parts) - 1 : -1]
    if look_above and any(map(_ANNOTATIONS.fullmatch, names)):  # A mask is known by its photo.
        folder = list_images(folder.root.parent, skip_locked=True)
    masks = {folder.root / file for file in find_masks(folder.root, folder.files)}
    for row, path in zip(table.rows, paths, strict=True):
        if path in masks:
            raise UserError(
                f"{table.path} row {row.number}: {row.cells[table.id_column]} names {path}, which "
                "is a mask. Pass the folder of the images to learn from as --image-dir"
            )


def read_ids(path: Path, options: DataOptions) -> tuple[Table, list[Path], Folder]:
    """A table, the file of each of its rows, and the folder that was searched."""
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
    table = read_table(
        path, files_named, options.encoding, options.id_column, no_ids, options.task == "multilabel"
    )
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
        has_rivals = len(missing) == len(paths) and table.other_columns
        first_is_missing = table.header is None and not files_named(table.cells(table.id_column)[0])
        raise UserError(
            f"{path}: no image under {root} for {some_of(missing)}. {elsewhere}; to carry on "
            "without them, pass --skip-bad"
            + ("; if another column names the files, pass --id-column" if has_rivals else "")
            + ("; if the first is a title, pass it as --id-column" if first_is_missing else "")
        )
    return table, paths, folder


def from_id_table(path: Path, options: DataOptions) -> Source:
    """Images to predict on, with their labels if the table plainly has them."""
    table, paths, _ = read_ids(path, options)
    source = Source(table.cells(table.id_column), paths)
    with nullcontext() if options.label_column else suppress(UserError):
        labelled = with_targets(source, table, options, split_columns(table, None), guess=False)
        # One label throughout is a sample submission's placeholder.
        if len(set(labelled.labels or ())) > 1 or options.label_column:
            return replace(labelled, notes=[])
    return source
