"""The one place where defaults are resolved: from what was typed, the network and the data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..data.dataset import ImageSet
from ..data.samplers import SamplerOptions
from ..data.splits import SplitOptions
from ..data.transforms.presets import PRESETS, Augmentation
from ..utils.distributed import Runtime
from ..utils.errors import require
from ..utils.evaluation.metrics import METRICS, metric_key
from ..utils.options import Size, Typed, field_types, flag
from ..utils.run import RunOptions, with_effort
from ..utils.tasks import Multiclass, Task
from ..utils.tasks.multiclass import PRIOR_STRENGTH
from ..utils.training.optim import OptimOptions
from ..utils.training.schedules import Schedule
from .backbones.dinov2 import PATCH
from .build import ModelOptions, chosen_weights, has_weights
from .config import InputOptions, TrainConfig, TrainOptions
from .efforts import BUDGETS, arch_of_effort
from .registry import Arch, find_arch
from .sizes import MANY_CLASSES
from .warm_start import earlier_folder, with_earlier_network

HEAD_LR, TOKEN_HEAD_LR, WHOLE_LAYER_DECAY = 1e-3, 2e-3, 0.8
PROBE_EPOCHS, SETTLE_EPOCHS = 3, 8
LARGE_EPOCH = 1.2e8  # pixels. With more, a head learns enough while the blocks are tuned.
MOST_PROBED = 100_000  # images
FEWEST_TO_SPARE = 30  # images a class. With fewer, validation takes too many to do without.
FEWEST_TO_TUNE = 16  # images. On fewer, tuning harms more often than it helps.
MERGED_PATCHES, MOST_MERGED, MERGED_PATCH_DROP = 75, 0.5, 0.4
FEW_IMAGES = 40  # A class with this many gets its odds doubled, under a metric for rare classes.
FEWEST_TO_CHOOSE = 5  # validation images of each class
LOPSIDED = 5  # times as many images in the largest class as in the smallest


@dataclass(frozen=True)
class Amount:
    """What a recipe asks about the data."""

    counts: Sequence[int]  # of each class, tag or column, without the test split
    images: int
    size: Size
    bands: int = 3
    task: str = "multiclass"
    rare: bool = False  # whether a class has few validation images
    has_val: bool = False  # whether the user gave validation images or folds

    @property
    def pixels(self) -> int:
        return self.images * self.size[0] * self.size[1]


def with_network(typed: Typed, runtime: Runtime) -> Typed:
    """With the network of the run in --weights, or that of the effort."""
    typed = with_earlier_network(with_effort(typed, runtime), runtime)
    return arch_of_effort(BUDGETS[RunOptions.of(typed).effort].arch, typed) | dict(typed)


def _lr_factor(typed: Typed) -> float:
    """The lrs here and in the registry are for adaptive optimisers. SGD needs ten times as much."""
    return 10 if OptimOptions.of(typed).optimizer == "sgd" else 1


def _tunes_last_blocks(model: ModelOptions, bands: int) -> bool:
    """Bands after the third are learned in the first layer, which then cannot stay frozen."""
    return has_weights(model) and find_arch(model.arch).blocks > 0 and bands <= 3


def least_head_lr(typed: Typed, bands: int) -> float:
    """A new head needs a higher lr than a pretrained backbone can take."""
    model = ModelOptions.of(typed)
    if not has_weights(model) or {"head_boost", "layer_rates"} & typed.keys():
        return 0
    return (TOKEN_HEAD_LR if _tunes_last_blocks(model, bands) else HEAD_LR) * _lr_factor(typed)


def default_recipe(typed: Typed, data: Amount) -> dict[str, Any]:
    """Option values by name, under what was typed."""
    model, train = ModelOptions.of(typed), TrainOptions.of(typed)
    arch, effort = find_arch(model.arch), RunOptions.of(typed).effort
    recipe: dict[str, Any] = {"epochs": 20, "ema": 0.999} if effort == "best" else {}
    if not has_weights(model):
        return recipe | {"lr": arch.scratch_lr * _lr_factor(typed)}
    is_torchvision_tag = chosen_weights(model).isupper() and not arch.weights.isupper()
    tunes_last_blocks = _tunes_last_blocks(model, data.bands)
    scale = _lr_factor(typed) * (BUDGETS[effort].lr_scale if tunes_last_blocks else 1)
    lr = train.lr or (Arch.lr if is_torchvision_tag else arch.lr) * scale
    rates = {"lr": lr, "head_boost": max(1.0, least_head_lr(typed, data.bands) / lr)}
    if not tunes_last_blocks:
        return recipe | rates
    # Validation is small, and often picks an epoch by chance. So it picks only for a typed metric,
    # and not if that metric would jump with each image of a rare class.
    can_choose = train.metric and not (data.rare and metric_key(train.metric) in PRIOR_STRENGTH)
    best_by = "metric" if can_choose else "loss" if train.patience else "last"
    ending = _ending(typed, data)
    if "probe" in ending and data.images < FEWEST_TO_TUNE and not _asks_for_tuning(typed):
        ending["epochs"] = 0
    return rates | _tuning(typed, data, ending) | ending | {"best_by": best_by}


def _asks_for_tuning(typed: Typed) -> bool:
    groups = TrainOptions, OptimOptions, Schedule, SamplerOptions, Augmentation
    names = {name for group in groups for name in field_types(group)} | {"augment", "patch_drop"}
    return bool(typed.keys() & (names - {"metric", "batch_size"}))


def _tuning(typed: Typed, data: Amount, ending: dict[str, Any]) -> dict[str, Any]:
    """The main stage. Whoever types a more thorough one gets none of the effort's shortcuts."""
    effort = RunOptions.of(typed).effort
    budget, blocks = BUDGETS[effort], find_arch(ModelOptions.of(typed).arch).blocks
    epochs = np.clip(round(budget.pixels_in_all / data.pixels), *budget.epochs)
    freeze = 1 + blocks - budget.tuned  # The stem is a group too.
    recipe = {"epochs": int(epochs), "batch_size": 16, "freeze": freeze} | budget.options
    if data.task == "regression":  # A mirror or a zoom may change a position, a size or a count.
        recipe |= {"augment": "none"}
    if "augment" in typed:  # A typed preset is taken whole.
        recipe = {name: v for name, v in recipe.items() if name not in field_types(Augmentation)}
    if TrainOptions.of(recipe | dict(typed)).freeze < freeze:
        return recipe | {"patch_drop": 0.0, "layer_decay": WHOLE_LAYER_DECAY}
    if effort != "quick":
        return recipe
    if Augmentation.of(_with_preset(recipe | dict(typed))).in_effect() != Augmentation():
        return recipe | {"patch_drop": 0.0}
    patches = data.size[0] * data.size[1] / PATCH**2
    has_few_classes = data.task == "multiclass" and len(data.counts) <= MANY_CLASSES
    if has_few_classes and data.pixels >= LARGE_EPOCH and "probe" not in ending:
        if patches > 1.5 * MERGED_PATCHES:
            recipe["token_merge"] = round(min(1 - MERGED_PATCHES / patches, MOST_MERGED), 2)
        if not typed.keys() & {"epochs", "sampler", "patience"}:
            recipe |= {"sampler": "hard", "hard_share": 0.5}
    if ModelOptions.of(recipe | dict(typed)).token_merge:  # Merging has left fewer to drop.
        recipe["patch_drop"] = MERGED_PATCH_DROP
    return recipe


