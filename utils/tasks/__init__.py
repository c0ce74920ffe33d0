"""The tasks. They share the loop, the report, `compare` and `predict`."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..evaluation.metrics import metric_key
from .base import Task
from .multiclass import Multiclass
from .multilabel import Multilabel
from .regression import Regression

TASKS: dict[str, type[Task]] = {task.name: task for task in (Multiclass, Multilabel, Regression)}


def stored_task(config: Mapping[str, Any], rule: Sequence[float] = ()) -> Task:
    """A run's task. Runs from before there were several have one class an image."""
    options, state = config["options"], config.get("target", {})
    metric = metric_key(options.get("metric"))
    state = {name: tuple(v) if isinstance(v, list) else v for name, v in state.items()}
    kind = TASKS[options.get("task") or "multiclass"]
    return kind(tuple(config["classes"]), metric, tuple(rule), **state)
