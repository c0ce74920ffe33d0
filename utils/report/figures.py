"""Charts, as matplotlib figures. Margins are set by hand, since automatic layout draws twice."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np

from ..evaluation.average_precision import ClassScore
from ..evaluation.predictions import Predictions

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

History = Sequence[Mapping[str, Any]]
INK, MUTED, FAINT = "#1c2330", "#667085", "#e6e8ed"
BLUE, ORANGE, GREEN = "#2563eb", "#ea7317", "#12a37f"
SPLIT_COLOURS = {"train": BLUE, "val": ORANGE, "test": GREEN}
DPI, SMALL, WIDE = 144, (3.0, 2.5), (5.4, 3.0)
NAMED_CLASSES, NAME_LENGTH, NUMBERED_CELLS = 20, 20, 150
CALIBRATION_BINS = 10


def figure_png(figure: Figure) -> bytes:
    from PIL import Image

    canvas: Any = figure.canvas
    canvas.draw()  # `savefig` costs more.
    file = io.BytesIO()
    Image.fromarray(np.asarray(canvas.buffer_rgba())).convert("RGB").save(file, "png")
    return file.getvalue()


def _chart(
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
    figure.text(box[0], 1 - 0.22 / height, title, size=10, weight="bold", color=INK)
    figure.text(box[0] + box[2] / 2, 0.07 / height, xlabel, size=9, color=MUTED, ha="center")
    return figure, axes


def _legend(axes: Axes, colours: Mapping[str, str]) -> None:
    """Coloured words at the top right, where they can cover no data."""
    offset = 0.0
    for name, colour in reversed(list(colours.items())):
        style: dict[str, Any] = {"color": colour, "size": 9, "ha": "right", "weight": "bold"}
        axes.annotate(name, (1, 1), (-offset, 9), "axes fraction", "offset points", **style)
        offset += 5.5 * len(name) + 10


def _log_axis(axis: Any) -> None:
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


def _class_labels(classes: Sequence[str], shown: Sequence[int]) -> list[str]:
    """Short names. One that the font cannot draw gives way to the class's number, from 1."""
    labels, half = [], NAME_LENGTH // 2
    for index in shown:
        name = classes[index] if _can_draw(classes[index]) else f"#{index + 1}"
        labels.append(name if len(name) <= NAME_LENGTH else f"{name[: half - 1]}…{name[-half:]}")
    return labels


def keyed_name(classes: Sequence[str], index: int) -> str:
    """A class's name for a table, with the number that stands for it in the charts, if one does."""
    return classes[index] + ("" if _can_draw(classes[index]) else f" (#{index + 1})")


def _room_for(labels: Sequence[str]) -> float:
    return 0.2 + 0.08 * max(map(len, labels))


def measures_of(histories: Sequence[History]) -> list[str]:
    """What was logged as `train_<measure>` or `val_<measure>`, in order."""
    keys = (key for history in histories for record in history for key in record)
    parts = (key.partition("_") for key in dict.fromkeys(keys))
    return list(dict.fromkeys(name for split, _, name in parts if split in ("train", "val")))


def measure_title(measure: str) -> str:
    title = measure.replace("_", " ").capitalize()
    return title.replace("F1", "Weighted F1").replace("Ap50", "AP50").replace("Iou", "IoU")


def _plot_epochs(axes: Axes, histories: Sequence[History], key: str, colour: str) -> bool:
    """A line for each fold. Says whether there was anything to draw."""
    style: dict[str, Any] = {"lw": 1.6} if len(histories) == 1 else {"lw": 1.1, "alpha": 0.65}
    for history in histories:
        values = np.array([record.get(key) for record in history], float)
        dots = "o" if np.isfinite(values).sum() <= 30 else ""
        axes.plot(np.arange(len(values)) + 1, values, color=colour, marker=dots, ms=2.8, **style)
    return any(key in record for history in histories for record in history)


