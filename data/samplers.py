"""Samplers: each draws a whole epoch, the same on every rank, and `plan_steps` cuts it up.

To add one, write it here and name it in `SamplerOptions` and `make_sampler`.
An index is a row, or `~row` (a negative number) for that row's copy flipped both ways.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ..utils.errors import require
from ..utils.options import Options, option
from ..utils.training.stage import Sampler

Generator = np.random.Generator
FEWEST_HARD = 16  # so that a tiny set still fills a batch


@dataclass(frozen=True)
class SamplerOptions(Options):
    sampler: Literal["shuffle", "balanced", "top-up", "curriculum", "hard"] = option(
        "shuffle", "which images an epoch draws"
    )
    top_up: int = option(0, "top-up: images a class (default: as the largest class)", 0)
    easy_share: float = option(0.5, "curriculum: the fraction of each class to start from", 0.01, 1)
    hard_share: float = option(0.3, "hard: the fraction drawn after the first epoch", 0.01, 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.sampler == "top-up" or not self.top_up, "--top-up needs --sampler top-up")


def shuffle(rows: np.ndarray, done: float, losses: np.ndarray, generator: Generator) -> np.ndarray:
    return generator.permutation(rows)


def _by_class(rows: np.ndarray, targets: np.ndarray) -> dict[int, np.ndarray]:
    classes = targets[rows]
    return {int(k): rows[classes == k] for k in np.unique(classes)}


def _take(rows: np.ndarray, count: int, generator: Generator) -> np.ndarray:
    """No row comes twice before every row has come once."""
    return np.resize(generator.permutation(rows), count)


def balanced(
    targets: np.ndarray, fractions: Sequence[float] | None = None, length: int = 0
) -> Sampler:
    """Classes in equal or given fractions. An epoch has `length` samples, or as many as rows."""

    def draw(rows: np.ndarray, done: float, losses: np.ndarray, generator: Generator) -> np.ndarray:
        classes = _by_class(rows, targets)
        weights = np.array([fractions[k] if fractions else 1 for k in classes])
        counts = np.round(weights / weights.sum() * (length or len(rows))).astype(int)
        parts = [
            _take(part, n, generator) for part, n in zip(classes.values(), counts, strict=True)
        ]
        return generator.permutation(np.concatenate(parts))

    return draw


def top_up(targets: np.ndarray, count: int) -> Sampler:
    """Every row, and flipped copies until each class has `count`."""

    def draw(rows: np.ndarray, done: float, losses: np.ndarray, generator: Generator) -> np.ndarray:
        classes = _by_class(rows, targets).values()
        full = count or max(map(len, classes))
        copies = [~_take(part, max(0, full - len(part)), generator) for part in classes]
        return generator.permutation(np.concatenate([rows, *copies]))

    return draw


def curriculum(targets: np.ndarray, easy_share: float) -> Sampler:
    """Each class's easiest images by running loss, widening to all of them at mid-stage.

    An image that was never drawn counts as easy, so every image is ranked before it is left out.
    """

    def draw(rows: np.ndarray, done: float, losses: np.ndarray, generator: Generator) -> np.ndarray:
        fraction = min(1.0, easy_share + (1 - easy_share) * 2 * done)
        parts = []
        for part in _by_class(generator.permutation(rows), targets).values():
            count = max(math.ceil(fraction * len(part)), int((losses[part] == 0).sum()))
            parts.append(part[np.argsort(losses[part], kind="stable")[:count]])
        return generator.permutation(np.concatenate(parts))

    return draw


def hardest(hard_share: float) -> Sampler:
    """Every image once, and then those with the highest running loss: the rest are learned."""

    def draw(rows: np.ndarray, done: float, losses: np.ndarray, generator: Generator) -> np.ndarray:
        count = max(math.ceil(hard_share * len(rows)), FEWEST_HARD) if done else len(rows)
        return generator.permutation(rows[np.argsort(-losses[rows], kind="stable")[:count]])

    return draw


def make_sampler(options: SamplerOptions, targets: np.ndarray) -> Sampler:
    samplers: dict[str, Sampler] = {
        "shuffle": shuffle,
        "balanced": balanced(targets),
        "top-up": top_up(targets, options.top_up),
        "curriculum": curriculum(targets, options.easy_share),
        "hard": hardest(options.hard_share),
    }
    return samplers[options.sampler]


def plan_steps(samples: int, batch_size: int, accumulate: int, ranks: int) -> np.ndarray:
    """Where each batch starts and ends among the samples: [steps, accumulate, ranks, 2].

    Batches are made nearly equal, so that no sample is dropped or repeated, every rank takes as
    many steps, and BatchNorm never meets a batch of one.
    """
    smallest = min(2, batch_size)
    most_batches = samples // (smallest * ranks)
    require(
        most_batches,
        f"{samples} training image(s) are too few: each of {ranks} rank(s) needs {smallest}",
    )
    accumulate = min(accumulate, most_batches)
    steps = min(math.ceil(samples / (batch_size * accumulate * ranks)), most_batches // accumulate)
    batches = steps * accumulate * ranks
    edges = np.arange(batches + 1) * samples // batches
    return np.stack([edges[:-1], edges[1:]], axis=1).reshape(steps, accumulate, ranks, 2)
