"""A table as a data set: each row's file, label, group and split."""

from contextlib import nullcontext, suppress
from pathlib import Path

from ...utils.errors import UserError, some_of
from .base import DataOptions, Source
from .folders import list_images, split_role
from .labels import read_labels
from .names import NameIndex
from .tables import Table, read_table, words


def from_label_table(path: Path, options: DataOptions) -> Source:
    group_column = options.group_column
    table, paths = read_ids(path, options)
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


def read_ids(path: Path, options: DataOptions) -> tuple[Table, list[Path]]:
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


def from_id_table(path: Path, options: DataOptions) -> Source:
    """Images to predict on, with their labels if the table plainly has them."""
    labels = None
    table, paths = read_ids(path, options)
    with nullcontext() if options.label_column else suppress(UserError):
        labels = read_labels(table, options.label_column, guess=False)
    # One label throughout is a sample submission's placeholder.
    plain = labels and (len(set(labels)) > 1 or options.label_column)
    return Source(table.cells(table.id_column), paths, labels if plain else None)
