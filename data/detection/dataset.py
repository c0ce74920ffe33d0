"""A data set made ready for a detector: its pixels, its objects and the split."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from ...utils.distributed import Runtime
from ...utils.errors import some_of
from ...utils.evaluation.average_precision import ClassScore, Detections
from ...utils.evaluation.coco_scores import GroundTruth, voc_scores
from ...utils.options import Size
from ..dataset import ImageSet, PixelOptions, decode_files, open_images
from ..formats.annotations import Annotations
from ..formats.base import DataOptions
from ..formats.objects import Objects, ground_truth
from ..pixels import ImageHeaders
from ..splits import Split, SplitOptions, describe_splits, find_families, make_split


def decode_annotated(
    annotations: Annotations, options: PixelOptions, size: Size, runtime: Runtime
) -> tuple[ImageSet, list[Objects]]:
    """The images that can be decoded, and their objects."""
    for note in annotations.notes:
        runtime.warn(note)
    paths, decoding = annotations.files.paths, DataOptions(skip_bad=annotations.skip_bad)
    pixels = decode_files(
        paths, ImageHeaders.of(paths), size, decoding, options, runtime, annotations.unreadable
    )
    return open_images(annotations.files, pixels), [annotations.objects[f] for f in pixels.files]


@dataclass(frozen=True)
class DetectionSet:
    images: ImageSet
    objects: list[Objects]  # of every class
    classes: tuple[str, ...]  # those to detect
    split: Split
    class_ids: dict[str, int] = field(default_factory=dict)  # YOLO's or COCO's own numbers

    @classmethod
    def load(
        cls,
        annotations: Annotations,
        pixel_options: PixelOptions,
        splitting: SplitOptions,
        size: Size,
        runtime: Runtime,
    ) -> Self:
        images, objects = decode_annotated(annotations, pixel_options, size, runtime)
        split = make_split(images, find_families(images, splitting, runtime), splitting)
        return cls(images, objects, annotations.classes, split, annotations.class_ids)

    @property
    def learned_classes(self) -> tuple[str, ...]:
        """The other annotated classes come last. Learning what a dog is cuts false cats."""
        names = {str(name) for row in self.split.train for name in self.objects[row].names}
        return (*self.classes, *sorted(names - set(self.classes)))

    def metadata(self, size: Size, runtime: Runtime) -> dict[str, Any]:
        """What config.json holds beside the options."""
        notes = [(o.boxes.tolist(), o.names.tolist(), o.difficult.tolist()) for o in self.objects]
        return self.images.metadata(size, runtime, notes, self.split.identity()) | {
            "classes": self.classes,
            "class_ids": self.class_ids,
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

    def truth(self, rows: np.ndarray) -> GroundTruth:
        return ground_truth([self.objects[row] for row in rows], self.classes)

    def score(self, detections: Detections, rows: np.ndarray) -> dict[str, ClassScore]:
        """VOC's scores of each class. The detections count their images within `rows`."""
        return voc_scores(detections, self.truth(rows))
