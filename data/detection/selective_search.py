"""Selective Search (Uijlings et al., 2013): segment an image, then merge its regions pair by pair.

The box of every region on the way is a proposal.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

Setting = Literal["fast", "thorough"]

COLOUR_BINS = 25
SLOPE_BINS = 20  # signed slopes in 4 directions: the paper's 10 bins in each of 8
BLUR = 0.8  # pixels, before segmenting
THINNEST_BOX = 0.03  # of the image's side


class Mix(NamedTuple):
    """How much each cue counts in the similarity of two regions."""

    colour: float = 1
    texture: float = 1
    size: float = 1
    fill: float = 1


@dataclass(frozen=True)
class Search:
    """Each segmentation is grouped once for each mix."""

    side: int  # the image is squashed to this square, which sets the cost
    segmentations: tuple[tuple[str, int], ...]  # colour space, and scale: larger is coarser
    smallest_region: int  # pixels
    mixes: tuple[Mix, ...]
    most_boxes: int


SEARCHES: dict[Setting, Search] = {
    "fast": Search(
        side=96,
        segmentations=(("hsv", 120), ("lab", 20), ("rgi", 40)),
        smallest_region=25,
        mixes=(Mix(), Mix(colour=0, texture=2)),
        most_boxes=500,
    ),
    "thorough": Search(
        side=256,
        segmentations=(
            ("hsv", 60),
            ("hsv", 200),
            ("lab", 30),
            ("lab", 100),
            ("rgi", 20),
            ("rgi", 60),
        ),
        smallest_region=40,
        mixes=(Mix(), Mix(colour=0, texture=2), Mix(texture=0, size=2, fill=0)),
        most_boxes=2000,
    ),
}


def selective_search(image: np.ndarray, setting: Setting) -> np.ndarray:
    """Distinct boxes [N, 4] for a uint8 RGB image [H, W, 3], best first, as fractions of it."""
    from skimage.segmentation import felzenszwalb  # slow, and classifiers need none

    search = SEARCHES[setting]
    small = Image.fromarray(image).resize((search.side, search.side), Image.Resampling.BILINEAR)
    hierarchies = []
    for space, scale in search.segmentations:
        pixels = COLOUR_SPACES[space](small)
        labels = felzenszwalb(pixels, scale, BLUR, search.smallest_region)
        regions = describe_regions(pixels, labels)
        hierarchies += [group_regions(regions, mix) for mix in search.mixes]
    boxes = rank_boxes(hierarchies)
    thick = (boxes[:, 2:] - boxes[:, :2]).min(axis=1) >= THINNEST_BOX
    return boxes[thick][: search.most_boxes]


def _hsv(image: Image.Image) -> np.ndarray:
    return np.asarray(image.convert("HSV"), np.float32) / 255


def _lab(image: Image.Image) -> np.ndarray:
    from skimage.color import rgb2lab

    lab = rgb2lab(np.asarray(image, np.float32) / 255)
    return lab / np.array([100, 128, 128], np.float32) + np.array([0, 0.5, 0.5], np.float32)


def _rgi(image: Image.Image) -> np.ndarray:
    """The fractions of red and green, which shadows do not change, and intensity."""
    rgb = np.asarray(image, np.float32) + 1
    total = rgb.sum(axis=2, keepdims=True)
    return np.concatenate([rgb[..., :2] / total, total / (3 * 256)], axis=2)


# Each gives [H, W, 3], from about 0 to 1.
COLOUR_SPACES: dict[str, Callable[[Image.Image], np.ndarray]] = {
    "hsv": _hsv,
    "lab": _lab,
    "rgi": _rgi,
}


class Regions(NamedTuple):
    boxes: np.ndarray  # [R, 4]
    sizes: np.ndarray  # [R], fractions of the image
    colour: np.ndarray  # [R, bins], each row sums to 1
    texture: np.ndarray  # [R, bins], each row sums to 1
    touching: np.ndarray  # [R, R] bool


def describe_regions(pixels: np.ndarray, labels: np.ndarray) -> Regions:
    """What grouping needs to know of the regions 0..R-1 in `labels` [H, W]."""
    count = labels.max() + 1
    touching = np.zeros((count, count), bool)
    touching[labels[1:], labels[:-1]] = touching[labels[:, 1:], labels[:, :-1]] = True
    touching |= touching.T
    np.fill_diagonal(touching, False)

    (left, right), (top, bottom) = _extents(labels), _extents(labels.T)
    channels = np.ascontiguousarray(pixels.transpose(2, 0, 1))
    return Regions(
        boxes=np.stack([left, top, right, bottom], axis=1).astype(np.float32),
        sizes=(np.bincount(labels.ravel()) / labels.size).astype(np.float32),
        colour=_histograms(channels, labels, COLOUR_BINS),
        texture=_histograms(_slopes(channels), labels, SLOPE_BINS),
        touching=touching,
    )


def _extents(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each region starts and ends along the second axis, as fractions of it."""
    width = labels.shape[1]
    present = np.zeros((labels.max() + 1, width), bool)
    present[labels, np.arange(width)] = True
    return present.argmax(axis=1) / width, (width - present[:, ::-1].argmax(axis=1)) / width


