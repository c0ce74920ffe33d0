"""A classification job as the data sees it. The model comes in as group counts and callables."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from torch import Tensor

from ..data.dataset import ImageSet
from ..data.loader import Loader
from ..data.samplers import SamplerOptions, balanced, make_sampler, shuffle
from ..data.splits import Split, SplitOptions, describe_splits, find_families, make_splits
from ..data.transforms.presets import PRESETS, Augmentation
from ..utils.cli import Flags
from ..utils.distributed import Runtime
from ..utils.errors import require
from ..utils.evaluation.metrics import classification_scores
from ..utils.evaluation.predictions import Predictions
from ..utils.files import file_digest
from ..utils.options import Options, Size, option
from ..utils.report.classification import Mistake, worst_rows
from ..utils.report.results import Results
from ..utils.training.losses import class_logits, classification_loss
from ..utils.training.optim import OptimOptions
from ..utils.training.schedules import Schedule
from ..utils.training.stage import (
    Stage,
    TrainOptions,
    classifier_stages,
    group_rates,
    growing_sizes,
    require_bands_learned,
    settle_stage,
)
from ..utils.training.state import TrainState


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
class InspectOptions(Options):
    output_dir: Path | None = option(None, "gets the page and duplicates.csv (default: in runs/)")
    probe: bool = option(True, "also score a linear probe on DINOv2's features, which is slower")


@dataclass(frozen=True)
class Experiment:
    flags: Flags  # with every default settled
    images: ImageSet
    splits: list[Split]
    loader: Loader

    @classmethod
    def of(cls, flags: Flags, images: ImageSet, size: Size, runtime: Runtime) -> Self:
        options, split_options = flags.over(TrainOptions()), flags.over(SplitOptions())
        classes = len(images.classes)
        require(options.loss == "ce" or classes == 2, f"--loss bce needs 2 classes, not {classes}")
        require(
            not (split_options.folds and options.refit_epochs), "choose --folds or --refit-epochs"
        )
        splits = make_splits(images, find_families(images, split_options), split_options)
        augmentation = flags.over(PRESETS[flags.over(InputOptions()).augment])
        loader = images.loader(size, options.batch_size, augmentation, runtime)
        return cls(flags.including(augmentation), images, splits, loader)

    @property
    def options(self) -> TrainOptions:
        return self.flags.over(TrainOptions())

    @property
    def outputs(self) -> int:
        return 1 if self.options.loss == "bce" else len(self.images.classes)

    @property
    def facts(self) -> dict[str, Any]:
        """What config.json holds beside the options."""
        splits = [split.identity() for split in self.splits]
        facts = self.images.facts(self.loader.size, self.loader.runtime, splits)
        return {"outputs": self.outputs, **facts}

    def describe(self) -> str:
        return (
            f"{self.images.describe(self.loader.size)}\n"
            f"split: {describe_splits(self.images, self.splits)}\n"
            f"augmentation: {self.loader.augmentation.describe()}"
        )

    def statistics(self, split: Split) -> tuple[list[float], list[float]] | None:
        options, bands = self.flags.over(InputOptions()), self.images.channels
        if not (options.mean or options.std):
            return self.images.statistics_unless_photos(split.train)
        given = options.mean or (), options.std or ()
        require(
            all(len(values) in (1, bands) for values in given),
            f"--mean and --std both need one value, or one for each of the {bands} bands",
        )
        mean, std = (np.resize(values, bands).tolist() for values in given)
        return mean, std

    def main_stage(self, split: Split, groups: int, fit_size: Callable[[Size], Size]) -> Stage:
        options, targets = self.options, self.images.targets
        sampler = self.flags.over(SamplerOptions())
        return Stage(
            "main",
            options.epochs,
            group_rates(options, groups),
            partial(classification_loss, smoothing=options.label_smoothing),
            split.train,
            make_sampler(sampler, targets),
            split.val,
            lambda outputs, rows: classification_scores(
                class_logits(outputs).numpy(), targets[rows]
            ),
            self.flags.over(Schedule()),
            self.flags.over(OptimOptions()),
            augmented=self.loader.augmentation != Augmentation(),
            flipped_copies=sampler.sampler == "top-up",
            sizes=growing_sizes(options, self.loader.size, fit_size),
            best_by=options.best_by if options.best_by != "last" and len(split.val) else None,
            patience=options.patience,
        )

    def stages(self, main: Stage, split: Split) -> list[Stage]:
        """A curriculum is for the main stage: the short ones around it see every image."""
        kind = self.flags.over(SamplerOptions()).sampler
        stages = classifier_stages(
            main, self.options, split.refit, shuffle if kind == "curriculum" else main.sampler
        )
        if self.options.settle_epochs:
            sampler = balanced(self.images.targets) if kind in ("balanced", "top-up") else shuffle
            stages.append(settle_stage(stages[-1], self.options, sampler))
        require(
            main.best_by or not main.patience, "--patience needs validation and a --best-by score"
        )
        require_bands_learned(stages, self.images.channels, "pass --freeze 0, or three --bands")
        return stages

    def results(
        self, split: Split, progress: TrainState, infer: Callable[[np.ndarray], Tensor]
    ) -> Results:
        """The final scores. This is the only place where the test split meets the model."""
        images, parts = self.images, split.named()
        results = Results.of(
            progress, images.classes, {k: images.targets[v] for k, v in parts.items()}
        )
        for name, rows in parts.items():
            if name == "val":
                outputs = progress.best_outputs
                if self.options.refit_epochs:  # The final weights have seen these rows.
                    name = "val_before_refit"
            elif name != "train" or self.options.score_train:
                outputs = infer(rows)
            else:
                continue
            ids, logits = [images.ids[row] for row in rows], class_logits(outputs).numpy()
            digests = [file_digest(images.paths[row]) for row in rows]
            results.predictions[name] = Predictions(
                ids, images.classes, logits, images.targets[rows], digests
            )
        return results

    def mistakes(
        self, predictions: Predictions, gradcam: Callable[[Tensor, Tensor], Tensor]
    ) -> list[Mistake]:
        found, probabilities = [], predictions.probabilities
        for at in worst_rows(predictions):
            row = self.images.ids.index(predictions.ids[at])
            image = self.loader.images(np.array([row]))
            heat = gradcam(image, self.loader.runtime.send(probabilities[[at]].argmax(1)))
            pictures = image[0].permute(1, 2, 0).cpu().numpy(), heat[0].cpu().numpy()
            found.append(
                Mistake(predictions.ids[at], self.images.targets[row], probabilities[at], *pictures)
            )
        return found
