"""A detector's summary.json and report.html."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..evaluation.average_precision import ClassScore
from ..run import REPORT, SUMMARY, Run
from ..training.state import TrainState
from ..training.tensorboard import TensorBoardLogger
from . import html
from .curves import training_section
from .figures import figure_png, precision_recall_figure

RED, PICTURE_SIDE = "#dc2626", 400
HEADLINES = {"ap50": "AP50", "map50_95": "mAP50-95"}
SIZES = {"map50_95_small": "Small", "map50_95_medium": "Medium", "map50_95_large": "Large"}


class Example(NamedTuple):
    name: str
    picture: np.ndarray  # [H, W, 3] bytes, with the boxes drawn
    hits: int
    misses: int
    alarms: int


@dataclass(frozen=True)
class DetectorResults:
    """The dictionaries are by held-out split. The page looks into the last of those."""

    scores: dict[str, dict[str, Any]]  # from `detection_scores`
    curves: dict[str, dict[str, ClassScore]]
    images: dict[str, int]
    threshold: float
    val_f1: float | None  # at that threshold, if validation chose it
    best: list[Example]
    worst: list[Example]


def write_report(results: DetectorResults, state: TrainState, run: Run) -> None:
    """The page comes last, since it marks the run as finished."""
    options = run.config["options"]
    kept = [*state.history, state.best_record()]
    stages = {record["stage"]: record for record in kept}  # the best epoch, or else the last
    run.write_json(SUMMARY, results.scores | {"threshold": results.threshold, "stages": stages})
    means = {
        split: {key: value for key, value in scores.items() if key != "classes"}
        for split, scores in results.scores.items()
    }
    tiles = [
        (f"{split} {title}", f"{values[key]:.3f}", f"{results.images[split]} images")
        for split, values in means.items()
        for key, title in HEADLINES.items()
        if values
    ]
    why = "the default" if results.val_f1 is None else f"the best val F1, {results.val_f1:.3f}"
    tiles.append(("threshold", f"{results.threshold:.3f}", why))
    body = [html.tiles(tiles), training_section([state.history], {})]
    logger = TensorBoardLogger(run, state.total_steps)
    logger.hyperparameters(options, means)
    for split in [split for split, values in means.items() if values][-1:]:
        chart = figure_png(precision_recall_figure(results.curves[split]))
        logger.png(f"precision_recall/{split}", chart)
        body.append(_score_section(results, split, chart))
    body += [
        _example_section("Best pictures", results.best, results.threshold),
        _example_section("Worst pictures", results.worst, results.threshold),
    ]
    title = run.folder.resolve().name, f"{options['arch']} detector"
    run.write(REPORT, html.page(*title, *body, html.options_section(options)))
    for split, values in means.items():
        text = "  ".join(f"{title} {values[key]:.4f}" for key, title in HEADLINES.items() if values)
        run.runtime.log(f"{split}: {text or 'no objects to find'}")
    run.runtime.log(f"threshold: {results.threshold:.3f} ({why})\nreport: {run.folder / REPORT}")


def _score_section(results: DetectorResults, split: str, chart: bytes) -> html.Html:
    scores, curves = results.scores[split], results.curves[split]
    columns = {key: title for key, title in (HEADLINES | SIZES).items() if key in scores}
    rows = [("All classes", sum(curve.objects for curve in curves.values()), scores)]
    rows += [(name, curve.objects, scores["classes"][name]) for name, curve in curves.items()]
    table = html.table(
        ["Class", "Objects", *columns.values()],
        [(name, count, *(values.get(key, "") for key in columns)) for name, count, values in rows],
        digits=".3f",
    )
    key = html.note("mAP50-95 by size: small is under 32x32 pixels in area, and large over 96x96.")
    curve = html.chart(chart, "precision against recall")
    return html.section(
        f"Scores on {split}", html.columns(html.tag("div", curve), html.tag("div", table, key))
    )


def _example_section(title: str, examples: Sequence[Example], threshold: float) -> html.Html:
    if not examples:
        return html.Html()
    key = f"Blue: annotated. Green: found. Red: a false alarm. Scores from {threshold:.3f}."
    cards = (
        html.card(
            [html.picture(each.picture, each.name, PICTURE_SIDE)],
            [each.name, f"{each.hits} found, {each.misses} missed, {each.alarms} false"],
        )
        for each in examples
    )
    return html.section(title, html.note(key), html.cards(cards))
