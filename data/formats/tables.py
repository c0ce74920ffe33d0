"""The one table reader: a delimited text file with a column of image ids.

The cells that name images show what the delimiter is, which column holds the ids and where the
rows begin. That is far surer than the look of the text.
"""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from charset_normalizer import from_bytes

from ...utils.errors import UserError, require, some_of
from .names import has_image_suffix, loosely, words
from .rows import SAMPLED_ROWS, IsId, Row, count_ids, find_delimiter, json_rows, split_rows

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_FEWEST_PIXELS = 64
_NOT_TEXT = {
    (
        b"PK\3\4",
        b"\xd0\xcf\x11\xe0",
    ): "a spreadsheet or a zip archive: save it as CSV, or unpack it",
    (b"PAR1\x15", b"ARROW1\0", b"\xff\xff\xff\xff"): "a Parquet or Arrow file: save its images "
    "as files, and its labels as CSV",
}
# Any bytes decode as cp1252, but other scripts come out as what no Western text has: a word with
# no plain letter, four accents in a row, or a rare sign.
_NOT_WESTERN = re.compile(
    r"(?<![A-Za-z\x80-\uffff])(?![€£«»…]+(?![\xa1-\uffff]))[\xa1-\uffff]{2,3}(?![A-Za-z])"
    r"|[\xa1-\uffff]{4}|[ƒ†‡¤¦¨¬¯\xb8\u02c6\u02dc\u201a]"
)
LABEL_TITLE = r"(labels?|class(es)?|category|target|y|species|breed|diagnosis|prediction|predicted)"
_IMAGE_TITLE = re.compile(r"image|img|file|photo|picture|path")
_NAMES_TITLE = re.compile(r"(image|img|photo|picture|file|path) ?(file|path|id)? ?(name)?|fname")
_MASK_TITLE = re.compile(r"mask|trimap|\bseg|annotation|\blabel")
_ID_TITLE = re.compile(r"\b(id|name|fname|guid|uuid)\b")


@dataclass(frozen=True)
class Table:
    """Every row has the same number of cells, and so has the header if there is one."""

    path: Path
    delimiter: str
    header: list[str] | None
    rows: list[Row]
    id_column: int

    @property
    def other_columns(self) -> list[int]:
        return [at for at in range(len(self.rows[0].cells)) if at != self.id_column]

    def cells(self, column: int) -> list[str]:
        return [row.cells[column] for row in self.rows]

    def title(self, column: int) -> str:
        return _cell(self.header or [], column)

    def titled(self, columns: Sequence[int], pattern: str | re.Pattern[str]) -> list[int]:
        """Those of `columns` whose title, in plain form, is `pattern`."""
        return [at for at in columns if re.fullmatch(pattern, words(self.title(at)))]

    def describe(self, columns: Sequence[int]) -> str:
        return some_of([repr(self.title(at)) if self.title(at) else at + 1 for at in columns], 12)

    def column(self, name: str, option: str) -> int:
        """The column with this title, or with this number counted from 1."""
        columns = range(len(self.rows[0].cells))
        found = (
            [at for at in columns if self.title(at) == name]
            or [at for at in columns if self.title(at) and words(self.title(at)) == words(name)]
            or [at for at in columns if str(at + 1) == name]
        )
        require(
            len(found) == 1,
            f"{option} {name}: {self.path} has {'several columns' if found else 'no column'} of "
            f"that name. Give a title, or a number counted from 1: {self.describe(columns)}",
        )
        return found[0]


