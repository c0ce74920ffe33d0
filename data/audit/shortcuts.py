"""Trivial properties that give a label away, which a network may learn instead of the subject.

A property is a shortcut if most images that have it are in one group of labels, or if one group has
it far more often than the rest do. Since many properties are tried, that must hold at the cautious
end of a wide confidence interval.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..dataset import ImageSet
from ..decode import Header
from ..duplicates import Pair
from .baselines import Colours
from .groups import LabelGroups, label_groups

STANDARD_ERRORS, LEAST_STRENGTH = 3.5, 0.4
LEAST_FOR_BRIGHTNESS = 0.65  # It is partly the subject's own: forests are dark.
TAILS, COMMONEST = (0.02, 0.1, 0.25, 0.5), 8
SAME_FORMAT = {".jpeg": ".jpg", ".jfif": ".jpg", ".tiff": ".tif"}

Property = tuple[str, np.ndarray]  # words that follow "images that are", and which images are so


class Shortcut(NamedTuple):
    strength: float  # 0 at chance, 1 at certainty
    text: str
    rows: np.ndarray  # the images of the group that have the property


def find_shortcuts(
    images: ImageSet, headers: Sequence[Header], colours: Colours, pairs: Sequence[Pair]
) -> list[Shortcut]:
    """The strongest of each kind, among the rows of `colours`. `headers` has one for every row."""
    first = ~np.isin(colours.rows, [pair.second for pair in pairs])  # A copy is no new evidence.
    rows = colours.rows[first]
    height, width = np.array([headers[row][:2] for row in rows]).reshape(-1, 2).T
    if not len(rows):
        return []
    suffixes = [images.paths[row].suffix.lower() for row in rows]
    brightness = [*_tails(colours.mean[first].mean(1), "{} {:.4g} in mean brightness")]
    kinds: list[list[Property]] = [
        [("grey", colours.grey[first])],
        [*_values([f"{SAME_FORMAT.get(s, s) or 'unsuffixed'} files" for s in suffixes])],
        [*_values([f"stored as {headers[row].dtype}" for row in rows])],
        [
            *_values([f"{w} wide and {h} high" for h, w in zip(height, width, strict=True)]),
            *_tails(height * width, "{} {:,.0f} pixels in area"),
            *_tails(width / height, "{} {:.2f} times as wide as high"),
        ],
        brightness,
    ]
    groups, found = label_groups(images.task, images.targets[rows]), []
    for kind in kinds:
        tried = [_judge(groups, rows, *one) for one in kind if 0 < one[1].sum() < len(rows)]
        least = LEAST_FOR_BRIGHTNESS if kind is brightness else LEAST_STRENGTH
        if strong := [shortcut for shortcut in tried if shortcut.strength >= least]:
            found.append(max(strong, key=lambda shortcut: shortcut.strength))
    return found


def _values(values: list[str]) -> Iterator[Property]:
    for value, _ in Counter(values).most_common(COMMONEST):
        yield value, np.array(values) == value


def _tails(values: np.ndarray, words: str) -> Iterator[Property]:
    for fraction in TAILS:
        low, high = np.quantile(values, [fraction, 1 - fraction])
        yield words.format("under", low), values < low
        yield words.format("over", high), values > high


def _at_least(hits: np.ndarray, count: np.ndarray) -> np.ndarray:
    """The lower end of Wilson's interval for a fraction."""
    z = STANDARD_ERRORS
    spread = z * np.sqrt(hits * (count - hits) / np.maximum(count, 1) + z * z / 4)
    return (hits + z * z / 2 - spread) / (count + z * z)


def _judge(groups: LabelGroups, rows: np.ndarray, words: str, has: np.ndarray) -> Shortcut:
    """The group that the property says most about. `groups` and `has` follow `rows`."""
    sizes, hits = groups.members.sum(0), has.astype(int) @ groups.members
    marked, chance, others = has.sum(), sizes / len(rows), len(rows) - sizes
    tells_class = (_at_least(hits, marked) - chance) / (1 - chance).clip(1e-9)
    marks_class = _at_least(hits, sizes) + _at_least(others - (marked - hits), others) - 1
    k = np.maximum(tells_class, marks_class).argmax()
    name = f"{groups.relation} {groups.names[k]}"
    if tells_class[k] >= marks_class[k]:
        text = (
            f"{hits[k] / marked:.0%} of the {marked:,} images that are {words} are "
            f"{name}, against {chance[k]:.0%} of all images"
        )
    else:
        text = (
            f"{hits[k] / max(1, sizes[k]):.0%} of the {sizes[k]:,} images {name} are "
            f"{words}, against {(marked - hits[k]) / max(1, others[k]):.0%} of the others"
        )
    members = groups.rows(k)
    return Shortcut(max(tells_class[k], marks_class[k]), text, rows[members[has[members]]])
