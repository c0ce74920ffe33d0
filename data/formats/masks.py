"""Tells segmentation masks from the photos that they come with."""

import re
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
MAX_MASK_COLOURS = 32


def find_masks(root: Path, files: Sequence[str]) -> set[str]:
    """The masks among `files`, which are paths under `root`.

    A word such as "mask" in the path is not enough, since with_mask/ is a class of photos. The path
    must also be a photo's but for such words, as masks/1.png is images/1.jpg. Failing that, the
    file must have a photo's name and only a few flat colours.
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
    # A few files speak for those of their folder that have the same words and extension.
    kinds: dict[tuple[str, ...], list[str]] = {}
    for file, stem in marked.items():
        if keys[file] not in photos and counts[file] > everywhere:
            kind = (file.rpartition("/")[0], Path(file).suffix, *_MASK_WORD.findall(stem))
            kinds.setdefault(kind, []).append(file)
    names = {key[-1:] for file, key in keys.items() if counts[file] == everywhere}
    flat = (
        kind
        for kind in kinds.values()
        if any(keys[file][-1:] in names for file in kind)
        and all(_is_flat(root / file) for file in kind[:3])
    )
    return paired.union(*flat)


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