def _slopes(channels: np.ndarray) -> np.ndarray:
    """Derivatives of [C, H, W] in four directions: [4C, H, W], with flat at 0.5."""
    down, across = np.gradient(channels, axis=(1, 2))
    slopes = np.concatenate([across, down, (across + down) * 0.5**0.5, (across - down) * 0.5**0.5])
    # Most slopes are tiny: the root spreads them over the bins.
    return 0.5 + np.copysign(np.sqrt(np.abs(slopes)), slopes)


def _histograms(channels: np.ndarray, labels: np.ndarray, bins: int) -> np.ndarray:
    """Each region's histograms of [C, H, W] over 0..1, side by side: [R, C * bins]."""
    count, width = labels.max() + 1, len(channels) * bins
    slots = (channels * bins).clip(0, bins - 1).astype(np.intp)
    slots += np.arange(0, width, bins)[:, None, None]
    slots += labels * width
    counts = np.bincount(slots.ravel(), minlength=count * width).reshape(count, width)
    return (counts / counts.sum(axis=1, keepdims=True)).astype(np.float32)


def group_regions(regions: Regions, mix: Mix) -> np.ndarray:
    """Merges the most similar neighbours until one region is left: boxes [2R - 1, 4], in order."""
    count = len(regions.sizes)
    sizes, touching = regions.sizes.copy(), regions.touching.copy()
    # Weighted up front, so that one intersection measures both colour and texture.
    histograms = np.hstack([mix.colour * regions.colour, mix.texture * regions.texture])
    # With the first corner negated, the box around two boxes is their maximum.
    signs = np.array([-1, -1, 1, 1], np.float32)
    corners = regions.boxes * signs

    def similarity(one: np.ndarray | int, others: np.ndarray) -> np.ndarray:
        """The paper's sum, less its constants: alike, small, and filling their joint box."""
        alike = np.minimum(histograms[one], histograms[others]).sum(axis=1)
        size = sizes[one] + sizes[others]
        x0, y0, x1, y1 = np.maximum(corners[one], corners[others]).T
        return alike - mix.size * size - mix.fill * ((x0 + x1) * (y0 + y1) - size)

    scores = np.full((count, count), -np.inf, np.float32)
    first, second = np.triu(touching).nonzero()
    scores[first, second] = similarity(first, second)

    history = np.concatenate([corners, corners[1:]])
    for step in range(count, len(history)):
        kept, gone = divmod(int(scores.argmax()), count)  # the union takes the row of `kept`
        sizes[kept] += sizes[gone]
        histograms[kept] += (histograms[gone] - histograms[kept]) * (sizes[gone] / sizes[kept])
        history[step] = corners[kept] = np.maximum(corners[kept], corners[gone])

        around = touching[kept] | touching[gone]
        around[kept] = around[gone] = touching[:, gone] = False
        touching[kept] = touching[:, kept] = around
        scores[gone] = scores[:, gone] = scores[:, kept] = -np.inf
        (neighbours,) = around.nonzero()
        scores[kept, neighbours] = similarity(kept, neighbours)
    return history * signs


def rank_boxes(hierarchies: list[np.ndarray]) -> np.ndarray:
    """Late merges first; the paper's random factor, here seeded, gives small regions a chance."""
    depths = np.concatenate([np.arange(len(boxes), 0, -1) for boxes in hierarchies])
    ranks = depths * np.random.default_rng(0).random(len(depths))
    boxes = np.concatenate(hierarchies)[ranks.argsort(kind="stable")]
    _, first_seen = np.unique(boxes, axis=0, return_index=True)
    return boxes[np.sort(first_seen)]
