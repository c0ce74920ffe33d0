"""Finding and reading a table's labels: one column, a column a class, or lists of tags."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

from ...utils.errors import UserError, require, some_of
from ...utils.spreadsheet import unescape
from ...utils.tags import split_tags
from .names import composed, loosely, words
from .tables import LABEL_TITLE, Table

_NEVER_LABELS = re.compile(
    r"index|unnamed \d+|row|split|set|subset|usage|k?fold|is valid|width|height"
    r"|notes?|comments?|remarks?"
)
_TRUTH = {"true": "1", "yes": "1", "false": "0", "no": "0", "": "0"}

Tags = tuple[str, ...]


def named_columns(table: Table, name: str | None) -> list[int]:
    """The columns of --label-column, which is one title or several with commas between."""
    if not name:
        return []
    is_one = "," not in name or name in (table.header or ())
    names = [name] if is_one else [part.strip() for part in name.split(",") if part.strip()]
    columns = list(dict.fromkeys(table.column(part, "--label-column") for part in names or [name]))
    require(table.id_column not in columns, f"--label-column {name} holds the image ids")
    return columns


def find_label_column(table: Table, columns: list[int], guess: bool = True) -> int:
    """The one among `columns` that is titled like labels, or else the only one that can be."""
    titled = table.titled(columns, LABEL_TITLE)
    others = [at for at in columns if not is_bookkeeping(table, at)]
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
        "choose one with --label-column, or several with commas between and a --task",
    )
    return found[0]


def is_bookkeeping(table: Table, column: int) -> bool:
    """Row numbers, a split's name and the like."""
    title, cells = table.title(column), table.cells(column)
    counts_rows = column < table.id_column and len(set(cells)) == len(cells)
    numbered = not title and counts_rows and all(map(str.isdigit, cells))
    return numbered or not (title or any(cells)) or bool(_NEVER_LABELS.fullmatch(words(title)))


def _repeats(cells: list[str]) -> bool:
    """Whether the cells could be classes: mostly filled, neither all alike nor all different."""
    filled = [cell for cell in cells if cell]
    return 2 * len(filled) >= len(cells) and 1 < len(set(filled)) < len(filled)


def read_classes(table: Table, column: int) -> list[str]:
    labels = [composed(unescape(cell)) for cell in table.cells(column)]
    empty = [
        f"row {row.number} ({row.cells[table.id_column]})"
        for row, label in zip(table.rows, labels, strict=True)
        if label in ("", "#N/A")
    ]
    require(
        not empty,
        f"{table.path} has an empty label in {some_of(empty)}. Delete the rows that are not "
        "labelled yet; if an image may have no label, pass --task multilabel",
    )
    _check_spelling(table, [(label,) for label in labels])
    return labels


@lru_cache(maxsize=1024)
def bit(cell: str) -> int | None:
    with suppress(ValueError):
        number = float(_TRUTH.get(cell.casefold(), cell.replace(",", ".")))
        return int(number) if number in (0, 1) else None
    return None


def is_flag(table: Table, column: int) -> bool:
    """Whether most of its cells are 0 or 1, true or false."""
    return 2 * sum(bit(cell) is None for cell in table.cells(column)) < len(table.rows)


def class_columns(table: Table, columns: list[int], several: bool) -> list[int]:
    """The 0-or-1 columns, if they are the labels. `several` says that a row may mark several."""
    columns = [at for at in columns if table.title(at) and not is_bookkeeping(table, at)]
    flags = [at for at in columns if is_flag(table, at)]
    used = [at for at in flags if any(bit(cell) != 0 for cell in table.cells(at))]
    if several:
        return flags if len(used) > 1 or (used and flags == columns) else []
    has_rivals = any(_repeats(table.cells(at)) for at in columns if at not in flags)
    one_hot = all([b for at in flags if (b := bit(r.cells[at])) != 0] == [1] for r in table.rows)
    return flags if len(used) > 1 and (one_hot or not has_rivals) else []


def read_flags(table: Table, columns: list[int]) -> tuple[Tags, list[Tags]]:
    """The classes that the columns stand for, and those that each row marks."""
    titles = [composed(unescape(table.title(at))) for at in columns]
    require(
        all(titles) and len(set(titles)) == len(titles),
        f"{table.path}: columns {table.describe(columns)} each need a class's name as their title",
    )
    prefix = re.compile(rf"{LABEL_TITLE}_(?=.)", re.IGNORECASE)  # As pandas.get_dummies adds.
    if all(map(prefix.match, titles)):
        titles = [prefix.sub("", title, count=1) for title in titles]
    marked = []
    for row in table.rows:
        bits = [bit(row.cells[at]) for at in columns]
        if None in bits:
            at = columns[bits.index(None)]
            raise UserError(
                f"{table.path} row {row.number} has {row.cells[at]!r} in column "
                f"{table.describe([at])}, which should be 0 or 1. If that column is no class, "
                "name those that are with --label-column"
            )
        marked.append(tuple(title for title, on in zip(titles, bits, strict=True) if on))
    return tuple(titles), marked


def read_tags(table: Table, columns: list[int], separator: str) -> list[Tags]:
    """Each row's tags, from lists in one column or in several."""
    lists = [
        [composed(tag) for at in columns for tag in split_tags(unescape(row.cells[at]), separator)]
        for row in table.rows
    ]
    require(
        max(map(len, lists)) < 3 or not all(bit(tag) is not None for tags in lists for tag in tags),
        f"{table.path} has lists of 0 and 1. Give each class a column with its name as the title",
    )
    _check_spelling(table, lists)
    return [tuple(dict.fromkeys(tags)) for tags in lists]


def _check_spelling(table: Table, labels: Sequence[Sequence[str]]) -> None:
    """Refuse "Cat" beside "cat" and 1 beside 1.0, which would silently split a class in two."""
    spellings: dict[str, dict[str, int]] = defaultdict(dict)
    for row, names in zip(table.rows, labels, strict=True):
        for label in names:
            letter = len(label) == 1 and label.isalpha()  # "A" and "a" are real classes.
            spellings[label if letter else loosely(label)].setdefault(label, row.number)
    for rows in spellings.values():
        places = " and ".join(f"{label!r} in row {number}" for label, number in rows.items())
        require(
            len(rows) == 1,
            f"{table.path} has {places}. Spell them alike if they are one class, and further "
            "apart if not",
        )
