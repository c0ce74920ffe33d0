"""A table's text as rows of cells: delimited, or a JSON object a row."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path
from typing import NamedTuple

from ...utils.errors import require
from .names import has_image_suffix

SAMPLED_ROWS = 200
_DELIMITERS = ",;\t| "
_BLANK = re.compile(r"[-=+:`]*|sep=.?")  # With drawn lines, and Excel's note of the delimiter.

IsId = Callable[[str], object]


class Row(NamedTuple):
    number: int  # From 1, counting blank and title rows, as a spreadsheet shows it.
    cells: list[str]


def split_rows(text: str, delimiter: str) -> Iterator[Row]:
    """The rows that are not blank, with their cells unpadded."""
    lines = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    for number, line in enumerate(lines, 1):
        cells = [cell.strip().lstrip("\ufeff") for cell in line]  # Joined files keep their BOMs.
        if not _BLANK.fullmatch("".join(cells)):
            yield Row(number, cells)


def count_ids(rows: list[Row], is_id: IsId) -> list[int]:
    """How many different ids each column has in the first rows."""
    columns = zip_longest(*(row.cells for row in rows[:SAMPLED_ROWS]), fillvalue="")
    return [sum(bool(cell and is_id(cell)) for cell in set(column)) for column in columns]


def find_delimiter(text: str, is_id: IsId) -> str:
    if declared := re.match(r'"?sep=([^\r\n"])', text):
        return declared[1]

    def evidence(delimiter: str) -> tuple[int, int, int]:
        rows = list(islice(split_rows(text, delimiter), SAMPLED_ROWS))
        # The best column counts, since class codes in another can name 1.jpg by chance.
        named = max(count_ids(rows, is_id), default=0)
        suffixed = sum(any(map(has_image_suffix, row.cells)) for row in rows)
        split = 0 if delimiter == " " else sum(len(row.cells) > 1 for row in rows)
        return named, suffixed, split if 2 * split > len(rows) else 0

    return max(_DELIMITERS, key=evidence)


def json_rows(path: Path, text: str) -> tuple[list[str], list[Row]]:
    """The keys, and a row for each line or each item of one list. Nested values stay JSON."""

    def parse(part: str) -> object:
        with suppress(ValueError, RecursionError):
            return json.loads(part.lstrip("\ufeff"))
        return None

    if isinstance(whole := parse(text), list):
        records = dict(enumerate(whole, 1))
    else:
        lines = enumerate(io.StringIO(text, newline=None), 1)
        records = {number: parse(line) for number, line in lines if line.strip()}
    for number, record in records.items():
        require(
            isinstance(record, dict),
            f"{path} row {number} is not one whole JSON object. A table in JSON has an object "
            "for each image; annotations of boxes are for train-detector",
        )

    def cell(value: object) -> str:
        if isinstance(value, str | None):
            return (value or "").strip()
        return json.dumps(value, ensure_ascii=False)

    keys = list(dict.fromkeys(key for record in records.values() for key in record))
    rows = [Row(n, [cell(record.get(key)) for key in keys]) for n, record in records.items()]
    return keys, [row for row in rows if any(row.cells)]
