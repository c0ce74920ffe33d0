"""Rows that are only trained on: a table of outside data, or `predict`'s own output."""

from contextlib import suppress
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np

from ...utils.errors import UserError, require, some_of
from ...utils.spreadsheet import unescape
from ...utils.tasks import Task
from .amounts import read_numbers
from .base import DataOptions, Source
from .label_tables import read_ids, without_repeats
from .label_tasks import as_task, with_targets
from .labels import named_columns
from .table_splits import fold_column, group_columns, read_groups, split_columns
from .tables import Table, read_text


def from_extra_table(path: Path, options: DataOptions, task: Task, min_confidence: float) -> Source:
    """The rows that have a label, as sure as `min_confidence`. The table's split does not count."""
    is_own = read_text(path, options.encoding).startswith("image,")
    options = DataOptions.of(
        vars(options) | {"task": task.name, "id_column": "image" if is_own else options.id_column}
    )
    table, paths, _ = read_ids(path, options)
    total, options = len(paths), replace(options, label_column=_label_column(table, options, task))
    named = named_columns(table, options.label_column)
    chances = _probability_columns(table, task)
    require(
        chances or not min_confidence,
        f"{path} has no column of probabilities for each class, so no confidence. Write it with "
        "predict --probabilities" + (", which regression lacks" * (task.name == "regression")),
    )
    # predict leaves an unreadable image's cells empty, but an empty list of tags is a label.
    needed = chances if task.name == "multilabel" else named
    filled = [not needed or any(row.cells[at] for at in needed) for row in table.rows]
    table = replace(table, rows=list(compress(table.rows, filled)))
    require(table.rows, f"{path} has no row with a label")

    splits = [] if chances else split_columns(table, None, named)
    taken, group = [*splits, *chances], []
    with suppress(UserError):  # The options describe --data, whose columns this table may lack.
        taken += filter(None, [fold_column(table, None, named + taken)])
        group = group_columns(table, options, named + taken)
    source = Source(table.cells(table.id_column), list(compress(paths, filled)))
    if group:
        source, taken = replace(source, groups=read_groups(table, group, False)), taken + group
    separator = getattr(task, "separator", None) if is_own and named == [1] else None
    source = with_targets(source, table, options, taken, separator)
    source = as_task(source, replace(source, titles=task.classes), str(path))
    targets = known_targets(source, task, path)
    if min_confidence:
        sure = (_confidence(table, chances, targets) >= min_confidence).tolist()
        require(any(sure), f"{path} has no row with a confidence of {min_confidence:g} or more")
        table, source = replace(table, rows=list(compress(table.rows, sure))), source.select(sure)
    source = without_repeats(table, source)
    note = f"{len(source.ids)} of the {total} rows of {path} are extra training rows"
    note += f", whatever column {table.describe(splits)} says" if splits else ""
    return replace(source, notes=[note])


def known_targets(source: Source, task: Task, path: Path) -> np.ndarray:
    try:
        return task.encode(source.labels or [])
    except KeyError as error:
        raise UserError(
            f"{path} has the label {error}, which --data lacks: {some_of(task.classes, 10)}"
        ) from None


def _column_name(table: Table, column: int) -> str:
    """Its number, unless that is the title of another column, as a class's may be."""
    number = str(column + 1)
    return table.title(column) if number in (table.header or ()) else number


def _label_column(table: Table, options: DataOptions, task: Task) -> str | None:
    """The columns that `predict` writes, or else those named for --data, if the table has them."""
    titles = [unescape(title) for title in table.header or ()]
    if task.name == "regression" and set(task.classes) <= set(titles):
        return ",".join(_column_name(table, titles.index(name)) for name in task.classes)
    if titles[:2] == ["image", "label"]:
        return _column_name(table, 1)
    with suppress(UserError):
        named_columns(table, options.label_column)
        return options.label_column
    return None


def _probability_columns(table: Table, task: Task) -> list[int]:
    """A column for each class, after the ids and the labels."""
    columns = {unescape(title): at for at, title in enumerate(table.header or ()) if at > 1}
    if task.name == "regression" or table.title(1) != "label" or set(task.classes) - set(columns):
        return []
    return [columns[name] for name in task.classes]


def _confidence(table: Table, columns: list[int], targets: np.ndarray) -> np.ndarray:
    """The probability of each row's class, or that of its least sure yes or no to a tag [N]."""
    chances = np.array([read_numbers(table, at) for at in columns]).T
    if targets.ndim == 1:
        return chances[np.arange(len(targets)), targets]
    return np.where(targets > 0, chances, 1 - chances).min(1)
