"""What the columns of a sample submission ask for, by their titles and their placeholders."""

import re
from collections.abc import Sequence
from pathlib import Path

from ...utils.errors import UserError, require, some_of
from .labels import find_label_column
from .names import composed, loosely, words
from .tables import LABEL_TITLE, Table

FRACTION = re.compile(r"[01]?[.,]\d+|\d(\.\d+)?e-\d+", re.IGNORECASE)
_CLASS_PREFIX = re.compile(r"^(class|label|category|target|prob|probability|pred|p|is|has)[-_ ]")
_PROBABILITY_TITLE = re.compile(r"\b(prob|proba|probability|score|confidence)\b")


def class_columns(table: Table, classes: Sequence[str]) -> dict[int, int]:
    """The columns whose titles name classes, by the spelling that matches the most."""

    def plain(title: str) -> str:
        return loosely(words(_CLASS_PREFIX.sub("", title.casefold())))

    matches = []
    for spell in (composed, loosely, plain):
        known = {spell(name): at for at, name in enumerate(classes)}
        titles = {at: spell(table.title(at)) for at in table.other_columns if table.title(at)}
        matches.append({at: known[title] for at, title in titles.items() if title in known})
    return max(matches, key=lambda match: len(set(match.values())))


def holds_labels(table: Table, column: int, classes: Sequence[str]) -> bool:
    """Whether the one column titled for a class is for labels, as a class may be called "label"."""
    is_label_title = re.fullmatch(LABEL_TITLE, words(table.title(column)))
    return bool(is_label_title) and (len(classes) > 2 or set(table.cells(column)) <= set(classes))


def positive_class(title: str, classes: Sequence[str]) -> int:
    """The one of two classes that a title such as "P(cancer)" names, or else the second."""
    named = [at for at, name in enumerate(classes) if f" {words(name)} " in f" {words(title)} "]
    return max(named, key=lambda at: (len(classes[at]), at), default=1)


def check_no_other_classes(table: Table, by_class: dict[int, int], classes: Sequence[str]) -> None:
    """A column filled with the same placeholders as the classes' is a class too."""
    placeholders = {cell for at in by_class for cell in table.cells(at)}
    unknown = [
        at
        for at in table.other_columns
        if at not in by_class
        and table.title(at)
        and all(cell in placeholders or FRACTION.fullmatch(cell) for cell in table.cells(at))
    ]
    require(
        not unknown,
        f"{table.path} has columns {table.describe(unknown)}, which are not among the run's "
        f"classes: {some_of(classes, 10)}",
    )


def prediction_column(table: Table, classes: Sequence[str]) -> int:
    if len(table.other_columns) == 1:
        return table.other_columns[0]
    try:
        return find_label_column(table, table.other_columns)
    except UserError as error:
        raise UserError(
            f"{table.path} must have one column for the label, or one for each of the run's "
            f"classes ({some_of(classes, 10)}), but has {table.describe(table.other_columns)}"
        ) from error


def wants_probability(title: str, values: set[str], classes: Sequence[str]) -> bool:
    if _PROBABILITY_TITLE.search(words(title)):
        return True
    fractions = [value for value in values.difference(classes) if FRACTION.fullmatch(value)]
    # With more than two classes, or codes such as 1 and 2, "1.0" is only how pandas writes 1.
    coded = len(classes) > 2 or (all(map(str.isdigit, classes)) and "0" not in classes)
    return any(not (coded and loosely(value).isdigit()) for value in fractions)


def label_codes(path: Path, values: set[str], classes: Sequence[str]) -> Sequence[str]:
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
