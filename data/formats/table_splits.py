"""What a table says about the split: each row's role, group and fold."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import takewhile
from pathlib import Path

from ...utils.errors import UserError, require, some_of
from .amounts import holds_numbers, parse_number
from .base import DataOptions
from .labels import bit, is_flag
from .names import words
from .roles import cell_role, plain_role, role_in, sibling_roles
from .tables import LABEL_TITLE, Table

_SPLIT_TITLE = re.compile(
    r"(.* )?(split|subset|partition)s? ?(v?\d+|name|id|type)?|set|(.* )?train\w* (.* )?(val|test).*"
)
_FLAG_TITLE = re.compile(r"(?:is ?|in |for |use for )?(.+?)(?: image| img| split| flag)?")
_MARKS = {"y": "1", "t": "1", "x": "1", "n": "0", "f": "0"}
_FEW_SPLITS = 4
_FOLD_TITLE = re.compile(r"(k|cv|val)? ?folds?( (id|no|number|idx|index))?")
# From the widest group to the narrowest: a patient may have several lesions.
_GROUPS = ("patient", "subj(ect)?", "participant", "case", "study", "lesion")
_ID_WORD = r"(id|uid|no|nr|num|number|code|barcode)"
_UNKNOWN = ("", "na", "n/a", "#n/a", "nan", "none", "null", "unknown", "-", "?", "-1")
_WAY_OUT = "If it is no split, pass --split-column none"


def split_columns(table: Table, name: str | None, taken: Collection[int] = ()) -> list[int]:
    """The column that is named, or those that look like a split by their title or their values."""
    columns = [at for at in table.other_columns if at not in taken and any(table.cells(at))]
    if name == "none":
        return []
    if name == "plain":  # Stored runs that name no column took only this form for a split.
        titled = table.titled(columns, "split|set|subset|partition")
        return [at for at in titled if _is_plain(set(table.cells(at)))][:1]
    if name:
        return [table.column(name, "--split-column")]
    labelled = table.titled(columns, LABEL_TITLE)
    flags = [at for at in columns if _flag_role(table, at)]
    classes = [at for at in table.other_columns if at not in flags and is_flag(table, at)]
    if len(classes) > 1 and not labelled:
        # Beside bus and car, train is a class, unless it marks most rows as a split would.
        vehicles = table.titled(flags, "is train" if table.titled(classes, "is .*") else "train")
        rare = [at for at in vehicles if 2 * _marked(table, at) < len(table.rows)]
        flags = [at for at in flags if at not in rare]
    has_labels = bool(labelled or taken or len(classes) > 1)
    return [
        at
        for at in columns
        if (at in flags and len(columns) + len(taken) > 1)
        or table.titled([at], _SPLIT_TITLE)
        or (at not in labelled and _names_roles(table.cells(at), has_labels))
    ]


def read_roles(table: Table, columns: list[int], named: bool) -> list[str]:
    """Each row's role. Several columns must agree, or be flags such as is_val and is_test."""
    flags = {at: role for at in columns if (role := _flag_role(table, at))}
    readings = [_roles_in(table, at) for at in columns if at not in flags]
    if flags:
        readings.append(roles := _flagged_roles(table, flags))
        require(
            named or 2 * roles.count("val") <= len(roles),
            f"{table.path}: column {table.describe(list(flags))} marks most rows for validation. "
            f"If that is meant, name it with --split-column. {_WAY_OUT}",
        )
    require(
        all(roles == readings[0] for roles in readings),
        f"{table.path}: columns {table.describe(columns)} split the rows differently; choose one "
        "with --split-column",
    )
    return readings[0]


def folder_roles(table: Table, paths: Sequence[Path]) -> list[str] | None:
    """Each file's role, if the files lie in folders such as train/ and test/."""
    folders = {path.parent for path in paths}
    levels = zip(*(folder.parts for folder in folders), strict=False)
    depth = len(list(takewhile(lambda parts: len(set(parts)) == 1, levels)))
    names = {name for folder in folders for name in folder.parts[depth:]}
    twins = {name: role for name, role in sibling_roles(names).items() if role_in(name)}
    named = {name: role for name in names if (role := cell_role(name) or twins.get(name))}
    roles = {f: next(filter(None, map(named.get, f.parts[depth:])), "") for f in folders}
    found = set(roles.values())
    if not (found - {""} > {"train"} or ("" in found and "test" in map(words, named))):
        return None
    for row, path in zip(table.rows, paths, strict=True):
        require(
            roles[path.parent],
            f"{table.path} has images in the split folders {some_of(sorted(named))}, but that of "
            f"row {row.number} is in none: {path}. Add a column titled split, or pass "
            "--split-column none to train on all",
        )
    return [roles[path.parent] for path in paths]


def group_columns(table: Table, options: DataOptions, taken: Collection[int]) -> list[int]:
    """The widest group's column and, while the last one has blanks, the next."""
    if options.group_column:
        return [table.column(options.group_column, "--group-column")]
    columns = [at for at in table.other_columns if at not in taken]
    # Alone, a subject's id is the label, as in a set of faces.
    is_label = len(columns) == 1 and not options.label_column and table.titled(columns, "subj.*")
    if is_label or not options.group_patients:
        return []
    found: list[int] = []
    for name in _GROUPS:
        titled = table.titled(columns, rf"(.* )?{name} ?{_ID_WORD}|id {name}")
        # "subject" may also be what the photo shows, and "patient" a yes or no.
        bare = table.titled(columns, rf"{name}( ?name)?") if name in _GROUPS[:2] else []
        for at in [at for at in bare if _are_ids(table.cells(at))] + titled:
            if len(set(table.cells(at))) > 1 and at not in found:
                found.append(at)
                if all(_known(table, at)):
                    return found
    return found


