"""Finding the labels in a table: one column, or a column a class."""

import re
from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from functools import lru_cache

from ...utils.errors import require, some_of
from ...utils.spreadsheet import unescape
from .names import composed, loosely
from .tables import LABEL_TITLE, Table, words

_NEVER_LABELS = re.compile(
    r"index|unnamed \d+|row|split|set|subset|usage|k?fold|is valid|width|height|notes?|comments?"
)
_TRUTH = {"true": "1", "yes": "1", "false": "0", "no": "0", "": "0"}


def read_labels(
    table: Table, name: str | None = None, taken: Collection[int] = (), guess: bool = True
) -> list[str]:
    """A label for each row. Without `guess`, a column is not taken just for being the only one."""
    columns = [at for at in table.other_columns if at not in taken]
    if name:
        column = table.column(name, "--label-column")
        require(column != table.id_column, f"--label-column {name} holds the image ids")
    elif not table.titled(columns, LABEL_TITLE) and (one_hot := _one_hot(table, columns)):
        return one_hot
    else:
        column = find_label_column(table, columns, guess)
    labels = [composed(unescape(cell)) for cell in table.cells(column)]
    empty = [
        f"row {row.number} ({row.cells[table.id_column]})"
        for row, label in zip(table.rows, labels, strict=True)
        if label in ("", "#N/A")
    ]
    require(not empty, f"{table.path} has an empty label in {some_of(empty)}")
    _check_spelling(table, labels)
    return labels


def find_label_column(table: Table, columns: list[int], guess: bool = True) -> int:
    """The one among `columns` that is titled like labels, or else the only one that can be."""
    titled = table.titled(columns, LABEL_TITLE)
    others = [at for at in columns if not _is_bookkeeping(table, at)]
    varied = [at for at in others if _repeats(table.cells(at))]
    found = titled or table.titled(varied, rf".*\b{LABEL_TITLE}\b.*") or varied
    found = found or (others if guess else [])
    require(
        found,
        f"{table.path} has no column of labels"
        + (f"; if it is one of {table.describe(columns)}, pass --label-column" if columns else "")
        + ". If the images' folders are the classes, pass the folder that holds those as --data",
    )
    require(
        len(found) == 1,
        f"{table.path}: the labels could be in any of columns {table.describe(found)}; "
        "choose one with --label-column",
    )
    return found[0]


def _is_bookkeeping(table: Table, column: int) -> bool:
    """Row numbers, a split's name and the like."""
    title, cells = table.title(column), table.cells(column)
    counts_rows = column < table.id_column and len(set(cells)) == len(cells)
    numbered = not title and counts_rows and all(map(str.isdigit, cells))
    return numbered or not (title or any(cells)) or bool(_NEVER_LABELS.fullmatch(words(title)))


def _repeats(cells: list[str]) -> bool:
    """Whether the cells could be classes: mostly filled, neither all alike nor all different."""
    filled = [cell for cell in cells if cell]
    return 2 * len(filled) >= len(cells) and 1 < len(set(filled)) < len(filled)


def _one_hot(table: Table, columns: list[int]) -> list[str] | None:
    """The title of each row's marked column, if the table has a 0-or-1 column a class."""
    columns = [at for at in columns if table.title(at) and not _is_bookkeeping(table, at)]
    bits = {at: list(map(bit, table.cells(at))) for at in columns}
    flags = [at for at in columns if 2 * bits[at].count(None) < len(table.rows)]
    marked = [[at for at in flags if bits[at][row] != 0] for row in range(len(table.rows))]
    wrong = [
        table.rows[row].number
        for row, hot in enumerate(marked)
        if [bits[at][row] for at in hot] != [1]
    ]
    rivals = [at for at in columns if at not in flags and _repeats(table.cells(at))]
    if len({at for hot in marked for at in hot}) < 2 or (wrong and rivals):
        return None
    require(
        not wrong,
        f"{table.path} row {some_of(wrong)}: exactly one of columns {table.describe(flags)} must "
        "be 1 and the rest 0. To learn one of them alone, pass --label-column",
    )
    titles = {at: composed(table.title(at)) for at in flags}
    prefix = re.compile(rf"{LABEL_TITLE}_(?=.)", re.IGNORECASE)  # As pandas.get_dummies adds.
    if all(map(prefix.match, titles.values())):
        titles = {at: prefix.sub("", title, count=1) for at, title in titles.items()}
    return [titles[hot[0]] for hot in marked]


@lru_cache(maxsize=1024)
def bit(cell: str) -> int | None:
    with suppress(ValueError):
        number = float(_TRUTH.get(cell.casefold(), cell.replace(",", ".")))
        return int(number) if number in (0, 1) else None
    return None


def _check_spelling(table: Table, labels: list[str]) -> None:
    """Refuse "Cat" beside "cat" and 1 beside 1.0, which would silently split a class in two."""
    spellings: dict[str, dict[str, int]] = defaultdict(dict)
    for row, label in zip(table.rows, labels, strict=True):
        letter = len(label) == 1 and label.isalpha()  # "A" and "a" are real classes.
        spellings[label if letter else loosely(label)].setdefault(label, row.number)
    for rows in spellings.values():
        places = " and ".join(f"{label!r} in row {number}" for label, number in rows.items())
        require(
            len(rows) == 1,
            f"{table.path} has {places}. Spell them alike if they are one class, and further "
            "apart if not",
        )
