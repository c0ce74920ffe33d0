"""Numbers as people write them: 1234.5, 1,234.50, 1.234,5, $12 or 7%."""

import math
import re
from collections.abc import Sequence

from ...utils.errors import UserError
from .tables import Table

_UNIT = re.compile(r"\s*[$€£¥₹%]\s*")
_GROUP = r" '\xa0\u202f"
_FORMS = {
    point: re.compile(
        rf"[-+]?(([1-9]\d{{0,2}}([{other}{_GROUP}]\d{{3}})+|\d+)([{point}]\d*)?|[{point}]\d+)"
        r"([eE][-+]?\d+)?"
    )
    for point, other in (".,", ",.")
}


def parse_number(cell: str, point: str = ".") -> float | None:
    """The cell's value if `point` is the decimal mark, or None."""
    text = _UNIT.sub("", cell).replace("\u2212", "-")
    if not _FORMS[point].fullmatch(text):
        return None
    value = float(re.sub(rf"[^-+\deE{point}]", "", text).replace(",", "."))
    return value if math.isfinite(value) else None


def is_number(cell: str) -> bool:
    return any(parse_number(cell, point) is not None for point in _FORMS)


def holds_numbers(cells: Sequence[str]) -> bool:
    """Whether nearly all the filled cells are numbers. The rest are then faults to name."""
    values = {cell: is_number(cell) for cell in set(cells) if cell}
    filled = [values[cell] for cell in cells if cell]
    return sum(filled) > 0.7 * len(filled)


def decimal_mark(cells: Sequence[str]) -> str | None:
    """The mark that more of the cells fit, or None if they fit both."""
    dots, commas = (sum(parse_number(c, point) is not None for c in set(cells)) for point in ".,")
    return None if dots == commas else "." if dots > commas else ","


def read_numbers(table: Table, column: int) -> list[float]:
    """One decimal mark holds for the whole column."""
    cells, where = table.cells(column), f"in column {table.describe([column])}"
    mark = decimal_mark(cells)
    point = mark or ("," if table.delimiter == ";" else ".")  # Decimal commas bring semicolons.
    numbers = []
    for row, cell in zip(table.rows, cells, strict=True):
        if (number := parse_number(cell, point)) is None:
            raise UserError(
                f"{table.path} row {row.number} has {repr(cell) if cell else 'nothing'} {where}, "
                f"which should be a number such as 1{point}5"
            )
        if not mark and ("," if point == "." else ".") in cell:
            raise UserError(
                f"{table.path} row {row.number}: {cell} {where} could have decimals or thousands. "
                "Leave out the marks of thousands, or add a 0 to the decimals"
            )
        numbers.append(number)
    return numbers
