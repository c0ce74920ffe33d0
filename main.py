"""The commands. Each takes its options, wires the pieces together, and returns its result."""

import sys

if "podium" not in sys.modules:
    # Run as a script: load this folder as the package `podium`, for the imports below.
    from importlib.util import module_from_spec, spec_from_file_location

    spec = spec_from_file_location("podium", __file__.removesuffix("main.py") + "__init__.py")
    assert spec and spec.loader
    sys.modules["podium"] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules["podium"])

import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from podium.data.audit.boxes import has_boxes, inspect_boxes
from podium.data.audit.page import InspectOptions, write_inspection
from podium.data.dataset import PixelOptions, load_images
from podium.data.decode import configure_decoders
from podium.data.detection.dataset import DetectionSet
from podium.data.detection.output import DetectOptions, write_detections
from podium.data.detection.results import write_detector_results
from podium.data.duplicates import find_duplicates
from podium.data.formats.annotations import BoxOptions, read_annotations
from podium.data.formats.base import DataOptions
from podium.data.formats.submission import read_sample, write_predictions
from podium.data.formats.targets import given_targets
from podium.data.pixels import Problems
from podium.data.splits import SplitOptions, link_families, make_split
from podium.data.transforms.presets import Augmentation
from podium.engine import fit, lr_range_test
from podium.models import recipes
from podium.models.build import ModelOptions, build_model, download_weights
from podium.models.classifier import Classifier, PredictOptions, predict_held_out
from podium.models.config import TrainConfig
from podium.models.detection import registry as detectors
from podium.models.detection.base import DetectorConfig, Pictures
from podium.models.detection.stored import StoredDetector
from podium.models.experiment import Experiment
from podium.models.export.detector import export_detector
from podium.models.export.formats import export_model, is_onnx, load_exported
from podium.models.export.verify import (
    ExportOptions,
    check_export,
    check_int8,
    export_metadata,
    read_inputs,
)
from podium.models.fuse import fuse_conv_bn
from podium.models.inference import BATCH_SIZES, infer
from podium.models.sizes import choose_size
from podium.models.stages import classifier_stages, main_stage
from podium.models.stored import find_inputs, require_readable
from podium.utils.cli import Command, command_line, run_command
from podium.utils.distributed import Runtime
from podium.utils.errors import UserError
from podium.utils.evaluation.blends import Blend
from podium.utils.evaluation.compare import CompareOptions, compare_runs, describe_comparison
from podium.utils.evaluation.metrics import describe_scores, metric_key
from podium.utils.evaluation.predictions import Predictions, blend
from podium.utils.files import atomic_write, write_json
from podium.utils.options import Typed, field_types
from podium.utils.outputs import check_output
from podium.utils.report.results import Results, merge_folds, write_results
from podium.utils.run import SPLIT, Run, RunOptions, common_task, make_config, new_folder
from podium.utils.training.lr_finder import RangeOptions
from podium.utils.training.schedules import Schedule
from podium.utils.training.stage import require_bands_learned


def train(typed: Typed, runtime: Runtime) -> Run:
    """Fine-tune a classifier. This is the default command."""
    arch = ModelOptions.of(recipes.with_network(typed, runtime)).arch
    with Run.claim(RunOptions.of(typed), arch, runtime) as run:
        typed, runtime = run.resumed(typed, TrainConfig, "classification"), run.runtime
        experiment = Experiment.prepare(typed, runtime)
        config, stored = experiment.config, experiment.stored_config()
        if run.is_finished(stored):
            return run
        runtime.log(experiment.describe())
        runtime.log(f"training {config.model.arch} on {runtime.describe()}, into {run.folder}")
        if config.split.all_folds:
            run.begin(stored)
            folds = []
            for index in range(config.split.folds):
                runtime.log(f"fold {index + 1} of {config.split.folds}")
                folds.append(train_split(experiment, index, run.fold(index), stored | {"folds": 0}))
                folds[-1].save(run.fold(index))
            results = merge_folds(folds)
        else:
            results = train_split(experiment, 0, run, stored)
        write_results(results, run)
    runtime.log(f"curves: tensorboard --logdir {shlex.quote(str(run.folder))}")
    runtime.log("next: " + command_line("predict", run.folder, "--data", "IMAGES"))
    return run


def train_split(experiment: Experiment, index: int, run: Run, stored: dict[str, Any]) -> Results:
    config, images, loader = experiment.config, experiment.images, experiment.loader
    model, split = experiment.new_model(index), experiment.splits[index]
    stages = classifier_stages(config, images, split, loader.size, len(model.groups))
    run.begin(stored)
    experiment.write_split(index, run)
    state = fit(model, stages, loader, run, config.run.seed)
    return experiment.results(model, split, state)


