"""What all charts have in common, and the charts of data.

Margins are set by hand, since matplotlib's automatic layout draws each figure twice.
"""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from ..evaluation.average_precision import ClassScore

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

INK, MUTED, FAINT = "#1c2330", "#667085", "#e6e8ed"
BLUE, ORANGE, GREEN = "#2563eb", "#ea7317", "#12a37f"
SPLIT_COLOURS = {"train": BLUE, "val": ORANGE, "test": GREEN}
DPI, SMALL, WIDE = 144, (3.0, 2.5), (5.4, 3.0)
NAMED_CLASSES, NAME_LENGTH, HISTOGRAM_BINS = 20, 20, 30
CHARTED_COLUMNS = 30  # of a regression; tables list them all


def figure_png(figure: Figure) -> bytes:
    from PIL import Image

    canvas: Any = figure.canvas
    canvas.draw()  # `savefig` costs more.
    file = io.BytesIO()
    Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB").save(file, "png")
    return file.getvalue()


def new_chart(
    title: str,
    xlabel: str,
    size: tuple[float, float] = WIDE,
    left: float = 0.6,
    bottom: float = 0.5,
) -> tuple[Figure, Axes]:
    """One pair of axes. The size and the margins are in inches."""
    from matplotlib.backends.backend_agg import FigureCanvasAgg
    from matplotlib.figure import Figure

    width, height = size
    figure = Figure(size, DPI, facecolor="white")
    FigureCanvasAgg(figure)
    box = left / width, bottom / height, 1 - (left + 0.15) / width, 1 - (bottom + 0.35) / height
    axes = figure.add_axes(box, axisbelow=True)
    axes.spines[:].set_visible(False)
    axes.tick_params(length=0, labelsize=9, labelcolor=MUTED, grid_color=FAINT)
    axes.locator_params(nbins=5)
    figure.text(
        box[0], 1 - 0.22 / height, title, size=10, weight="bold", color=INK, parse_math=False
    )
    figure.text(box[0] + box[2] / 2, 0.07 / height, xlabel, size=9, color=MUTED, ha="center")
    return figure, axes


def add_legend(axes: Axes, colours: Mapping[str, str]) -> None:
    """Coloured words at the top right, where they can cover no data."""
    offset = 0.0
    for name, colour in reversed(list(colours.items())):
        style: dict[str, Any] = {"color": colour, "size": 9, "ha": "right", "weight": "bold"}
        axes.annotate(name, (1, 1), (-offset, 9), "axes fraction", "offset points", **style)
        offset += 5.5 * len(name) + 10


def log_axis(axis: Any) -> None:
    """Plain tick labels, since the default ones load the slow mathtext parser."""
    axis.axes.set(**{f"{axis.axis_name}scale": "log"})
    axis.set_major_formatter(lambda value, _: f"{value:.0e}".replace("e-0", "e-").replace("+0", ""))
    axis.set_ticks([], minor=True)


@cache
def _font_letters() -> set[str]:
    from matplotlib.font_manager import FontProperties, findfont, get_font

    return set(map(chr, get_font(findfont(FontProperties())).get_charmap()))


def _can_draw(name: str) -> bool:
    return _font_letters().issuperset(name)


def class_labels(classes: Sequence[str], shown: Sequence[int]) -> list[str]:
    """Short names. A name that the font cannot draw is replaced by its number, from 1."""
    labels, half = [], NAME_LENGTH // 2
    for index in shown:
        name = classes[index] if _can_draw(classes[index]) else f"#{index + 1}"
        labels.append(name if len(name) <= NAME_LENGTH else f"{name[: half - 1]}…{name[-half:]}")
    return labels


def keyed_name(classes: Sequence[str], index: int) -> str:
    """A class's name for a table, with the number that stands for it in the charts, if one does."""
    return classes[index] + ("" if _can_draw(classes[index]) else f" (#{index + 1})")


def room_for(labels: Sequence[str]) -> float:
    return 0.2 + 0.08 * max(map(len, labels))