def read_table(
    path: Path,
    is_id: IsId,
    encoding: str | None = None,
    id_column: str | None = None,
    no_ids: str = "names no image",
    has_lists: bool = False,
) -> Table:
    """`is_id` tells whether a cell names a known image; `no_ids` is the complaint if none does.

    With `has_lists`, a list of labels at the end of a row needs no quotes.
    """
    is_id = cache(is_id)

    def is_image(cell: str) -> bool:  # "a.jpg" is an id even when its file is missing.
        return bool(cell and (has_image_suffix(cell) or is_id(cell)))

    text, header, delimiter = read_text(path, encoding), None, ","
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or re.match(r'\s*\{\s*"', text):
        header, rows = json_rows(path, text)
    else:
        try:
            delimiter = find_delimiter(text, is_id)
            rows = list(split_rows(text, delimiter))
        except csv.Error as error:
            raise UserError(f"{path} is not a table, or has an unclosed quote ({error})") from error
    require(rows, f"{path} is empty")
    counts = count_ids(rows, is_image)
    require(
        max(counts) or len(re.findall(r"[\d.]+", " ".join(rows[-1].cells))) < _FEWEST_PIXELS,
        f"{path} holds pixel values, not names of images. Save each row as an image file, in a "
        "folder for its class",
    )
    require(max(counts), f"{path}, which begins {text.strip()[:40]!r}, {no_ids}")
    # Row numbers and class codes can name files such as 1.jpg by chance, so there may be rivals.
    readings = [
        Table(path, delimiter, header, rows, at)
        if header
        else _read_from(path, delimiter, rows, at, is_image, id_column)
        for at, count in enumerate(counts)
        if count and (id_column or 2 * count >= max(counts))
    ]
    table = _choose(readings, id_column, no_ids)
    table = _with_lists(table) if has_lists else table
    _check_rows(table, is_image)
    return table


def read_text(path: Path, encoding: str | None = None) -> str:
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    for signatures, kind in _NOT_TEXT.items():
        require(not raw.startswith(signatures), f"{path} is {kind}")
    # An empty sample turns off the scoring of prose, which misjudges lists of ids and symbols:
    # the first encoding that fits every byte wins.
    match = from_bytes(
        raw,
        cp_isolation=[encoding] if encoding else _ENCODINGS,
        steps=1,
        chunk_size=0,
        preemptive_behaviour=False,
    ).best()
    advice = "Name its encoding with --encoding, such as cp1251, shift_jis, gbk or utf_16_le"
    if match is None or "\0" in str(match):
        raise UserError(f"{path} is not text in {encoding or 'UTF-8, UTF-16 or cp1252'}. {advice}")
    if not encoding and match.encoding == "cp1252" and (odd := _NOT_WESTERN.search(str(match))):
        raise UserError(f"{path} is not UTF-8, and as cp1252 it has {odd[0]!r}. {advice}")
    return str(match)


