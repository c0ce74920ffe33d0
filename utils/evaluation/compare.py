"""Runs and their blends on the same held-out rows, with paired bootstrap intervals."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ..errors import UserError, require
from ..options import Options, option
from ..run import Run, common_task
from .blends import Blend, cross_fitted_blend, fit_weights, identity
from .metrics import METRICS, format_number, merit
from .predictions import Predictions, blend

RESAMPLES = 100  # enough for a standard error; percentiles would need ten times as many
MEAN, FITTED, TTA = "mean of logits", "fitted blend", " + TTA"


@dataclass(frozen=True)
class CompareOptions(Options):
    split: Literal["val", "test"] = option("val", "the held-out rows to compare on")
    tta: int = option(2, "also score each run over this many views; 1 for none", 1)
    output: Path | None = option(None, "write the table and the best line as JSON, for --blend")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(not self.output or self.output.suffix == ".json", "--output must end in .json")


def _aligned(runs: Mapping[str, Predictions]) -> dict[str, Predictions]:
    """On the smallest held-out set. Every run must have held all of it out, with its labels."""
    smallest, base = min(runs.items(), key=lambda item: len(item[1].ids))
    require(len(base.ids) > 1, "one held-out image is too few to compare on")
    aligned = {}
    for name, predictions in runs.items():
        position = {id_: row for row, id_ in enumerate(predictions.ids)}
        require(
            not (absent := sum(id_ not in position for id_ in base.ids)),
            f"the splits would leak: {name} did not hold out {absent} of {smallest}'s "
            f"{len(base.ids)} images; train with the same data and --split-seed",
        )
        aligned[name] = predictions.select(np.array([position[id_] for id_ in base.ids]))
        same = np.array_equal(np.asarray(aligned[name].targets), np.asarray(base.targets))
        require(same, f"{name} and {smallest} have other labels")
    return aligned


def _lines(runs: Mapping[str, Predictions], views: int) -> dict[str, tuple[Predictions, Blend]]:
    """Each run, their mean and a fitted blend on validation, and how `predict` would make each."""
    parts, count = list(runs.values()), len(runs)
    lines = {name: (runs[name], np.eye(count)[at]) for at, name in enumerate(runs)}
    if count > 1:
        lines[MEAN] = blend(parts), np.full(count, 1 / count)
    if count > 1 or parts[0].task.name != "regression":  # One classifier still gets a temperature.
        lines[FITTED] = cross_fitted_blend(parts), fit_weights(parts)
    ruled = {name: (part.with_fitted_rule(), weights) for name, (part, weights) in lines.items()}
    return {name: (p, Blend(w.tolist(), views, p.task)) for name, (p, w) in ruled.items()}


def score_table(lines: Mapping[str, Predictions], reference: str) -> dict[str, dict[str, Any]]:
    """Scores, with 95% intervals of the metric and of its gain over `reference`."""
    metric, count = lines[reference].task.metric, len(lines[reference].ids)
    sign = 1 if METRICS[metric].higher_is_better else -1
    known: dict[bytes, np.ndarray] = {}

    def resampled(line: Predictions) -> np.ndarray:
        """Every line gets the same resamples, so lines that answer alike are scored once."""
        key = line.guesses(metric).tobytes()
        if key not in known:
            generator = np.random.default_rng(0)
            picks = (generator.integers(count, size=count) for _ in range(RESAMPLES))
            known[key] = np.array([line.score(metric, rows) for rows in picks])
        return known[key]

    def interval(value: float, samples: np.ndarray) -> list[float]:
        """The samples' range bounds it, so that an accuracy's never passes 1."""
        ends = value + 1.96 * np.nanstd(samples) * np.array([-1, 1])
        return ends.clip(np.nanmin(samples), np.nanmax(samples)).tolist()

    scores = {name: line.scores() for name, line in lines.items()}
    require(metric in scores[reference], f"{metric} is not defined on these {count} held-out rows")
    table = {}
    for name, line in lines.items():
        score = line.score(metric)
        gain = sign * (score - scores[reference][metric])
        gains = sign * (resampled(line) - resampled(lines[reference]))
        table[name] = scores[name] | {
            f"{metric}_interval": interval(score, resampled(line)),
            "gain": gain,
            "gain_interval": interval(gain, gains),
        }
    return table


def compare_runs(
    runs: Mapping[str, Run],
    options: CompareOptions,
    with_tta: Callable[[Run, str, int], Predictions],
) -> dict[str, Any]:
    """`with_tta` predicts a run's split again. All fitting and choosing is on validation."""
    task = common_task(list(runs.values()))

    def predictions(split: str, views: int) -> dict[str, Predictions]:
        found = {}
        for name, run in runs.items():
            stored = run.validated_split() if split == "val" else split
            part = with_tta(run, split, views) if views > 1 else run.predictions(stored)
            found[name] = part.by_content().ruled_by(task.for_run(run.task))
        return _aligned(found)

    # After a refit the stored weights have trained on validation, and must not predict it again.
    val_views = options.tta if all(r.validated_split() == "val" for r in runs.values()) else 1
    most_views = val_views if options.split == "val" else options.tta
    shown: dict[str, Predictions] = {}
    choices: dict[str, tuple[tuple[float, float], Blend]] = {}
    for views, suffix in sorted({most_views: TTA, 1: ""}.items()):
        try:
            lines = _lines(predictions("val", min(views, val_views)), views)
        except UserError:
            if options.split == "val":
                raise
            lines = {}  # The runs share test rows, but no validation rows to fit on.
        for name, (line, recipe) in lines.items():
            choices[name + suffix] = merit(line.scores(), task.metric), recipe
            shown[name + suffix] = line
        if options.split == "test":
            parts = predictions("test", views)
            shown |= {name + suffix: part for name, part in parts.items()}
            if len(parts) > 1:
                shown[MEAN + suffix] = blend(list(parts.values()))
            for name, (_, recipe) in lines.items():
                shown[name + suffix] = recipe.of(list(parts.values()))
    order = [name + suffix for name in (*runs, MEAN, FITTED) for suffix in ("", TTA)]
    shown = {name: shown[name] for name in order if name in shown}
    reference = max(runs, key=lambda name: merit(shown[name].scores(), task.metric))
    chosen = max(choices, key=lambda name: choices[name][0], default=MEAN)
    recipe = (
        choices[chosen][1] if choices else Blend([1 / len(runs)] * len(runs), 1, task.for_run(task))
    )
    return {
        "runs": [identity(run) for run in runs.values()],
        "metric": task.metric,
        "rows": len(shown[reference].ids),
        "reference": reference,
        "table": score_table(shown, reference),
        "chosen": chosen,
        **recipe.state(),
    }


def describe_comparison(result: dict[str, Any]) -> str:
    metric = result["metric"]
    rows = [["", "loss", metric.replace("_", "-"), "95% interval", "gain", "95% interval", ""]]
    for name, row in result["table"].items():
        least, most = row["gain_interval"]
        verdict = "better" if least > 0 else "worse" if most < 0 else "within noise"
        score = [[row["loss"]], [row.get(metric, np.nan)], row[f"{metric}_interval"]]
        cells = [" to ".join(map(format_number, n)) for n in (*score, [row["gain"]], [least, most])]
        is_reference = name == result["reference"]
        rows.append(
            [name, *cells[:3], *(["", "", "reference"] if is_reference else [*cells[3:], verdict])]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    weights = ", ".join(f"{weight:.2f}" for weight in result["weights"])
    lines.append(
        f"{result['rows']} held-out rows. No row is scored by anything that it helped to fit."
        f"\nFor predict --blend: {result['chosen']} (weights {weights}, temperature "
        f"{result['temperature']:.2f}, {result['tta']} view(s))."
    )
    return "\n".join(lines)
