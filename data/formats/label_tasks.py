"""Which task a table's labels are for: the one reading that they have, or else --task."""

from collections.abc import Collection
from dataclasses import replace

from ...utils.errors import UserError, require, some_of
from ...utils.tags import find_separator
from .amounts import decimal_mark, holds_numbers, is_number, parse_number, read_numbers
from .base import DataOptions, Source, TaskName
from .folder_labels import is_unlabelled
from .labels import (
    class_columns,
    find_label_column,
    is_bookkeeping,
    is_flag,
    named_columns,
    read_classes,
    read_flags,
    read_tags,
)
from .readings import AMOUNT_TITLE, FEW_GRADES, LIST_TITLE, possible_tasks
from .rows import Row
from .tables import LABEL_TITLE, Table

_NUMBERED_TITLE = r"(.* )?(label|tag|class|category|genre)s? ?\d*"


def with_targets(
    source: Source,
    table: Table,
    options: DataOptions,
    taken: Collection[int] = (),
    separator: str | None = None,
    guess: bool = True,
) -> Source:
    """`source` with each row's label.

    Without `guess`, no column is taken just for being alone, and regression takes all numbers.
    """
    task, columns = options.task, named_columns(table, options.label_column)
    free = [at for at in table.other_columns if at not in taken]
    if task == "multiclass" and not columns and options.class_level != 0:
        table = _with_whole_names(table, free)
    if task != "regression":
        columns = columns or _label_columns(table, free, task, guess)
    task = task or _task_of(table, columns)
    if task == "regression":
        if not options.label_column:
            numeric = [at for at in free if all(map(is_number, table.cells(at)))]
            columns = [_amount_column(table, free)] if guess else numeric
        numbers = zip(*(read_numbers(table, at) for at in columns), strict=True)
        untitled = "column {}" if len(columns) > 1 else "target"
        titles = tuple(table.title(at) or untitled.format(at + 1) for at in columns)
        source = replace(source, labels=list(numbers), titles=titles)
    elif _are_class_columns(table, columns, task):
        titles, marked = read_flags(table, columns)
        if task == "multilabel":
            source = replace(source, labels=marked, titles=titles)
        else:
            _require_one_each(table, columns, marked)
            source = replace(source, labels=[tags[0] for tags in marked])
    elif task == "multilabel":
        separator = separator or _separator(table, columns)
        source = replace(source, labels=read_tags(table, columns, separator), separator=separator)
    else:
        require(len(columns) == 1, "--task multiclass takes one column, or a 0-or-1 column a class")
        source = replace(source, labels=read_classes(table, columns[0]))
    is_plain = task == "multiclass" and (len(columns) > 1 or _is_plain(table, columns[0], free))
    if not (options.task or is_plain):
        kind = {"multiclass": "classes", "multilabel": "tags", "regression": "amounts"}[task]
        note = f"the labels are the {kind} in column {table.describe(columns)} (--task {task})"
        source = replace(source, notes=[*source.notes, note])
    return replace(source, task=task)


def as_task(source: Source, train: Source, where: str) -> Source:
    """`source` with labels like those of `train`. A folder's name is one tag, or a number."""
    labels, titles = source.labels or [], source.titles
    if source.task == "multiclass" and train.task == "multilabel":
        labels = [(label,) for label in labels]
    elif source.task == "multiclass" and train.task == "regression":
        point = decimal_mark(labels) or "."
        odd = sorted({label for label in labels if parse_number(label, point) is None})
        require(not odd, f"{where} has labels that are not numbers: {some_of(odd)}")
        labels, titles = [(parse_number(label, point),) for label in labels], ("target",)
    if train.task == "regression" and max(len(titles), len(train.titles)) > 1:
        require(
            titles == train.titles,
            f"{where} has the columns {some_of(titles)}, but training has {some_of(train.titles)}",
        )
    if train.task == "multilabel":
        require(any(labels), f"{where} has no image with a tag")
    titles = train.titles or titles
    return replace(source, labels=labels, task=train.task, titles=titles, separator=train.separator)


def _with_whole_names(table: Table, free: list[int]) -> Table:
    """In lines such as "1025794 Boeing 707", the words after the id are one name."""
    if table.delimiter != " " or table.header or not _spread_columns(table, free):
        return table
    rows = [Row(number, list(cells)) for number, cells in table.rows]
    first, *rest = [at for at in free if at > table.id_column]
    for _, cells in rows:
        for at in rest:
            cells[first], cells[at] = f"{cells[first]} {cells[at]}".strip(), ""
    return replace(table, rows=rows)


def _label_columns(table: Table, free: list[int], task: TaskName | None, guess: bool) -> list[int]:
    if not table.titled(free, LABEL_TITLE):
        found = class_columns(table, free, several=False)
        if task == "multilabel":
            lists = table.titled(free, "tags|genres|attributes|findings")
            found = found or lists or class_columns(table, free, several=True)
        if found:
            return [at for at in found if any(table.cells(at))] or found
    if task != "multiclass" and (spread := _spread_columns(table, free)):
        return spread
    column = find_label_column(table, free, guess)
    amounts = [
        at
        for at in free
        if at != column
        and (table.titled([at], AMOUNT_TITLE) or not table.header)
        and not is_bookkeeping(table, at)
        and holds_numbers(table.cells(at))
        and len(set(table.cells(at))) > FEW_GRADES
    ]
    require(
        task or not amounts or table.titled([column], rf"tags|.*\b{LABEL_TITLE}\b.*"),
        f"{table.path}: the labels could be in any of columns "
        f"{table.describe([column, *amounts])}; choose with --label-column, or with --task",
    )
    return [column]