def predict(
    folders: list[Path], data: DataOptions, options: PredictOptions, runtime: Runtime
) -> Predictions:
    """Label images with one run, or with the mean logits of several."""
    runs = [Run.open(folder, runtime, "classification") for folder in folders]
    task = common_task(runs)
    source = find_inputs(DataOptions.of(vars(data) | {"task": task.name}), runtime)
    check_output(options.output, runs, [data.data, options.like, options.blend, *source.paths])
    runs, fitted = Blend.read(options.blend, runs) if options.blend else (runs, None)
    task = fitted.task if fitted else task
    sample = options.like and read_sample(options.like, source.ids, task, data.encoding)
    views, problems = options.tta or (fitted.views if fitted else 1), Problems()
    parts = [
        Classifier(r).predict_source(source, problems, views, options.batch_size) for r in runs
    ]
    predictions = fitted.of(parts) if fitted else blend(parts)
    if runtime.is_main and sample:
        sample.write(options.output, predictions)
        runtime.log(f"as in {options.like}: {sample.meaning}")
    elif runtime.is_main:
        write_predictions(options.output, predictions, options.probabilities)
    runtime.log(f"wrote {len(source.ids)} row(s) to {options.output}")
    require_readable(problems, "and their rows have no label")
    if len(source.ids) == 1:
        runtime.log(predictions.describe(0))
    if (targets := given_targets(source, task)) is not None:
        scores = replace(predictions, targets=targets).scores()
        runtime.log(f"against the labels given: {describe_scores(scores)}")
    return predictions


def inspect(
    data: DataOptions,
    boxes: BoxOptions,
    pixel: PixelOptions,
    options: InspectOptions,
    runtime: Runtime,
) -> list[str]:
    """Look at a data set first: balance, duplicates, shortcuts, bad files and simple baselines."""
    options.check_output()
    if has_boxes(data):
        return inspect_boxes(data, boxes, pixel, options.output_dir, runtime)
    model, split, features = ModelOptions(), None, None
    if options.probe:
        download_weights(model, runtime)
    sizing = partial(choose_size, model, None)
    data = replace(data, task=data.task or recipes.task_of_metric(options.metric))
    images, headers, size = load_images(replace(data, skip_bad=True), pixel, sizing, runtime)
    task = replace(images.task, metric=metric_key(options.metric))
    images = replace(images, task=task.measured_on(images.targets))
    pairs = find_duplicates(images.pixels.array, turned=True)
    with suppress(UserError):  # A set that is too small to split still gets its page.
        split = make_split(images, link_families(images, pairs), SplitOptions(val_share=0.2))
    if split and options.probe:
        network = build_model(
            model, 1, images.channels, images.statistics_unless_photos(split.train)
        )
        backbone = partial(fuse_conv_bn(network).place(runtime.device), stop=-1)
        loader = images.loader(size, BATCH_SIZES[runtime.device.type], Augmentation(), runtime)
        features = infer(backbone, loader, np.arange(len(images))).numpy()
    if not runtime.is_main:
        return []
    folder, problems = options.output_dir or new_folder("inspect"), images.pixels.problems
    findings = write_inspection(
        folder, images, headers, [*problems.values()], pairs, split, features
    )
    runtime.log("\n".join([*findings, f"page: {folder / 'report.html'}"]))
    return findings


def compare(folders: list[Path], options: CompareOptions, runtime: Runtime) -> dict[str, Any]:
    """Score runs, their TTA and their blend on the same held-out rows."""
    runs = {str(folder): Run.open(folder, runtime, "classification") for folder in folders}
    if options.output:
        check_output(options.output, list(runs.values()))
    result = compare_runs(runs, options, predict_held_out)
    runtime.log(describe_comparison(result))
    if options.output and runtime.is_main:
        write_json(options.output, result)
    return result


def find_lr(test: RangeOptions, typed: Typed, runtime: Runtime) -> None:
    """Raise the learning rate step by step, plot the loss, and suggest a value for --lr."""
    with Run.claim(RunOptions.of(typed), "find-lr", runtime) as run:
        test.check_output(run)
        experiment = Experiment.prepare({**typed, "lr": 1.0}, runtime)
        config, images, loader = experiment.config, experiment.images, experiment.loader
        model, split = experiment.new_model(0), experiment.splits[0]
        stage = test.stage(
            main_stage(config, images, split, loader.size, len(model.groups)),
            config.train.batch_size * runtime.world_size,
            recipes.least_head_lr(typed, images.channels),
        )
        test.write_result(lr_range_test(model, stage, loader, run, config.run.seed), run)


def export(folder: Path, options: ExportOptions, runtime: Runtime) -> Path:
    """Write a model as one torch.export or ONNX file, and check it against `predict`."""
    run = Run.open(folder, Runtime(torch.device("cpu")))
    output, (samples, source) = options.path(run), options.sources(run)
    check_output(output, [run])
    is_onnx(output, needs=("onnx", "onnxscript", "onnxruntime"))
    if run.config["task"] == "detection":
        runtime.log(f"wrote {output}\n{export_detector(run, output, source, options.int8)}")
        return output
    model, metadata = Classifier(run), export_metadata(run)
    expected = model.predict(source.paths)
    int8 = read_inputs(samples.paths, metadata) if options.int8 else None
    check = check_int8 if options.int8 else check_export
    with atomic_write(output) as draft:  # A file that fails the check is not left behind.
        export_model(model.module, tuple(metadata["size"]), metadata, draft, int8)
        verdict = check(*load_exported(draft), source, expected)
    runtime.log(f"wrote {output}\n{verdict}")
    return output


