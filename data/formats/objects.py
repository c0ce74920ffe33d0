"""Annotated objects, and the checks that boxes pass whatever their format."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from ...utils.errors import require
from ...utils.evaluation.coco_scores import GroundTruth
from ...utils.options import Size
from ..decode import Header

Units = Literal["pixels", "stated", "fractions"]
Rotated = Literal["enclose", "ignore"]


@dataclass(frozen=True)
class Objects:
    """Everything annotated in one image."""

    boxes: np.ndarray  # [M, 4] float32, as fractions of the image
    names: np.ndarray  # [M] str
    difficult: np.ndarray  # [M] bool: VOC's difficult objects and COCO's crowds
    size: Size = (1, 1)  # of the upright image, in pixels
    crowds: bool = False  # whether the difficult ones are crowds

    def named(self, *names: str) -> "Objects":
        rows = np.isin(self.names, names)
        return replace(
            self, boxes=self.boxes[rows], names=self.names[rows], difficult=self.difficult[rows]
        )


def ground_truth(objects: Sequence[Objects], classes: Sequence[str]) -> GroundTruth:
    """The objects of these classes in one or more images, as the scores take them."""
    kept, index = [each.named(*classes) for each in objects], {n: k for k, n in enumerate(classes)}
    return GroundTruth(
        np.repeat(np.arange(len(kept)), [len(each.names) for each in kept]),
        np.array([index[name] for each in kept for name in each.names], int),
        np.concatenate([each.boxes for each in kept]),
        np.concatenate([each.difficult for each in kept]),
        np.array([each.size for each in kept]),
        classes,
        any(each.crowds for each in kept),
    )


class Box(NamedTuple):
    """One object as its file gives it, before any check."""

    where: str  # the file and the place in it, for messages
    name: str = ""
    corners: Sequence[float] = ()  # xmin, ymin, xmax, ymax, in the file's own units
    difficult: bool = False
    degrees: float = 0  # rotation about the centre
    fault: str = ""  # why it could not be read


@dataclass(frozen=True)
class Entry:
    """One image as its annotation gives it, before any check."""

    id: str
    path: Path  # of the image
    source: str = ""  # where its annotation is; empty if it has none
    boxes: list[Box] = field(default_factory=list)
    stated: Size = (0, 0)  # the height and width that the annotation states
    units: Units = "pixels"
    first_pixel: int = 0  # VOC counts pixels from 1, and a box includes its last pixel.
    crowds: bool = False  # whether its difficult boxes are crowds
    fault: str = ""  # why the image or its annotation cannot be used


def number(value: Any) -> float:
    """An optional number: 0 where it is absent or is not one."""
    try:
        return float(value) if math.isfinite(float(value)) else 0
    except (TypeError, ValueError):
        return 0


def around(points: Sequence[Any]) -> list[float]:
    """The corners around a polygon x1, y1, x2, y2, ... Raises ValueError for anything else."""
    pairs = np.array(points, float).reshape(-1, 2)
    return [*pairs.min(0).tolist(), *pairs.max(0).tolist()]


def centred(x: float, y: float, width: float, height: float) -> list[float]:
    return [x - width / 2, y - height / 2, x + width / 2, y + height / 2]


def check_objects(
    entry: Entry, header: Header, units: Units | None, rotated: Rotated | None
) -> tuple[Objects, list[str]]:
    """The entry's good boxes, and what is wrong with each of the others.

    A file that can be read in two ways is refused, unless `units` or `rotated` picks one.
    """
    size = header.height, header.width
    require(
        not (header.turned and size != size[::-1] and entry.stated == size[::-1]),
        f"{entry.source} was drawn on the sideways pixels of an image that its EXIF tag turns "
        "upright: remove that tag, or annotate the upright picture",
    )
    if units is None and entry.units == "pixels":
        _require_pixels(entry, size)
    units = entry.units if units is None or (units == "stated" and not all(entry.stated)) else units
    height, width = {"pixels": size, "stated": entry.stated, "fractions": (1, 1)}[units]
    scale = np.array([width, height] * 2)
    offset = np.array([1, 1, 0, 0]) * (0 if units == "fractions" else entry.first_pixel)

    good, faults = [], []
    for box in entry.boxes:
        if box.fault:
            faults.append(f"{box.where}: {box.fault}")
            continue
        corners = (np.array(box.corners) - offset) / scale
        if box.degrees % 180 and rotated != "ignore":
            require(
                rotated,
                f"{box.where} is rotated by {box.degrees:g} degrees, and Podium finds upright "
                "boxes. --rotated enclose takes the upright box around it",
            )
            corners = _enclose(corners, box.degrees, size)
        clipped = corners.clip(0, 1)
        if units == "fractions" and corners.max() > 2:
            cause = "is not in fractions of the image (see --box-units)"
        elif np.isfinite(corners).all() and (clipped[2:] > clipped[:2]).all():
            good.append(box._replace(corners=clipped))
            continue
        else:
            cause = f"is empty, or outside the {size[1]}x{size[0]} image"
        faults.append(f"{box.where}: the box {np.round(box.corners, 4).tolist()} {cause}")
    objects = Objects(
        np.array([box.corners for box in good], np.float32).reshape(-1, 4),
        np.array([box.name for box in good], str),
        np.array([box.difficult for box in good], bool),
        size,
        entry.crowds,
    )
    return objects, faults


def _require_pixels(entry: Entry, size: Size) -> None:
    """Refuse corners that may not be pixels of this image."""
    corners = np.array([box.corners for box in entry.boxes if not box.fault])
    require(
        not (len(corners) and (corners < 2).all() and (corners != corners.round()).any()),
        f"{entry.source} has corners in 0-1, where its format counts pixels. If they are "
        "fractions of the image, pass --box-units fractions; if not, --box-units pixels",
    )
    require(
        not len(corners) or not all(entry.stated) or entry.stated == size,
        f"{entry.source} states a size of {entry.stated[1]}x{entry.stated[0]}, but "
        f"{entry.path.name} is {size[1]}x{size[0]}. If the image was resized after it was "
        "annotated, pass --box-units stated; if only the stated size is wrong, --box-units pixels",
    )


def _enclose(corners: np.ndarray, degrees: float, size: Size) -> np.ndarray:
    """The upright box around a rotated one. It turns in pixels, where the axes have one scale."""
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    sides = (corners[2:] - corners[:2]) * size[::-1]
    sides = np.array([[cos, sin], [sin, cos]]) @ sides / size[::-1]
    return np.array(centred(*(corners[:2] + corners[2:]) / 2, *sides))