def _ending(typed: Typed, data: Amount) -> dict[str, Any]:
    """The head, and the linear stage that fits it again once the blocks are tuned."""
    model, train = ModelOptions.of(typed), TrainOptions.of(typed)
    is_small, is_linear = data.pixels < LARGE_EPOCH, model.head not in ("mlp", "concat")
    # The metrics for rare classes have rules that count on a head which was trained. So does
    # --weights RUN, whose head knows more than the new images.
    is_lopsided = max(data.counts) > LOPSIDED * min(data.counts)
    needs_trained_head = (
        data.task != "multiclass"
        or (is_lopsided and metric_key(train.metric) in PRIOR_STRENGTH)
        or earlier_folder(model)
        or "settle_epochs" in typed
    )
    is_fine = len(data.counts) > MANY_CLASSES and data.images <= MOST_PROBED
    suits_probe = is_linear and not needs_trained_head and (is_small or is_fine or not train.epochs)
    if typed.get("probe", "train" if suits_probe else "none") == "none":
        return {
            "head": "token",
            "head_epochs": 0 if train.epochs else PROBE_EPOCHS,
            "settle_epochs": SETTLE_EPOCHS if is_small and is_linear and not suits_probe else 0,
        }
    chose_split = data.has_val or typed.keys() & {"val_share", "val_per_class", "folds", "fold"}
    ending: dict[str, Any] = {"head": "zeroed", "probe": "train"}
    if not chose_split and max(data.counts) == 1:
        ending["val_share"] = 0.0
    elif not (chose_split or train.refit_epochs) and np.median(data.counts) < FEWEST_TO_SPARE:
        ending["probe"] = "all"
    return ending


