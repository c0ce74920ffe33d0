"""Colour statistics for `inspect`, and the baselines that a network has to beat."""

import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from ...utils.evaluation.predictions import Predictions
from ...utils.tasks import Multilabel, Regression, Task
from ..dataset import ImageSet
from ..splits import Split

SAMPLED_ROWS, SCORED_ROWS = 6000, 2000  # so that a large set costs no more than a small one
# Hundreds of features call for a stronger penalty than a dozen do.
PENALTIES = {"colour statistics": 1.0, "linear probe": 1 / 0.03}
SAMPLED_SIDE, CHUNK_VALUES = 32, 2**22
GREY_SPREAD = 0.01  # between the bands, as a fraction of the brightest value: JPEG leaves a little


def sample(rows: np.ndarray, most: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).permutation(rows)[:most])


@dataclass(frozen=True)
class Colours:
    """Statistics of some rows, in the files' own units, from a grid of each image's pixels."""

    rows: np.ndarray  # [N], ascending
    mean: np.ndarray  # [N, C], as are the next three
    std: np.ndarray
    low: np.ndarray
    high: np.ndarray
    grey: np.ndarray  # [N]

    @classmethod
    def of(cls, array: Any, rows: np.ndarray) -> Self:
        _, height, width, bands = array.shape
        down, across = max(1, height // SAMPLED_SIDE), max(1, width // SAMPLED_SIDE)
        step = max(1, CHUNK_VALUES // (height * width * bands))
        parts = []
        for start in range(0, len(rows), step):
            grid = array[rows[start : start + step]][:, ::down, ::across]
            planes = np.moveaxis(grid, 3, 1).astype(float, order="C").reshape(len(grid), bands, -1)
            grey = np.ptp(planes, axis=1).mean(1) <= GREY_SPREAD * np.abs(planes).max((1, 2))
            parts.append((planes.mean(2), planes.std(2), planes.min(2), planes.max(2), grey))
        return cls(rows, *map(np.concatenate, zip(*parts, strict=True)))

    def bands(self) -> np.ndarray:
        """[C, 4]: the mean, deviation, lowest and highest value of each band."""
        std = np.sqrt(np.square(self.std).mean(0) + self.mean.var(0))
        return np.stack([self.mean.mean(0), std, self.low.min(0), self.high.max(0)], axis=1)


def sample_colours(images: ImageSet, split: Split | None) -> Colours:
    """Of a sample of the images. The test split is left unseen."""
    rows = np.flatnonzero(images.origins != "test")
    rows = sample(rows if len(rows) else np.arange(len(images)), SAMPLED_ROWS)
    if split is not None:
        rows = np.union1d(rows, sample(split.val, SCORED_ROWS))
    return Colours.of(images.pixels.array, rows)


class Baseline(NamedTuple):
    name: str
    scores: dict[str, float]  # the task's metrics
    fitted: int  # images
    scored: int


def fit_baselines(
    images: ImageSet, split: Split | None, colours: Colours, features: np.ndarray | None
) -> list[Baseline]:
    """Each is fitted on the sampled rows of the training split, and scored on validation."""
    if split is None or not len(split.val):
        return []
    train, val = np.intersect1d(split.train, colours.rows), np.intersect1d(split.val, colours.rows)
    task, known = images.task, images.targets[train]
    name, constant = _constant(task, images.targets[split.train])
    logits = {name: np.tile(constant, (len(val), 1))}
    if len(np.unique(known, axis=0)) > 1:
        values = np.hstack([colours.mean, colours.std, colours.low, colours.high])
        fit, scored = (values[np.searchsorted(colours.rows, rows)] for rows in (train, val))
        inputs = {"colour statistics": (fit, scored)}
        if features is not None:
            inputs["linear probe"] = features[train], features[val]
        for name, (fit, scored) in inputs.items():
            logits[name] = _linear_model(task, fit, known, scored, PENALTIES[name])
    ids, baselines = [images.ids[row] for row in val], []
    for name, guess in logits.items():
        predictions = Predictions(ids, task, guess, images.targets[val])
        scores = {metric: predictions.score(metric) for metric in task.metrics()}
        baselines.append(Baseline(name, scores, len(train), len(val)))
    return baselines


def _constant(task: Task, targets: np.ndarray) -> tuple[str, np.ndarray]:
    """The name and the logits [K] of the best answer that ignores the image."""
    if isinstance(task, Regression):
        return "the mean", targets.mean(0)
    if isinstance(task, Multilabel):
        return "majority tags", task.measured_on(targets).initial_bias()
    return "majority class", np.log1p(task.counts(targets), dtype=np.float32)


def _linear_model(
    task: Task, inputs: np.ndarray, targets: np.ndarray, queries: np.ndarray, penalty: float
) -> np.ndarray:
    """The queries' logits [N, K]. Ridge picks its own penalty, by leave-one-out error."""
    from sklearn.linear_model import LogisticRegression, RidgeCV  # takes a second
    from sklearn.preprocessing import StandardScaler

    inputs, queries = map(StandardScaler().fit(inputs).transform, (inputs, queries))
    logistic = LogisticRegression(alpha=penalty)
    with warnings.catch_warnings(action="ignore"):  # A baseline need not converge fully.
        if isinstance(task, Regression):
            ridge = RidgeCV(np.logspace(-2, 5, 15), alpha_per_target=True)
            return (
                ridge.fit(inputs.astype(float), targets).predict(queries).reshape(len(queries), -1)
            )
        if isinstance(task, Multilabel):
            logits = np.tile(_constant(task, targets)[1], (len(queries), 1))
            for tag in np.flatnonzero(np.ptp(targets, axis=0)):
                logits[:, tag] = logistic.fit(inputs, targets[:, tag]).decision_function(queries)
            return logits
        logistic.fit(inputs, targets)
        logits = np.full((len(queries), len(task.classes)), -np.inf, np.float32)
        logits[:, logistic.classes_] = logistic.predict_log_proba(queries)
        return logits
