"""What `inspect` says of the labels: their balance, or the distribution of the numbers."""

from collections.abc import Sequence

import numpy as np

from ...utils.errors import some_of
from ...utils.report.figures import figure_png, keyed_name, labels_figure
from ...utils.report.html import Html, chart, section, table
from ...utils.report.targets import targets_overview
from ...utils.tasks import Multilabel, Regression, Task

OUTLIER_RANGES = 5  # times the range of the middle 90%, beyond its ends
IMBALANCE = 3  # the largest class against the smallest


def describe_balance(
    classes: Sequence[str],
    counts: dict[str, np.ndarray],
    unit: str = "image",
    noun: str = "classes",
) -> list[str]:
    found, sizes = [], np.sum(list(counts.values()), axis=0)
    if sizes.max() >= IMBALANCE * sizes.min():
        found.append(
            f"unbalanced {noun}: {classes[int(sizes.argmax())]} has {sizes.max():,} {unit}s, and "
            f"{classes[int(sizes.argmin())]} has {sizes.min():,}"
        )
    for origin, values in counts.items():
        if absent := [classes[k] for k in np.flatnonzero(values == 0).tolist()]:
            found.append(f"the {origin} split has no {unit} of {some_of(absent)}")
    return found


def describe_labels(task: Task, targets: dict[str, np.ndarray]) -> list[str]:
    every = np.concatenate(list(targets.values()))
    if isinstance(task, Regression):
        found = [task.describe(every), *_describe_outliers(task, every)]
    else:
        counts = {origin: task.counts(part) for origin, part in targets.items()}
        found = describe_balance(task.classes, counts, noun=task.noun)
    if isinstance(task, Multilabel) and (untagged := np.count_nonzero(~every.any(1))):
        found.append(f"{untagged:,} image(s) have no tag")
    return found


def _describe_outliers(task: Task, targets: np.ndarray) -> list[str]:
    """Numbers far outside the rest, such as -999 for a missing one, would dominate the loss."""
    low, high = np.quantile(targets, [0.05, 0.95], axis=0)
    reach = np.where(high > low, OUTLIER_RANGES * (high - low), np.inf)
    far = (targets < low - reach) | (targets > high + reach)
    return [
        f"{far[:, k].sum():,} value(s) of {task.classes[k]} lie far from the rest: "
        + some_of([f"{value:.7g}" for value in np.unique(targets[far[:, k], k])])
        for k in np.flatnonzero(far.any(0))
    ]


def label_section(task: Task, targets: dict[str, np.ndarray]) -> Html:
    if isinstance(task, Regression):
        return section("Distribution", targets_overview(task, targets))
    counts = {origin: task.counts(part) for origin, part in targets.items()}
    if isinstance(task, Multilabel):
        return section(
            "Tags", targets_overview(task, targets), _counts("Tag", task.classes, counts)
        )
    return balance_section(task.classes, counts)


def balance_section(
    classes: Sequence[str], counts: dict[str, np.ndarray], unit: str = "images"
) -> Html:
    png = figure_png(labels_figure(classes, counts, unit))
    return section(
        "Class balance", chart(png, "labels per split"), _counts("Class", classes, counts)
    )


def _counts(noun: str, classes: Sequence[str], counts: dict[str, np.ndarray]) -> Html:
    rows = [
        (keyed_name(classes, k), *(values[k] for values in counts.values()))
        for k in np.argsort(np.sum(list(counts.values()), axis=0), kind="stable")
    ]
    return table([f"{noun}, rarest first", *counts], rows, most=10)
