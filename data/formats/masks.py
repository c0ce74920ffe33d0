"""Tells segmentation masks from the photos that they come with."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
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
_LAST_WORD = re.compile(r"[-_. ][a-z]+\d*$")
MAX_MASK_COLOURS = 32
PALETTE = 256


def find_masks(root: Path, files: Sequence[str]) -> set[str]:
    """The masks among `files`, which are paths under `root`.

    A word such as "mask" in the path is not enough, since with_mask/ is a class of photos. The path
    must also be a photo's but for such words, as 1_mask.png is 1.jpg, or lie in masks/ beside
    images/. Failing that, the file must have a photo's name and only a few flat colours.
    Where only its folder has the word, as in "Mustang GT", a colour photo is no mask.
    """
    stems = {file: composed(file).casefold().rsplit(".", 1)[0] for file in files}
    return _named_as_masks(root, stems) | _flat_twins(root, stems)


def _flat_twins(root: Path, stems: dict[str, str]) -> set[str]:
    """Flat pictures named after a photo that is not flat, as 1.png or 1_anno.png after 1.jpg."""
    by_stem = defaultdict(list)
    for file, stem in stems.items():
        by_stem[stem].append(file)
    kinds: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for file, stem in stems.items():
        for name in {stem, _LAST_WORD.sub("", stem)}:
            for photo in set(by_stem.get(name, ())) - {file}:
                kinds[stem.rpartition("/")[0], stem[len(name) :], Path(file).suffix][file] = photo
    return {
        file
        for kind in kinds.values()
        if all(_is_flat(root / f) and not _is_flat(root / kind[f]) for f in islice(kind, 3))
        for file in kind
    }


def _named_as_masks(root: Path, stems: dict[str, str]) -> set[str]:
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

    masks = set(paired)
    for kind in kinds.values():
        folder = _MASKS_FOLDER.match(stems[kind[0]])
        if folder and folder[1] in beside_images:
            masks.update(kind)
        elif 2 * len(paired.intersection(kind)) > len(kind):
            in_name = _MASK_WORD.search(stems[kind[0]].rpartition("/")[2])
            if in_name or folder or not all(_is_colour_photo(root / file) for file in kind[:3]):
                masks.update(kind)
            else:
                masks.difference_update(kind)
        elif any(keys[file][-1:] in names for file in kind):
            masks.update(kind if all(_is_flat(root / file) for file in kind[:3]) else ())
    return masks


def _subject(stem: str) -> tuple[str, ...]:
    """A path without the words that tell a photo from its mask."""
    parts = _EITHER_WORD.sub("", _MASK_NUMBER.sub(r"\1", stem)).split("/")
    return tuple(filter(None, (" ".join(re.findall(r"[^\W_]+", part)) for part in parts)))


def _colours(path: Path) -> int | None:
    """How many colours an 8-bit picture has, counting no further than one past a palette's."""
    try:
        with Image.open(path) as image:
            if image.mode not in ("1", "L", "P", "RGB", "RGBA"):
                return None
            return len(image.getcolors(PALETTE) or ()) or PALETTE + 1
    except Exception:  # The decoder names an unreadable file later.
        return None


def _is_flat(path: Path) -> bool:
    return 0 < (_colours(path) or 0) <= MAX_MASK_COLOURS


def _is_colour_photo(path: Path) -> bool:
    return (_colours(path) or 0) > PALETTE