def _epoch_chart(title: str, histories: Sequence[History]) -> tuple[Figure, Axes]:
    """Every other stage is shaded, by the epochs of the first fold."""
    figure, axes = _chart(title, "epoch", SMALL)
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
    histories: Sequence[History], measure: str, best_epochs: Sequence[int | None] = ()
) -> Figure:
    """One measure by epoch, with a history for each fold and a ring at its best epoch."""
    figure, axes = _epoch_chart(measure_title(measure), histories)
    lines = {"train": BLUE, "val": ORANGE}
    _legend(
        axes, {s: c for s, c in lines.items() if _plot_epochs(axes, histories, f"{s}_{measure}", c)}
    )
    for history, best in zip(histories, best_epochs, strict=False):
        if best and best <= len(history) and f"val_{measure}" in history[best - 1]:
            axes.plot(
                best,
                history[best - 1][f"val_{measure}"],
                "o",
                ms=8,
                mfc="none",
                mec=INK,
                clip_on=False,
            )
    axes.ticklabel_format(axis="y", useOffset=False)
    return figure


def rate_figure(histories: Sequence[History]) -> Figure:
    figure, axes = _epoch_chart("Learning rate", histories)
    _plot_epochs(axes, histories, "lr", GREEN)
    rates = [record["lr"] for history in histories for record in history if record["lr"] > 0]
    if rates and max(rates) > 100 * min(rates):
        _log_axis(axes.yaxis)
    else:
        axes.set_ylim(0, 1.15 * max(rates, default=1))
        axes.yaxis.set_major_formatter(lambda rate, _: f"{rate:.2g}".replace("e-0", "e-"))
    return figure


def range_figure(
    rates: Sequence[float],
    losses: Sequence[float],
    smoothed: Sequence[float] | np.ndarray,
    suggestion: float,
) -> Figure:
    figure, axes = _chart(f"Range test: try --lr {suggestion:.2g}", "learning rate", (6.4, 3.8))
    axes.plot(rates, losses, color=BLUE, alpha=0.3, lw=1)
    axes.plot(rates, smoothed, color=BLUE, lw=2)
    axes.axvline(suggestion, color=ORANGE, ls="--")
    _log_axis(axes.xaxis)
    finite = np.asarray(losses)[np.isfinite(losses)]
    if len(finite) and finite.max() > 2 * finite[:5].max() > 0:  # A blow-up would flatten the rest.
        axes.set_ylim(0, 2 * finite[:5].max())
    axes.grid()
    _legend(axes, {"loss": BLUE, "suggestion": ORANGE})
    return figure


def labels_figure(
    classes: Sequence[str], counts: Mapping[str, np.ndarray], unit: str = "images"
) -> Figure:
    """Images of each class, stacked by split. Many classes are sorted by size, and not named."""
    colours = {split: SPLIT_COLOURS.get(split, MUTED) for split in counts}
    below = np.zeros(len(classes))
    if len(classes) <= NAMED_CLASSES:
        labels = _class_labels(classes, range(len(classes)))
        size = WIDE[0], max(1.9, 0.9 + 0.22 * len(classes))
        figure, axes = _chart("Labels per split", unit, size, _room_for(labels))
        for split, values in counts.items():
            axes.barh(range(len(classes)), values, 0.7, below, color=colours[split])
            below = below + values
        axes.set_yticks(range(len(classes)), labels, parse_math=False)
        axes.set_ylim(len(classes) - 0.5, -0.5)
        axes.set_xlim(0, max(1, 1.03 * below.max()))
        axes.locator_params("x", integer=True)
        axes.grid(axis="x")
    else:
        figure, axes = _chart("Labels per split", "classes, from the largest to the smallest")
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
    _legend(axes, colours)
    return figure


def sizes_figure(sizes: np.ndarray) -> Figure:
    """[N, 2] of height and width. The commonest sizes are drawn, each by how many have it."""
    figure, axes = _chart("Height against width", "width in pixels", (WIDE[0], 2.2))
    distinct, counts = np.unique(sizes, axis=0, return_counts=True)
    shown = np.argsort(-counts)[:2000]
    areas = 8 + 300 * counts[shown] / counts.sum()
    axes.scatter(distinct[shown, 1], distinct[shown, 0], areas, BLUE, alpha=0.5, lw=0)
    axes.set(xlim=(0, 1.15 * sizes[:, 1].max()), ylim=(0, 1.15 * sizes[:, 0].max()))
    axes.grid()
    return figure


