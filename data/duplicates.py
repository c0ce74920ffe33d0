"""Exact and near duplicates among the stored images, without comparing all pairs.

One pass hashes each image and keeps a 12x12 thumbnail of its brightness. Random projection trees
sort the thumbnails into small buckets, where each row finds the earlier row nearest to it. Those
few candidates are read again and confirmed on colour, fine detail and their worst patch, all
relative to the images' own contrast, so that the range of the values does not matter.

It finds copies that were recompressed (to about JPEG quality 40), resized (0.5x to 2x) or both.
A second search, on signatures that ignore orientation, finds mirrored and quarter-turned ones,
and a third, in reframed.py, slight crops. None finds deep crops, other angles or changes of colour,
nor a copy that lost most of its detail (a nearly uniform or a tiny image, compressed hard): nothing
tells that from a look-alike.
"""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from . import reframed
from .fingerprints import fingerprints
from .thumbnails import (
    DETAIL_SIDE,
    THUMBNAIL_SIDE,
    blocks,
    brightness_of,
    buckets,
    chunks,
    points_of,
    shrink,
    smooth,
)

TREES, BUCKET_ROWS, CANDIDATES_PER_ROW = 8, 192, 3
MISSES_IN_A_ROW = 200  # After so many, the remaining, less similar candidates are look-alikes too.


class Pair(NamedTuple):
    first: int
    second: int  # always above `first`
    exact: bool  # the stored pixels are equal
    difference: float  # of fine detail: 0 when equal, about 1.4 for unrelated images


def find_duplicates(
    pixels: Any, turned: bool = False, prints: np.ndarray | None = None
) -> list[Pair]:
    """Sorted pairs of duplicate rows in `pixels`, [N, H, W, C], which is read in chunks.

    A cluster of n copies gives n - 1 pairs, which `link_rows` joins: equal images form a star
    around the first of them, and a near copy is paired with an earlier one that it is close to.
    `turned` adds the copies in the other seven orientations, and the reframed ones. Stored runs
    rebuild their split from the pairs found without it, so those must never change.
    `prints` are the rows' fingerprints, if they have been taken.
    """
    count = pixels.shape[0]
    if prints is None:
        prints = fingerprints(pixels, np.arange(count), turned)
    thumbnails, spans = prints["thumbnail"], prints["span"]
    _, originals, kinds = np.unique(prints["digest"], return_index=True, return_inverse=True)
    copies = np.flatnonzero(originals[kinds] != np.arange(count)).tolist()
    pairs = [Pair(int(originals[kinds[row]]), row, True, 0.0) for row in copies]

    parents = list(range(count))
    for turn in (False, True) if turned else (False,):
        distinct = set(originals.tolist())
        while len(distinct) > 1:
            rows = np.array(sorted(distinct))
            # Without turns, each row counts as its own family, so every neighbour is a candidate.
            families = link_rows(count, pairs if turn else [])
            candidates = _candidates(thumbnails, spans, rows, families, turn)
            joined = list(_join_confirmed(pixels, candidates, parents, turn))
            pairs += joined
            # A cluster that overflows a bucket can come out in pieces, so search their heads again.
            distinct = {_root(parents, pair.first) for pair in joined}
    if prints["sketch"].size:
        pairs += _reframed_pairs(pixels, prints["sketch"], parents, pairs)
    return sorted(pairs)


def _reframed_pairs(
    pixels: Any, sketches: np.ndarray, parents: list[int], known: list[Pair]
) -> list[Pair]:
    rows = np.setdiff1d(np.arange(len(sketches)), [pair.second for pair in known if pair.exact])
    pairs: list[Pair] = []
    asking = rows
    while len(asking):
        joined, misses = [], 0
        families = link_rows(len(sketches), known + pairs)
        for _, first, second, frames in reframed.candidates(sketches, rows, asking, families):
            if misses == MISSES_IN_A_ROW or _root(parents, first) == _root(parents, second):
                continue
            difference = reframed.compare(pixels[np.array([first, second])], frames)
            misses = misses + 1 if difference is None else 0
            if difference is not None:
                _join(parents, first, second)
                pairs.append(Pair(first, second, False, difference))
                joined += [first, second]
        asking = np.unique(joined)  # Their nearest copy may have hidden a farther one.
    return pairs