def _spread_columns(table: Table, free: list[int]) -> list[int]:
    """Columns that hold a label each, of which only some rows fill the later ones."""
    columns = [at for at in free if at > table.id_column and any(table.cells(at))]
    if table.header:
        columns = table.titled(columns, _NUMBERED_TITLE)
    if len(columns) < 2 or all(table.cells(columns[-1])):
        return []
    # Under titles, they must be names of one kind, not a label and its code.
    first, second = (set(table.cells(at)) - {""} for at in columns[:2])
    return columns if first & second or not table.header else []


def _amount_column(table: Table, free: list[int]) -> int:
    numeric = [at for at in free if holds_numbers(table.cells(at))]
    sizes = table.titled(numeric, "width|height")
    found = [
        at
        for at in numeric
        if not (is_bookkeeping(table, at) or table.titled([at], "(.* )?id")) or sizes == [at]
    ]
    found = table.titled(found, "labels?|target") or found
    require(
        len(found) == 1,
        f"{table.path} has {'several columns' if found else 'no column'} of numbers to learn. "
        "Pass --label-column with one, or several with commas between, of "
        f"{table.describe(found or free)}",
    )
    return found[0]


def _are_class_columns(table: Table, columns: list[int], task: TaskName | None) -> bool:
    if len(columns) == 1:  # One 0-or-1 column is two classes, or else one tag.
        is_tag = task == "multilabel" and table.title(columns[0])
        if not is_tag or table.titled(columns, f"{LIST_TITLE}|{LABEL_TITLE}"):
            return False
    return all(is_flag(table, at) for at in columns) and (
        bool(table.header) or all(all(table.cells(at)) for at in columns)
    )


def _require_one_each(table: Table, columns: list[int], marked: list[tuple[str, ...]]) -> None:
    wrong = [row.number for row, tags in zip(table.rows, marked, strict=True) if len(tags) != 1]
    require(
        not wrong,
        f"{table.path} row {some_of(wrong)}: exactly one of columns {table.describe(columns)} must "
        "be 1 and the rest 0. If an image may have several labels or none, pass --task "
        "multilabel; to learn one column alone, pass --label-column",
    )


def _separator(table: Table, columns: list[int]) -> str:
    cells = [cell for at in columns for cell in table.cells(at)]
    separator, ids = find_separator(cells), table.cells(table.id_column)
    # Where each tag has a cell or a row of its own, a space is part of its name.
    own_cells = len(columns) > 1 or len(set(zip(ids, cells, strict=True))) > len(set(ids))
    return "|" if separator == " " and own_cells and " " in "".join(cells) else separator


def _is_plain(table: Table, column: int, free: list[int]) -> bool:
    """Whether these are classes beyond doubt, so that nothing need be said."""
    cells = table.cells(column)
    is_clear = len(free) == 1 or table.titled([column], LABEL_TITLE)
    return bool(is_clear) and not (len(set(cells)) > 2 and holds_numbers(cells))


def _task_of(table: Table, columns: list[int]) -> TaskName:
    if _are_class_columns(table, columns, None):
        several = sum(len(tags) > 1 for tags in read_flags(table, columns)[1])
        # A few rows with two marks may be slips, which `_require_one_each` then names.
        return "multilabel" if several > 1 + len(table.rows) // 100 else "multiclass"
    readings = [possible_tasks(table, at) for at in columns]
    tasks = readings[0]
    if len(columns) > 1:
        amounts = all(holds_numbers(table.cells(at)) and all(table.cells(at)) for at in columns)
        if amounts and ["regression"] in readings:
            return "regression"
        tasks = ["regression"] if amounts else ["multilabel", "multiclass"]
    if len(columns) > 1 or len(tasks) > 1:
        kinds = {"multiclass": "one class", "multilabel": "several labels", "regression": "amounts"}
        row = max(table.rows[:1000], key=lambda row: sum(len(row.cells[at]) for at in columns))
        raise UserError(
            f"{table.path}: column {table.describe(columns)}, with "
            f"{some_of([repr(row.cells[at]) for at in columns])} in row {row.number}, could give "
            f"an image {' or '.join(kinds[task] for task in tasks)}. Pass "
            + " or ".join(f"--task {task}" for task in tasks)
            + "; if the labels are in another column, pass --label-column"
        )
    if tasks == ["multiclass"]:
        _require_class_names(table, columns[0])
    return tasks[0]


def _require_class_names(table: Table, column: int) -> None:
    """Captions, a labelling tool's nested answers and "unlabelled" are no classes."""
    cells, where = table.cells(column), f"in column {table.describe([column])}"
    way_out = "If these are classes, pass --task multiclass"
    require(
        len(cells) <= 2 * FEW_GRADES or len(set(cells)) < len(cells),
        f"{table.path} has another value in each row {where}, as captions or ids have. Name the "
        f"labels with --label-column. {way_out}",
    )
    odd = {cell for cell in set(cells) if cell.startswith(('{"', '[{"')) or is_unlabelled(cell)}
    for row in (row for row in table.rows if row.cells[column] in odd):
        raise UserError(
            f"{table.path} row {row.number} has {row.cells[column]!r} {where}. Give such rows a "
            f"class or a plain list of tags, or delete them. {way_out}"
        )
