"""What one column of labels could be: classes, lists of tags, or amounts."""

import re
from collections import Counter

from ...utils.tags import find_separator, split_tags
from .amounts import decimal_mark, holds_numbers, is_number, parse_number
from .base import TaskName
from .tables import LABEL_TITLE, Table

FEW_GRADES = 10
_CLASS_TITLE = r"(.* )?(labels?|class(es)?|category|species|breed|diagnosis|id|idx|code|type)"
AMOUNT_TITLE = r"(.* )?(price|cost|age|count|score|weight|mass|angle|length|value|amount)s?( .*)?"
LIST_TITLE = r"(.* )?(tags|labels|classes|categories|genres|attributes|findings|ids)"


def possible_tasks(table: Table, column: int) -> list[TaskName]:
    """The tasks that one column could be for."""
    cells = [cell for cell in table.cells(column) if cell]
    separator = find_separator(cells)
    as_lists = _list_readings(table, column, set(cells), separator)
    if separator != " " and as_lists == ["multiclass"]:  # A stray sign may hide lists with spaces.
        spaced = _list_readings(table, column, set(cells), " ")
        as_lists = as_lists if spaced == as_lists else ["multilabel", "multiclass"]
    if not holds_numbers(cells) or (as_lists != ["multiclass"] and not all(map(is_number, cells))):
        return as_lists
    # 2,5 is a number, or two tags. Tags come on either side, and never as 3,3 or 3,05.
    pairs = [cell.split(",") for cell in set(cells) if re.fullmatch(r"\d+,\d+", cell)]
    left, right = {cell.split(",")[0] for cell in cells}, {pair[1] for pair in pairs}
    if 2 * len(left & right) > len(right) and not any(a == b or b != str(int(b)) for a, b in pairs):
        return ["multilabel", "regression"]
    return _number_readings(table, column, cells)


def _number_readings(table: Table, column: int, cells: list[str]) -> list[TaskName]:
    point = decimal_mark(cells) or ("," if table.delimiter == ";" else ".")
    values = {number for cell in set(cells) if (number := parse_number(cell, point)) is not None}
    few, mostly_unique = len(values) <= FEW_GRADES, 2 * len(values) > len(cells)
    class_title = table.titled([column], _CLASS_TITLE)
    if not all(value.is_integer() for value in values):
        is_grade = (few or class_title) and not mostly_unique
        return ["regression", "multiclass"] if is_grade else ["regression"]
    if few or any(re.fullmatch(r"0\d+", cell) for cell in cells):
        return ["multiclass"]
    if not class_title and table.titled([column], AMOUNT_TITLE):
        return ["regression"]
    # Codes count up from 0 or 1, and a title such as "age" would say if they were amounts.
    counts_up = min(values) in (0, 1) and max(values) < 1.1 * len(values)
    unnamed = not table.header or table.titled([column], LABEL_TITLE)
    is_id = table.titled([column], ".* (id|code)|class|category|species")
    if (counts_up and (unnamed or class_title)) or is_id:
        return ["multiclass"]
    return ["regression", "multiclass"]


def _list_readings(table: Table, column: int, cells: set[str], separator: str) -> list[TaskName]:
    """Tags recombine and stand alone. The words of "golden retriever" do neither."""
    if separator == "python":
        return ["multilabel"]
    lists = {frozenset(split_tags(cell, separator)) for cell in cells}
    joined = {tag for tags in lists if len(tags) > 1 for tag in tags}
    if not joined:
        return ["multiclass"]
    uses = Counter(tag for tags in lists for tag in tags)
    shared = sum(uses[tag] > 1 for tag in joined) / len(joined)
    alone = sum(frozenset([tag]) in lists for tag in joined) / len(joined)
    longer = [tags for tags in lists if len(tags) > 1]
    # The fraction of the lists that are another one with a tag added.
    nested = sum(any(tags - {tag} in lists for tag in tags) for tags in longer) / len(longer)
    recombine = shared >= 0.75 or len(lists) > 1.5 * len(uses)
    list_title = table.titled([column], LIST_TITLE)
    plain = table.titled([column], "tags") or all(map(str.isdigit, joined))
    if recombine and nested:
        sure = plain or alone >= 0.75 or separator != " " or (list_title and nested >= 0.5)
        return ["multilabel"] if sure else ["multilabel", "multiclass"]
    # One sign of a list is too few to choose by.
    is_marked = separator in ("|", ";") or (separator != " " and (recombine or nested))
    doubtful = plain or is_marked or (recombine and list_title)
    return ["multilabel", "multiclass"] if doubtful else ["multiclass"]
