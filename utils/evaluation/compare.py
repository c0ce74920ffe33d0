"""Runs and their blends on the same held-out rows, with paired bootstrap intervals."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F

from ..errors import UserError, require
from ..options import Options, option
from ..run import SUMMARY, Run, common_classes
from .metrics import weighted_f1
from .predictions import Predictions, blend

RESAMPLES, BLEND_FOLDS = 1000, 5
# In rows' worth of log loss: holds the weights near equal ones, where few rows or no mistakes
# would let them run off.
PULL_TO_EQUAL = 1.0


@dataclass(frozen=True)
class CompareOptions(Options):
    split: Literal["val", "test"] = option("val", "the held-out rows to compare on")
    tta: int = option(2, "also score each run over this many views; 1 for none", 1)
    output: Path | None = option(None, "write the table and the blend as JSON, for predict --blend")

    def __post_init__(self) -> None:
        super().__post_init__()
        require(not self.output or self.output.suffix == ".json", "--output must end in .json")


def _aligned(runs: Mapping[str, Predictions]) -> list[Predictions]:
    """On the smallest held-out set. Every run must have held all of it out, with its labels."""
    smallest, base = min(runs.items(), key=lambda item: len(item[1].ids))
    require(len(base.ids) > 1, "one held-out image is too few to compare on")
    parts = [predictions.select(base.ids) for predictions in runs.values()]
    for name, part in zip(runs, parts, strict=True):
        assert part.targets is not None
        require(
            not (absent := (part.targets < 0).sum()),
            f"the splits would leak: {name} did not hold out {absent} of {smallest}'s "
            f"{len(base.ids)} images; train with the same data and --split-seed",
        )
        require((part.targets == base.targets).all(), f"{name} and {smallest} have other labels")
    return parts


def fit_weights(parts: Sequence[Predictions]) -> np.ndarray:
    """A positive weight for each part, by log loss. Their sum is the inverse of a temperature."""
    logits = torch.tensor(np.stack([part.logits for part in parts], -1)).double()  # [N, K, parts]
    targets = torch.tensor(parts[0].targets)
    log_weights = torch.zeros(len(parts), dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([log_weights], max_iter=100, line_search_fn="strong_wolfe")

    def objective() -> torch.Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(logits @ log_weights.exp() / len(parts), targets, reduction="sum")
        loss = loss + PULL_TO_EQUAL * log_weights.square().sum()
        loss.backward()
        return loss

    optimizer.step(objective)
    return log_weights.detach().exp().numpy() / len(parts)


def cross_fitted_blend(parts: Sequence[Predictions]) -> Predictions:
    """Each row is blended with weights that were fitted on the other rows."""
    ids, logits = np.array(parts[0].ids), np.empty_like(parts[0].logits)
    fold_of = np.random.default_rng(0).permutation(len(ids)) % BLEND_FOLDS
    for fold in np.unique(fold_of):
        weights = fit_weights([part.select(ids[fold_of != fold].tolist()) for part in parts])
        logits[fold_of == fold] = blend(parts, weights.tolist()).logits[fold_of == fold]
    return replace(parts[0], logits=logits)


def score_table(rows: Mapping[str, Predictions], reference: str) -> dict[str, dict[str, Any]]:
    """Scores with 95% intervals of F1, and of its gain over `reference` on the same resamples."""
    targets, classes = rows[reference].targets, len(rows[reference].classes)
    assert targets is not None
    predicted = {name: predictions.logits.argmax(1) for name, predictions in rows.items()}
    generator = np.random.default_rng(0)
    resampled = {name: np.empty(RESAMPLES) for name in rows}
    for index in range(RESAMPLES):
        picks = generator.integers(len(targets), size=len(targets))
        for name in rows:
            resampled[name][index] = weighted_f1(targets[picks], predicted[name][picks], classes)
    scores = {name: predictions.scores() for name, predictions in rows.items()}
    return {
        name: {
            **scores[name],
            "f1_interval": np.quantile(f1, (0.025, 0.975)).tolist(),
            "gain": scores[name]["f1"] - scores[reference]["f1"],
            "gain_interval": np.quantile(f1 - resampled[reference], (0.025, 0.975)).tolist(),
        }
        for name, f1 in resampled.items()
    }


def compare_runs(
    runs: Mapping[str, Run],
    options: CompareOptions,
    with_views: Callable[[Run, str, int], Predictions],
) -> dict[str, Any]:
    """`with_views` predicts a run's split again with TTA. Blends are fitted on validation."""

    def predictions(split: str, views: int) -> dict[str, Predictions]:
        if views > 1:
            return {name: with_views(run, split, views).by_content() for name, run in runs.items()}
        splits = {
            name: r.validated_split() if split == "val" else split for name, r in runs.items()
        }
        return {name: run.predictions(splits[name]).by_content() for name, run in runs.items()}

    common_classes(list(runs.values()))
    # After a refit the stored weights have trained on validation, and must not predict it again.
    val_views = options.tta if all(r.validated_split() == "val" for r in runs.values()) else 1
    most_views = val_views if options.split == "val" else options.tta
    equal = np.full(len(runs), 1 / len(runs))
    rows: dict[str, Predictions] = {}
    blends: dict[
        int, tuple[float, np.ndarray]
    ] = {}  # views -> their loss on validation, and the weights
    for views, suffix in sorted({most_views: " + TTA", 1: ""}.items()):
        parts = _aligned(predictions(options.split, views))
        rows |= {name + suffix: part for name, part in zip(runs, parts, strict=True)}
        if len(parts) > 1:
            rows[f"mean of logits{suffix}"] = blend(parts)
        try:
            fitting = (
                parts
                if options.split == "val"
                else _aligned(predictions("val", min(views, val_views)))
            )
        except UserError:  # The test rows are shared, but there are no validation rows to fit on.
            blends[views] = views, equal
            continue
        weights, out_of_fold = fit_weights(fitting), cross_fitted_blend(fitting)
        # On few rows, fitting can do worse than the plain mean.
        tried = (out_of_fold.scores()["loss"], weights), (blend(fitting).scores()["loss"], equal)
        blends[views] = min(tried, key=lambda pair: pair[0])
        rows[f"fitted blend{suffix}"] = (
            out_of_fold if parts is fitting else blend(parts, weights.tolist())
        )
    views = min(blends, key=lambda views: blends[views][0])  # A mirror can hurt, as with digits.
    weights, names = blends[views][1], [*runs, "mean of logits", "fitted blend"]
    rows = {n + s: rows[n + s] for n in names for s in ("", " + TTA") if n + s in rows}
    reference = max(runs, key=lambda name: rows[name].scores()["f1"])
    return {
        "runs": [identity(run) for run in runs.values()],
        "tta": views,
        "rows": len(rows[reference].ids),
        "reference": reference,
        "table": score_table(rows, reference),
        "weights": (weights / weights.sum()).tolist(),
        "temperature": float(1 / weights.sum()),
    }


