"""Every option of `train`, as one typed config. `recipes.resolve` fills in its defaults."""

from dataclasses import dataclass, replace
from typing import Literal

from ..data.dataset import PixelOptions
from ..data.extra import ExtraOptions
from ..data.formats.base import DataOptions
from ..data.samplers import SamplerOptions
from ..data.splits import SplitOptions
from ..data.transforms.presets import Augmentation
from ..utils.errors import require
from ..utils.evaluation.metrics import METRIC_NAMES, metric_key
from ..utils.options import Config, Options, Size, option
from ..utils.run import RunOptions, is_refit
from ..utils.training.optim import OptimOptions
from ..utils.training.schedules import Schedule
from .build import ModelOptions, has_weights


@dataclass(frozen=True)
class InputOptions(Options):
    image_size: Size | None = option(
        None, "what the model sees (default: suits the images)", 1, 4096
    )
    mean: tuple[float, ...] | None = option(None, "of the bands, in 0-1: one value, or one a band")
    std: tuple[float, ...] | None = option(None, "the same for the deviation; give both", 1e-12)
    augment: Literal["none", "light", "aerial", "strong"] = option(
        "light", "a preset, which the augmentation options amend"
    )


@dataclass(frozen=True)
class TrainOptions(Options):
    metric: str | None = option(
        None,
        f"the score to aim for: {METRIC_NAMES} (default: f1; macro-f1 for tags; rmse for numbers)",
        neutral="f1",
    )
    epochs: int = option(10, "epochs of the main stage", 0)
    batch_size: int = option(32, "images a batch, on each rank", 1)
    lr: float = option(0.0, "the main stage's peak learning rate", 0)
    freeze: int = option(0, "how many first layer groups stay frozen", 0)
    layer_decay: float = option(1.0, "each group's lr is this times the next group's", 0.01, 1)
    layer_rates: tuple[float, ...] | None = option(
        None, "in place of --layer-decay and --head-boost: fractions of --lr, e.g. 0.01,0.1,1", 0
    )
    head_boost: float = option(1.0, "the head's lr in the main stage is this times --lr", 0.01)
    head_epochs: int = option(0, "epochs of a first stage that trains the head alone", 0)
    head_lr: float = option(3e-3, "that stage's peak lr", 1e-12)
    augment_head: bool = option(False, "augment in that stage, which rules out cached features")
    refit_epochs: int = option(0, "epochs of a stage on training and validation images", 0)
    refit_share: float = option(0.1, "that stage starts at this fraction of the lrs", 1e-6, 1)
    settle_epochs: int = option(0, "epochs of a closing linear probe, which fits the head alone", 0)
    settle_decay: float = option(200.0, "its L2 penalty, against the summed loss (1/C)", 0)
    probe: Literal["none", "train", "all"] = option(
        "none", "close with a head that is solved exactly: on training, or then on all images"
    )
    probe_decay: float = option(33.0, "its L2 penalty, against the summed loss (1/C)", 0)
    resize_from: float = option(1.0, "grow the images from this fraction of their size", 0.1, 1)
    loss: Literal["ce", "bce"] = option("ce", "multiclass: cross-entropy, or BCE with one logit")
    label_smoothing: float = option(0.0, "fraction of each label spread over all classes", 0, 1)
    best_by: Literal["metric", "f1", "accuracy", "loss", "last"] = option(
        "metric", "chooses the epoch whose weights are kept"
    )
    patience: int = option(0, "stop after this many epochs with no better score", 0)
    score_train: bool = option(False, "also score the training images at the end")

    def __post_init__(self) -> None:
        super().__post_init__()
        metric_key(self.metric)

    @property
    def refits(self) -> bool:
        return is_refit(vars(self))

    @property
    def fits_head_again(self) -> bool:
        return self.settle_epochs > 0 or self.probe != "none"


@dataclass(frozen=True)
class TrainConfig(Config):
    data: DataOptions
    extra: ExtraOptions
    pixel: PixelOptions
    model: ModelOptions
    run: RunOptions
    train: TrainOptions
    split: SplitOptions
    input: InputOptions
    optim: OptimOptions
    schedule: Schedule
    sampler: SamplerOptions
    augmentation: Augmentation

    def __post_init__(self) -> None:
        train = self.train
        refit = "--refit-epochs" if train.refit_epochs else "--probe all"
        require(not (self.split.all_folds and train.refits), f"choose --folds or {refit}")
        if not has_weights(self.model):  # Random layers have nothing to keep, so all are trained.
            epochs = train.epochs or train.head_epochs
            train = replace(
                train, epochs=epochs, head_epochs=0, freeze=0, layer_decay=1.0, layer_rates=None
            )
            object.__setattr__(self, "train", train)
