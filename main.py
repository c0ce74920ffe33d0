"""The commands. Each reads its options and wires the pieces together."""

import sys

if not __package__:
    # Run as a script: load this folder as the package `podium`, for the imports below (PEP 366).
    from importlib.util import module_from_spec, spec_from_file_location

    spec = spec_from_file_location("podium", __file__.removesuffix("main.py") + "__init__.py")
    assert spec and spec.loader
    sys.modules["podium"] = module_from_spec(spec)
    spec.loader.exec_module(sys.modules["podium"])
    __package__ = "podium"

import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .data import demo
from .data.audit.page import write_inspection
from .data.dataset import load_images
from .data.detection.dataset import DetectionSet, DetectorOptions
from .data.detection.output import DetectOptions, publish_detector, write_detections
from .data.detection.proposals import Proposals, SearchOptions
from .data.duplicates import find_duplicates
from .data.formats.annotations import AnnotationOptions
from .data.formats.base import DataOptions
from .data.formats.submission import read_sample, write_predictions
from .data.loader import Loader
from .data.samplers import SamplerOptions
from .data.splits import Split, SplitOptions, link_families, make_splits
from .data.transforms.pipeline import resize
from .data.transforms.presets import Augmentation
from .engine import fit, infer, range_test
from .models.build import ModelOptions, build_model, chosen_weights, has_weights
from .models.detection import crops, regions
from .models.detection.detector import CATNET, build_detector, detector_size
from .models.experiment import Experiment, InputOptions, InspectOptions
from .models.export.formats import export_model, is_onnx, load_exported
from .models.export.verify import (
    ExportOptions,
    check_export,
    check_int8,
    export_metadata,
    read_inputs,
)
from .models.gradcam import gradcam
from .models.inference import (
    BATCH_SIZES,
    PredictOptions,
    Predictor,
    decode_for,
    find_inputs,
    require_readable,
)
from .models.network import Network
from .models.recipes import choose_size, default_recipe, fit_size
from .models.registry import find_arch
from .models.stored import Ensemble, load_classifier, load_detector
from .models.weights import WeightsUnavailable, find_weights
from .utils.cli import Command, Flags, run_command, typed
from .utils.distributed import Runtime
from .utils.errors import UserError, require
from .utils.evaluation.average_precision import Detections
from .utils.evaluation.compare import CompareOptions, compare_runs, describe_comparison, read_blend
from .utils.evaluation.metrics import classification_scores, describe_scores
from .utils.evaluation.predictions import blend
from .utils.files import atomic_write, write_json
from .utils.report.results import Results, merge_folds, publish
from .utils.run import CONFIG, SPLIT, Run, RunOptions, common_classes, make_config, new_folder
from .utils.training.lr_finder import RangeOptions
from .utils.training.optim import OptimOptions
from .utils.training.schedules import Schedule
from .utils.training.stage import Stage, TrainOptions, require_bands_learned

TRAINING = (
    *(DataOptions, ModelOptions, RunOptions, TrainOptions, SplitOptions, InputOptions),
    *(OptimOptions, Schedule, SamplerOptions, Augmentation),
)
DETECTION = (
    AnnotationOptions,
    DetectorOptions,
    SearchOptions,
    ModelOptions,
    RunOptions,
    SplitOptions,
)


def fetch_weights(model: ModelOptions, runtime: Runtime) -> None:
    """Once a machine, and before the decoding, so that a failure comes early."""
    if has_weights(model):
        runtime.main_process_first(lambda: find_weights(model.arch, chosen_weights(model)))


def prepare(flags: Flags, runtime: Runtime) -> Experiment:
    """Decode and split the data, and settle every default."""
    model, is_demo = flags.over(ModelOptions()), "data" not in flags.values
    if is_demo:
        runtime.log(demo.NOTICE)
        arch = find_arch(model.arch)
        flags = flags.backed_by(demo.defaults(arch.min_size, arch.multiple, runtime.world_size))
    try:
        fetch_weights(model, runtime)
    except WeightsUnavailable:
        if not is_demo or "weights" in flags.values:
            raise
        runtime.log(f"note: {model.arch}'s weights cannot be downloaded, so it starts at random")
        model = replace(model, weights="none")
    sizing = partial(choose_size, model, flags.over(InputOptions()).image_size)
    images, _, size = load_images(flags.over(DataOptions()), sizing, runtime)
    count = len(images) - len(images.rows_from("test"))
    flags = flags.backed_by(default_recipe(flags.including(model), size, count, images.channels))
    if not has_weights(model):
        flags = flags.including(model, flags.over(TrainOptions()).for_random_start())
    return Experiment.of(flags, images, size, runtime)


