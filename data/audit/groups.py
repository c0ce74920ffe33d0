"""Images with like labels, for any task: a class, a tag, or a range of one column's numbers."""

from typing import Any, NamedTuple

import numpy as np

from ...utils.tasks import Multilabel, Regression, Task

MOST_DISTINCT = 6  # A column with more values is cut into quarters.


class LabelGroups(NamedTuple):
    names: list[str]
    relation: str  # the words between "images" and a name
    members: Any  # a sparse [N, groups] of 0 and 1, since there may be thousands of classes

    def rows(self, group: int) -> np.ndarray:
        return self.members[:, [group]].nonzero()[0]


def label_groups(task: Task, targets: np.ndarray) -> LabelGroups:
    from scipy.sparse import csc_array

    if isinstance(task, Multilabel):
        members = np.column_stack([targets, ~targets.any(1)])
        return LabelGroups(
            [*task.classes, "with no tag"], "labelled", csc_array(members, dtype=int)
        )
    if isinstance(task, Regression):
        columns = zip(task.classes, targets.T, strict=True)
        ranges = [pair for title, values in columns for pair in _ranges(title, values)]
        names, masks = zip(*ranges, strict=True)
        return LabelGroups(list(names), "labelled", csc_array(np.column_stack(masks), dtype=int))
    ones = np.ones(len(targets), int), (np.arange(len(targets)), targets)
    members = csc_array(ones, (len(targets), len(task.classes)))
    return LabelGroups(list(task.classes), "of class", members)


def _ranges(title: str, values: np.ndarray) -> list[tuple[str, np.ndarray]]:
    edges = np.unique(values)
    if len(edges) > MOST_DISTINCT:
        edges = np.quantile(values, [0.25, 0.5, 0.75])
    bins, found = np.searchsorted(edges, values), []
    for mask in (bins == number for number in np.unique(bins)):
        low, high = values[mask].min(), values[mask].max()
        found.append((f"{title} {low:,.7g}" + (f" to {high:,.7g}" if high > low else ""), mask))
    return found
