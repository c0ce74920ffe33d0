"""The stages that a TrainConfig describes: head only, main, refit, and a closing linear probe."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from ..data.dataset import ImageSet
from ..data.samplers import balanced, make_sampler, shuffle
from ..data.splits import Split
from ..data.transforms.presets import Augmentation
from ..utils.errors import require
from ..utils.options import Size
from ..utils.tasks import Multiclass, Task
from ..utils.training.optim import OptimOptions
from ..utils.training.schedules import Schedule
from ..utils.training.stage import Probe, Stage, require_bands_learned
from .config import TrainConfig, TrainOptions
from .registry import find_arch
from .sizes import fit_size

PROBE_LR, MODESTY = 1e-3, 0.8


def group_lrs(options: TrainOptions, groups: int) -> tuple[float, ...]:
    """The main stage's peak lr for each layer group. The last group is the head."""
    backbone = groups - 1
    require(options.lr > 0, "--lr must be above 0")
    require(options.freeze <= backbone, f"--freeze is at most {backbone} for this network")
    if options.layer_rates:
        # The last scale is the head's, and the others divide the backbone evenly.
        early, head = options.layer_rates[:-1] or options.layer_rates, options.layer_rates[-1]
        require(head > 0, "the last of --layer-rates is the head's, and must be above 0")
        scales = [early[index * len(early) // backbone] for index in range(backbone)] + [head]
    else:
        scales = [options.layer_decay**depth for depth in reversed(range(backbone))]
        scales.append(options.head_boost)
    return tuple(options.lr * scale * (i >= options.freeze) for i, scale in enumerate(scales))


def growing_sizes(config: TrainConfig, size: Size) -> tuple[Size, ...]:
    """Progressive resizing: the last third of the epochs runs at full size."""
    options, arch = config.train, find_arch(config.model.arch)
    count = math.floor(options.epochs * 2 / 3) if options.resize_from < 1 else 0
    scales = np.linspace(options.resize_from, 1, count, endpoint=False)
    return tuple(fit_size(arch, (round(size[0] * s), round(size[1] * s))) for s in scales)


def main_stage(
    config: TrainConfig, images: ImageSet, split: Split, size: Size, groups: int
) -> Stage:
    options, task = config.train, images.task
    best_by = task.metric if options.best_by == "metric" else options.best_by
    require(
        best_by in ("loss", "last", *task.metrics(every=False)),
        f"--best-by {best_by} is not for {task.name}: choose the score with --metric",
    )
    return Stage(
        "main",
        options.epochs,
        group_lrs(options, groups),
        partial(task.criterion, smoothing=options.label_smoothing),
        split.train,
        make_sampler(config.sampler, images.strata),
        split.val,
        lambda outputs, rows: images.predictions(outputs, rows).scores(every=False),
        config.schedule,
        config.optim,
        augmented=config.augmentation.in_effect() != Augmentation(),
        flipped_copies=config.sampler.sampler == "top-up",
        sizes=growing_sizes(config, size),
        best_by=best_by if best_by != "last" and len(split.val) else None,
        patience=options.patience,
    )


def solved_stages(head: Stage, options: TrainOptions, task: Task, split: Split) -> list[Stage]:
    """The probe on the rows of `head`, and then on the validation rows too if that is asked."""

    def solved(stage: Stage, name: str) -> Stage:
        # The fewer images a class has, the more the penalty shrinks its probabilities.
        scale = 1 + MODESTY / math.sqrt(len(stage.rows) / len(task.classes))
        probe = Probe(options.probe_decay, scale, head.val_rows)
        if not isinstance(task, Multiclass):
            probe = Probe(options.probe_decay, 1.0, head.val_rows[:0])
        return replace(
            stage, name=name, epochs=1, criterion=task.criterion, optim=OptimOptions(), probe=probe
        )

    stages = [solved(head, "probe")]
    if options.refits and len(head.rows) < len(split.refit):
        every = replace(head, rows=split.refit, val_rows=split.refit[:0], best_by=None)
        stages.append(solved(every, "refit"))
    return stages


def classifier_stages(
    config: TrainConfig, images: ImageSet, split: Split, size: Size, groups: int
) -> list[Stage]:
    """Those that have epochs."""
    options, kind = config.train, config.sampler.sampler
    main = main_stage(config, images, split, size, groups)
    require(main.best_by or not main.patience, "--patience needs validation and a --best-by score")
    head_only = (0.0,) * (groups - 1)
    # Choosing by loss is for the main stage. The short stages around it see every image.
    sampler = shuffle if kind in ("curriculum", "hard") else main.sampler
    head = replace(
        main,
        name="head",
        epochs=options.head_epochs,
        base_lrs=(*head_only, options.head_lr),
        schedule=Schedule(),
        sampler=sampler,
        augmented=main.augmented and options.augment_head,
        sizes=(),
    )
    stages = [stage for stage in (head, main) if stage.epochs]
    has_probe = options.probe != "none"
    require(stages or has_probe, "nothing to train: --epochs and --head-epochs are both 0")
    if options.refit_epochs and stages:
        refit = replace(
            stages[-1],
            name="refit",
            epochs=options.refit_epochs,
            base_lrs=tuple(lr * options.refit_share for lr in stages[-1].base_lrs),
            schedule=Schedule(schedule="cosine"),
            rows=split.refit,
            sampler=sampler,
            val_rows=split.refit[:0],
            sizes=(),
            best_by=None,
        )
        stages.append(refit)
    # A linear probe on the tuned backbone. On few images it beats the head that tuned it.
    last = stages[-1] if stages else main
    settle = replace(
        last,
        name="settle",
        epochs=options.settle_epochs,
        base_lrs=(*head_only, PROBE_LR),
        schedule=Schedule(schedule="cosine"),
        optim=OptimOptions("adam", options.settle_decay / len(last.rows)),
        sampler=balanced(images.strata) if kind in ("balanced", "top-up") else shuffle,
        augmented=False,
        flipped_copies=False,
        sizes=(),
    )
    stages += [settle] if settle.epochs else []
    stages += solved_stages(settle, options, images.task, split) if has_probe else []
    require_bands_learned(stages, images.channels, "pass --freeze 0, or three --bands")
    return stages
