"""The task that a data set's labels ask for."""

from ...utils.tasks import TASKS, Multilabel, Task
from .base import Source
from .sources import class_names


def find_task(splits: dict[str, Source]) -> Task:
    train, names = splits["train"], class_names(splits)
    if train.task != "multilabel":
        return TASKS[train.task](names)
    # Columns may be titled "sea lion", which a list with spaces could not hold.
    clashes = train.separator == " " and " " in "".join(names)
    return Multilabel(names, separator="|" if clashes else train.separator)
