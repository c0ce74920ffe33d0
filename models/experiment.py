"""What `train` works on: its resolved config, its decoded images and their splits."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from ..data import demo
from ..data.dataset import ImageSet, load_images
from ..data.formats.base import DataOptions
from ..data.loader import Loader
from ..data.splits import (
    Split,
    chosen_folds,
    describe_splits,
    find_families,
    fold_names,
    make_split,
)
from ..utils.distributed import Runtime
from ..utils.errors import require
from ..utils.files import file_digests
from ..utils.options import Typed
from ..utils.report.results import Results
from ..utils.run import SPLIT, TRAINED, Run, make_config
from ..utils.tasks import Task
from ..utils.training.state import TrainState
from .build import ModelOptions, build_model, has_weights
from .config import TrainConfig, TrainOptions
from .fuse import fuse_conv_bn
from .inference import infer
from .mistakes import find_mistakes
from .network import Network
from .recipes import describe_recipe, resolve, resolve_task, task_of_metric, with_network
from .registry import find_arch
from .sizes import choose_size
from .warm_start import (
    fetch_start,
    load_earlier,
    seen_rows,
    starting_run,
    trained_files,
)
from .weights import WeightsUnavailable


@dataclass(frozen=True)
class Experiment:
    config: TrainConfig
    images: ImageSet
    splits: list[Split]  # one, or one for each fold
    earlier_runs: list[Run | None]  # that each split starts from, with --weights RUN
    loader: Loader

    @classmethod
    def prepare(cls, typed: Typed, runtime: Runtime) -> Self:
        """Decode and split the data, and resolve every default."""
        typed = with_network(typed, runtime)
        if demo.is_demo(DataOptions.of(typed).data):
            typed = _with_demo(typed, runtime)
        typed = {"task": task_of_metric(TrainOptions.of(typed).metric), **typed}
        given = TrainConfig.of(typed)  # What the decoding needs has no defaults to resolve.
        earlier = fetch_start(given.model, runtime)
        sizing = partial(choose_size, given.model, given.input.image_size, effort=given.run.effort)
        images, _, size = load_images(given.data, given.pixel, sizing, runtime, given.extra)
        config = resolve(typed, images, size)
        images = replace(images, task=resolve_task(config, images))
        splits, starts = _split(images, config, earlier, runtime)
        if any(len(s.val) and len(np.unique(images.targets[s.val], axis=0)) < 2 for s in splits):
            runtime.warn(
                f"validation has one label throughout, so its {config.train.metric} says little, "
                "or is undefined: raise --val-share, or pass --folds"
            )
        loader = images.loader(size, config.train.batch_size, config.augmentation, runtime)
        return cls(config, images, splits, starts, loader)

    @property
    def task(self) -> Task:
        return self.images.task

    @property
    def outputs(self) -> int:
        return 1 if self.config.train.loss == "bce" else len(self.task.classes)

    def stored_config(self) -> dict[str, Any]:
        """The contents of config.json."""
        splits = [split.identity() for split in self.splits]
        return make_config(
            "classification",
            self.config,
            folds=self.config.split.all_folds,
            outputs=self.outputs,
            target=self.task.state(),
            **self.images.metadata(self.loader.size, self.loader.runtime, splits),
        )

    def describe(self) -> str:
        return (
            f"{self.images.describe(self.loader.size)}\n"
            f"split: {describe_splits(self.images, self.splits)}\n"
            f"{describe_recipe(self.config)}\n"
            f"augmentation: {self.config.augmentation.describe()}"
        )

    def new_model(self, index: int) -> Network:
        """At the start of training on split `index`."""
        config, runtime, earlier = self.config, self.loader.runtime, self.earlier_runs[index]
        runtime.seed(config.run.seed)
        options = replace(config.model, weights="none") if earlier else config.model
        statistics = self._statistics(self.splits[index])
        model = build_model(options, self.outputs, self.images.channels, statistics)
        if (bias := self.task.initial_bias()) is not None:
            model.set_output_bias(bias[1:] - bias[0] if self.outputs < len(bias) else bias)
        if earlier:
            same_pixels = earlier.config["dtype"] == self.images.pixels.array.dtype.name
            carried = load_earlier(model, earlier, self.task, same_pixels and not config.input.mean)
            runtime.log(
                f"starting from {earlier.folder}, with its head for {len(carried)} {self.task.noun}"
            )
        return model.place(runtime.device)

    def write_split(self, index: int, run: Run) -> None:
        split = self.splits[index]
        run.write_json(SPLIT, self.images.listing(split.named()))
        earlier, options = self.earlier_runs[index], self.config.train
        rows = split.refit if options.refits else split.train
        if digests := self._digests:
            own = {str(self.images.paths[row]): digests[row] for row in rows}
            run.write_json(TRAINED, (trained_files(earlier) if earlier else {}) | own)

    @cached_property
    def _digests(self) -> list[str]:
        """Of every file, on the main rank, which writes them. The others wait as for decoding."""
        runtime = self.loader.runtime
        paths = self.images.paths if runtime.is_main else []
        return runtime.main_process_first(partial(file_digests, paths))

    def _statistics(self, split: Split) -> tuple[list[float], list[float]] | None:
        options, bands = self.config.input, self.images.channels
        if not (options.mean or options.std):
            return self.images.statistics_unless_photos(split.train)
        given = options.mean or (), options.std or ()
        require(
            all(len(values) in (1, bands) for values in given),
            f"--mean and --std both need one value, or one for each of the {bands} bands",
        )
        mean, std = (np.resize(values, bands).tolist() for values in given)
        return mean, std

    def results(self, model: Network, split: Split, state: TrainState) -> Results:
        """The final predictions. This is the only place where the test split meets the model."""
        images, options, predictions = self.images, self.config.train, {}
        for name, rows in split.named().items():
            if name == "val":
                outputs = state.best_outputs
                if options.refits:  # The final weights have seen these rows.
                    name = "val_before_refit"
            elif name != "train" or options.score_train:
                outputs = infer(fuse_conv_bn(model), self.loader, rows)
            else:
                continue
            digests = [self._digests[row] for row in rows] if self._digests else None
            predictions[name] = replace(images.predictions(outputs, rows), digests=digests)
        targets = {name: images.targets[rows] for name, rows in split.named().items()}
        results = Results.of(state, targets, predictions)
        if self.loader.runtime.is_main and results.shown:
            shown = results.predictions[results.shown]
            results.mistakes = find_mistakes(model, images, self.loader, shown)
        return results


def _split(
    images: ImageSet, config: TrainConfig, earlier: Run | None, runtime: Runtime
) -> tuple[list[Split], list[Run | None]]:
    """Each fold's split, and the run that it starts from."""
    options, splits = config.split, []
    families, folds = find_families(images, options, runtime), chosen_folds(images, options)
    starts = [earlier and starting_run(earlier, f, len(fold_names(images, options))) for f in folds]
    runs = {start.folder: start for start in starts if start}  # Folds may share one.
    seen = {folder: seen_rows(run, images, config) for folder, run in runs.items()}
    for folder, mask in seen.items():
        if mask.any():
            runtime.log(f"note: {folder} saw {mask.sum()} of the images, so they stay in training")
    for fold, start in zip(folds, starts, strict=True):
        pinned = seen[start.folder] if start else None
        splits.append(make_split(images, families, options, fold, pinned))
    return splits, starts


def _with_demo(typed: Typed, runtime: Runtime) -> Typed:
    """Only the demo starts at random when its weights cannot be downloaded."""
    runtime.log(demo.NOTICE)
    arch = find_arch((model := ModelOptions.of(typed)).arch)
    try:
        fetch_start(model, runtime)
    except WeightsUnavailable:
        if "weights" in typed:
            raise
        runtime.log(f"note: {model.arch}'s weights cannot be downloaded, so it starts at random")
        typed = {**typed, "weights": "none"}
    is_tuned_vit = arch.blocks > 0 and has_weights(ModelOptions.of(typed))
    defaults = demo.defaults(arch.min_size, arch.multiple, runtime.world_size, is_tuned_vit)
    return {**defaults, **typed, "data": demo.digits_folder()}