def sibling_pairs(paths: Sequence[Path]) -> list[tuple[int, int]]:
    """Rows that an augmented export made of one photo: Roboflow names them `PHOTO.rf.HASH.jpg`."""
    first_row: dict[str, int] = {}
    photos = ((row, path.name.partition(".rf.")) for row, path in enumerate(paths))
    pairs = ((first_row.setdefault(photo, row), row) for row, (photo, mark, _) in photos if mark)
    return [(first, row) for first, row in pairs if first != row]


def link_rows(count: int, pairs: Iterable[tuple[int, int] | Pair]) -> np.ndarray:
    """A component number for each of `count` rows, from 0 in order of first appearance."""
    parents = list(range(count))
    for pair in pairs:
        _join(parents, pair[0], pair[1])
    return np.unique([_root(parents, row) for row in range(count)], return_inverse=True)[1]


def _join_confirmed(
    pixels: Any, candidates: np.ndarray, parents: list[int], turn: bool
) -> Iterator[Pair]:
    """The candidates that are copies and link two clusters. Those within one are not even read."""
    for chunk in chunks(candidates, pixels):
        apart = chunk[[_root(parents, a) != _root(parents, b) for a, b in chunk.tolist()]]
        for pair in _confirm(pixels, apart, turn) if len(apart) else []:
            if _join(parents, pair.first, pair.second):
                yield pair


def _root(parents: list[int], row: int) -> int:
    while parents[row] != row:
        parents[row] = parents[parents[row]]
        row = parents[row]
    return row


def _join(parents: list[int], first: int, second: int) -> bool:
    """Merge the components of two rows, and say whether they were apart."""
    low, high = sorted((_root(parents, first), _root(parents, second)))
    parents[high] = low
    return low != high


def _candidates(
    thumbnails: np.ndarray, spans: np.ndarray, rows: np.ndarray, families: np.ndarray, turn: bool
) -> np.ndarray:
    """[M, 2] of (earlier row, row): every row's best candidate, then its second best, and so on."""
    if turn:
        points = points_of(len(spans), lambda at: _without_orientation(_squared(thumbnails[at])))
    else:
        points = thumbnails.reshape(len(spans), -1)
    rng = np.random.default_rng(0)
    neighbours = []
    for bucket in (
        bucket for _ in range(TREES) for bucket in buckets(points, rows, rng, BUCKET_ROWS)
    ):
        centred = points[bucket].astype(np.float64) - points[bucket[0]]
        distances = (centred**2).sum(1) - 2 * centred @ centred.T  # less a constant for each row
        allowed = np.tril(families[bucket, None] != families[bucket])
        nearest = np.where(allowed, distances, np.inf).argmin(1)
        neighbours.append((bucket * len(points) + bucket[nearest])[allowed.any(1)])
    found = [np.empty((0, 3))]
    for chunk in blocks(np.unique(np.concatenate(neighbours))):
        second, first = np.divmod(chunk, len(points))
        own, other = thumbnails[second], thumbnails[first]
        if turn:
            own, other = _squared(own), _squared(other)
        gaps = own.astype(np.float64) - (_turned_like(own, other) if turn else other)
        typical = np.sqrt((gaps**2).mean((1, 2)))
        close = np.abs(gaps).max((1, 2)) < 0.07 * spans[second]
        close[close] = typical[close] < 0.5 * own[close].std((1, 2), dtype=np.float64)
        found.append(np.stack([second, typical, first], axis=1)[close])
    ranked = np.concatenate(found)
    pairs = ranked[np.lexsort((ranked[:, 1], ranked[:, 0]))][:, [2, 0]].astype(np.int64)
    ranks = np.arange(len(pairs)) - np.searchsorted(pairs[:, 1], pairs[:, 1])
    return np.concatenate([pairs[ranks == rank] for rank in range(CANDIDATES_PER_ROW)])


