"""A VOC data set made ready for a detector: pixels, objects, proposals and the split."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ...utils.cli import Flags
from ...utils.distributed import Runtime
from ...utils.errors import some_of
from ...utils.evaluation.average_precision import ClassScore, Detections, score_class
from ...utils.options import Options, Size, option
from ..dataset import ImageSet, decode_files, open_images
from ..formats.annotations import AnnotationOptions, list_annotated_files
from ..formats.base import DataOptions
from ..formats.objects import Objects
from ..pixels import ImageHeaders
from ..splits import Split, SplitOptions, describe_splits, find_families, make_splits
from .proposals import Proposals, SearchOptions


@dataclass(frozen=True)
class DetectorOptions(Options):
    """The defaults are the shared-trunk detector's. CatNet's are in `models.detection.crops`."""

    scored_images: int = option(0, "at the end, score only this many images of each split", 0)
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
    scenes: Proposals
    split: Split

    @classmethod
    def load(cls, flags: Flags, size: Size, runtime: Runtime) -> Self:
        options, splitting = flags.over(AnnotationOptions()), flags.over(SplitOptions())
        files, objects, classes, unreadable = list_annotated_files(options)
        decoding = DataOptions(skip_bad=options.skip_bad)
        pixels = decode_files(
            files.paths, ImageHeaders.of(files.paths), size, decoding, runtime, unreadable
        )
        images = open_images(files, pixels)
        (split,) = make_splits(images, find_families(images, splitting), splitting)
        scenes = Proposals.search(pixels, images.paths, flags.over(SearchOptions()), runtime)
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