def range_figure(
    lrs: Sequence[float],
    losses: Sequence[float],
    smoothed: Sequence[float] | np.ndarray,
    suggestion: float,
) -> Figure:
    figure, axes = new_chart(f"Range test: try --lr {suggestion:.2g}", "learning rate", (6.4, 3.8))
    axes.plot(lrs, losses, color=BLUE, alpha=0.3, lw=1)
    axes.plot(lrs, smoothed, color=BLUE, lw=2)
    axes.axvline(suggestion, color=ORANGE, ls="--")
    log_axis(axes.xaxis)
    finite = np.asarray(losses)[np.isfinite(losses)]
    if len(finite) and finite.max() > 2 * finite[:5].max() > 0:  # A blow-up would flatten the rest.
        axes.set_ylim(0, 2 * finite[:5].max())
    axes.grid()
    add_legend(axes, {"loss": BLUE, "suggestion": ORANGE})
    return figure


def labels_figure(
    classes: Sequence[str], counts: Mapping[str, np.ndarray], unit: str = "images"
) -> Figure:
    """Images of each class, stacked by split. Past 20 classes, they are sorted and unnamed."""
    colours = {split: SPLIT_COLOURS.get(split, MUTED) for split in counts}
    below = np.zeros(len(classes))
    if len(classes) <= NAMED_CLASSES:
        labels = class_labels(classes, range(len(classes)))
        size = WIDE[0], max(1.9, 0.9 + 0.22 * len(classes))
        figure, axes = new_chart("Labels per split", unit, size, room_for(labels))
        for split, values in counts.items():
            axes.barh(range(len(classes)), values, 0.7, below, color=colours[split])
            below = below + values
        axes.set_yticks(range(len(classes)), labels, parse_math=False)
        axes.set_ylim(len(classes) - 0.5, -0.5)
        axes.set_xlim(0, max(1, 1.03 * below.max()))
        axes.locator_params("x", integer=True)
        axes.grid(axis="x")
    else:
        figure, axes = new_chart("Labels per split", "classes, from the largest to the smallest")
        order = np.argsort(-np.sum(list(counts.values()), 0), kind="stable")
        for split, values in counts.items():
            ends = below, below + values[order]
            steps = np.arange(2 * len(classes) + 1)[1:] // 2
            axes.fill_between(
                steps, ends[0].repeat(2), ends[1].repeat(2), color=colours[split], lw=0
            )
            below = ends[1]
        axes.margins(0)
        axes.grid(axis="y")
    add_legend(axes, colours)
    return figure


def numbers_figure(titles: Sequence[str], column: int, targets: Mapping[str, np.ndarray]) -> Figure:
    """A histogram of one column of the targets [N, K], stacked by split."""
    figure, axes = new_chart(class_labels(titles, [column])[0], "value", (4.2, 2.5))
    colours = {split: SPLIT_COLOURS.get(split, MUTED) for split in targets}
    values = [part[:, column] for part in targets.values()]
    axes.hist(values, HISTOGRAM_BINS, stacked=True, color=list(colours.values()))
    axes.locator_params("y", integer=True)
    axes.ticklabel_format(axis="x", useOffset=False)
    axes.grid(axis="y")
    add_legend(axes, colours)
    return figure


def sizes_figure(sizes: np.ndarray) -> Figure:
    """[N, 2] of height and width. A dot's area shows how many images have that size."""
    figure, axes = new_chart("Height against width", "width in pixels", (WIDE[0], 2.2))
    distinct, counts = np.unique(sizes, axis=0, return_counts=True)
    shown = np.argsort(-counts)[:2000]
    areas = 8 + 300 * counts[shown] / counts.sum()
    axes.scatter(distinct[shown, 1], distinct[shown, 0], areas, BLUE, alpha=0.5, lw=0)
    axes.set(xlim=(0, 1.15 * sizes[:, 1].max()), ylim=(0, 1.15 * sizes[:, 0].max()))
    axes.grid()
    return figure


def precision_recall_figure(scores: Mapping[str, ClassScore]) -> Figure:
    """A curve for each class that has objects."""
    figure, axes = new_chart("Precision", "recall", (5.4, 3.6))
    names = [name for name, score in scores.items() if score.objects][:NAMED_CLASSES]
    lines = [axes.plot(scores[n].recall, scores[n].precision, clip_on=False)[0] for n in names]
    legend = axes.legend(lines, class_labels(names, range(len(names))), loc=3, fontsize=8, ncols=2)
    for text in legend.get_texts():
        text.set_parse_math(False)
    axes.set(xlim=(0, 1), ylim=(0, 1))
    axes.grid()
    return figure
