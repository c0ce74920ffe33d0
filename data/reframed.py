"""Copies that were cropped a little, given other margins, or made lighter or darker.

Each image keeps a 32x32 sketch. Its nearest neighbour is looked up by the middle of the picture,
and again by the part where its light is. The two are then lined up by Lucas-Kanade steps, first
their sketches and then their pixels, and must agree in fine detail everywhere.

A frame is the part of an image that is looked at: [centre or half-size, y or x], where the image
spans -1 to 1.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from .thumbnails import (
    DETAIL_SIDE,
    THUMBNAIL_SIDE,
    as_floats,
    blocks,
    brightness_of,
    buckets,
    points_of,
    shrink,
    smooth,
)

SKETCH_SIDE = 32
SMALLEST_SIDE = 64  # Smaller images have too little detail to tell a copy from a look-alike.
BUCKET_ROWS, TREES = 8192, 3
MIDDLE = np.array([[0, 0], [0.9, 0.9]], np.float32)
BORDER = 0.92  # Beyond it lie the lines and captions that copies often gain or lose.


class Candidate(NamedTuple):
    similarity: float
    first: int
    second: int  # always above `first`
    frames: np.ndarray  # one for each


def sketch(images: np.ndarray) -> np.ndarray:
    """[N, H, W, C] to uint8 [N, 32, 32], each stretched over its own range."""
    if images.shape[3] == 3:  # Green is most of the brightness, for a third of the work.
        images = images[..., 1:2]
    planes = brightness_of(shrink(images, SKETCH_SIDE))
    planes -= planes.min((1, 2), keepdims=True)
    return np.rint(planes / (planes.max((1, 2), keepdims=True) + 1e-30) * 255).astype(np.uint8)


def candidates(
    sketches: np.ndarray, rows: np.ndarray, asking: np.ndarray, families: np.ndarray
) -> list[Candidate]:
    """The rows in `asking` whose sketch lines up with one of another family, the best first."""
    found: list[Candidate] = []
    lit = np.concatenate([_frames_of_light(block) for block in blocks(sketches)])
    for frames in (np.broadcast_to(MIDDLE, lit.shape), lit):
        points = points_of(len(sketches), partial(_framed_signature, sketches, frames))
        for pairs in blocks(_neighbours(points, rows, asking, families)):
            planes, aligned = sketches[pairs.T], frames[pairs.T]  # [2, M, ...]
            # Most pairs are look-alikes, which drop out after the first steps.
            for steps, least in ((2, 0.9), (3, 0.98)):
                aligned = _align(planes, aligned, 16, steps)
                similar = np.prod(_signature(_view(planes, aligned, 16)), 0).sum(1)
                blurred = aligned[:, :, 1].min((0, 2)) < 0.4  # a small part of its sketch
                close = similar > np.where(blurred, 0.85, least)
                pairs, planes, aligned = pairs[close], planes[:, close], aligned[:, close]
            found += map(Candidate, similar[close], *pairs.T.tolist(), aligned.swapaxes(0, 1))
    return sorted(found, key=lambda candidate: -candidate.similarity)


def compare(images: np.ndarray, frames: np.ndarray) -> float | None:
    """The difference in fine detail of two images [2, H, W, C], or None if they are not copies."""
    planes = as_floats(np.moveaxis(images, 3, 1))
    planes /= np.ptp(planes) + 1e-30
    # A cell spans at least two pixels, so that resampling changes little.
    side = int(np.clip((frames[:, 1] * planes.shape[-2:]).min() / 2, 24, DETAIL_SIDE))
    frames = _align(brightness_of(planes)[:, None], frames[:, None], side, 3)[:, 0]
    down, across = (np.abs(_positions(frames, side)) < BORDER).all(0)
    if min(down.mean(), across.mean()) < 0.7:
        return None
    colours = _view(planes, frames[:, None], side)[..., down, :][..., across]
    colours -= brightness_of(colours).mean((1, 2)).reshape(2, 1, 1, 1)
    contrast = brightness_of(colours).std((1, 2)) + 1e-30
    colours /= contrast.reshape(2, 1, 1, 1)
    brightness = brightness_of(colours)
    detail = brightness - smooth(brightness, reach=3)
    error, energy = (detail[0] - detail[1]) ** 2, (detail**2).mean(0)
    # Look-alikes share their outlines, but not the faint texture between them.
    worst = np.sqrt(smooth(error, reach=3) / (smooth(energy, reach=3) + 1e-3)).max()
    tint = np.abs(smooth(colours[0] - colours[1], side=THUMBNAIL_SIDE)).max()
    textured = (energy > 1e-3).mean() > 0.4  # Plain shapes are alike without being copies.
    difference = float(np.sqrt(error.mean() / (energy.mean() + 1e-30)))
    # Where the detail is all but equal, one patch may differ more, as lifted shadows make it.
    agrees = worst < (0.6 if difference < 0.1 else 0.4)
    if agrees and tint < 0.35 and textured and contrast.max() < 1.5 * contrast.min():
        return difference
    return None


def _framed_signature(sketches: np.ndarray, frames: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return _signature(_view(sketches[rows], frames[rows], THUMBNAIL_SIDE))


def _cell_centres(side: int) -> np.ndarray:
    return (np.arange(side, dtype=np.float32) + 0.5) * 2 / side - 1


def _frames_of_light(sketches: np.ndarray) -> np.ndarray:
    """[N, 2, 2] around the centre and spread of the brightness, which dark margins leave alone."""
    light = np.stack([sketches.sum(2, np.float32), sketches.sum(1, np.float32)], 1) + 1e-3
    light /= light.sum(2, keepdims=True)
    places = _cell_centres(SKETCH_SIDE)
    centres = light @ places
    return np.stack([centres, 1.7 * np.sqrt((light @ places**2 - centres**2).clip(1e-3))], 1)


def _positions(frames: np.ndarray, side: int) -> np.ndarray:
    """[..., y or x, side]: where the frames' cells lie in their images."""
    return frames[..., 0, :, None] + frames[..., 1, :, None] * _cell_centres(side)


