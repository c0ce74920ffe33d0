"""File names: their natural order, and matching an id to a file however either is spelled."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from ...utils.spreadsheet import unescape

# With formats that we cannot read, so that such files are refused by name and never skipped.
_IMAGE_SUFFIX = re.compile(
    r"\.(jpe?g|jpe|jfif|mpo|a?png|webp|avif|gif|bmp|tiff?|p[bgpnf]m|jp2|j2k"
    r"|hei[cf]|jxl|dcm|dng|nef|cr[23]|arw|raf|orf|rw2|psd|exr|tga|svg)$",
    re.IGNORECASE,
)
_DIGITS = re.compile(r"([0-9]{1,100})")
_NUMBER = re.compile(r"(^|/)0*([0-9]+)(?:[.,]0+)?$")


def has_image_suffix(name: str) -> bool:
    return bool(_IMAGE_SUFFIX.search(name))


def natural_key(text: str) -> tuple[list[str | int], str]:
    """Sorts 2 before 10, and ignores case."""
    parts = _DIGITS.split(text.casefold())
    return [int(part) if at % 2 else part for at, part in enumerate(parts)], text


def composed(text: str) -> str:
    """macOS stores "é" as "e" and an accent; most other systems as one character."""
    return unicodedata.normalize("NFC", text)


def words(name: str) -> str:
    """A title or a name in plain form: "ImageID" and "image_id" both give "image id"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", " ", composed(name))
    return " ".join(spaced.casefold().split())


def loosely(text: str) -> str:
    """Without what a spreadsheet or Windows changes freely: case, spacing, 007 to 7 or 7.0."""
    return _NUMBER.sub(r"\1\2", " ".join(composed(text).casefold().split()))


class NameIndex:
    """Finds a name among `names` by path, name or stem. The closest spelling that matches wins."""

    def __init__(self, names: Sequence[str]) -> None:
        self._paths: dict[str, list[int]] = defaultdict(list)
        for position, name in enumerate(names):
            self._paths[_tidy(name)].append(position)
        self._endings: dict[Callable[[str], str], dict[str, list[int]]] = {}

    def find(self, name: str) -> list[int]:
        """The position of each match. "cats/1.jpg" never matches "dogs/1.jpg" or "cats/1.png"."""
        path = _tidy(name)
        if path in self._paths:
            return self._paths[path]
        if unescape(name) != name:  # As predictions.csv spells it.
            return self.find(unescape(name))
        for stored, asked in ((str, str), (_stem, str), (loosely, loosely), (_loose_stem, loosely)):
            if found := self._by_ending(stored).get(asked(path)):
                return found
        # The name may say more than ours do: a folder on another machine, or an extension.
        for ending in _endings(path):
            if found := self._paths.get(ending) or self._paths.get(_IMAGE_SUFFIX.sub("", ending)):
                return found
        return []

    def _by_ending(self, spell: Callable[[str], str]) -> dict[str, list[int]]:
        if spell not in self._endings:  # Built on first use, since most tables need only one.
            self._endings[spell] = defaultdict(list)
            for path, positions in self._paths.items():
                for ending in _endings(spell(path)):
                    self._endings[spell][ending] += positions
        return self._endings[spell]


def _tidy(name: str) -> str:
    parts = composed(name).strip().replace("\\", "/").split("/")
    return "/".join(part for part in parts if part not in ("", "."))


def _endings(path: str) -> Iterator[str]:
    """a/b/c, b/c, c."""
    while path:
        yield path
        path = path.partition("/")[2]


def _stem(path: str) -> str:
    return _IMAGE_SUFFIX.sub("", path)


def _loose_stem(path: str) -> str:
    return loosely(_stem(path))
