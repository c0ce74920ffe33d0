"""One or several numbers an image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..errors import require, some_of
from ..evaluation import rules
from ..training.losses import regression_loss
from .base import Task

MOST_GRADES, MOST_STRATA = 20, 10


@dataclass(frozen=True)
class Regression(Task):
    """The network learns the numbers standardised, and its "logits" are in the user's units.

    One column with a few repeated values holds grades. Its rule is the cut points between them.
    """

    name, noun = "regression", "numbers"
    reported, logged = ("rmse", "mae", "r2", "spearman"), 3
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()
    grades: tuple[float, ...] = ()

    def encode(self, labels: Sequence[Sequence[float]]) -> np.ndarray:
        return np.array(labels, np.float64)

    def labels(self, decisions: np.ndarray) -> list[Any]:
        return (decisions[:, 0] if len(self.classes) == 1 else decisions).tolist()

    def measured_on(self, targets: np.ndarray) -> Self:
        distinct, std = np.unique(targets), targets.std(0)
        constant = [
            name for name, deviation in zip(self.classes, std, strict=True) if not deviation
        ]
        require(not constant, f"{some_of(constant)} has one value throughout: nothing to learn")
        graded = len(self.classes) == 1 and len(distinct) <= min(MOST_GRADES, len(targets) / 3)
        require(
            graded or self.metric != "kappa",
            f"--metric kappa needs one column with at most {MOST_GRADES} repeated grades",
        )
        mean, grades = tuple(targets.mean(0).tolist()), tuple(distinct.tolist() if graded else ())
        return replace(self, mean=mean, std=tuple(std.tolist()), grades=grades)

    def describe(self, targets: np.ndarray) -> str:
        ranges = zip(self.classes, targets.min(0), targets.max(0), strict=True)
        return "regression on " + some_of([f"{n} ({low:g} to {high:g})" for n, low, high in ranges])

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """The grade, or a quantile bin of the standardised numbers' mean."""
        if self.grades:
            return self.grade_numbers(targets)
        level, bins = self.training_targets(targets).mean(1), min(MOST_STRATA, len(targets) // 10)
        return np.searchsorted(np.quantile(level, np.linspace(0, 1, bins + 1)[1:-1]), level)

    def training_targets(self, targets: np.ndarray) -> np.ndarray:
        return ((targets - self.mean) / self.std).astype(np.float32)

    def criterion(
        self, outputs: Tensor, targets: Tensor, smoothing: float = 0
    ) -> dict[str, Tensor]:
        return regression_loss(outputs, targets, absolute=self.metric == "mae")

    def logits(self, outputs: Tensor) -> Tensor:
        """In float64, where a large mean leaves room for small differences."""
        outputs = outputs.double()
        numbers = outputs * outputs.new_tensor(self.std) + outputs.new_tensor(self.mean)
        return numbers.clamp(self.grades[0], self.grades[-1]) if self.grades else numbers

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        errors = (logits - targets) / logits.new_tensor(self.std)
        return self.criterion(errors, torch.zeros_like(errors))["loss"]

    def values(self, logits: np.ndarray) -> np.ndarray:
        return logits

    def decide(self, logits: np.ndarray) -> np.ndarray:
        if self.metric != "kappa":
            return logits
        grades = np.array(self.grades)
        return grades[np.searchsorted(self.rule or rules.midpoints(grades), logits)]

    def fit_rule(self, logits: np.ndarray, targets: np.ndarray) -> Sequence[float]:
        if self.metric != "kappa":
            return ()
        score = partial(self.rule_score, logits, targets)
        return rules.fit_cut_points(np.array(self.grades), score, len(targets)).tolist()

    def grade_numbers(self, targets: np.ndarray) -> np.ndarray:
        return np.searchsorted(rules.midpoints(np.array(self.grades)), targets[:, 0])

    def metrics(self, every: bool = True) -> list[str]:
        return list(dict.fromkeys(super().metrics(every) + ["kappa"] * bool(every and self.grades)))

    def doubt(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return (np.abs(logits - targets) / self.std).max(1)