def _view(planes: np.ndarray, frames: np.ndarray, side: int) -> np.ndarray:
    """What the frames show of planes [..., h, w], as [..., side, side]. The edges are repeated."""
    filters = []
    for axis, size in enumerate(planes.shape[-2:]):
        places = _cell_centres(size)
        positions = _positions(frames, side)[..., axis, :, None].clip(places[0], places[-1])
        reach = np.maximum(2 * frames[..., 1, axis, None, None] / side, 2 / size)
        weights = np.maximum(reach - np.abs(positions - places), 0)
        filters.append(weights / (weights @ np.ones((size, 1), np.float32)))
    return filters[0] @ planes.astype(np.float32) @ filters[1].mT


def _window(side: int) -> np.ndarray:
    """Weights that fade towards the edges, where crops differ most."""
    line = np.cos(_cell_centres(side) * np.pi / 2)
    return np.outer(line, line)


def _signature(views: np.ndarray) -> np.ndarray:
    """Unit vectors of the detail in the middle, whose product is a correlation."""
    side = views.shape[-1]
    detail = (views - smooth(views, reach=3)) * _window(side) ** 2
    points = detail.reshape(*views.shape[:-2], side**2)
    return points / (np.linalg.norm(points, axis=-1, keepdims=True) + 1e-3)


def _neighbours(
    points: np.ndarray, rows: np.ndarray, asking: np.ndarray, families: np.ndarray
) -> np.ndarray:
    """[M, 2]: each asking row with the most similar row of another family, if that is similar."""
    rng, found = np.random.default_rng(0), [np.empty((0, 2), int)]
    for _ in range(TREES if len(rows) > BUCKET_ROWS else 1):
        for bucket in buckets(points, rows, rng, BUCKET_ROWS):
            others = points[bucket].T
            for block in blocks(np.intersect1d(bucket, asking)):
                similar = points[block] @ others
                similar[families[block, None] == families[bucket]] = 0
                pairs = np.stack([block, bucket[similar.argmax(1)]], 1)
                found.append(pairs[similar.max(1) > 0.85])
    return np.unique(np.sort(np.concatenate(found)), axis=0)


def _align(planes: np.ndarray, frames: np.ndarray, side: int, steps: int) -> np.ndarray:
    """For pairs [2, M, h, w]: their frames, with the second moved to show what the first does."""
    frames, places = frames.copy(), _cell_centres(side)
    target = _view(planes[0], frames[0], side)
    target = target / (target.std((1, 2), keepdims=True) + 1e-30)
    down, across = np.gradient(target, 2 / side, axis=(1, 2))
    # The other view is fitted as the target with some gain and offset, a shift and a stretch.
    terms = target, np.ones_like(target), down, across, down * places[:, None], across * places
    basis = np.stack(terms, 1).reshape(len(target), 6, side**2)
    weighted = basis * _window(side).ravel() ** 2
    solver = np.linalg.inv(weighted @ basis.mT + 1e-2 * np.eye(6, dtype=np.float32)) @ weighted
    for _ in range(steps):
        fit = (solver @ _view(planes[1], frames[1], side).reshape(-1, side**2, 1))[..., 0]
        moves = (fit[:, 2:] / (np.abs(fit[:, :1]) + 1e-30)).clip(-0.2, 0.2).reshape(-1, 2, 2)
        frames[1] -= moves * frames[1, :, 1:]
    return frames