def new_classifier(job: Experiment, split: Split) -> tuple[Network, Stage]:
    """A model at its start, and its main stage."""
    options, runtime = job.flags.over(ModelOptions()), job.loader.runtime
    runtime.seed(job.flags.over(RunOptions()).seed)
    model = build_model(options, job.outputs, job.images.channels, job.statistics(split))
    stage = job.main_stage(split, len(model.groups), partial(fit_size, find_arch(options.arch)))
    return model.place(runtime.device), stage


def train_split(job: Experiment, split: Split, run: Run, config: dict[str, Any]) -> Results:
    model, main_stage = new_classifier(job, split)
    stages = job.stages(main_stage, split)
    run.begin(config)
    run.write_json(SPLIT, job.images.listing(split.named()))
    progress = fit(model, stages, job.loader, run, config["options"]["seed"])
    results = job.results(split, progress, partial(infer, model, job.loader))
    if run.runtime.is_main and results.shown:
        shown = results.predictions[results.shown]
        results.mistakes = job.mistakes(shown, partial(gradcam, model))
    return results


def train(flags: Flags, runtime: Runtime) -> None:
    """Fine-tune a classifier. This is the default command."""
    arch, folds = flags.over(ModelOptions()).arch, flags.over(SplitOptions()).folds
    with Run.claim(flags.over(RunOptions()), arch, runtime) as run:
        job = prepare(flags, runtime)
        options = [job.flags.over(kind()) for kind in TRAINING]
        config = make_config("classification", options, folds=folds, **job.facts)
        if run.is_finished(config):
            return
        runtime.log(f"{job.describe()}\ntraining {arch} on {runtime.describe()}, into {run.folder}")
        if folds:
            run.begin(config)
            parts = []
            for index, split in enumerate(job.splits):
                runtime.log(f"fold {index + 1} of {folds}")
                parts.append(train_split(job, split, run.fold(index), config | {"folds": 0}))
                parts[-1].save(run.fold(index))
            results = merge_folds(parts)
        else:
            results = train_split(job, job.splits[0], run, config)
        publish(results, run)
    runtime.log(f"curves: tensorboard --logdir {shlex.quote(str(run.folder))}")
    runtime.log("next: " + typed("predict", run.folder, "--data", "IMAGES"))


def infer_stored(run: Run, loader: Loader, views: int) -> Tensor:
    return infer(load_classifier(run), loader, np.arange(len(loader)), views)


def predict(flags: Flags, runtime: Runtime) -> None:
    """Label images with one run, or with several whose logits are summed."""
    runs = [Run.open(folder, "classification", runtime) for folder in flags.values["runs"]]
    options, data, weights = flags.over(PredictOptions()), flags.over(DataOptions()), None
    if options.blend:
        weights, views = read_blend(options.blend, runs)
        options = flags.over(replace(options, tta=views))
    source, classes = find_inputs(data), common_classes(runs)
    options.check_output(data.data, source.paths)
    sample = read_sample(options.like, source.ids, classes, data.encoding) if options.like else None
    predictor = Predictor(infer_stored, options.batch_size)
    predictions = blend([predictor.predict(run, source, options.tta) for run in runs], weights)
    if runtime.is_main and sample:
        sample.write(options.output, predictions.probabilities)
        runtime.log(f"as in {options.like}: {sample.meaning}")
    elif runtime.is_main:
        write_predictions(
            options.output, source.ids, classes, predictions.probabilities, options.probabilities
        )
    runtime.log(f"wrote {len(source.ids)} row(s) to {options.output}")
    require_readable(predictor.problems, "and their rows have no label")
    if source.labels and set(source.labels) <= set(classes):
        targets = np.array([classes.index(label) for label in source.labels])
        scores = classification_scores(predictions.logits, targets)
        runtime.log(f"against the labels given: {describe_scores(scores)}")


