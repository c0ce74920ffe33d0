"""A stage of training, and the list of stages that the training options describe."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

import numpy as np
from torch import Tensor

from ..errors import require
from ..options import Options, Size, option
from .losses import Loss
from .optim import OptimOptions
from .schedules import Schedule

# (rows, share of the stage done, running loss of every row, generator) -> an epoch's draws
Sampler = Callable[[np.ndarray, float, np.ndarray, np.random.Generator], np.ndarray]
# (the model's outputs, their rows) -> scores
Score = Callable[[Tensor, np.ndarray], dict[str, float]]
SETTLE_LR = 1e-3


class RateSchedule(Protocol):
    @property
    def min_lr(self) -> float: ...
    def share(self, epoch: float, epochs: int, losses: Sequence[float]) -> float: ...
    def peak_epoch(self, epochs: int) -> float: ...


@dataclass(frozen=True)
class Stage:
    """Each stage starts from the best weights so far, with a new optimiser."""

    name: str
    epochs: int
    rates: tuple[float, ...]  # the peak of each layer group; 0 freezes it
    loss: Loss
    rows: np.ndarray
    sampler: Sampler
    val_rows: np.ndarray
    score: Score
    schedule: RateSchedule = field(default_factory=Schedule)
    optim: OptimOptions = field(default_factory=OptimOptions)
    augmented: bool = False
    flipped_copies: bool = False  # whether the sampler draws any
    sizes: tuple[Size, ...] = ()  # of the first epochs; the others take the loader's
    best_by: str | None = None  # None keeps the last epoch
    patience: int = 0
    mine: Callable[[Tensor], np.ndarray] | None = None  # outputs on `rows` -> the rows to train on

    @property
    def cached_groups(self) -> int:
        """How many first groups give the same output in every epoch."""
        if self.augmented or self.flipped_copies or self.sizes:
            return 0
        return next(index for index, rate in enumerate(self.rates) if rate)

    def describe(self, groups: Sequence[str]) -> str:
        trained = [(name, rate) for name, rate in zip(groups, self.rates, strict=True) if rate]
        ends = dict.fromkeys(f"{name} at {rate:.2g}" for name, rate in (trained[0], trained[-1]))
        cached = f", first {self.cached_groups} groups computed once" if self.cached_groups else ""
        return f"{self.name}: {self.epochs} epoch(s), {' to '.join(ends)}{cached}"


@dataclass(frozen=True)
class TrainOptions(Options):
    """`models.recipes` lays an architecture's own values over these defaults."""

    epochs: int = option(10, "epochs of the main stage", 0)
    batch_size: int = option(32, "images a batch, on each rank", 1)
    lr: float = option(0.0, "the main stage's peak rate (default: the architecture's)", 0)
    freeze: int = option(0, "how many first layer groups stay frozen", 0)
    layer_decay: float = option(1.0, "each group's rate is this times the next group's", 0.01, 1)
    layer_rates: tuple[float, ...] | None = option(
        None, "in place of --layer-decay and --head-boost: shares of --lr, e.g. 0.01,0.1,1", 0
    )
    head_boost: float = option(1.0, "the head's rate in the main stage is this times --lr", 0.01)
    head_epochs: int = option(0, "epochs of a first stage that trains the head alone", 0)
    head_lr: float = option(3e-3, "that stage's peak rate", 1e-12)
    augment_head: bool = option(False, "augment in that stage, which rules out cached features")
    refit_epochs: int = option(0, "epochs of a stage on training and validation images", 0)
    refit_share: float = option(0.1, "that stage starts at this share of the rates", 1e-6, 1)
    settle_epochs: int = option(0, "epochs of a closing stage that fits a linear head alone", 0)
    settle_decay: float = option(200.0, "its L2 penalty, against the summed loss (1/C)", 0)
    resize_from: float = option(1.0, "grow the images from this share of their size", 0.1, 1)
    loss: Literal["ce", "bce"] = option("ce", "cross-entropy, or BCE with one logit")
    label_smoothing: float = option(0.0, "share of each label spread over all classes", 0, 1)
    best_by: Literal["f1", "accuracy", "loss", "last"] = option("f1", "chooses the weights kept")
    patience: int = option(0, "stop after this many epochs with no better score", 0)
    score_train: bool = option(False, "also score the training images at the end")

    def for_random_start(self) -> "TrainOptions":
        """Random layers have nothing to keep, so none is frozen or slowed."""
        epochs = self.epochs or self.head_epochs
        return replace(
            self, epochs=epochs, head_epochs=0, freeze=0, layer_decay=1.0, layer_rates=None
        )


