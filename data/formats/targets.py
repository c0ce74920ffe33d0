"""The task that a data set's labels ask for."""

from ...utils.tasks import Multiclass, Task
from .base import Source
from .sources import class_names


def find_task(splits: dict[str, Source]) -> Task:
    return Multiclass(class_names(splits))
