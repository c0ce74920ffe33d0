"""Weights for the logits of several runs: fitting them, and the file that `predict` reads."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from ..errors import UserError, require
from ..run import SUMMARY, Run
from ..tasks import Task
from .predictions import Predictions, blend, cross_folds

# A pull towards equal weights, in rows' worth of loss. Without it, few rows or no mistakes would
# let the weights grow without bound.
PULL_TO_EQUAL = 1.0


@dataclass(frozen=True)
class Blend:
    weights: list[float]  # one for each run. Their sum is the inverse of a temperature
    views: int
    task: Task  # that of the first run compared, with the rule that was fitted for this blend

    def of(self, parts: Sequence[Predictions]) -> Predictions:
        blended = blend(
            [part.ruled_by(self.task.for_run(part.task)) for part in parts], self.weights
        )
        return blended.ruled_by(replace(blended.task, rule=self.task.rule))

    def state(self) -> dict[str, Any]:
        total = sum(self.weights)
        weights = [weight / total for weight in self.weights]
        return {
            "weights": weights,
            "temperature": 1 / total,
            "tta": self.views,
            "rule": self.task.rule,
        }

    @classmethod
    def read(cls, path: Path, runs: Sequence[Run]) -> tuple[list[Run], Self]:
        """The runs that have a weight, in the order that they were compared in, and the blend."""
        try:
            stored = json.loads(path.read_bytes())
            weights = dict(zip(stored["runs"], stored["weights"], strict=True))
            temperature, views = float(stored["temperature"]), int(stored["tta"])
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} was not written by compare --output") from error
        given = {identity(run): run for run in runs}
        require(given.keys() == weights.keys(), f"{path} was fitted on other runs than those given")
        used = {name: weight / temperature for name, weight in weights.items() if weight}
        task = replace(given[stored["runs"][0]].task, rule=tuple(stored.get("rule", ())))
        return [given[name] for name in used], cls(list(used.values()), views, task)


def identity(run: Run) -> str:
    """Tells runs apart wherever they are moved to."""
    text = json.dumps([run.config, run.read_json(SUMMARY)])
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def fit_weights(parts: Sequence[Predictions]) -> np.ndarray:
    """A positive weight for each part, by the task's loss. In regression they sum to 1."""
    task, targets = parts[0].task, torch.tensor(parts[0].targets)
    logits = torch.tensor(np.stack([part.logits for part in parts], -1)).double()  # [N, K, parts]
    log_weights = torch.zeros(len(parts), dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([log_weights], max_iter=100, line_search_fn="strong_wolfe")

    def weights() -> torch.Tensor:
        is_mean = task.name == "regression"
        return log_weights.softmax(0) if is_mean else log_weights.exp() / len(parts)

    def objective() -> torch.Tensor:
        optimizer.zero_grad()
        loss = task.loss(logits @ weights(), targets).sum()
        loss = loss + PULL_TO_EQUAL * log_weights.square().sum()
        loss.backward()
        return loss

    optimizer.step(objective)
    return weights().detach().numpy()


def cross_fitted_blend(parts: Sequence[Predictions]) -> Predictions:
    """Each row is blended with weights that were fitted on the other rows."""
    logits = np.empty_like(parts[0].logits)
    for held in cross_folds(len(logits)):
        weights = fit_weights([part.select(~held) for part in parts])
        logits[held] = blend(parts, weights.tolist()).logits[held]
    return replace(blend(parts, fit_weights(parts).tolist()), logits=logits)
