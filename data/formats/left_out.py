"""The images of a folder that are not trained on, and the notes that say so."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from ...utils.errors import UserError, require, some_of
from .base import DataOptions, Source
from .folder_labels import folders_above, is_unlabelled
from .folders import Folder
from .masks import find_masks
from .names import NameIndex, has_image_suffix
from .roles import role_in
from .tables import read_text

AS_IT_LIES = 0  # the --class-level that takes the first level, masks and all
_LISTS_TRIED = 20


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


def note_unlisted(splits: Collection[Source]) -> list[str]:
    """Names the images that no table lists, in the folders of those that one does."""
    used = {path for source in splits for path in source.paths}
    folders = filter(Path.is_dir, sorted({path.parent for path in used}))
    beside = (path for folder in folders for path in sorted(folder.glob("[!.]*")))
    left = [path for path in beside if has_image_suffix(path.name) and path not in used]
    why = "lie beside the table's images but are in no split, and are left out"
    return [f"{len(left)} image(s) {why}: {some_of(left, 3)}"] if left else []


def note_split_lists(top: Folder, train: Source) -> list[str]:
    """Names the files such as test.txt that hold out images of `train`, as they are not obeyed."""
    named = (file for file in top.others if file.lower().endswith((".txt", ".csv", ".tsv")))
    lists = [file for file in named if role_in(Path(file).stem) in ("val", "test")][:_LISTS_TRIED]
    index, found = NameIndex(train.ids if lists else ()), []
    for file in lists:
        with suppress(UserError):
            cells = re.split(r"[,;\s]+", read_text(top.root / file)[:1000])
            # Numbers and bare names may match by chance.
            if any(index.find(cell) for cell in cells if "/" in cell):
                found.append(file)
    if not found:
        return []
    return [
        f"the images that {some_of(found)} in {top.root} lists are trained on too. To hold them "
        "out, pass tables as --data and --test-data, or move them to split folders"
    ]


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