def group_rates(options: TrainOptions, groups: int) -> tuple[float, ...]:
    body = groups - 1
    require(options.lr > 0, "--lr must be above 0")
    require(options.freeze <= body, f"--freeze is at most {body} for this network")
    if options.layer_rates:
        # The last share is the head's, and the others divide the body evenly.
        early, head = options.layer_rates[:-1] or options.layer_rates, options.layer_rates[-1]
        require(head > 0, "the last of --layer-rates is the head's, and must be above 0")
        shares = [early[index * len(early) // body] for index in range(body)] + [head]
    else:
        shares = [options.layer_decay**depth for depth in reversed(range(body))]
        shares.append(options.head_boost)
    return tuple(options.lr * share * (i >= options.freeze) for i, share in enumerate(shares))


def growing_sizes(
    options: TrainOptions, size: Size, fit: Callable[[Size], Size]
) -> tuple[Size, ...]:
    """Progressive resizing: the last third of the epochs runs at full size."""
    count = math.floor(options.epochs * 2 / 3) if options.resize_from < 1 else 0
    shares = np.linspace(options.resize_from, 1, count, endpoint=False)
    return tuple(fit((round(size[0] * share), round(size[1] * share))) for share in shares)


def classifier_stages(
    main: Stage, options: TrainOptions, refit_rows: np.ndarray, sampler: Sampler
) -> list[Stage]:
    """Head only, the main stage, and a refit: those that have epochs."""
    head = replace(
        main,
        name="head",
        epochs=options.head_epochs,
        rates=(0.0,) * (len(main.rates) - 1) + (options.head_lr,),
        schedule=Schedule(),
        sampler=sampler,
        augmented=main.augmented and options.augment_head,
        sizes=(),
    )
    stages = [stage for stage in (head, main) if stage.epochs]
    require(stages, "nothing to train: --epochs and --head-epochs are both 0")
    refit = replace(
        stages[-1],
        name="refit",
        epochs=options.refit_epochs,
        rates=tuple(rate * options.refit_share for rate in stages[-1].rates),
        schedule=Schedule(schedule="cosine"),
        rows=refit_rows,
        sampler=sampler,
        val_rows=refit_rows[:0],
        sizes=(),
        best_by=None,
    )
    return [*stages, refit] if refit.epochs else stages


def settle_stage(last: Stage, options: TrainOptions, sampler: Sampler) -> Stage:
    """Logistic regression on the tuned body. On few images it beats the head that tuned it."""
    return replace(
        last,
        name="settle",
        epochs=options.settle_epochs,
        rates=(0.0,) * (len(last.rates) - 1) + (SETTLE_LR,),
        schedule=Schedule(schedule="cosine"),
        optim=OptimOptions("adam", options.settle_decay / len(last.rows)),
        sampler=sampler,
        augmented=False,
        flipped_copies=False,
        sizes=(),
    )


def require_bands_learned(stages: Sequence[Stage], bands: int, remedy: str) -> None:
    """A pretrained first layer starts blind to the bands after the third."""
    require(
        bands <= 3 or any(stage.rates[0] for stage in stages),
        f"with a frozen first layer, only 3 of the {bands} bands would count: {remedy}",
    )
