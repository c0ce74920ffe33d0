"""The training curves of any kind of run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from ..evaluation.metrics import METRICS
from . import html
from .figures import (
    BLUE,
    GREEN,
    INK,
    MUTED,
    ORANGE,
    SMALL,
    add_legend,
    figure_png,
    log_axis,
    new_chart,
)
from .html import Html, chart, note, section

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

History = Sequence[Mapping[str, Any]]


def training_section(histories: Sequence[History], summary: Mapping[str, Any]) -> Html:
    """The curves of whatever was logged, and the lr schedule. It suits any kind of run."""
    if not any(histories):
        return Html()
    best = [part.get("best_epoch") for part in summary.get("folds") or [summary]]
    charts = [
        chart(figure_png(curve_figure(histories, metric, best)), f"{metric} by epoch")
        for metric in logged_metrics(histories)
    ]
    charts.append(chart(figure_png(lr_figure(histories)), "learning rate by epoch"))
    remarks = [
        len(histories) > 1 and "Each fold has a line, and the stages are those of the first.",
        any(_was_validated(*pair) for pair in zip(histories, best, strict=False))
        and "A ring marks the epoch whose weights were kept.",
        "Training metrics include any augmentation.",
        summary.get("rule")
        and "The decision rule was fitted afterwards, so final scores may differ.",
    ]
    return section("Training", html.charts(charts), note(" ".join(r for r in remarks if r)))


def _was_validated(history: History, epoch: int | None) -> bool:
    return any(k.startswith("val_") for r in history if r["epoch"] == epoch for k in r)


def logged_metrics(histories: Sequence[History]) -> list[str]:
    """What was logged as `train_<metric>` or `val_<metric>`, in order."""
    keys = (key for history in histories for record in history for key in record)
    parts = (key.partition("_") for key in dict.fromkeys(keys))
    return list(dict.fromkeys(name for split, _, name in parts if split in ("train", "val")))


def metric_title(metric: str) -> str:
    if metric in METRICS:
        return METRICS[metric].title
    title = metric.replace("_", " ").capitalize()
    return title.replace("Map50", "mAP50").replace("Ap50", "AP50").replace("Iou", "IoU")


def _plot_epochs(axes: Axes, histories: Sequence[History], key: str, colour: str) -> bool:
    """A line for each fold. Returns whether there was anything to draw."""
    style: dict[str, Any] = {"lw": 1.6} if len(histories) == 1 else {"lw": 1.1, "alpha": 0.65}
    for history in histories:
        values = np.array([record.get(key) for record in history], float)
        dots = "o" if np.isfinite(values).sum() <= 30 else ""
        axes.plot(np.arange(len(values)) + 1, values, color=colour, marker=dots, ms=2.8, **style)
    return any(key in record for history in histories for record in history)


def _epoch_chart(title: str, histories: Sequence[History]) -> tuple[Figure, Axes]:
    """Every other stage is shaded, by the epochs of the first fold."""
    figure, axes = new_chart(title, "epoch", SMALL)
    epochs, start = max(1, *map(len, histories)), 0.5
    stages = [(name, len(list(run))) for name, run in groupby(r["stage"] for r in histories[0])]
    for index, (name, length) in enumerate(stages if len(stages) > 1 else []):
        if index % 2 == 0:
            axes.axvspan(start, start + length, color="#f1f3f7", lw=0, zorder=0)
        style: dict[str, Any] = {"size": 7.5, "color": MUTED, "ha": "center", "va": "top"}
        turned = length / epochs < 0.026 * len(name)
        if length / epochs > 0.045:
            place = axes.get_xaxis_transform()
            axes.text(
                start + length / 2, 0.99, name, rotation=90 * turned, transform=place, **style
            )
        start += length
    axes.set_xlim(0.5, epochs + 0.5)
    axes.set_ymargin(0.12)
    axes.locator_params("x", integer=True, min_n_ticks=1)
    axes.grid(axis="y")
    return figure, axes


def curve_figure(
    histories: Sequence[History], metric: str, best_epochs: Sequence[int | None] = ()
) -> Figure:
    """One metric by epoch, with a history for each fold and a ring at its best epoch."""
    figure, axes = _epoch_chart(metric_title(metric), histories)
    lines = {"train": BLUE, "val": ORANGE}
    add_legend(
        axes, {s: c for s, c in lines.items() if _plot_epochs(axes, histories, f"{s}_{metric}", c)}
    )
    for history, best in zip(histories, best_epochs, strict=False):
        if best and best <= len(history) and f"val_{metric}" in history[best - 1]:
            axes.plot(
                best,
                history[best - 1][f"val_{metric}"],
                "o",
                ms=8,
                mfc="none",
                mec=INK,
                clip_on=False,
            )
    axes.ticklabel_format(axis="y", useOffset=False)
    return figure


def lr_figure(histories: Sequence[History]) -> Figure:
    figure, axes = _epoch_chart("Learning rate", histories)
    _plot_epochs(axes, histories, "lr", GREEN)
    lrs = [record["lr"] for history in histories for record in history if record.get("lr")]
    if lrs and max(lrs) > 100 * min(lrs):
        log_axis(axes.yaxis)
    else:
        axes.set_ylim(0, 1.15 * max(lrs, default=1))
        axes.yaxis.set_major_formatter(lambda lr, _: f"{lr:.2g}".replace("e-0", "e-"))
    return figure