def read_groups(table: Table, columns: list[int], named: bool) -> list[str]:
    """Each row's group. In columns that were only found, "" stands for an unknown one."""
    if named:
        for row in table.rows:
            require(
                row.cells[columns[0]],
                f"{table.path} row {row.number} has an empty {table.title(columns[0]) or 'group'}",
            )
        return table.cells(columns[0])
    groups = _known(table, columns[0])
    for at in columns[1:]:  # A row with no patient joins the other rows of its lesion.
        rows = list(zip(groups, _known(table, at), strict=True))
        wider = {cell: f"{table.title(at)} {cell}" for _, cell in rows if cell}
        wider |= {cell: group for group, cell in rows if cell and group}
        groups = [group or wider.get(cell, "") for group, cell in rows]
    return groups


def _known(table: Table, column: int) -> list[str]:
    return ["" if cell.casefold() in _UNKNOWN else cell for cell in table.cells(column)]


def fold_column(table: Table, name: str | None, taken: Collection[int]) -> int | None:
    if name:
        return None if name == "none" else table.column(name, "--fold-column")
    titled = table.titled([at for at in table.other_columns if at not in taken], _FOLD_TITLE)
    found = [at for at in titled if len(set(table.cells(at)) - {""}) > 1]
    require(
        len(found) < 2,
        f"{table.path}: columns {table.describe(found)} all hold folds; choose one with "
        "--fold-column",
    )
    return found[0] if found else None


def read_folds(table: Table, column: int, roles: list[str] | None) -> list[str]:
    """Each row's fold, as a name or a plain number. Rows that are held out anyway need none."""
    folds = cells = table.cells(column)
    if holds_numbers(cells):
        numbers = {cell: parse_number(cell.replace(",", ".")) for cell in set(cells)}
        folds = ["" if numbers[cell] is None else f"{numbers[cell]:.15g}" for cell in cells]
    for at, row in enumerate(table.rows):
        if not folds[at] and (not roles or roles[at] == "train"):
            raise UserError(
                f"{table.path} row {row.number} has no fold in column {table.describe([column])}. "
                "If that holds no folds, pass --fold-column none"
            )
    return folds


def _marked(table: Table, column: int) -> int:
    return sum(bit(cell) == 1 for cell in table.cells(column))


def _are_ids(cells: list[str]) -> bool:
    return len(set(cells)) > 2 and bool(re.search(r"\d", "".join(cells)))


def _is_plain(values: set[str]) -> bool:
    roles = set(map(plain_role, values))
    return "train" in roles and None not in roles


def _names_roles(cells: list[str], has_labels: bool) -> bool:
    """One role may be a class, as "valid" or "train" is. Not so beside blanks, nor where another
    column holds the labels and this one has a few values, with test or mostly train."""
    counts = Counter(cells)
    roles = {cell: cell_role(cell) for cell in counts if cell and len(cell) < 30}
    found = set(roles.values()) - {None}
    named = sum(counts[cell] for cell in roles if roles[cell])
    if len(found) == 1 and named < len(cells) == named + counts[""]:
        return True
    if has_labels and 1 < len(counts) <= _FEW_SPLITS:
        trains = sum(counts[cell] for cell in counts if role_in(cell) == "train")
        if trains < len(cells) < 2 * trains or "test" in map(words, counts):
            return True
    return len(found) != 1 and 2 * named > len(cells)


def _mark(cell: str) -> int | None:
    return bit(_MARKS.get(cell.casefold(), cell))


def _flag_role(table: Table, column: int) -> str | None:
    """The role that a true-or-false column such as is_valid gives to the rows that it marks."""
    title = _FLAG_TITLE.fullmatch(words(table.title(column)))
    # Not "covid test", nor initials such as "te".
    if not title or " " in title[1].removesuffix(" set").replace("d out", "") or len(title[1]) < 3:
        return None
    role, cells = cell_role(title[1]), table.cells(column)
    return role if role and 2 * sum(_mark(cell) is None for cell in cells) < len(cells) else None


def _roles_in(table: Table, column: int) -> list[str]:
    roles = {cell: cell_role(cell) or "" for cell in set(table.cells(column))}
    tests = [cell for cell in roles if roles[cell] == "test"]
    if "val" not in roles.values() and any("test" in words(cell) for cell in tests):
        roles |= {cell: "val" for cell in tests if "test" not in words(cell)}  # eval beside test
    for row in table.rows:
        if not roles[cell := row.cells[column]]:
            raise UserError(
                f"{table.path} row {row.number} has {repr(cell) if cell else 'nothing'} in column "
                f"{table.describe([column])}, which should say train, val or test. {_WAY_OUT}"
            )
    return [roles[cell] for cell in table.cells(column)]


def _flagged_roles(table: Table, flags: dict[int, str]) -> list[str]:
    unmarked = "test" if "train" in flags.values() else "train"
    if set(flags.values()) >= {"train", "test"}:
        unmarked = "val"
    # Where only the marked rows are filled in, a blank means false.
    sparse = [at for at in flags if all(_mark(cell) for cell in table.cells(at) if cell)]
    roles = []
    for row in table.rows:
        marks = {at: _mark(row.cells[at]) for at in flags}
        marked = {role for at, role in flags.items() if marks[at]}
        clear = (marks[at] is not None and (row.cells[at] or at in sparse) for at in flags)
        if len(marked) > 1 or not all(clear):
            raise UserError(
                f"{table.path} row {row.number} must have true or false in column "
                f"{table.describe(list(flags))}, and be in one split. {_WAY_OUT}"
            )
        roles.append(marked.pop() if marked else unmarked)
    return roles