def _with_preset(values: dict[str, Any]) -> dict[str, Any]:
    return vars(PRESETS[InputOptions.of(values).augment]) | values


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
    wants_one_model = "folds" in typed or TrainOptions.of(typed).refits
    return {"fold": names[0]} if wants_one_model else {"folds": len(names)}


def _fewest_validated(typed: Typed, images: ImageSet) -> float:
    """About how many validation images the smallest class will have."""
    split, counts = SplitOptions.of(typed), images.task.counts
    if len(val := images.rows_from("val")) and not split.by_folds:
        return counts(images.targets[val]).min()
    fewest = counts(images.targets[images.rows_from("train")]).min()
    return split.val_per_class or fewest * (1 / split.folds if split.folds else split.val_share)


def resolve(typed: Typed, images: ImageSet, size: Size) -> TrainConfig:
    labelled = images.targets[images.origins != "test"]
    found = {"task": images.task.name, "metric": images.task.metric.replace("_", "-")}
    given = {name: value for name, value in typed.items() if value is not None}
    rare = _fewest_validated(given, images) < FEWEST_TO_CHOOSE
    has_val = bool(len(images.rows_from("val")) or images.fold_names)
    counts, task = images.task.counts(labelled).tolist(), images.task.name
    data = Amount(counts, len(labelled), size, images.channels, task, rare, has_val)
    values = found | default_recipe(given, data) | given | _table_folds(given, images)
    return TrainConfig.of(_with_preset(values))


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
    if sampler.sampler == "top-up" and sampler.top_up and not options.fits_head_again:
        counts = counts.clip(sampler.top_up)
    elif sampler.sampler in ("balanced", "top-up"):
        counts = np.ones(classes)
    return replace(task, prior=tuple((counts / counts.sum()).tolist()))


def describe_recipe(config: TrainConfig) -> str:
    """What the effort and the typed options came to, but for what the stages' lines tell."""
    values, usual = config.values(), TrainConfig.of({}).values()
    shown = (
        "freeze",
        "patch_drop",
        "token_merge",
        "layer_decay",
        "label_smoothing",
        "ema",
        "sampler",
        "probe",
    )
    names = ["arch", "head", "epochs", "batch_size", *(n for n in shown if values[n] != usual[n])]
    flags = " ".join(f"{flag(name)} {values[name]}" for name in names)
    return f"effort {config.run.effort}: {flags}"


def describe_defaults() -> dict[str, str]:
    """For --help: the defaults that depend on the network, the effort and the data."""
    others = TrainConfig.of({}).values()
    chosen = {"head", "epochs", "freeze", "token_merge", "probe", "settle_epochs", "sampler"}
    chosen |= {name for budget in BUDGETS.values() for name in budget.options} - {"flip"}
    recipe = default_recipe({}, Amount([50, 50], 100, (224, 224)))
    return {
        **{name: f"by --effort for DINOv2, otherwise {others[name]}" for name in chosen},
        **{n: f"{recipe[n]} for DINOv2, otherwise {others[n]}" for n in ("batch_size", "best_by")},
        "arch": f"{ModelOptions.arch}, or {BUDGETS['best'].arch} with --effort best",
        "lr": f"the network's; {recipe['lr']:g} for {ModelOptions.arch}",
        "head_boost": f"a head lr of at least {TOKEN_HEAD_LR:g} for DINOv2, otherwise {HEAD_LR:g}",
    }
