"""Tells segmentation masks from the photos that they come with."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from .names import composed

_MASK = (
    r"masks?|seg|segmentations?(?:class|object)?|trimaps?|gt|ground[-_ ]?truths?|superpixels"
    r"|labels?|annotations?"
)
_PHOTO = r"(?:jpeg)?images?|imgs?|photos?|inputs?|originals?|data"
_MASK_WORD = re.compile(rf"(?<![a-z])(?:{_MASK})(?![a-z])")
_MASK_NUMBER = re.compile(rf"([^/][-_. ](?:{_MASK}))[-_ ]?\d+$")  # as in a_mask_2
_EITHER_WORD = re.compile(rf"(?<![a-z])(?:{_MASK}|{_PHOTO})(?![a-z])")
_IMAGES_FOLDER = re.compile(r"(.*/|)(?:images?|imgs?)/")
_MASKS_FOLDER = re.compile(r"(.*/|)(?:masks?|trimaps?|segmentations?)/")
MAX_MASK_COLOURS = 32


def find_masks(root: Path, files: Sequence[str]) -> set[str]:
    """The masks among `files`, which are paths under `root`.

    A word such as "mask" in the path is not enough, since with_mask/ is a class of photos. The path
    must also be a photo's but for such words, as 1_mask.png is 1.jpg, or lie in masks/ beside
    images/. Failing that, the file must have a photo's name and only a few flat colours.
    """
    stems = {file: composed(file).casefold().rsplit(".", 1)[0] for file in files}
    marked = {file: stem for file, stem in stems.items() if _MASK_WORD.search(stem)}
    if not marked:
        return set()
    # A word that a photo's path has too, as in mask_study/1.png, says nothing. The fewest win.
    fewest: dict[tuple[str, ...], int] = {}
    keys = {file: _subject(stem) for file, stem in stems.items()}
    counts = {file: len(_MASK_WORD.findall(stem)) for file, stem in stems.items()}
    for file, key in keys.items():
        fewest[key] = min(counts[file], fewest.get(key, counts[file]))
    paired = {file for file in marked if counts[file] > fewest[keys[file]]}
    photos, everywhere = {keys[file] for file in paired}, min(counts.values())
    # Files of one folder that have the same words and extension are all masks, or none is.
    kinds = defaultdict(list)
    for file, stem in marked.items():
        if counts[file] > everywhere and (file in paired or keys[file] not in photos):
            kinds[file.rpartition("/")[0], Path(file).suffix, *_MASK_WORD.findall(stem)].append(
                file
            )
    names = {key[-1:] for file, key in keys.items() if counts[file] == everywhere}
    beside_images = {match[1] for stem in stems.values() if (match := _IMAGES_FOLDER.match(stem))}

    def are_masks(kind: list[str]) -> bool:
        folder = _MASKS_FOLDER.match(stems[kind[0]])
        if 2 * len(paired.intersection(kind)) > len(kind) or (
            folder and folder[1] in beside_images
        ):
            return True
        has_namesake = any(keys[file][-1:] in names for file in kind)
        return has_namesake and all(_is_flat(root / file) for file in kind[:3])

    return paired.union(*filter(are_masks, kinds.values()))


def _subject(stem: str) -> tuple[str, ...]:
    """A path without the words that tell a photo from its mask."""
    parts = _EITHER_WORD.sub("", _MASK_NUMBER.sub(r"\1", stem)).split("/")
    return tuple(filter(None, (" ".join(re.findall(r"[^\W_]+", part)) for part in parts)))


def _is_flat(path: Path) -> bool:
    try:
        with Image.open(path) as image:
            return image.mode in ("1", "L", "P", "RGB", "RGBA") and bool(
                image.getcolors(MAX_MASK_COLOURS)
            )
    except Exception:  # The decoder names an unreadable file later.
        return False
