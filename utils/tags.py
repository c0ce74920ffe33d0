"""Lists of tags in one cell, split and joined in the style that the user writes them."""

import re
from collections.abc import Sequence

_BRACKETS = re.compile(r"\[.*\]|\(.*\)|\{.*\}|set\(\)", re.DOTALL)
_QUOTED = re.compile(r"""(['"])((?:\\.|(?!\1).)*)\1""")


def find_separator(cells: Sequence[str]) -> str:
    """How the cells are written, if they are lists."""
    filled = [cell for cell in cells if cell]
    if filled and all(map(_BRACKETS.fullmatch, filled)):
        return "python"
    counts = {mark: sum(mark in cell for cell in filled) for mark in ("|", ";", ",", ", ")}
    mark = max("|;,", key=counts.__getitem__)
    if mark == "," and 2 * counts[", "] > counts[","]:
        return ", "
    return mark if counts[mark] else " "


def split_tags(cell: str, separator: str) -> tuple[str, ...]:
    """The tags in a list. `separator` is the text between them, or "python" for ['a', 'b']."""
    if separator != "python":
        parts = cell.split(separator.strip() or None)
    elif not _BRACKETS.fullmatch(cell):
        parts = [cell]
    elif (inside := cell.removeprefix("set")[1:-1].strip()).startswith(("'", '"')):
        parts = [re.sub(r"\\(['\"\\])", r"\1", match[2]) for match in _QUOTED.finditer(inside)]
    else:
        parts = inside.split("," if "," in inside else None)
    return tuple(filter(None, map(str.strip, parts)))


def join_tags(tags: Sequence[str], separator: str) -> str:
    if separator != "python":
        return separator.join(tags)
    return str([int(tag) if re.fullmatch(r"0|[1-9][0-9]*", tag) else tag for tag in tags])
