"""The task that a data set's labels ask for."""

from contextlib import suppress

import numpy as np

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


def given_targets(source: Source, task: Task) -> np.ndarray | None:
    """The targets of images to predict, if their labels are those that the run knows."""
    labels, titles = source.labels, source.titles
    if not labels or (task.name == "multilabel" and titles and set(titles) != set(task.classes)):
        return None
    if task.name == "regression":
        if not set(task.classes) <= set(titles):  # Other numbers may only describe the images.
            return None
        return task.encode(labels)[:, [titles.index(name) for name in task.classes]]
    with suppress(KeyError):
        return task.encode(labels)
    return None
