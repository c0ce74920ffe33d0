"""One class an image."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..errors import require, some_of
from ..evaluation import rules
from ..training.losses import class_logits, classification_loss
from .base import Task

# How much of the log prior to take off the logits, before it is fitted. All of it maximises the
# mean recall of a calibrated model. F1 also counts the false alarms which that brings.
PRIOR_STRENGTH = {"balanced_accuracy": 1.0, "macro_f1": 0.5}


@dataclass(frozen=True)
class Multiclass(Task):
    """Its rule is a prior's strength or, for kappa, cut points."""

    name, noun = "multiclass", "classes"
    reported, logged = ("f1", "accuracy", "balanced_accuracy", "macro_f1"), 2
    prior: tuple[float, ...] = ()  # how often training meets each class
    margins: tuple[float, ...] = ()  # added to the logits, for classes with few training images

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.metric == "kappa":
            self._ranks()

    def _ranks(self) -> np.ndarray:
        """Each class's place among the grades, by the number in its name."""
        found = [re.search(r"(^-)?\d+([.,]\d+)?", name) for name in self.classes]
        numbers = [float(match[0].replace(",", ".")) for match in found if match]
        if len(set(numbers)) == len(self.classes):
            return np.argsort(np.argsort(numbers))
        require(
            len(self.classes) == 2,
            f"--metric kappa needs the order of {some_of(self.classes)}: put a number in each name",
        )
        return np.arange(2)

    def encode(self, labels: Sequence[str]) -> np.ndarray:
        number = {name: index for index, name in enumerate(self.classes)}
        return np.array([number[label] for label in labels], int)

    def labels(self, decisions: np.ndarray) -> list[str]:
        return [self.classes[index] for index in decisions]

    def counts(self, targets: np.ndarray) -> np.ndarray:
        return np.bincount(targets, minlength=len(self.classes))

    def measured_on(self, targets: np.ndarray) -> Self:
        counts = self.counts(targets).clip(1)
        return replace(self, prior=tuple((counts / counts.sum()).tolist()))

    def for_run(self, own: Task) -> Self:
        """A run's logits hold the prior of its own training, which older runs did not store."""
        assert isinstance(own, Multiclass)
        return replace(self, rule=(), prior=own.prior or self.prior, margins=own.margins)

    def blended(self, parts: Sequence[Task], weights: Sequence[float]) -> Self:
        task = super().blended(parts, weights)
        if self.metric not in PRIOR_STRENGTH:
            return task
        runs = [self.for_run(part) for part in parts]
        prior = np.exp(np.dot(weights, np.log([run.prior for run in runs])))
        margins = np.dot(weights, [run.margins or [0] * len(prior) for run in runs])
        return replace(task, prior=tuple(prior.tolist()), margins=tuple(margins.tolist()))

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return targets

    def criterion(
        self, outputs: Tensor, targets: Tensor, smoothing: float = 0
    ) -> dict[str, Tensor]:
        return classification_loss(outputs, targets, smoothing)

    def initial_bias(self) -> np.ndarray | None:
        """The rule takes the prior off the logits, so even a short run must have it in them."""
        return np.log(self.prior) if self.metric in PRIOR_STRENGTH else None

    def logits(self, outputs: Tensor) -> Tensor:
        return class_logits(outputs)

    def values(self, logits: np.ndarray) -> np.ndarray:
        return torch.tensor(logits, dtype=torch.float64).softmax(1).numpy()

    def bias(self) -> np.ndarray:
        """What the rule adds to the logits [K]."""
        if self.metric not in PRIOR_STRENGTH:
            return np.zeros(len(self.classes))
        (strength,) = self.rule or (PRIOR_STRENGTH[self.metric],)
        return np.array(self.margins or 0.0) - strength * np.log(self.prior)

    def decide(self, logits: np.ndarray) -> np.ndarray:
        if self.metric in PRIOR_STRENGTH:
            logits = logits + self.bias().astype(np.float32)
        elif self.metric == "kappa":  # cut the expected grade
            ranks = self._ranks()
            cuts = self.rule or rules.midpoints(np.sort(ranks))
            return np.argsort(ranks)[np.searchsorted(cuts, self.values(logits) @ ranks)]
        return logits.argmax(1)

    def fit_rule(self, logits: np.ndarray, targets: np.ndarray) -> Sequence[float]:
        score = partial(self.rule_score, logits, targets)
        if self.metric == "kappa":
            return rules.fit_cut_points(np.sort(self._ranks()), score, len(targets)).tolist()
        if self.metric not in PRIOR_STRENGTH:
            return ()
        rarest = int(np.unique(targets, return_counts=True)[1].min())
        start = np.array([PRIOR_STRENGTH[self.metric]])
        return rules.search(start, np.array([0.5]), score, rarest).tolist()

    def grade_numbers(self, targets: np.ndarray) -> np.ndarray:
        return self._ranks()[targets]

    def doubt(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The best other logit less the label's. Probabilities would saturate, and tie."""
        rows, others = np.arange(len(targets)), logits.copy()
        others[rows, targets] = -np.inf
        return others.max(1) - logits[rows, targets]
