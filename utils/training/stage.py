"""A stage: some epochs with one criterion, one sampler, and a peak lr for each layer group."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from torch import Tensor

from ..errors import require
from ..options import Size
from .losses import Criterion
from .optim import LrGroup, OptimOptions
from .schedules import Schedule

# (rows, fraction of the stage done, running loss of every row, generator) -> an epoch's indices
Sampler = Callable[[np.ndarray, float, np.ndarray, np.random.Generator], np.ndarray]
# (the model's outputs, their rows) -> scores
Score = Callable[[Tensor, np.ndarray], dict[str, float]]


class LrSchedule(Protocol):
    @property
    def min_lr(self) -> float: ...
    def lr_scale(self, epoch: float, epochs: int, losses: Sequence[float]) -> float: ...
    def peak_epoch(self, epochs: int) -> float: ...


@dataclass(frozen=True)
class Probe:
    """How a stage solves for the head's last layer, in place of training it."""

    decay: float
    expected_scale: float  # of the logits, which makes their probabilities true
    calibration_rows: np.ndarray  # that the layers before the head have not been trained on


@dataclass(frozen=True)
class Stage:
    """Each stage starts from the best weights so far, with a new optimiser."""

    name: str
    epochs: int
    base_lrs: tuple[float, ...]  # the peak lr of each layer group; 0 freezes it
    criterion: Criterion
    rows: np.ndarray
    sampler: Sampler
    val_rows: np.ndarray
    score: Score
    schedule: LrSchedule = field(default_factory=Schedule)
    optim: OptimOptions = field(default_factory=OptimOptions)
    augmented: bool = False
    flipped_copies: bool = False  # whether the sampler draws any
    sizes: tuple[Size, ...] = ()  # of the first epochs; the others take the loader's
    best_by: str | None = None  # None keeps the last epoch
    patience: int = 0
    min_head_lr: float = 0.0
    mine: Callable[[Tensor], np.ndarray] | None = None  # outputs on `rows` -> the rows to train on
    probe: Probe | None = None

    @property
    def cached_groups(self) -> int:
        """How many first groups give the same output in every epoch."""
        if self.augmented or self.flipped_copies or self.sizes:
            return 0
        return next(index for index, lr in enumerate(self.base_lrs) if lr)

    def lr_groups(self, groups: Iterable[str]) -> dict[str, LrGroup]:
        """The layer groups that are trained. The last one is the head."""
        min_lrs = [self.schedule.min_lr] * len(self.base_lrs)
        min_lrs[-1] = max(min_lrs[-1], self.min_head_lr)
        named = zip(groups, self.base_lrs, min_lrs, strict=True)
        return {name: LrGroup(base_lr, min_lr) for name, base_lr, min_lr in named if base_lr}

    def describe(self, groups: Sequence[str]) -> str:
        if self.probe:
            return f"{self.name}: the head is solved on {len(self.rows)} images"
        trained = [(name, lr) for name, lr in zip(groups, self.base_lrs, strict=True) if lr]
        ends = dict.fromkeys(f"{name} at {lr:.2g}" for name, lr in (trained[0], trained[-1]))
        cached = f", first {self.cached_groups} groups computed once" if self.cached_groups else ""
        return f"{self.name}: {self.epochs} epoch(s), {' to '.join(ends)}{cached}"


def require_bands_learned(stages: Sequence[Stage], bands: int, remedy: str) -> None:
    """A pretrained first layer starts blind to the bands after the third."""
    require(
        bands <= 3 or any(stage.base_lrs[0] for stage in stages),
        f"with a frozen first layer, only 3 of the {bands} bands would count: {remedy}",
    )
