"""Predictions as a CSV file: in our own form, or in the form of a sample submission."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, repeat
from pathlib import Path

import numpy as np

from ...utils.errors import UserError, require, some_of
from ...utils.evaluation.metrics import METRICS
from ...utils.evaluation.predictions import Predictions
from ...utils.spreadsheet import write_csv
from ...utils.tags import find_separator, join_tags, split_tags
from ...utils.tasks import Task
from .amounts import is_number
from .names import NameIndex
from .sample_columns import (
    FRACTION,
    check_no_other_classes,
    class_columns,
    holds_labels,
    label_codes,
    positive_class,
    prediction_column,
    wants_probability,
)
from .tables import Table, read_table


def write_predictions(path: Path, predictions: Predictions, with_probabilities: bool) -> None:
    """`image,label` and, if asked, a column a class; in regression, a column for each number.

    An image that could not be read gets empty cells.
    """
    task = predictions.task
    if task.name == "regression":
        header, rows = [*task.classes], _decisions(predictions)
    else:
        header = ["label", *(task.classes if with_probabilities else ())]
        labels = _labels(predictions, task.classes, getattr(task, "separator", " "))
        chances = _probabilities(predictions) if with_probabilities else repeat([])
        rows = ([label, *row] for label, row in zip(labels, chances, strict=False))
    named = ([name, *row] for name, row in zip(predictions.ids, rows, strict=True))
    write_csv(path, chain([["image", *header]], named))


@dataclass(frozen=True)
class Sample:
    """A sample submission, matched to a run's ids and outputs."""

    table: Table
    positions: list[int]  # Of each of its rows among the run's ids.
    meaning: str = ""  # What `write` fills in, for the user to check.
    label_column: int | None = None
    codes: Sequence[str] = ()  # The run's classes, as that column spells them.
    separator: str = " "  # Between the tags in it.
    output_columns: dict[int, int] = field(default_factory=dict)  # column: output
    as_probabilities: bool = False  # Or else those columns get decisions: numbers, or 0 and 1.
    decimal_mark: str = "."

    def write(self, path: Path, predictions: Predictions) -> None:
        """`predictions` has the rows and the outputs that were given to `read_sample`."""
        if self.label_column is not None:
            labels = _labels(predictions, self.codes, self.separator)
            filled = [{self.label_column: label} for label in labels]
        else:
            numbers = (_probabilities if self.as_probabilities else _decisions)(predictions)
            columns = self.output_columns.items()
            filled = [
                {at: row[output].replace(".", self.decimal_mark) for at, output in columns}
                for row in numbers
            ]
        rows = (
            [filled[position].get(at, cell) for at, cell in enumerate(row.cells)]
            for row, position in zip(self.table.rows, self.positions, strict=True)
        )
        header = [self.table.header] if self.table.header else []
        write_csv(path, chain(header, rows), self.table.delimiter, exact=True)


def read_sample(path: Path, ids: Sequence[str], task: Task, encoding: str | None = None) -> Sample:
    """Check everything that could keep the submission from being written."""
    first_positions: dict[str, int] = {}
    for position, name in enumerate(ids):
        first_positions.setdefault(name, position)
    names = list(first_positions)
    index = NameIndex(names)
    no_ids = f"names none of the images to predict, such as {some_of(names, 3)}"
    table = read_table(path, index.find, encoding, no_ids=no_ids)
    positions = [first_positions[name] for name in _match_ids(table, names, index)]
    require(table.other_columns, f"{path} has no column for the predictions")
    fill = {"multiclass": _for_classes, "multilabel": _for_tags, "regression": _for_numbers}
    sample = fill[task.name](Sample(table, positions), task)
    cells = {cell for at in sample.output_columns for cell in table.cells(at)}
    has_commas = any(re.fullmatch(r"-?\d+,\d+", cell) for cell in cells) and table.delimiter != ","
    return replace(sample, decimal_mark="," if has_commas else ".")


def _for_classes(sample: Sample, task: Task) -> Sample:
    table, classes = sample.table, task.classes
    by_class = class_columns(table, classes)
    if len(by_class) == 1 and holds_labels(table, min(by_class), classes):
        by_class = {}
    is_binary = len(classes) == 2
    if len(by_class) == len(classes) or (is_binary and len(table.other_columns) == 1 and by_class):
        check_no_other_classes(table, by_class, classes)
        return _with_probabilities(sample, by_class, classes)
    lacking = [name for at, name in enumerate(classes) if at not in by_class.values()]
    require(not by_class, f"{table.path} has no column for the run's classes {some_of(lacking)}")
    column = prediction_column(table, classes)
    title, values = table.title(column), set(table.cells(column)) - {""}
    by_metric = is_binary and _scores_probabilities(task) and all(map(is_number, values))
    if by_metric or wants_probability(title, values, classes):
        require(
            is_binary,
            f"{table.path} has one column of probabilities, but the run has {len(classes)} classes",
        )
        return _with_probabilities(sample, {column: positive_class(title, classes)}, classes)
    codes, where = label_codes(table.path, values, classes), table.describe([column])
    return replace(sample, meaning=f"labels in column {where}", label_column=column, codes=codes)