def _most_confused(targets: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """As many classes as can be named: those of the commonest mix-ups."""
    pairs, counts = np.unique(
        (targets * classes + predicted)[targets != predicted], return_counts=True
    )
    ranked = np.stack(np.divmod(pairs[np.argsort(-counts, kind="stable")], classes), axis=1)
    return np.sort(list(dict.fromkeys([*ranked.ravel().tolist(), *range(classes)]))[:NAMED_CLASSES])


def confusion_figure(predictions: Predictions) -> Figure:
    """Counts, coloured by their share of the true class."""
    from sklearn.metrics import confusion_matrix

    assert predictions.targets is not None
    targets, predicted = predictions.targets, predictions.decisions
    classes = len(predictions.classes)
    shown = _most_confused(targets, predicted, classes)
    count = len(shown)
    place = np.full(classes, count)  # The classes not shown share one more row and column.
    place[shown] = range(count)
    cells = confusion_matrix(place[targets], place[predicted], labels=np.arange(count + 1))
    shares = (cells / cells.sum(1, keepdims=True).clip(1))[:count, :count]

    labels = _class_labels(predictions.classes, shown.tolist())
    room, side = _room_for(labels), float(np.clip(0.45 * count, 2.2, 4.0))
    turned = room - 0.15 > side / count
    bottom = 0.25 + 0.65 * room if turned else 0.5
    title = "" if count == classes else f"The {count} most confused of {classes} classes"
    size = room + side + 0.35, bottom + side + 0.35
    figure, axes = _chart(title, "predicted class", size, room + 0.2, bottom)
    axes.set_ylabel("true class", size=9, color=MUTED)
    # The root lifts rare mistakes out of the white.
    axes.pcolormesh(np.sqrt(shares), cmap="Blues", vmin=0, vmax=1.1, ec="white", lw=1)
    middles = np.arange(count) + 0.5
    slant: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(middles, labels, parse_math=False, **(slant if turned else {}))
    axes.set_yticks(middles, labels, parse_math=False)
    axes.invert_yaxis()
    points = min(10, 72 * side / count / (0.7 * len(str(cells[:count, :count].max())) + 0.3))
    for at in np.argsort(-shares, axis=None)[: min(np.count_nonzero(shares), NUMBERED_CELLS)]:
        row, column = divmod(int(at), count)
        style: dict[str, Any] = {"color": "white" if shares[row, column] > 0.4 else INK}
        text = str(cells[row, column])
        axes.text(column + 0.5, row + 0.5, text, size=points, ha="center", va="center", **style)
    return figure


def reliability(predictions: Predictions) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """Each confidence bin's share of the rows, mean confidence and accuracy; and the ECE."""
    confidence = np.nan_to_num(predictions.probabilities.max(1))
    right = predictions.decisions == predictions.targets
    bins = (confidence * CALIBRATION_BINS).astype(int).clip(max=CALIBRATION_BINS - 1)
    rows, claimed, hits = (
        np.bincount(bins, w, CALIBRATION_BINS) for w in (None, confidence, right)
    )
    error = float(np.abs(claimed - hits).sum() / len(bins))
    return rows / len(bins), claimed / rows.clip(1), hits / rows.clip(1), error


def calibration_figure(predictions: Predictions) -> Figure:
    shares, confidence, accuracy, error = reliability(predictions)
    figure, axes = _chart(f"ECE {error:.3f}", "confidence", (4.2, 3.2))
    width = 1 / CALIBRATION_BINS
    axes.bar((np.arange(CALIBRATION_BINS) + 0.5) * width, shares, 0.9 * width, color="#cbd3e1")
    axes.plot([0, 1], [0, 1], color=MUTED, ls="--", lw=0.8)
    axes.plot(confidence[shares > 0], accuracy[shares > 0], "o-", color=BLUE, ms=4, clip_on=False)
    axes.set(xlim=(0, 1), ylim=(0, 1))
    axes.grid()
    _legend(axes, {"accuracy": BLUE, "share of images": "#8b97ab"})
    return figure


def precision_recall_figure(scores: Mapping[str, ClassScore]) -> Figure:
    """A curve for each class that has objects."""
    figure, axes = _chart("Precision", "recall", (5.4, 3.6))
    names = [name for name, score in scores.items() if score.objects][:NAMED_CLASSES]
    lines = [axes.plot(scores[n].recall, scores[n].precision, clip_on=False)[0] for n in names]
    legend = axes.legend(lines, _class_labels(names, range(len(names))), loc=3, fontsize=8, ncols=2)
    for text in legend.get_texts():
        text.set_parse_math(False)
    axes.set(xlim=(0, 1), ylim=(0, 1))
    axes.grid()
    return figure
