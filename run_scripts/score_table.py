"""Prints the closing tables of the run scripts: `python score_table.py ROW ...`.

A row's cells are parted by `|`. A cell `FILE.json@KEY/KEY` shows that value of the file.
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path


def cell_text(cell: str) -> str:
    file, found, keys = cell.rpartition(".json@")
    if not found:
        return cell
    value = json.loads(Path(f"{file}.json").read_bytes())
    for key in keys.split("/"):
        if key not in value:
            return "-"
        value = value[key]
    if keys.endswith(("accuracy", "f1")):
        return f"{value:.2%}"
    return f"{value:.0f}" if value == int(value) else f"{value:.4f}"


def markdown(rows: Sequence[str]) -> str:
    cells = [[cell_text(cell) for cell in row.split("|")] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


if __name__ == "__main__":
    print(markdown(sys.argv[1:]))
