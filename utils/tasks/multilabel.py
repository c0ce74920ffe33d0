"""Any number of tags an image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ..evaluation import rules
from ..training.losses import multilabel_loss
from .base import Task


@dataclass(frozen=True)
class Multilabel(Task):
    """Its rule is a threshold on each tag's logit."""

    name, noun, logged = "multilabel", "tags", 2
    reported = "macro_f1", "map", "f1", "balanced_accuracy", "accuracy"
    prior: tuple[float, ...] = ()  # the fraction of the images that have each tag
    separator: str = " "  # how the user writes a list of tags

    def encode(self, labels: Sequence[Sequence[str]]) -> np.ndarray:
        number = {name: index for index, name in enumerate(self.classes)}
        targets = np.zeros((len(labels), len(self.classes)), np.uint8)
        for row, tags in enumerate(labels):
            targets[row, [number[tag] for tag in tags]] = 1
        return targets

    def labels(self, decisions: np.ndarray) -> list[list[str]]:
        return [[self.classes[index] for index in np.flatnonzero(row)] for row in decisions]

    def counts(self, targets: np.ndarray) -> np.ndarray:
        return targets.sum(0, int)

    def measured_on(self, targets: np.ndarray) -> Self:
        return replace(self, prior=tuple(((targets.sum(0) + 0.5) / (len(targets) + 1)).tolist()))

    def strata(self, targets: np.ndarray) -> np.ndarray:
        """Each row's rarest tag, so that rare tags reach every split."""
        rarest = np.where(targets > 0, targets.sum(0), np.inf).argmin(1)
        return np.where(targets.any(1), rarest, len(self.classes))

    def training_targets(self, targets: np.ndarray) -> np.ndarray:
        return targets.astype(np.float32)

    def criterion(
        self, outputs: Tensor, targets: Tensor, smoothing: float = 0
    ) -> dict[str, Tensor]:
        return multilabel_loss(outputs, targets.to(outputs.dtype), smoothing)

    def initial_bias(self) -> np.ndarray:
        return np.log(self.prior) - np.log1p(np.negative(self.prior))

    def values(self, logits: np.ndarray) -> np.ndarray:
        return torch.tensor(logits, dtype=torch.float64).sigmoid().numpy()

    def thresholds(self) -> np.ndarray:
        if self.metric == "balanced_accuracy":
            return self.initial_bias()
        return np.array(self.rule or [0.0] * len(self.classes))

    def decide(self, logits: np.ndarray) -> np.ndarray:
        return (logits > self.thresholds()).astype(np.uint8)

    def fit_rule(self, logits: np.ndarray, targets: np.ndarray) -> Sequence[float]:
        if self.metric in ("accuracy", "balanced_accuracy"):  # Their best thresholds are known.
            return ()
        return [rules.f1_threshold(*pair) for pair in zip(logits.T, targets.T, strict=True)]

    def doubt(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.where(targets > 0, -logits, logits).max(1)
