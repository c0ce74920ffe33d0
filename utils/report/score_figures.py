"""Charts of predictions against their targets."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ..evaluation.metrics import class_scores
from ..evaluation.predictions import Predictions
from ..tasks import Multilabel, Regression
from .figures import (
    BLUE,
    CHARTED_COLUMNS,
    INK,
    MUTED,
    NAMED_CLASSES,
    ORANGE,
    WIDE,
    add_legend,
    class_labels,
    figure_png,
    new_chart,
    room_for,
)
from .rows import confidences

if TYPE_CHECKING:
    from matplotlib.figure import Figure

NUMBERED_CELLS, CALIBRATION_BINS = 150, 10


def _most_confused(targets: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """The classes of the commonest mistakes, as many as a chart has room to name."""
    pairs, counts = np.unique(
        (targets * classes + predicted)[targets != predicted], return_counts=True
    )
    ranked = np.stack(np.divmod(pairs[np.argsort(-counts, kind="stable")], classes), axis=1)
    return np.sort(list(dict.fromkeys([*ranked.ravel().tolist(), *range(classes)]))[:NAMED_CLASSES])


def confusion_figure(predictions: Predictions) -> Figure:
    """Counts, coloured by their fraction of the true class or grade."""
    from sklearn.metrics import confusion_matrix

    assert predictions.targets is not None
    task, targets, predicted = predictions.task, predictions.targets, predictions.decisions
    names, noun = task.classes, "class"
    if isinstance(task, Regression):
        names, noun = tuple(f"{grade:g}" for grade in task.grades), "grade"
        targets, predicted = task.grade_numbers(targets), task.grade_numbers(predicted)
    classes = len(names)
    shown = _most_confused(targets, predicted, classes)
    count = len(shown)
    place = np.full(classes, count)  # All other classes go into one extra row and column.
    place[shown] = range(count)
    cells = confusion_matrix(place[targets], place[predicted], labels=np.arange(count + 1))
    fractions = (cells / cells.sum(1, keepdims=True).clip(1))[:count, :count]

    labels = class_labels(names, shown.tolist())
    room, side = room_for(labels), float(np.clip(0.45 * count, 2.2, 4.0))
    turned = room - 0.15 > side / count
    bottom = 0.25 + 0.65 * room if turned else 0.5
    title = "" if count == classes else f"The {count} most confused of {classes} classes"
    size = room + side + 0.35, bottom + side + 0.35
    figure, axes = new_chart(title, f"predicted {noun}", size, room + 0.2, bottom)
    axes.set_ylabel(f"true {noun}", size=9, color=MUTED)
    # The square root makes rare mistakes visible.
    axes.pcolormesh(np.sqrt(fractions), cmap="Blues", vmin=0, vmax=1.1, ec="white", lw=1)
    middles = np.arange(count) + 0.5
    slant: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(middles, labels, parse_math=False, **(slant if turned else {}))
    axes.set_yticks(middles, labels, parse_math=False)
    axes.invert_yaxis()
    points = min(10, 72 * side / count / (0.7 * len(str(cells[:count, :count].max())) + 0.3))
    for at in np.argsort(-fractions, axis=None)[: min(np.count_nonzero(fractions), NUMBERED_CELLS)]:
        row, column = divmod(int(at), count)
        style: dict[str, Any] = {"color": "white" if fractions[row, column] > 0.4 else INK}
        text = str(cells[row, column])
        axes.text(column + 0.5, row + 0.5, text, size=points, ha="center", va="center", **style)
    return figure


def reliability(predictions: Predictions) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """Each confidence bin's fraction of the rows, mean confidence and accuracy; and the ECE."""
    confidence = np.nan_to_num(confidences(predictions))
    right = predictions.decisions == predictions.targets
    bins = (confidence * CALIBRATION_BINS).astype(int).clip(max=CALIBRATION_BINS - 1)
    rows, claimed, hits = (
        np.bincount(bins, w, CALIBRATION_BINS) for w in (None, confidence, right)
    )
    error = float(np.abs(claimed - hits).sum() / len(bins))
    return rows / len(bins), claimed / rows.clip(1), hits / rows.clip(1), error


