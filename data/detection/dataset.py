"""A data set made ready for a detector: its pixels, its objects and the split."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ...utils.distributed import Runtime
from ...utils.errors import some_of
from ...utils.evaluation.average_precision import ClassScore, Detections, score_class
from ...utils.options import Size
from ..dataset import ImageSet, PixelOptions, decode_files, open_images
from ..formats.annotations import AnnotationOptions, list_annotated_files
from ..formats.base import DataOptions
from ..formats.objects import Objects
from ..pixels import ImageHeaders
from ..splits import Split, SplitOptions, describe_splits, find_families, make_splits


@dataclass(frozen=True)
class DetectionSet:
    images: ImageSet
    objects: list[Objects]  # of every class
    classes: tuple[str, ...]  # those to detect
    split: Split

    @classmethod
    def load(
        cls,
        options: AnnotationOptions,
        pixel_options: PixelOptions,
        splitting: SplitOptions,
        size: Size,
        runtime: Runtime,
    ) -> Self:
        files, objects, classes, unreadable = list_annotated_files(options)
        decoding = DataOptions(skip_bad=options.skip_bad)
        pixels = decode_files(
            files.paths,
            ImageHeaders.of(files.paths),
            size,
            decoding,
            pixel_options,
            runtime,
            unreadable,
        )
        images = open_images(files, pixels)
        (split,) = make_splits(images, find_families(images, splitting), splitting)
        return cls(images, [objects[file] for file in pixels.files], classes, split)

    @property
    def learned_classes(self) -> tuple[str, ...]:
        """The other annotated classes come last. Learning what a dog is cuts false cats."""
        names = {str(name) for row in self.split.train for name in self.objects[row].names}
        return (*self.classes, *sorted(names - set(self.classes)))

    def metadata(self, size: Size, runtime: Runtime) -> dict[str, Any]:
        """What config.json holds beside the options."""
        notes = [(o.boxes.tolist(), o.names.tolist(), o.difficult.tolist()) for o in self.objects]
        return self.images.metadata(size, runtime, notes, self.split.identity()) | {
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
