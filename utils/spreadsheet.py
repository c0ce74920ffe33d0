"""Writing CSV files in which users' names stay text when a spreadsheet opens them."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path

from .files import atomic_write

# A spreadsheet runs a cell that begins with one of these signs. A plain number does no harm.
_FORMULA = re.compile(r"(?![-+](\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\Z)\s*[-+=@]")


def escape(cell: str) -> str:
    """=1+1.jpg gives '=1+1.jpg, which a spreadsheet takes for text."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def unescape(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell, 1) else cell


def write_csv(
    path: Path, rows: Iterable[Iterable[object]], delimiter: str = ",", exact: bool = False
) -> None:
    """The header is the first of `rows`. `exact` escapes nothing, as a scorer needs."""
    with (
        atomic_write(path) as temporary,
        # A file's name need not be valid UTF-8, and its id must still be exact.
        temporary.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file,
    ):
        writer = csv.writer(file, delimiter=delimiter, lineterminator="\n")
        writer.writerows(rows if exact else (map(escape, map(str, row)) for row in rows))