def _squared(planes: np.ndarray) -> np.ndarray:
    """Every image was squashed to one size, so on a square grid a turned copy lines up again."""
    return smooth(planes, side=min(planes.shape[-2:]))


def _without_orientation(squares: np.ndarray) -> np.ndarray:
    """Signatures [N, s, s] that all eight orientations share, and that noise moves little.

    Mirroring only changes the signs of cosine coefficients, and transposing swaps them in pairs.
    """
    steps = np.arange(squares.shape[-1], dtype=np.float32)
    cosines = np.cos(np.outer(steps, steps + 0.5) * np.pi / len(steps))
    cosines /= np.linalg.norm(cosines, axis=1, keepdims=True)
    sizes = np.abs(cosines @ squares @ cosines.T)
    return np.where(
        steps[:, None] < steps, np.maximum(sizes, sizes.mT), np.minimum(sizes, sizes.mT)
    )


def _turned_like(targets: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """Each of `squares`, [M, ..., s, s], in the orientation that is closest to its target."""
    best, least = squares.copy(), np.full(len(squares), np.inf)
    for view in (np.rot90(way, k, (-2, -1)) for way in (squares, squares.mT) for k in range(4)):
        errors = np.abs(view - targets).reshape(len(view), -1).sum(1)
        closer = errors < least
        best[closer], least[closer] = view[closer], errors[closer]
    return best


def _confirm(pixels: Any, candidates: np.ndarray, turn: bool) -> list[Pair]:
    """The candidates [M, 2] whose two images show one picture."""
    # Half the stored size at most, because a copy at 0.5x holds nothing finer.
    side = min(max(min(pixels.shape[1:3]) // 2, THUMBNAIL_SIDE), DETAIL_SIDE)
    both = np.stack([shrink(pixels[rows], side) for rows in candidates.T])  # [2, M, C, h, w]
    if turn:
        both = _squared(both)
        both[0] = _turned_like(both[1], both[0])
    small = smooth(both, side=THUMBNAIL_SIDE)
    span = np.ptp(small, axis=(2, 3, 4), keepdims=True).max(0) + 1e-30
    brightness = brightness_of(both / span)
    detail = brightness - smooth(brightness, reach=3)
    error, energy = (detail[0] - detail[1]) ** 2, (detail**2).mean(0)
    # The constants make images with no detail count as different, and forgive noise on flat parts.
    mean = np.sqrt((error.mean((1, 2)) + 1e-8) / (energy.mean((1, 2)) + 1e-8))
    worst = np.sqrt((smooth(error, reach=2) / (smooth(energy, reach=3) + 1e-3)).max((1, 2)))
    # Compression harms the whole image alike, while a different object spoils one patch.
    same = (mean < 0.65) & (worst < np.minimum(0.25 + 2 * mean, 1.1))
    same &= np.abs(small[0] - small[1]).max((1, 2, 3)) < 0.17 * span.ravel()  # another tint
    same &= _no_cell_stands_out(small) & _no_cell_stands_out(brightness_of(small))
    confirmed = zip(candidates[same].tolist(), mean[same].tolist(), strict=True)
    return [Pair(first, second, False, difference) for (first, second), difference in confirmed]


def _no_cell_stands_out(thumbnails: np.ndarray) -> np.ndarray:
    """For pairs [2, M, ...]: no cell differs by more than the noise plus a part of the range."""
    cells = thumbnails.reshape(*thumbnails.shape[:2], -1)
    gaps, span = np.abs(cells[0] - cells[1]), np.ptp(cells, axis=2).max(0)
    return gaps.max(1) < 6 * np.median(gaps, axis=1) + 0.07 * span
