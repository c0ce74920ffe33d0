"""A VOC data set made ready for a detector: pixels, objects, proposals and the split."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from data.imageset import Files, ImageSet, decode_files, open_images
from data.pixels import Survey
from data.proposals import Scenes, SearchOptions
from data.sources import DataOptions
from data.splits import Split, SplitOptions, describe_splits, find_families, make_splits
from data.voc import Objects, has_split, read_voc
from utils.average_precision import ClassScore, Detections, score_class
from utils.cli import Flags
from utils.distributed import Runtime
from utils.errors import UserError, require, some_of
from utils.options import Options, Size, option


@dataclass(frozen=True)
class DetectorOptions(Options):
    """The defaults are the shared-trunk detector's. CatNet's are in `data.crops`."""

    data: Path | None = option(None, "a folder in the PASCAL VOC layout, or one above it")
    classes: tuple[str, ...] | None = option(None, "what to detect (default: every class)")
    train_list: str = option("train", "the list in ImageSets/Main to train and validate on")
    test_list: str | None = option(None, "the list scored once at the end (default: val, if any)")
    scored_images: int = option(0, "at the end, score only this many images of each split", 0)
    skip_bad: bool = option(False, "carry on without images that are unreadable")
    image_size: Size | None = option(
        None, "what the trunk sees (default: 252 for DINOv2)", 32, 4096
    )
    epochs: int = option(6, "epochs; for CatNet, of each classification period", 1)
    batch_size: int = option(8, "images a batch, on each rank; for CatNet, crops", 1)
    lr: float = option(1e-3, "the peak rate of the new layers", 1e-12)
    views: int = option(4, "not CatNet: each image, its mirror, and zoomed copies", 1)
    tune_groups: int = option(0, "not CatNet: how many last groups of the trunk to train", 0)
    mining_rounds: int = option(2, "CatNet: periods on hard negatives", 0)
    box_epochs: int = option(60, "CatNet: epochs of the box regressor", 1)


@dataclass(frozen=True)
class DetectionSet:
    images: ImageSet
    objects: list[Objects]  # of every class
    classes: tuple[str, ...]  # those to detect
    scenes: Scenes
    split: Split

    @classmethod
    def load(cls, flags: Flags, size: Size, runtime: Runtime) -> Self:
        options, splitting = flags.over(DetectorOptions()), flags.over(SplitOptions())
        files, objects, classes, unreadable = _list_files(options)
        decoding = DataOptions(skip_bad=options.skip_bad)
        pixels = decode_files(
            files.paths, Survey.of(files.paths), size, decoding, runtime, unreadable
        )
        images = open_images(files, pixels)
        (split,) = make_splits(images, find_families(images, splitting), splitting)
        scenes = Scenes.search(pixels, images.paths, flags.over(SearchOptions()), runtime)
        return cls(images, [objects[file] for file in pixels.files], classes, scenes, split)

    @property
    def learned_classes(self) -> tuple[str, ...]:
        """The other annotated classes come last. Learning what a dog is cuts false cats."""
        names = {str(name) for row in self.split.train for name in self.objects[row].names}
        return (*self.classes, *sorted(names - set(self.classes)))

    def facts(self, size: Size, runtime: Runtime) -> dict[str, Any]:
        """What config.json holds beside the options."""
        notes = [(o.boxes.tolist(), o.names.tolist(), o.difficult.tolist()) for o in self.objects]
        return self.images.facts(size, runtime, notes, self.split.identity()) | {
            "classes": self.classes
        }

    def held_out(self, most: int) -> dict[str, np.ndarray]:
        """The rows of validation and test, and of each at most `most` unless that is 0."""
        parts = self.split.named().items()
        return {name: rows[: most or None] for name, rows in parts if name != "train"}

    def describe(self) -> str:
        names = np.concatenate([self.objects[row].names for row in self.split.train])
        counts = [f"{name} ({(names == name).sum()})" for name in self.classes]
        return (
            f"objects to train on: {some_of(counts, 20)}\n"
            f"split: {describe_splits(self.images, [self.split])}"
        )

    def score(self, detections: Detections, rows: np.ndarray) -> dict[str, ClassScore]:
        """VOC's scores of each class. The detections count their images within `rows`."""
        scores = {}
        for index, name in enumerate(self.classes):
            truth = [self.objects[row].named(name) for row in rows]
            boxes, difficult = [o.boxes for o in truth], [o.difficult for o in truth]
            scores[name] = score_class(detections[detections.classes == index], boxes, difficult)
        return scores


def _list_files(
    options: DetectorOptions,
) -> tuple[Files, list[Objects], tuple[str, ...], list[str]]:
    if options.data is None:
        raise UserError("pass --data: a folder in the PASCAL VOC layout")
    train = read_voc(options.data, options.train_list)
    parts = {"train": train}
    if options.test_list or has_split(options.data, "val"):
        test = read_voc(options.data, options.test_list or "val")
        shared = sorted(set(train.ids) & set(test.ids))
        if options.test_list or len(shared) < len(test):  # `trainval` leaves nothing to test on
            require(not shared, f"both lists have {some_of(shared)}: a test image must be new")
            parts["test"] = test
    classes = tuple(dict.fromkeys(options.classes or train.class_names))
    require(classes, f"the list '{options.train_list}' has no annotated objects")
    for name in classes:
        require(
            any((~objects.named(name).difficult).any() for objects in train.objects)
            or not options.classes,
            f"the list '{options.train_list}' has no {name}, only {some_of(train.class_names, 20)}",
        )
    unreadable = [reason for part in parts.values() for reason in part.skipped]
    objects = [each for part in parts.values() for each in part.objects]
    # The split is stratified by whether an image holds any of the classes.
    holds = np.array([len(each.named(*classes).names) > 0 for each in objects])
    kinds = ("images with the classes", "images without them")[
        : 1 + (not holds[: len(train)].all())
    ]
    files = Files(
        [name for part in parts.values() for name in part.ids],
        [path for part in parts.values() for path in part.paths],
        kinds,
        (~holds).astype(int),
        np.array([origin for origin, part in parts.items() for _ in part.ids]),
        None,
    )
    return files, objects, classes, unreadable
