"""The dense detector's defaults for each --effort, fitted to the images and their objects."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ....data.formats.objects import Objects
from ....utils.options import Size
from ....utils.run import Effort
from .pyramid import STRIDES

LEAST_SIDE = 256  # A side is that of a square of the same area.
MOST_ENLARGED, WIDEST_ASPECT = 2, 4
EPOCHS = 6, 100  # the fewest and the most of `quick`
DETECTIONS = 300, 3000  # the same for --max-detections


@dataclass(frozen=True)
class Recipe:
    arch: str
    small_object: int  # pixels that a small object should span
    sides: tuple[int, int]  # the least and the most
    views: int
    length: int  # of the training, as a multiple of `quick`'s


RECIPES: dict[Effort, Recipe] = {
    "quick": Recipe("dinov2_small", 22, (LEAST_SIDE, 704), views=1, length=1),
    "standard": Recipe("dinov2_small", 28, (LEAST_SIDE, 896), views=2, length=2),
    "best": Recipe("dinov2_base", 32, (320, 1024), views=2, length=3),
}


def choose_size(objects: Sequence[Objects], classes: Sequence[str], recipe: Recipe) -> Size:
    """The images' usual shape, at a size where their small objects can be seen."""
    heights, widths = np.array([each.size for each in objects], float).T
    wanted = [each.named(*classes) for each in objects]
    boxes = np.concatenate([each.boxes[~each.difficult] for each in wanted])
    names = np.concatenate([each.names[~each.difficult] for each in wanted])
    side = recipe.sides[0]
    if len(boxes):
        # Each class weighs the same, as it does in mAP. A tenth of the objects are "small".
        _, labels, counts = np.unique(names, return_inverse=True, return_counts=True)
        sides = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1))
        order = sides.argsort()
        small = sides[order][
            np.searchsorted(np.cumsum(1 / counts[labels[order]]), len(counts) / 10)
        ]
        side = np.clip(recipe.small_object / small, *recipe.sides)
    side = min(side, MOST_ENLARGED * np.median(np.sqrt(heights * widths)))
    aspect = np.exp(np.log(widths / heights).mean()).clip(1 / WIDEST_ASPECT, WIDEST_ASPECT)
    return whole_cells((side / math.sqrt(aspect), side * math.sqrt(aspect)))


def whole_cells(size: tuple[float, float]) -> Size:
    height, width = (max(2, round(side / STRIDES[-1])) * STRIDES[-1] for side in size)
    return height, width


def choose_epochs(images: int, size: Size, views: int, recipe: Recipe) -> int:
    """More pixels get more steps, and fewer passes. An epoch has every view of each image."""
    passes = np.clip(220 / (images * math.prod(size) / LEAST_SIDE**2) ** (1 / 3), *EPOCHS)
    return math.ceil(passes * recipe.length / views)


def choose_batch_size(images: int, size: Size, recipe: Recipe) -> int:
    """Small batches learn sooner. Larger ones repay only where there are steps to spare."""
    batch_size = 2 if math.prod(size) > 512**2 else 4 if images < 800 else 8
    return batch_size * min(recipe.length, 2)


def choose_max_detections(objects: Sequence[Objects]) -> int:
    """With room for the doubtful boxes of the fullest image."""
    return int(np.clip(3 * max(len(each.names) for each in objects), *DETECTIONS))
