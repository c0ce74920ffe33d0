"""Logits with their ids: what validation, TTA, folds, blends and reports pass around."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from ..tasks import Task
from .metrics import METRICS

CROSS_FOLDS, CHUNK_ROWS = 5, 512


def cross_folds(rows: int) -> list[np.ndarray]:
    """Masks of fifths. Whatever is fitted on held-out rows is scored on a fifth it did not see."""
    fold_of = np.random.default_rng(0).permutation(rows) % CROSS_FOLDS
    return [fold_of == fold for fold in np.unique(fold_of)]


@dataclass(frozen=True)
class Predictions:
    ids: list[str]
    task: Task
    logits: np.ndarray  # [N, K]; NaN for a file that could not be read
    targets: np.ndarray | None = None  # [N] or [N, K]
    digests: list[str] | None = None  # of the files, in what a run stores
    cross_fitted: np.ndarray | None = None  # decisions, where the rule was fitted on these rows

    @property
    def classes(self) -> tuple[str, ...]:
        return self.task.classes

    @cached_property
    def values(self) -> np.ndarray:
        """[N, K]: probabilities or, in regression, the predicted numbers."""
        return self.task.values(self.logits)

    @property
    def probabilities(self) -> np.ndarray:
        if self.task.name == "regression":
            raise AttributeError("regression has no probabilities: use `values`")
        return self.values

    @cached_property
    def decisions(self) -> np.ndarray:
        return self.task.decide(self.logits) if self.cross_fitted is None else self.cross_fitted

    @property
    def labels(self) -> list[Any]:
        """For each image a class, a list of tags, or its number(s). None if it was unreadable."""
        pairs = zip(self.task.labels(self.decisions), np.isnan(self.logits).any(1), strict=True)
        return [None if unread else label for label, unread in pairs]

    def describe(self, row: int) -> str:
        """One image's answer, with its probability where it has one."""
        label, values = self.labels[row], dict(zip(self.classes, self.values[row], strict=True))
        if self.task.name == "regression":
            numbers = zip(self.classes, self.decisions[row], strict=True)
            answers = [f"{name} {number:.6g}" for name, number in numbers]
        else:
            names = [label] if isinstance(label, str) else label
            answers = [f"{name} ({values[name]:.1%})" for name in names]
        return f"{self.ids[row]}: {', '.join(answers) or 'no tag'}"

    def scores(self, every: bool = True) -> dict[str, float]:
        """The loss, and the metrics that are defined here. An epoch logs only the main ones."""
        assert self.targets is not None
        task, names = self.task, self.task.metrics(every)
        # In chunks and without `values`, since with thousands of classes a copy takes gigabytes.
        chunks = (torch.from_numpy(a).split(CHUNK_ROWS) for a in (self.logits, self.targets))
        loss = sum(float(task.loss(a.double(), b).sum()) for a, b in zip(*chunks, strict=True))
        scores = {"loss": loss / len(self.logits)} | {name: self.score(name) for name in names}
        return {name: value for name, value in scores.items() if not math.isnan(value)}

    def guesses(self, metric: str) -> np.ndarray:
        return self.decisions if METRICS[metric].takes_decisions else self.values

    def score(self, metric: str, rows: np.ndarray | slice = slice(None)) -> float:
        assert self.targets is not None
        return self.task.score(metric, self.targets[rows], self.guesses(metric)[rows])

    def with_fitted_rule(self) -> Self:
        """With the rule fitted on these rows, each decided by a fit that did not see it."""
        assert self.targets is not None
        task = self.task.fitted(self.logits, self.targets)
        if not task.rule or len(self.ids) < CROSS_FOLDS:
            return self.ruled_by(replace(task, rule=()))
        decisions = task.decide(self.logits).copy()
        for held in cross_folds(len(self.ids)):
            fitted = task.fitted(self.logits[~held], self.targets[~held])
            decisions[held] = fitted.decide(self.logits[held])
        return replace(self, task=task, cross_fitted=decisions)

    def ruled_by(self, task: Task) -> Self:
        return replace(self, task=task, cross_fitted=None)

    def select(self, rows: np.ndarray) -> Self:
        """Some rows, by their positions or by a mask."""
        rows = np.arange(len(self.ids))[rows]
        targets = None if self.targets is None else self.targets[rows]
        return type(self)([self.ids[row] for row in rows], self.task, self.logits[rows], targets)

    def by_content(self) -> Self:
        """With ids that match between runs however the files were named or listed."""
        seen: Counter[str] = Counter()
        ids = []
        for digest in self.digests or ():
            seen[digest] += 1
            ids.append(f"{digest}-{seen[digest]}")
        return replace(self, ids=ids)

    def save(self, path: Path) -> None:
        names = "ids", "classes", "logits", "targets", "digests"
        with path.open("wb") as file:
            np.savez(file, **{name: getattr(self, name) for name in names})

    @classmethod
    def load(cls, path: Path, task: Task) -> Self:
        with np.load(path) as arrays:
            ids, digests = arrays["ids"].tolist(), arrays["digests"].tolist()
            return cls(ids, task, arrays["logits"], arrays["targets"], digests)


def concatenate(parts: Sequence[Predictions]) -> Predictions:
    """The rows of all the parts, such as the held-out rows of each fold."""
    return Predictions(
        [name for part in parts for name in part.ids],
        parts[0].task,
        np.vstack([part.logits for part in parts]),
        np.concatenate([part.targets for part in parts if part.targets is not None]),
        [digest for part in parts for digest in part.digests or ()],
    )


def blend(parts: Sequence[Predictions], weights: Sequence[float] | None = None) -> Predictions:
    """The weighted sum of the logits of parts that have the same rows. By default, their mean."""
    first, weights = parts[0], weights or [1 / len(parts)] * len(parts)
    logits = sum(part.logits * weight for part, weight in zip(parts, weights, strict=True))
    task = first.task.blended([part.task for part in parts], weights)
    return replace(first.ruled_by(task), logits=np.asarray(logits, first.logits.dtype))