def inspect(flags: Flags, runtime: Runtime) -> None:
    """Look at a data set first: balance, duplicates, shortcuts, bad files and simple baselines."""
    options, model = flags.over(InspectOptions()), ModelOptions()
    folder = options.output_dir or runtime.broadcast(runtime.is_main and new_folder("inspect"))
    require(not (folder / CONFIG).exists(), f"{folder} holds a run: choose another --output-dir")
    if options.probe:
        fetch_weights(model, runtime)
    data = replace(flags.over(DataOptions()), skip_bad=True)
    images, survey, size = load_images(data, partial(choose_size, model, None), runtime)
    pairs, split, features = find_duplicates(images.pixels.array), None, None
    with suppress(UserError):  # A set that is too small to split still gets its page.
        (split,) = make_splits(images, link_families(images, pairs), SplitOptions(val_share=0.2))
    if split and options.probe:
        trunk = build_model(model, 1, images.channels, images.statistics_unless_photos(split.train))
        trunk.groups["head"] = torch.nn.Identity()
        loader = images.loader(size, BATCH_SIZES[runtime.device.type], Augmentation(), runtime)
        features = infer(trunk.place(runtime.device), loader, np.arange(len(images))).numpy()
    if runtime.is_main:
        problems = list(images.pixels.problems.values())
        findings = write_inspection(folder, images, survey, problems, pairs, split, features)
        runtime.log("\n".join([*findings, f"page: {folder / 'report.html'}"]))


def compare(flags: Flags, runtime: Runtime) -> None:
    """Score runs, their TTA and their blend on the same held-out rows."""
    runs = {str(path): Run.open(path, "classification", runtime) for path in flags.values["runs"]}
    options = flags.over(CompareOptions())
    result = compare_runs(runs, options, Predictor(infer_stored).held_out)
    runtime.log(describe_comparison(result))
    if options.output and runtime.is_main:
        write_json(options.output, result)


def find_lr(flags: Flags, runtime: Runtime) -> None:
    """Raise the rate step by step, plot the loss, and suggest a value for --lr."""
    test, options = flags.over(RangeOptions()), flags.over(RunOptions())
    with Run.claim(options, "find-lr", runtime) as run:
        job = prepare(flags.backed_by({"lr": 1.0}), runtime)
        model, main_stage = new_classifier(job, job.splits[0])
        stage = test.stage(main_stage, job.options.batch_size * runtime.world_size)
        test.publish(range_test(model, stage, job.loader, run, options.seed), run)


def export(flags: Flags, runtime: Runtime) -> None:
    """Write a classifier as one torch.export or ONNX file, and check it against `predict`."""
    run = Run.open(flags.values["runs"][0], "classification", Runtime(torch.device("cpu")))
    options, metadata = flags.over(ExportOptions()), export_metadata(run.config)
    output, (samples, source) = options.path(run), options.sources(run)
    is_onnx(output, needs=("onnx", "onnxscript", "onnxruntime"))
    expected = (predictor := Predictor(infer_stored)).predict(run, source, 1)
    require_readable(predictor.problems, "so the export cannot be checked on them")
    members = [load_classifier(member) for member in run.members()]
    model = Ensemble(members, partial(resize, size=tuple(run.config["size"])))
    int8 = read_inputs(samples.paths, metadata) if options.int8 else None
    check = check_int8 if options.int8 else check_export
    with atomic_write(output) as draft:  # A file that fails the check is not left behind.
        export_model(model, tuple(metadata["size"]), metadata, draft, int8)
        verdict = check(*load_exported(draft), source, expected)
    runtime.log(f"wrote {output}\n{verdict}")


def method_of(arch: str) -> ModuleType:
    """CatNet looks at crops, and every other detector at regions of one shared map."""
    return crops if arch == CATNET else regions


def find_objects(
    model: Network, config: dict[str, Any], scenes: Proposals, threshold: float, batch_size: int = 0
) -> Detections:
    method, size = method_of(config["options"]["arch"]), tuple(config["size"])
    loader, rows = method.detection_loader(scenes, size, batch_size or method.BATCH_SIZE)
    outputs, proposals = infer(model, loader, rows), scenes.proposals[scenes.rows]
    return method.decode_outputs(outputs, proposals, len(config["classes"]), threshold)


