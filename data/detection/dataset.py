"""A data set made ready for a detector: its pixels, its objects and the split."""

from dataclasses import dataclass, field
from itertools import product
from typing import Any, Self

import numpy as np
import torch

from ...utils.box_ops import area, iou, seen_through
from ...utils.distributed import Runtime
from ...utils.errors import some_of
from ...utils.evaluation.average_precision import ClassScore, Detections
from ...utils.evaluation.coco_scores import GroundTruth, voc_scores
from ...utils.options import Size
from ..dataset import ImageSet, PixelOptions, decode_files, open_images
from ..duplicates import Pair
from ..formats.annotations import Annotations
from ..formats.base import DataOptions
from ..formats.objects import Objects, ground_truth
from ..pixels import ImageHeaders
from ..splits import Split, SplitOptions, describe_splits, find_families, make_split

SMALL_AREA = 0.01  # of an image. The search for duplicates can overlook an object of this size.
SAME_IOU = 0.5


def small_objects_differ(one: Objects, other: Objects) -> bool:
    """As in two frames of a fixed camera, which look alike, and yet are not copies."""
    mine, theirs = (torch.from_numpy(each.boxes) for each in (one, other))
    small = area(torch.cat([mine, theirs])) < SMALL_AREA
    for across, down, transposed in product((0, 1), repeat=3):  # A copy may be turned or mirrored.
        window = torch.tensor([across, down, 1 - across, 1 - down])
        turned = seen_through(theirs[:, [1, 0, 3, 2]] if transposed else theirs, window)
        same = iou(mine, turned) > SAME_IOU
        if torch.cat([same.any(1), same.any(0)])[small].all():
            return False
    return True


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
        compare_boxes: bool = True,
    ) -> Self:
        images, objects = decode_annotated(annotations, pixel_options, size, runtime)

        def is_copy(pair: Pair) -> bool:
            return pair.exact or not small_objects_differ(objects[pair.first], objects[pair.second])

        families = find_families(images, splitting, runtime, is_copy if compare_boxes else None)
        split = make_split(images, families, splitting)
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
