"""The one place where defaults are resolved: from what was typed, the network and the data."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ..data.dataset import ImageSet
from ..data.splits import SplitOptions
from ..data.transforms.presets import PRESETS
from ..utils.errors import require
from ..utils.evaluation.metrics import METRICS, metric_key
from ..utils.options import Size, Typed
from ..utils.tasks import Multiclass, Task
from ..utils.tasks.multiclass import PRIOR_STRENGTH
from ..utils.training.optim import OptimOptions
from .build import ModelOptions, chosen_weights, has_weights
from .config import InputOptions, TrainConfig, TrainOptions
from .registry import Arch, find_arch

# The recipe on cached features has a budget in pixels: small sets get larger images, more epochs.
PIXELS_AN_EPOCH, PIXELS_IN_ALL, FEWEST_EPOCHS, MOST_EPOCHS = 6e7, 2.5e8, 2, 10
SMALLEST_SIDE, USUAL_SIDE, MOST_ENLARGED = 112, 172, 1.25
WIDEST_ASPECT, HEAD_LR, TOKEN_HEAD_LR = 4, 1e-3, 2e-3
PROBE_EPOCHS, SETTLE_EPOCHS = 3, 8
FEW_IMAGES = 40  # A class with this many gets its odds doubled, under a metric for rare classes.
FEWEST_TO_CHOOSE = 5  # validation images of each class


def fit_size(arch: Arch, size: tuple[float, float]) -> Size:
    """The nearest size that the architecture takes."""
    if arch.fixed_size:
        return arch.size, arch.size
    height, width = (
        max(arch.min_size, round(side / arch.multiple) * arch.multiple) for side in size
    )
    return height, width


def choose_size(options: ModelOptions, wanted: Size | None, own: Size, images: int) -> Size:
    """The size asked for, or the images' own shape, at no more than the architecture's area."""
    arch = find_arch(options.arch)
    if wanted:
        require(
            min(wanted) >= arch.min_size and (not arch.fixed_size or set(wanted) == {arch.size}),
            f"--image-size must be {'exactly' if arch.fixed_size else 'at least'} "
            f"{arch.min_size} for {options.arch}",
        )
        return fit_size(arch, wanted)
    side = min(math.sqrt(own[0] * own[1]), arch.size)
    if has_weights(options):  # Pretrained filters see little in a thumbnail.
        side = max(side, SMALLEST_SIDE)
        if arch.frozen:
            # More patches tell finer classes apart, even if they come from enlarging.
            largest = min(max(side * MOST_ENLARGED, USUAL_SIDE), arch.size)
            side = min(max(math.sqrt(PIXELS_AN_EPOCH / images), min(side, USUAL_SIDE)), largest)
    stretch = math.sqrt(min(max(own[1] / own[0], 1 / WIDEST_ASPECT), WIDEST_ASPECT))
    return fit_size(arch, (side / stretch, side * stretch))


def _lr_factor(typed: Typed) -> float:
    """The lrs here and in the registry are for adaptive optimisers. SGD needs ten times as much."""
    return 10 if OptimOptions.of(typed).optimizer == "sgd" else 1


def _tunes_last_blocks(model: ModelOptions, bands: int) -> bool:
    """Bands after the third are learned in the first layer, which then cannot stay frozen."""
    return has_weights(model) and find_arch(model.arch).frozen > 0 and bands <= 3


def least_head_lr(typed: Typed, bands: int) -> float:
    """A new head needs a higher lr than a pretrained backbone can take."""
    model = ModelOptions.of(typed)
    if not has_weights(model) or {"head_boost", "layer_rates"} & typed.keys():
        return 0
    return (TOKEN_HEAD_LR if _tunes_last_blocks(model, bands) else HEAD_LR) * _lr_factor(typed)


def default_recipe(
    typed: Typed, size: Size, images: int, bands: int, rare: bool = False
) -> dict[str, Any]:
    """Option values by name, under what was typed. `rare`: a class has few validation images."""
    model, train = ModelOptions.of(typed), TrainOptions.of(typed)
    arch = find_arch(model.arch)
    if not has_weights(model):
        return {"lr": arch.scratch_lr * _lr_factor(typed)}
    is_torchvision_tag = chosen_weights(model).isupper() and not arch.weights.isupper()
    lr = train.lr or (Arch.lr if is_torchvision_tag else arch.lr) * _lr_factor(typed)
    recipe = {"lr": lr, "head_boost": max(1.0, least_head_lr(typed, bands) / lr)}
    if not _tunes_last_blocks(model, bands):
        return recipe
    pixels = images * size[0] * size[1]
    ends_in_probe = pixels < 2 * PIXELS_AN_EPOCH and model.head in ("linear", "token")
    # Validation is small, and often picks an epoch by chance. So it picks only for a typed metric,
    # and not if that metric would jump with each image of a rare class.
    can_choose = train.metric and not (rare and metric_key(train.metric) in PRIOR_STRENGTH)
    return recipe | {
        "head": "token",
        "freeze": arch.frozen,
        "augment": "none",
        "patch_drop": 0.6,
        "batch_size": 16,
        "epochs": min(max(round(PIXELS_IN_ALL / pixels), FEWEST_EPOCHS), MOST_EPOCHS),
        "head_epochs": PROBE_EPOCHS if train.epochs == 0 else 0,
        "settle_epochs": SETTLE_EPOCHS if ends_in_probe else 0,
        "best_by": "metric" if can_choose else "loss" if train.patience else "last",
    }


def task_of_metric(metric: str | None) -> Any:
    """A metric that fits one task alone, such as rmse, says how to read the labels."""
    tasks = METRICS[metric_key(metric)].tasks if metric else ()
    return tasks[0] if len(tasks) == 1 else None


def _table_folds(typed: Typed, images: ImageSet) -> dict[str, Any]:
    """A table's own folds are all trained, unless the user has asked for another validation."""
    names, split = images.fold_names, SplitOptions.of(typed)
    has_other = len(images.rows_from("val")) or {"val_share", "val_per_class"} & typed.keys()
    if len(names) < 2 or split.by_folds or has_other:
        return {}
    wants_one_model = "folds" in typed or TrainOptions.of(typed).refit_epochs
    return {"fold": names[0]} if wants_one_model else {"folds": len(names)}