def calibration_figure(predictions: Predictions) -> Figure:
    fractions, confidence, accuracy, error = reliability(predictions)
    figure, axes = new_chart(f"ECE {error:.3f}", "confidence", (4.2, 3.2))
    width = 1 / CALIBRATION_BINS
    axes.bar((np.arange(CALIBRATION_BINS) + 0.5) * width, fractions, 0.9 * width, color="#cbd3e1")
    axes.plot([0, 1], [0, 1], color=MUTED, ls="--", lw=0.8)
    axes.plot(
        confidence[fractions > 0], accuracy[fractions > 0], "o-", color=BLUE, ms=4, clip_on=False
    )
    axes.set(xlim=(0, 1), ylim=(0, 1))
    axes.grid()
    add_legend(axes, {"accuracy": BLUE, "fraction of images": "#8b97ab"})
    return figure


def tags_figure(predictions: Predictions) -> Figure:
    """The precision and recall of the weakest tags, among those that some image has."""
    assert predictions.targets is not None
    tags = predictions.classes
    scores = class_scores(predictions.targets, predictions.decisions, len(tags))
    shown = weakest_first(scores)[: np.clip(np.count_nonzero(scores["support"]), 1, NAMED_CLASSES)]
    labels, places = class_labels(tags, shown.tolist()), np.arange(len(shown))
    size = WIDE[0], max(1.9, 0.9 + 0.26 * len(shown))
    figure, axes = new_chart("Weakest tags", "", size, room_for(labels))
    colours = {"precision": BLUE, "recall": ORANGE}
    for shift, (name, colour) in zip((-0.19, 0.19), colours.items(), strict=True):
        axes.barh(places + shift, scores[name][shown], 0.36, color=colour)
    axes.set_yticks(places, labels, parse_math=False)
    axes.set(xlim=(0, 1), ylim=(len(shown) - 0.5, -0.5))
    axes.grid(axis="x")
    add_legend(axes, colours)
    return figure


def weakest_first(scores: Mapping[str, np.ndarray]) -> np.ndarray:
    """The classes in order of F1. Those with no image come last."""
    return np.lexsort((scores["f1"], scores["support"] == 0))


def scatter_figure(predictions: Predictions, column: int) -> Figure:
    """One column's predicted numbers against the true ones."""
    assert predictions.targets is not None
    true, predicted = predictions.targets[:, column], predictions.logits[:, column]
    title = class_labels(predictions.classes, [column])[0]
    figure, axes = new_chart(title, "true", (3.9, 3.7), left=0.9)
    axes.set_ylabel("predicted", size=9, color=MUTED)
    alpha = float(np.clip(10 / np.sqrt(len(true)), 0.05, 0.7))
    axes.plot(true, predicted, "o", color=BLUE, alpha=alpha, ms=4, mew=0)
    ends = np.nanmin([true, predicted]), np.nanmax([true, predicted])
    axes.plot(ends, ends, color=MUTED, ls="--", lw=0.8)
    axes.ticklabel_format(useOffset=False)
    axes.grid()
    return figure


def score_charts(predictions: Predictions) -> dict[str, bytes]:
    """The main charts of a split as PNG files, by their names in TensorBoard."""
    task = predictions.task
    if isinstance(task, Multilabel):
        return {"tags": figure_png(tags_figure(predictions))}
    charts = {}
    if isinstance(task, Regression):
        for column, title in enumerate(task.classes[:CHARTED_COLUMNS]):
            charts[f"predicted {title}"] = figure_png(scatter_figure(predictions, column))
    if not isinstance(task, Regression) or task.grades:
        charts["confusion"] = figure_png(confusion_figure(predictions))
    return charts