def _cell(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _filled(row: Row) -> int:
    return sum(map(bool, row.cells))


def _look(cell: str) -> tuple[bool, ...]:
    """The traits that the ids in a column share, and that its title usually lacks."""
    return has_image_suffix(cell), any(map(str.isdigit, cell)), " " in cell, "/" in cell


def _is_title(cell: str, id_title: str | None) -> bool:
    """Whether a cell reads as the title of a column of ids."""
    plain = words(cell)
    if id_title and not id_title.isdigit() and plain == words(id_title):
        return True
    known = _ID_TITLE.search(plain) or _IMAGE_TITLE.search(plain)
    return bool(known and not any(_look(cell)[:2])) or bool(re.fullmatch(r"column ?\d", plain))


def _is_numbering(row: Row) -> bool:
    """The header that pandas gives to columns without names: 0, 1, 2..."""
    return list(filter(None, row.cells)) == list(map(str, range(_filled(row))))


def _read_from(
    path: Path, delimiter: str, rows: list[Row], column: int, is_image: IsId, id_title: str | None
) -> Table:
    """The table as it reads if `column` holds the ids."""
    ids = [_cell(row.cells, column) for row in rows[:SAMPLED_ROWS]]
    named = [at for at, cell in enumerate(ids) if is_image(cell)]
    top, later = named[0], [at for at in named if ids[at] != ids[named[0]]]
    # The header itself names a file if one happens to be called image.jpg or 0.jpg.
    if later and (_is_title(ids[top], id_title) or _is_numbering(rows[top])):
        has_label_title = any(re.fullmatch(LABEL_TITLE, words(cell)) for cell in rows[top].cells)
        if has_label_title or all(_look(ids[top]) != _look(ids[at]) for at in later):
            named = later
    looks = {_look(ids[at]) for at in named}
    values = {pair for at in named for pair in enumerate(rows[at].cells) if pair[1]}

    def is_record(at: int) -> bool:
        """A row whose image is missing must not pass for the header, or for a title."""
        shares_a_value = not values.isdisjoint(enumerate(rows[at].cells))
        looks_like_id = bool(ids[at]) and _look(ids[at]) in looks
        return looks_like_id or (shares_a_value and not _is_numbering(rows[at]))

    least = min(2, max(_filled(rows[at]) for at in named))
    above = [at for at in range(named[0]) if _filled(rows[at]) >= least]
    # The last candidate wins. Rows between it and the first image are kept, and so get checked.
    titled = [at for at in above if _is_title(ids[at], id_title)]
    candidates = titled or [at for at in above if not is_record(at)]
    start = candidates[-1] + 1 if candidates else min([*above, named[0]])
    header = rows[start - 1].cells if candidates else None
    body = [row for row in rows[start:] if row.cells != header]  # Joined files repeat it.
    if header and column and all(len(r.cells) == len(header) + 1 and r.cells[-1] for r in body):
        header = ["", *header]  # R leaves out the title of its row names.
    lines = [header or [], *(row.cells for row in body)]
    width = max(at + 1 for cells in lines for at, cell in enumerate(cells) if cell)
    body = [Row(row.number, (row.cells + [""] * width)[:width]) for row in body]
    return Table(path, delimiter, header and header[:width], body, column)


def _choose(readings: list[Table], id_column: str | None, no_ids: str) -> Table:
    """The reading whose ids are the most like ids: not mere numbers, well titled, unrepeated."""

    def strength(table: Table) -> tuple[bool, ...]:
        ids, title = table.cells(table.id_column), words(table.title(table.id_column))
        return (
            not loosely(ids[0]).isdigit(),
            not _MASK_TITLE.search(title),
            bool(_IMAGE_TITLE.search(title)),
            bool(_ID_TITLE.search(title)),
            bool(title),
            len(set(ids)) == len({tuple(row.cells) for row in table.rows}),
        )

    best = max(readings, key=strength)
    if id_column:
        column = best.column(id_column, "--id-column")
        readings = [table for table in readings if table.id_column == column]
        require(readings, f"--id-column {id_column}: that column of {best.path} {no_ids}")
        return readings[0]
    # Numbers name files such as 1.jpg by chance, so they yield to a column of the images' names.
    if loosely(best.cells(best.id_column)[0]).isdigit():
        named = [
            at
            for at in best.titled(best.other_columns, _NAMES_TITLE)
            if len(set(best.cells(at))) == len(set(best.cells(best.id_column))) > 1
        ]
        require(
            not named or best.titled([best.id_column], _NAMES_TITLE),
            f"{best.path}: the numbers in column {best.describe([best.id_column])} match files, "
            f"but column {best.describe(named)} {no_ids}. If the numbers are the ids, pass "
            "--id-column",
        )
    tied = [table for table in readings if strength(table) == strength(best)]

    def names(table: Table) -> list[str]:
        ids = table.cells(table.id_column)
        return [re.split(r"[\\/]", cell)[-1].partition(".")[0] for cell in ids]

    require(
        len(tied) == 1 or all(names(table) == names(best) for table in tied),
        f"{best.path}: columns {best.describe([table.id_column for table in tied])} all name "
        "images; choose one with --id-column",
    )
    return best


def _with_lists(table: Table) -> Table:
    """Cells past the header join the last column, if that can only be the labels."""
    last = len(table.header or ()) - 1
    if last <= table.id_column or not (last == 1 or table.titled([last], f"tags?|{LABEL_TITLE}")):
        return table
    join = table.delimiter.join
    rows = [Row(n, [*cells[:last], join(filter(None, cells[last:]))]) for n, cells in table.rows]
    return replace(table, rows=rows)


def _check_rows(table: Table, is_image: IsId) -> None:
    for row in table.rows:
        where = f"{table.path} row {row.number}"
        require(row.cells[table.id_column], f"{where} has no image id")
        require(
            not (table.header and any(row.cells[len(table.header) :])),
            f"{where} has more cells than the header. Put quotes around a cell that holds "
            f"{table.delimiter!r}; for several labels an image, pass --task multilabel",
        )
        # A cell may span lines, but not lines that are rows of their own.
        for line in (line for cell in row.cells for line in cell.splitlines()[1:]):
            cells = [cell.strip(' "') for cell in line.split(table.delimiter)]
            require(
                not is_image(_cell(cells, table.id_column)),
                f"{where} opens a quote that it does not close",
            )
