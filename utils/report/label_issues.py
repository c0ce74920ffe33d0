"""label_issues.csv: every held-out image, with the labels most likely to be wrong first."""

from collections.abc import Mapping

import numpy as np

from ..evaluation.predictions import Predictions
from ..tags import join_tags
from ..tasks import Multilabel, Regression, Task
from .rows import doubts


def label_issues(splits: Mapping[str, Predictions]) -> list[list[object]]:
    """The table's rows, after its header."""
    rows: list[list[object]] = []
    for split, part in splits.items():
        assert part.targets is not None
        labels, predicted = (label_cells(part.task, a) for a in (part.targets, part.decisions))
        for name, label, prediction in zip(part.ids, labels, predicted, strict=True):
            rows.append([name, split, *label, *prediction])
    scores = np.concatenate([doubts(part) for part in splits.values()])
    task = next(iter(splits.values())).task
    header = ["id", "split", *label_titles(task, "label"), *label_titles(task, "prediction")]
    ranked = ([*rows[at], f"{scores[at]:.4f}"] for at in np.argsort(-scores, kind="stable"))
    return [[*header, "score"], *ranked]


def label_titles(task: Task, title: str) -> list[str]:
    """A label takes one column of a table, or one for each of several numbers."""
    several = isinstance(task, Regression) and len(task.classes) > 1
    return [f"{title}_{name}" for name in task.classes] if several else [title]


def label_cells(task: Task, targets: np.ndarray) -> list[list[object]]:
    """Targets or decisions as the user writes them, in the columns of `label_titles`."""
    if isinstance(task, Regression):
        return targets.tolist()
    if isinstance(task, Multilabel):
        return [[join_tags(tags, task.separator)] for tags in task.labels(targets)]
    return [[label] for label in task.labels(targets)]
