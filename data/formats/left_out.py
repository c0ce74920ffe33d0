"""The images of a folder that are not trained on, and the notes that say so."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from functools import cache

from ...utils.errors import require, some_of
from .base import DataOptions, Source
from .folder_labels import folders_above, is_unlabelled
from .folders import Folder
from .masks import find_masks

AS_IT_LIES = 0  # the --class-level that takes the first level, masks and all


def photos_only(listed: Folder, options: DataOptions) -> tuple[Folder, list[str]]:
    """Without masks and folders that are named as unlabelled, and with notes that say so."""
    require(
        options.label_pattern is None or not options.class_level,
        "pass --label-pattern or --class-level, but not both",
    )
    if options.class_level == AS_IT_LIES:
        # The runs that resume with this level never saw a folder with one of these files.
        outputs = [f for f in listed.others if f.endswith(("/detections.csv", "/find-lr.json"))]
        hidden = tuple(file.rpartition("/")[0] + "/" for file in outputs)
        left = [file for file in listed.files if file.startswith(hidden)]
        return listed.without(set(left)), _left_out(listed, left, "lie beside Podium's output")
    masks = find_masks(listed.root, listed.files)
    photos = listed.without(masks)
    shown = some_of([file for file in listed.files if file in masks], 3)
    notes = [f"{len(masks)} mask(s) under {listed.path} are left out: {shown}"] if masks else []
    top = photos.unwrapped()
    dirs = folders_above(top)
    names = set(filter(is_unlabelled, {name for above in dirs.values() for name in above}))
    left = [top.prefix + file for file, above in dirs.items() if not names.isdisjoint(above)]
    kept = photos.without(set(left))
    return kept, notes + _left_out(listed, left, "are in folders named as unlabelled")


def note_unused(top: Folder, splits: Iterable[Source]) -> list[str]:
    """Names the images in `top` that no split has, whether it came from a folder or a table."""
    real = cache(os.path.realpath)
    used = {(real(path.parent), path.name) for source in splits for path in source.paths}
    paths = {file: top.path / file for file in top.files}
    unused = [file for file, path in paths.items() if (real(path.parent), path.name) not in used]
    return _left_out(top, unused, "have no labels or lie outside the splits")


def _left_out(top: Folder, files: list[str], why: str) -> list[str]:
    """A note that counts `files` by the highest folders that hold nothing else."""
    if not files:
        return []
    rest = {file.rpartition("/")[0] + "/" for file in top.without(set(files)).files}
    in_use = {above for folder in rest for above in _prefixes(folder)}
    places = Counter(next((p for p in _prefixes(f) if p not in in_use), "") for f in files)
    named = [f"{place} ({count})" for place, count in places.items() if place]
    if places[""]:
        named.append(some_of([f for f in files if in_use.issuperset(_prefixes(f))], 3))
    return [f"{len(files)} image(s) under {top.path} {why}, and are left out: {some_of(named, 50)}"]


def _prefixes(file: str) -> list[str]:
    """a/ and a/b/, for a/b/c.jpg."""
    return [file[: slash.end()] for slash in re.finditer("/", file)]