def _for_tags(sample: Sample, task: Task) -> Sample:
    table, classes = sample.table, task.classes
    if by_class := class_columns(table, classes):  # A contest may score only some of the tags.
        check_no_other_classes(table, by_class, classes)
        cells = {cell for at in by_class for cell in table.cells(at)}
        if _scores_probabilities(task) or any(map(FRACTION.fullmatch, cells)):
            return _with_probabilities(sample, by_class, classes)
        meaning = f"0 or 1 in column {table.describe(list(by_class))}"
        return replace(sample, meaning=meaning, output_columns=by_class)
    column = prediction_column(table, classes)
    cells = set(table.cells(column)) - set(classes)
    separator = find_separator(list(cells))
    if separator == " " and not any(" " in cell for cell in cells):  # It shows no list.
        separator = getattr(task, "separator", " ")
    tags = {tag for cell in cells for tag in split_tags(cell, separator)}
    codes = label_codes(table.path, tags, classes)
    meaning = f"lists of tags in column {table.describe([column])}"
    return replace(sample, meaning=meaning, label_column=column, codes=codes, separator=separator)


def _for_numbers(sample: Sample, task: Task) -> Sample:
    table, titles = sample.table, task.classes
    by_title = class_columns(table, titles)
    if not by_title and len(titles) == 1:
        by_title = {prediction_column(table, titles): 0}
    elif not table.header and len(table.other_columns) == len(titles):
        by_title = {at: output for output, at in enumerate(table.other_columns)}
    require(by_title, f"{table.path} has none of the run's columns: {some_of(titles, 10)}")
    check_no_other_classes(table, by_title, titles)
    filled = [
        f"{titles[output]} in column {table.describe([at])}" for at, output in by_title.items()
    ]
    return replace(sample, meaning=some_of(filled), output_columns=by_title)


def _scores_probabilities(task: Task) -> bool:
    return not METRICS[task.metric].takes_decisions


def _with_probabilities(sample: Sample, columns: dict[int, int], classes: Sequence[str]) -> Sample:
    meaning = "a column of probabilities for each class"
    if len(columns) == 1:
        [(column, index)] = columns.items()
        meaning = (
            f"the probability of {classes[index]!r} in column {sample.table.describe([column])}"
        )
    return replace(sample, meaning=meaning, output_columns=columns, as_probabilities=True)


def _match_ids(table: Table, names: list[str], index: NameIndex) -> list[str]:
    """The one of `names` that each row means."""
    matched, missing = [], []
    for row, cell in zip(table.rows, table.cells(table.id_column), strict=True):
        found = [names[at] for at in index.find(cell)]
        if len(found) > 1:
            raise UserError(
                f"{table.path} row {row.number}: {cell} could be any of {some_of(found)}"
            )
        matched += found
        if not found:
            missing.append(f"{cell} (row {row.number})")
    require(not missing, f"{table.path} asks for images that --data lacks: {some_of(missing)}")
    wanted = set(matched)
    extra = [name for name in names if name not in wanted]
    require(not extra, f"--data has images that {table.path} lacks: {some_of(extra)}")
    return matched


def _labels(predictions: Predictions, codes: Sequence[str], separator: str) -> list[str]:
    code = dict(zip(predictions.classes, codes, strict=True))
    if predictions.task.name == "multiclass":
        return [code.get(label, "") for label in predictions.labels]
    return [
        "" if tags is None else join_tags([code[tag] for tag in tags], separator)
        for tags in predictions.labels
    ]


def _probabilities(predictions: Predictions) -> Iterator[list[str]]:
    return (["" if np.isnan(p) else f"{p:.7g}" for p in row] for row in predictions.values)


def _decisions(predictions: Predictions) -> Iterator[list[str]]:
    """Numbers in full, and whole ones such as grades with no decimals."""
    for row, logits in zip(predictions.decisions, predictions.logits, strict=True):
        unread = np.isnan(logits).any()
        yield ["" if unread else str(number).removesuffix(".0") for number in row]