def identity(run: Run) -> str:
    """Tells runs apart wherever they are moved to."""
    return hashlib.sha256(json.dumps([run.config, run.read_json(SUMMARY)]).encode()).hexdigest()[
        :16
    ]


def read_blend(path: Path, runs: Sequence[Run]) -> tuple[list[float], int]:
    """The weight of each of the runs, with the temperature in it, and the number of views."""
    try:
        stored = json.loads(path.read_bytes())
        weights = dict(zip(stored["runs"], stored["weights"], strict=True))
        temperature, views = float(stored["temperature"]), int(stored["tta"])
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} was not written by compare --output") from error
    given = [identity(run) for run in runs]
    require(sorted(given) == sorted(weights), f"{path} was fitted on other runs than those given")
    return [weights[name] / temperature for name in given], views


def describe_comparison(result: dict[str, Any]) -> str:
    width = max(map(len, result["table"]))
    lines = [f"{'':{width}}  loss    accuracy  F1      95% interval   gain     95% interval"]
    for name, row in result["table"].items():
        (low, high), (least, most) = row["f1_interval"], row["gain_interval"]
        verdict = "better" if least > 0 else "worse" if most < 0 else "within noise"
        gain = f"{row['gain']:+.4f}  {least:+.4f} {most:+.4f}  {verdict}"
        lines.append(
            f"{name:{width}}  {row['loss']:.4f}  {row['accuracy']:.4f}    {row['f1']:.4f}  "
            f"{low:.4f} {high:.4f}  {'reference' if name == result['reference'] else gain}"
        )
    weights = ", ".join(f"{weight:.2f}" for weight in result["weights"])
    lines.append(
        f"{result['rows']} held-out rows. The blend: weights {weights}, temperature "
        f"{result['temperature']:.2f}, {result['tta']} view(s).\n"
        "No row is scored by weights that it helped to fit."
    )
    return "\n".join(lines)
