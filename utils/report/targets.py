"""What the labels of each split look like, for a run's report and for `inspect`."""

from collections.abc import Mapping

import numpy as np

from ..tasks import Multilabel, Regression, Task
from . import html
from .figures import CHARTED_COLUMNS, figure_png, keyed_name, labels_figure, numbers_figure
from .html import Html, chart, table


def targets_overview(task: Task, targets: Mapping[str, np.ndarray]) -> Html:
    """A table and charts. `targets` are by split."""
    targets = {split: part for split, part in targets.items() if len(part)}
    if isinstance(task, Regression):
        return _numbers_overview(task, targets)
    counts = {split: task.counts(part) for split, part in targets.items()}
    rows = [[s, len(targets[s]), np.count_nonzero(c), c.min(), c.max()] for s, c in counts.items()]
    header = ["Split", "Images", "Classes", "Smallest class", "Largest class"]
    if isinstance(task, Multilabel):
        header = ["Split", "Images", "Tags", "Rarest", "Commonest", "Tags an image", "With no tag"]
        for row, part in zip(rows, targets.values(), strict=True):
            row += part.sum() / len(part), np.count_nonzero(~part.any(1))
    png = figure_png(labels_figure(task.classes, counts))
    return html.join(table(header, rows, digits=".2f"), chart(png, "labels per split"))


def _numbers_overview(task: Task, targets: Mapping[str, np.ndarray]) -> Html:
    rows = [
        (keyed_name(task.classes, k), split, len(part), *np.quantile(part[:, k], [0, 0.5, 1]))
        for k in range(len(task.classes))
        for split, part in targets.items()
    ]
    charts = (
        chart(figure_png(numbers_figure(task.classes, k, targets)), f"histogram of {title}")
        for k, title in enumerate(task.classes[:CHARTED_COLUMNS])
    )
    header = ["Column", "Split", "Images", "Lowest", "Median", "Highest"]
    return html.join(table(header, rows, most=12, digits=",.7g"), html.charts(charts))