def train_detector(flags: Flags, runtime: Runtime) -> None:
    """Train a detector on data in the PASCAL VOC layout. --arch is its trunk, or catnet."""
    trunk, seed = flags.over(ModelOptions()), flags.over(RunOptions()).seed
    method = method_of(trunk.arch)
    flags = flags.backed_by(method.DEFAULTS)
    options, settled = flags.over(DetectorOptions()), [flags.over(kind()) for kind in DETECTION]
    with Run.claim(flags.over(RunOptions()), f"{trunk.arch}-detector", runtime) as run:
        if pretrained := trunk.arch != CATNET and has_weights(trunk):
            fetch_weights(trunk, runtime)
        size = detector_size(trunk.arch, options.image_size)
        data = DetectionSet.load(flags, method.stored_size(size), runtime)
        outputs, bands = method.outputs(data), data.images.channels
        config = make_config("detection", settled, outputs=outputs, **data.facts(size, runtime))
        if run.is_finished(config):
            return
        runtime.log(f"{data.describe()}\ntraining on {runtime.describe()}, into {run.folder}")
        runtime.seed(seed)
        model = build_detector(trunk, outputs, bands, size).place(runtime.device)
        loader, stages = method.plan(data, options, size, seed, len(model.groups), pretrained)
        require_bands_learned(stages, bands, "raise --tune-groups to take in all layers")
        run.begin(config)
        run.write_json(SPLIT, data.images.listing(data.split.named()))
        progress = fit(model, stages, loader, run, seed)
        found = {
            name: find_objects(model, config, replace(data.scenes, rows=rows), method.LOWEST_SCORE)
            for name, rows in data.held_out(options.scored_images).items()
        }
        publish_detector(run, data, progress, found, method.THRESHOLD)
    runtime.log("next: " + typed("detect", run.folder, "--data", "IMAGES"))


def detect(flags: Flags, runtime: Runtime) -> None:
    """Find objects in images, and write detections.csv and the pictures with their boxes."""
    run = Run.open(flags.values["runs"][0], "detection", runtime)
    options = flags.over(DetectOptions())
    config, source = run.config, find_inputs(flags.over(DataOptions()))
    options.check_output(source.paths)
    method = method_of(config["options"]["arch"])
    threshold = method.THRESHOLD if options.threshold is None else options.threshold
    model, pixels = load_detector(run), decode_for(config, source.paths, runtime)
    ids, paths = [source.ids[at] for at in pixels.files], [source.paths[at] for at in pixels.files]
    found = Detections(np.empty(0), np.empty(0), np.empty(0), np.empty((0, 4)))
    if paths:
        search = flags.backed_by(config["options"]).over(SearchOptions())
        scenes = Proposals.search(pixels, paths, search, runtime)
        found = find_objects(model, config, scenes, threshold, options.batch_size)
    if runtime.is_main:
        write_detections(options, ids, paths, config["classes"], found)
    runtime.log(f"{len(found)} detection(s) in {len(ids)} image(s): see {options.output_dir}")
    require_readable(pixels.problems, "and were not searched")


# Fields of shared options that a command has no use for.
NOT_FOR_NEW_FILES = {"val_data", "test_data", "group_column", "bands", "skip_bad"}
NOT_FOR_DETECTORS = {"head", "dropout", "patch_drop", "folds", "val_per_class"}
NOT_FOR_RANGE_TEST = {"resume", "lr", "epochs", "folds", *vars(Schedule())}
COMMANDS = {
    "train": Command(train, TRAINING),
    "predict": Command(predict, (DataOptions, PredictOptions), "+", NOT_FOR_NEW_FILES),
    "inspect": Command(inspect, (DataOptions, InspectOptions), without={"skip_bad"}),
    "compare": Command(compare, (CompareOptions,), "+"),
    "find-lr": Command(find_lr, (RangeOptions, *TRAINING), without=NOT_FOR_RANGE_TEST),
    "export": Command(export, (ExportOptions,), 1),
    "train-detector": Command(train_detector, DETECTION, without=NOT_FOR_DETECTORS),
    "detect": Command(detect, (DataOptions, DetectOptions, SearchOptions), 1, NOT_FOR_NEW_FILES),
}


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(COMMANDS, sys.argv[1:] if argv is None else argv)


if __name__ == "__main__":
    sys.exit(main())
