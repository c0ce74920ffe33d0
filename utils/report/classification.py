"""A run's report.html: how training went, how good the model is, and where it goes wrong."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..evaluation.metrics import format_number
from ..evaluation.predictions import Predictions
from ..tasks import Multiclass, Regression, Task
from . import html
from .curves import History, metric_title, training_section
from .html import Html, note, section, table, tag
from .mistakes import Mistake, mistakes_section
from .scores import calibration_section, describe_missed, score_sections
from .targets import targets_overview


def classification_report(
    name: str,
    config: dict[str, Any],
    task: Task,
    summary: dict[str, Any],
    histories: Sequence[History],
    targets: dict[str, np.ndarray],
    split: str,
    predictions: Predictions | None,
    mistakes: list[Mistake],
) -> str:
    """`histories` has one for each fold. `predictions` and `mistakes` are those of `split`."""
    folds = config.get("folds") or 0
    data = section("Data: the first fold" if folds else "Data", targets_overview(task, targets))
    missed, details = "", [data]
    if predictions is not None and predictions.ids:
        title, missed = _split_title(split, folds), describe_missed(predictions, split)
        if isinstance(task, Multiclass):
            data = html.columns(data, calibration_section(predictions, title))
        details = [
            score_sections(predictions, title),
            mistakes_section(mistakes, predictions),
            data,
        ]
    return html.page(
        name,
        _describe(config, task, histories),
        _headline(task, summary, folds),
        missed and tag("p", f"{missed[0].upper()}{missed[1:]}.", css="warning"),
        training_section(histories, summary),
        *details,
        _folds_section(task, summary.get("folds") or []),
        html.options_section(config["options"]),
    )


def format_score(metric: str, value: float) -> str:
    is_percentage = metric.endswith("accuracy") and not np.isnan(value)
    return f"{value:.2%}" if is_percentage else format_number(value)


def describe_outputs(task: Task) -> str:
    if isinstance(task, Regression):
        return f"regression on {len(task.classes):,} column(s)"
    return f"{len(task.classes):,} {task.noun}"


def _describe(config: dict[str, Any], task: Task, histories: Sequence[History]) -> str:
    parts = [
        config["options"].get("arch"),
        describe_outputs(task),
        "x".join(map(str, config["size"])) + " pixels",
        config.get("folds") and f"{config['folds']} folds",
        f"{max(map(len, histories), default=0)} epoch(s)",
    ]
    return " · ".join(filter(None, parts))


def _split_title(split: str, folds: int) -> str:
    held_out = "out of fold" if folds else "validation"
    titles = {"train": "training", "val": held_out, "val_before_refit": f"{held_out}, before refit"}
    return titles.get(split, split)


def _scores(summary: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    splits = ("val", "val_before_refit", "test", "train")
    return {split: summary[split] for split in splits if summary.get(split)}


def _headline(task: Task, summary: dict[str, Any], folds: int) -> Html:
    scores, tiles = _scores(summary), []
    for split, values in scores.items():
        others = [
            name for name in (*task.metrics(), "loss") if name in values.keys() - {task.metric}
        ]
        tiles.append(
            (
                f"{metric_title(task.metric)}: {_split_title(split, folds)}",
                format_score(task.metric, values.get(task.metric, np.nan)),
                " · ".join(f"{metric_title(n)} {format_score(n, values[n])}" for n in others),
            )
        )
    parts = [html.tiles(tiles)] if tiles else []
    if "val_before_refit" in scores:
        parts.append(
            note(
                "Validation scored the weights from before the refit stage. The saved weights "
                "then trained on the validation images too, so only a test split can score them."
            )
        )
    if not scores.keys() - {"train"}:
        parts.append(note("No images were held out, so nothing here scores the model on new ones."))
    return html.join(*parts)


def _folds_section(task: Task, folds: Sequence[Mapping[str, Any]]) -> Html:
    if not folds:
        return Html()
    metrics = list(dict.fromkeys([task.metric, *task.metrics(), "loss"]))
    rows = [
        (str(number), _split_title(split, 0), *(fold[split].get(m, np.nan) for m in metrics))
        for split in _scores(folds[0])
        for number, fold in enumerate(folds, 1)
    ]
    return section("Folds", table(["Fold", "Split", *map(metric_title, metrics)], rows))
