"""A task's decision rule as plain data, so that an exported file's user gets `predict`'s labels."""

from typing import Any

import numpy as np

from ...utils.evaluation.rules import midpoints
from ...utils.tasks import Multiclass, Multilabel, Regression, Task


def output_metadata(task: Task) -> dict[str, Any]:
    numbers = "numbers [N, classes] in the training labels' units; classes has the columns' titles"
    return {
        "task": task.name,
        "classes": list(task.classes),
        "output": numbers if isinstance(task, Regression) else "logits [N, classes]",
        "decision": _rule(task),
    }


def _rule(task: Task) -> dict[str, Any]:
    if isinstance(task, Multilabel):
        return {"thresholds": task.thresholds().tolist()}
    if isinstance(task, Regression):
        return (
            _cut(task, np.array(task.grades), list(task.grades)) if task.metric == "kappa" else {}
        )
    assert isinstance(task, Multiclass)
    if task.metric == "kappa":
        ranks = task.grade_numbers(np.arange(len(task.classes)))
        grades = task.labels(np.argsort(ranks))
        return {"ranks": ranks.tolist(), **_cut(task, np.sort(ranks), grades)}
    return {"bias": task.bias().tolist()}


def _cut(task: Task, levels: np.ndarray, grades: list[Any]) -> dict[str, Any]:
    return {"cut_points": list(task.rule) or midpoints(levels).tolist(), "grades": grades}


def decide(outputs: np.ndarray, metadata: dict[str, Any]) -> list[Any]:
    """The labels of outputs [N, K], from nothing but an exported file's metadata."""
    rule, classes = metadata["decision"], np.array(metadata["classes"], object)
    if "bias" in rule:
        return classes[(outputs + rule["bias"]).argmax(1)].tolist()
    if "thresholds" in rule:
        return [classes[given].tolist() for given in outputs > rule["thresholds"]]
    if "ranks" in rule:
        weights = np.exp(outputs.astype(float) - outputs.max(1, keepdims=True))
        outputs = np.c_[weights @ rule["ranks"] / weights.sum(1)]
    if "cut_points" in rule:
        return [rule["grades"][at] for at in np.searchsorted(rule["cut_points"], outputs[:, 0])]
    return (outputs[:, 0] if len(classes) == 1 else outputs).tolist()
