"""Predictions as a CSV file: in our own form, or in the form of a sample submission."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np

from ...utils.errors import UserError, require, some_of
from ...utils.spreadsheet import write_csv
from .labels import find_label_column
from .names import NameIndex, composed, loosely
from .tables import LABEL_TITLE, Table, read_table, words

_FRACTION = re.compile(r"[01]?[.,]\d+|\d(\.\d+)?e-\d+", re.IGNORECASE)
_CLASS_PREFIX = re.compile(r"^(class|label|category|target|prob|probability|pred|p|is|has)[-_ ]")
_PROBABILITY_TITLE = re.compile(r"\b(prob|proba|probability|score|confidence)\b")


def write_predictions(
    path: Path,
    ids: Sequence[str],
    classes: Sequence[str],
    probabilities: np.ndarray,
    with_probabilities: bool,
) -> None:
    """`image,label`, and a column a class if asked. A row of NaN gets empty cells."""
    header = ["image", "label", *(classes if with_probabilities else ())]
    rows = (
        [name, _label(row, classes), *map(_number, row if with_probabilities else ())]
        for name, row in zip(ids, probabilities, strict=True)
    )
    write_csv(path, chain([header], rows))


@dataclass(frozen=True)
class Sample:
    """A sample submission, matched to a run's ids and classes."""

    table: Table
    positions: list[int]  # Of each of its rows among the run's ids.
    codes: Sequence[str]  # The run's classes, as the sample spells them.
    label_column: int | None
    probability_columns: dict[int, int]  # column: class

    @property
    def meaning(self) -> str:
        """What `write` fills in, for the user to check."""
        if self.label_column is not None:
            return f"labels in column {self.table.describe([self.label_column])}"
        if len(self.probability_columns) > 1:
            return "a column of probabilities for each class"
        [(column, index)] = self.probability_columns.items()
        return f"the probability of {self.codes[index]!r} in column {self.table.describe([column])}"

    def write(self, path: Path, probabilities: np.ndarray) -> None:
        """`probabilities` is [N, K], in the order of the ids and classes given to `read_sample`."""

        def filled(cells: list[str], row: np.ndarray) -> list[str]:
            new = {at: _number(row[index]) for at, index in self.probability_columns.items()}
            if self.label_column is not None:
                new[self.label_column] = _label(row, self.codes)
            return [new.get(at, cell) for at, cell in enumerate(cells)]

        pairs = zip(self.table.rows, self.positions, strict=True)
        rows = (filled(row.cells, probabilities[position]) for row, position in pairs)
        header = [self.table.header] if self.table.header else []
        write_csv(path, chain(header, rows), self.table.delimiter, exact=True)


def read_sample(
    path: Path, ids: Sequence[str], classes: Sequence[str], encoding: str | None = None
) -> Sample:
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
    by_class = _class_columns(table, classes)
    if len(by_class) == 1 and _holds_labels(table, min(by_class), classes):
        by_class = {}
    if len(by_class) == len(classes) or (
        len(classes) == 2 and len(table.other_columns) == 1 and by_class
    ):
        _check_no_other_classes(table, by_class, classes)
        return Sample(table, positions, classes, None, by_class)
    lacking = [name for at, name in enumerate(classes) if at not in by_class.values()]
    require(not by_class, f"{path} has no column for the run's classes {some_of(lacking)}")
    column = _prediction_column(table, classes)
    values = set(table.cells(column)) - {""}
    if _wants_probability(table.title(column), values, classes):
        require(
            len(classes) == 2,
            f"{path} has one column of probabilities, but the run has {len(classes)} classes",
        )
        return Sample(
            table, positions, classes, None, {column: _positive_class(table.title(column), classes)}
        )
    return Sample(table, positions, _codes(path, values, classes), column, {})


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


def _class_columns(table: Table, classes: Sequence[str]) -> dict[int, int]:
    """The columns whose titles name classes, by the spelling that matches the most."""

    def plain(title: str) -> str:
        return loosely(words(_CLASS_PREFIX.sub("", title.casefold())))

    matches = []
    for spell in (composed, loosely, plain):
        known = {spell(name): at for at, name in enumerate(classes)}
        titles = {at: spell(table.title(at)) for at in table.other_columns if table.title(at)}
        matches.append({at: known[title] for at, title in titles.items() if title in known})
    return max(matches, key=lambda match: len(set(match.values())))


def _holds_labels(table: Table, column: int, classes: Sequence[str]) -> bool:
    """Whether the one column titled for a class is for labels, as a class may be called "label"."""
    is_label_title = re.fullmatch(LABEL_TITLE, words(table.title(column)))
    return bool(is_label_title) and (len(classes) > 2 or set(table.cells(column)) <= set(classes))


def _positive_class(title: str, classes: Sequence[str]) -> int:
    """The one of two classes that a title such as "P(cancer)" names, or else the second."""
    named = [at for at, name in enumerate(classes) if f" {words(name)} " in f" {words(title)} "]
    return max(named, key=lambda at: (len(classes[at]), at), default=1)


def _check_no_other_classes(table: Table, by_class: dict[int, int], classes: Sequence[str]) -> None:
    """A column filled with the same placeholders as the classes' is a class too."""
    placeholders = {cell for at in by_class for cell in table.cells(at)}
    unknown = [
        at
        for at in table.other_columns
        if at not in by_class
        and table.title(at)
        and all(cell in placeholders or _FRACTION.fullmatch(cell) for cell in table.cells(at))
    ]
    require(
        not unknown,
        f"{table.path} has columns {table.describe(unknown)}, which are not among the run's "
        f"classes: {some_of(classes, 10)}",
    )


def _prediction_column(table: Table, classes: Sequence[str]) -> int:
    if len(table.other_columns) == 1:
        return table.other_columns[0]
    try:
        return find_label_column(table, table.other_columns)
    except UserError as error:
        raise UserError(
            f"{table.path} must have one column for the label, or one for each of the run's "
            f"classes ({some_of(classes, 10)}), but has {table.describe(table.other_columns)}"
        ) from error


def _wants_probability(title: str, values: set[str], classes: Sequence[str]) -> bool:
    if _PROBABILITY_TITLE.search(words(title)):
        return True
    fractions = [value for value in values.difference(classes) if _FRACTION.fullmatch(value)]
    # With more than two classes, or codes such as 1 and 2, "1.0" is only how pandas writes 1.
    coded = len(classes) > 2 or (all(map(str.isdigit, classes)) and "0" not in classes)
    return any(not (coded and loosely(value).isdigit()) for value in fractions)


def _codes(path: Path, values: set[str], classes: Sequence[str]) -> Sequence[str]:
    """The classes as the sample spells them. One value throughout is a mere placeholder."""
    unknown = sorted({composed(value) for value in values}.difference(map(composed, classes)))
    if len(values) <= 1 or not unknown:
        return classes
    spelling = {loosely(value): value for value in values}
    require(
        sorted(spelling) == sorted(map(loosely, classes)),
        f"{path} has the labels {some_of(unknown)}, which are not among the run's classes: "
        f"{some_of(classes, 10)}. Train with the labels that the submission needs",
    )
    return [spelling[loosely(name)] for name in classes]


def _label(row: np.ndarray, classes: Sequence[str]) -> str:
    return "" if np.isnan(row).any() else classes[int(row.argmax())]


def _number(probability: float) -> str:
    return "" if np.isnan(probability) else f"{probability:.7g}"