def _fewest_validated(typed: Typed, images: ImageSet) -> float:
    """About how many validation images the smallest class will have."""
    split, counts = SplitOptions.of(typed), images.task.counts
    if len(val := images.rows_from("val")) and not split.by_folds:
        return counts(images.targets[val]).min()
    fewest = counts(images.targets[images.rows_from("train")]).min()
    return split.val_per_class or fewest * (1 / split.folds if split.folds else split.val_share)


def resolve(typed: Typed, images: ImageSet, size: Size) -> TrainConfig:
    count = len(images) - len(images.rows_from("test"))
    found = {"task": images.task.name, "metric": images.task.metric.replace("_", "-")}
    given = {name: value for name, value in typed.items() if value is not None}
    rare = _fewest_validated(given, images) < FEWEST_TO_CHOOSE
    values = found | default_recipe(given, size, count, images.channels, rare) | given
    values |= _table_folds(given, images)
    return TrainConfig.of(vars(PRESETS[InputOptions.of(values).augment]) | values)


def resolve_task(config: TrainConfig, images: ImageSet) -> Task:
    """The data's task with the metric. Its statistics are shared by all folds."""
    options, sampler, classes = config.train, config.sampler, len(images.classes)
    task = replace(images.task, metric=metric_key(options.metric))
    # Extra rows are left out, so that they change neither the grades nor the split.
    task = task.measured_on(images.targets[np.isin(images.origins, ("train", "val"))])
    if not isinstance(task, Multiclass):
        require(options.loss == "ce", f"--loss is for multiclass: {task.name} has its own")
        has_smoothing = task.name == "regression" and options.label_smoothing
        require(not has_smoothing, "--label-smoothing is not for regression")
        return task
    require(options.loss == "ce" or classes == 2, f"--loss bce needs 2 classes, not {classes}")
    counts = task.counts(images.targets[images.origins != "test"]).clip(1)
    if (
        task.metric in PRIOR_STRENGTH
        and options.epochs
        and _tunes_last_blocks(config.model, images.channels)
    ):
        # Tuned blocks learn a rare class's few images by heart, and are less sure of new ones.
        task = replace(task, margins=tuple(np.log1p(FEW_IMAGES / counts).tolist()))
    if sampler.sampler == "top-up" and sampler.top_up and not options.settle_epochs:
        counts = counts.clip(sampler.top_up)
    elif sampler.sampler in ("balanced", "top-up"):
        counts = np.ones(classes)
    return replace(task, prior=tuple((counts / counts.sum()).tolist()))


def describe_defaults() -> dict[str, str]:
    """For --help: the defaults that depend on the network, and for DINOv2 on the data's size."""
    small, large = (default_recipe({}, (224, 224), images, 3) for images in (100, 100_000))
    others = TrainConfig.of({}).values()
    texts = {
        name: " to ".join(map(str, sorted({small[name], large[name]})))
        + f" for DINOv2, otherwise {others[name]}"
        for name in small
        if small[name] != others[name] or large[name] != others[name]
    }
    return texts | {
        "lr": f"the network's; {small['lr']:g} for {ModelOptions.arch}",
        "head_boost": f"a head lr of at least {TOKEN_HEAD_LR:g} for DINOv2, otherwise {HEAD_LR:g}",
    }
