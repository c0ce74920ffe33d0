"""What `inspect` measures: colour statistics, and the baselines that a network has to beat."""

import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from ...utils.evaluation.metrics import METRICS
from ..dataset import ImageSet
from ..splits import Split

SAMPLED_ROWS, SCORED_ROWS = 6000, 2000  # so that a large set costs no more than a small one
SAMPLED_SIDE, CHUNK_VALUES = 32, 2**22
GREY_SPREAD = 0.01  # between the bands, as a share of the brightest value: JPEG leaves a little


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


def measure_colours(images: ImageSet, split: Split | None) -> Colours:
    """Of a sample of the images. The test split is left unseen."""
    rows = np.flatnonzero(images.origins != "test")
    rows = sample(rows if len(rows) else np.arange(len(images)), SAMPLED_ROWS)
    if split is not None:
        rows = np.union1d(rows, sample(split.val, SCORED_ROWS))
    return Colours.of(images.pixels.array, rows)


class Baseline(NamedTuple):
    name: str
    accuracy: float
    f1: float
    fitted: int  # images
    scored: int


def fit_baselines(
    images: ImageSet, split: Split | None, colours: Colours, features: np.ndarray | None
) -> list[Baseline]:
    """Each is fitted on the measured rows of the training split, and scored on validation."""
    if split is None or not len(split.val):
        return []
    train, val = np.intersect1d(split.train, colours.rows), np.intersect1d(split.val, colours.rows)
    known, targets = images.targets[train], images.targets[val]
    majority = np.bincount(images.targets[split.train]).argmax()
    guesses = {"majority class": np.full(len(val), majority)}
    if len(np.unique(known)) > 1:
        values = np.hstack([colours.mean, colours.std, colours.low, colours.high])
        fit, scored = (values[np.searchsorted(colours.rows, rows)] for rows in (train, val))
        guesses["colour statistics"] = _logistic_regression(fit, known, scored, 1.0)
        if features is not None:
            # Hundreds of features call for a stronger penalty than a dozen do.
            guesses["linear probe"] = _logistic_regression(
                features[train], known, features[val], 0.03
            )
    return [
        Baseline(
            name,
            float(np.mean(guess == targets)),
            METRICS["f1"](targets, guess),
            len(train),
            len(val),
        )
        for name, guess in guesses.items()
    ]


def _logistic_regression(
    inputs: np.ndarray, targets: np.ndarray, queries: np.ndarray, inverse_penalty: float
) -> np.ndarray:
    from sklearn.linear_model import LogisticRegression  # takes a second
    from sklearn.preprocessing import StandardScaler

    with warnings.catch_warnings(action="ignore"):  # A baseline need not converge fully.
        scale = StandardScaler().fit(inputs).transform
        model = LogisticRegression(C=inverse_penalty)
        return model.fit(scale(inputs), targets).predict(scale(queries))
