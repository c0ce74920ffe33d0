"""What a model predicts: one class, any number of tags, or numbers.

A task takes a network's outputs to `logits`, which are stored and blended; those to `values`, such
as probabilities; and those to decisions, by a rule that is fitted on held-out rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor

from ..errors import require, some_of
from ..evaluation.metrics import METRICS


@dataclass(frozen=True)
class Task(ABC):
    name: ClassVar[str]
    noun: ClassVar[str]  # for its outputs
    reported: ClassVar[tuple[str, ...]]  # the metrics of every run; the first is the default one
    logged: ClassVar[int]  # how many of those each epoch has

    classes: tuple[str, ...]  # a name for each output: a class, a tag, or a column's title
    metric: str = ""  # a key of METRICS
    rule: tuple[float, ...] = ()  # empty until it is fitted

    def __post_init__(self) -> None:
        object.__setattr__(self, "metric", self.metric or self.reported[0])
        known = [key.replace("_", "-") for key, m in METRICS.items() if self.name in m.tasks]
        spelled = self.metric.replace("_", "-")
        require(
            spelled in known, f"--metric {spelled} is not for {self.name}: take {', '.join(known)}"
        )

    @abstractmethod
    def encode(self, labels: Sequence[Any]) -> np.ndarray:
        """The targets, from the labels as they were read."""

    @abstractmethod
    def labels(self, decisions: np.ndarray) -> list[Any]:
        """The inverse of `encode`."""

    @abstractmethod
    def measured_on(self, targets: np.ndarray) -> Self:
        """With the statistics that it needs of the training targets."""

    @abstractmethod
    def strata(self, targets: np.ndarray) -> np.ndarray:
        """A number for each row [N]. Splits and samplers balance these."""

    @abstractmethod
    def criterion(
        self, outputs: Tensor, targets: Tensor, smoothing: float = 0
    ) -> dict[str, Tensor]:
        """The loss of each row, against `training_targets`."""

    @abstractmethod
    def values(self, logits: np.ndarray) -> np.ndarray:
        """Probabilities, or predicted numbers [N, K]."""

    @abstractmethod
    def decide(self, logits: np.ndarray) -> np.ndarray:
        """Decisions in the form of the targets."""

    @abstractmethod
    def fit_rule(self, logits: np.ndarray, targets: np.ndarray) -> Sequence[float]:
        """Empty if there is nothing to fit."""

    @abstractmethod
    def doubt(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """How strongly the model contradicts each row's label [N]."""

    def counts(self, targets: np.ndarray) -> np.ndarray:
        """How many of the rows each output can learn from [K]."""
        return np.full(len(self.classes), len(targets))

    def describe(self, targets: np.ndarray) -> str:
        named = [
            f"{name} ({n})" for name, n in zip(self.classes, self.counts(targets), strict=True)
        ]
        return f"{len(named)} {self.noun}: {some_of(named, 20)}"

    def training_targets(self, targets: np.ndarray) -> np.ndarray:
        return targets

    def initial_bias(self) -> np.ndarray | None:
        """For the head's last layer, where its usual start would be far off."""
        return None

    def logits(self, outputs: Tensor) -> Tensor:
        return outputs

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The criterion of each row, from stored logits and targets."""
        return self.criterion(logits, targets)["loss"]

    def for_run(self, own: "Task") -> Self:
        """This task and its metric, with no fitted rule, for the logits of another run."""
        return replace(self, rule=())

    def blended(self, parts: Sequence["Task"], weights: Sequence[float]) -> Self:
        """For a weighted sum of the parts' logits. The rules of the same metric are averaged."""
        rules = [part.rule for part in parts if part.metric == self.metric and part.rule]
        return replace(self, rule=tuple(np.mean(rules, 0).tolist()) if rules else ())

    def fitted(self, logits: np.ndarray, targets: np.ndarray) -> Self:
        return replace(self, rule=tuple(map(float, self.fit_rule(logits, targets))))

    def grade_numbers(self, targets: np.ndarray) -> np.ndarray:
        """Targets or decisions as 0, 1, 2... in the grades' order, for kappa."""
        return targets

    def score(self, metric: str, targets: np.ndarray, guesses: np.ndarray) -> float:
        """`guesses` are decisions or values, as the metric takes them."""
        if metric == "kappa":
            targets, guesses = self.grade_numbers(targets), self.grade_numbers(guesses)
        return METRICS[metric](targets, guesses)

    def rule_score(self, logits: np.ndarray, targets: np.ndarray, rule: np.ndarray) -> float:
        return self.score(self.metric, targets, replace(self, rule=tuple(rule)).decide(logits))

    def metrics(self, every: bool = True) -> list[str]:
        return list(dict.fromkeys([*self.reported[: None if every else self.logged], self.metric]))

    def state(self) -> dict[str, Any]:
        """What config.json holds of it."""
        shared = {spec.name for spec in fields(Task)}
        return {name: value for name, value in vars(self).items() if name not in shared}