def train_detector(typed: Typed, runtime: Runtime) -> Run:
    """Train a detector on images with boxes. --arch is its backbone, or catnet."""
    arch = detectors.resolve_detector(typed, runtime).config.model.arch
    with Run.claim(RunOptions.of(typed), f"{arch}-detector", runtime) as run:
        typed, runtime = run.resumed(typed, DetectorConfig, "detection"), run.runtime
        detector = detectors.resolve_detector(typed, runtime)
        detector.download_weights()
        annotations = read_annotations(detector.config.data)
        detector = detectors.resolve_detector(typed, runtime, annotations)
        config, size = detector.config, detector.input_size()
        data = DetectionSet.load(
            annotations,
            config.pixel,
            config.split,
            detector.stored_size(size),
            runtime,
            config.detector.compare_boxes,
        )
        images, outputs = data.images, detector.outputs(data)
        stored = make_config("detection", config, outputs=outputs, **data.metadata(size, runtime))
        if run.is_finished(stored):
            return run
        runtime.log(f"{data.describe()}\n{detector.describe()}")
        runtime.log(f"training on {runtime.describe()}, into {run.folder}")
        runtime.seed(config.run.seed)
        model = detector.build(len(data.classes), outputs, images.channels, size)
        loader, stages = detector.plan(data, model.place(runtime.device), size)
        require_bands_learned(stages, images.channels, "raise --tune-groups to take in all layers")
        run.begin(stored)
        run.write_json(SPLIT, images.listing(data.split.named()))
        state = fit(model, stages, loader, run, config.run.seed)
        model, found = fuse_conv_bn(model), {}
        for name, rows in data.held_out(config.detector.scored_images).items():
            pictures = Pictures(images.pixels, images.paths, rows, size)
            found[name] = detector.detect(model, pictures, len(data.classes), detector.lowest_score)
        write_detector_results(run, data, state, found, detector.threshold, detector.lowest_score)
    runtime.log("next: " + command_line("detect", run.folder, "--data", "IMAGES"))
    return run


def detect(folder: Path, data: DataOptions, options: DetectOptions, runtime: Runtime) -> None:
    """Find objects in images, and write detections.csv and the pictures with their boxes."""
    run, source = Run.open(folder, runtime, "detection"), find_inputs(data, runtime)
    options.check_output(source.paths)
    id_source = options.id_source(data.data)
    model = StoredDetector(run, search=options.search, proposals=options.proposals)
    pixels = model.decode(source.paths)
    ids, paths = [source.ids[at] for at in pixels.files], [source.paths[at] for at in pixels.files]
    found = model.detect(pixels, paths, options)
    if runtime.is_main:
        write_detections(options, ids, paths, run.config, found, id_source)
    runtime.log(f"{len(found)} detection(s) in {len(ids)} image(s): see {options.output_dir}")
    require_readable(pixels.problems, "and were not searched")


# Options of shared groups that a command has no use for.
NOT_FOR_NEW_FILES = {
    "val_data",
    "test_data",
    "group_column",
    "group_patients",
    "split_column",
    "fold_column",
    "task",
    "bands",
    "skip_bad",
}
NOT_FOR_DETECTORS = {"head", "dropout", "patch_drop", "folds", "fold", "val_per_class"}
NOT_FOR_RANGE_TEST = {"resume", "lr", "epochs", "folds", *field_types(Schedule)}
DEFAULTS = recipes.describe_defaults()
COMMANDS = {
    "train": Command(train, [TrainConfig], defaults=DEFAULTS),
    "predict": Command(predict, [DataOptions, PredictOptions], "+", NOT_FOR_NEW_FILES),
    "inspect": Command(
        inspect,
        [DataOptions, BoxOptions, PixelOptions, InspectOptions],
        without={"skip_bad", "rare_strata"},
    ),
    "compare": Command(compare, [CompareOptions], "+"),
    "find-lr": Command(find_lr, [RangeOptions, TrainConfig], None, NOT_FOR_RANGE_TEST, DEFAULTS),
    "export": Command(export, [ExportOptions], 1),
    "train-detector": Command(
        train_detector, [DetectorConfig], None, NOT_FOR_DETECTORS, detectors.describe_defaults()
    ),
    "detect": Command(detect, [DataOptions, DetectOptions], 1, NOT_FOR_NEW_FILES),
}


def main(argv: Sequence[str] | None = None) -> int:
    configure_decoders()
    return run_command(COMMANDS, sys.argv[1:] if argv is None else argv)


if __name__ == "__main__":
    sys.exit(main())
