"""What --data holds for a detector, in any format: files, their objects, and their splits."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from ...utils.errors import UserError, require, some_of
from ...utils.options import option
from ...utils.tasks import Multiclass
from ..dataset import Files
from ..decode import BadImage, probe
from . import coco, voc, yolo
from .box_splits import ListOptions, choose_splits, find_strata
from .layouts import Layout, Tree
from .names import composed
from .objects import Entry, Objects, Rotated, Units, check_objects

Format = Literal["voc", "yolo", "coco"]
FORMATS = "VOC XML, YOLO labels or COCO JSON"


@dataclass(frozen=True)
class BoxOptions(ListOptions):
    """The options that only detection data has."""

    data_format: Format | None = option(None, "which to read, where a folder has several")
    box_units: Units | None = option(
        None, "corners are pixels of the image, or of its stated size, or 0-1", neutral="pixels"
    )
    rotated: Rotated | None = option(
        None, "take the upright box around a rotated one, or ignore its angle", neutral="ignore"
    )
    name_case: Literal["merge", "keep"] | None = option(
        None, "whether names such as Cat and cat are one class or two", neutral="keep"
    )


@dataclass(frozen=True)
class AnnotationOptions(BoxOptions):
    data: Path | None = option(None, f"a folder with {FORMATS}; or a data.yaml or COCO file")
    image_dir: Path | None = option(None, "VOC and COCO: where the images are, if not under --data")
    encoding: str | None = option(None, "that of text files, if not UTF-8, UTF-16 or cp1252")
    classes: tuple[str, ...] | None = option(None, "what to detect (default: every class)")
    skip_bad: bool = option(False, "carry on without bad boxes, and unreadable or missing files")


@dataclass(frozen=True)
class Annotations:
    files: Files  # Its classes and targets are the strata for the validation split.
    objects: list[Objects]  # of each file, and of every class
    classes: tuple[str, ...]  # those to detect
    unreadable: list[str]  # why each unusable file was left out
    notes: list[str]  # for the user
    class_ids: dict[str, int]  # YOLO's or COCO's own number for each class
    skip_bad: bool


def _formats(tree: Tree) -> list[Format]:
    """The formats that a folder holds, the likeliest first."""
    signs: list[tuple[Format, object]] = [
        ("voc", voc.standard_sets(tree)),
        ("yolo", yolo.yaml_files(tree)),
        ("coco", coco.coco_files(tree)),
        ("voc", any(map(voc.is_voc, tree.files(".xml")))),
        ("yolo", yolo.has_labels(tree)),
    ]
    return list(dict.fromkeys(name for name, sign in signs if sign))


def is_detection_data(path: Path) -> bool:
    if path.is_file():
        suffix = path.suffix.lower()
        return suffix in (".yaml", ".yml") or (suffix == ".json" and coco.is_coco(path))
    return path.is_dir() and bool(_formats(Tree(path)))


def find_layout(options: AnnotationOptions) -> Layout:
    if options.data is None:
        raise UserError(f"pass --data: a folder with {FORMATS}")
    data, suffix = options.data, options.data.suffix.lower()
    require(data.exists(), f"{data} is not a folder or a file")
    data = data.resolve() if data.is_dir() else data.parent.resolve() / data.name
    tree = Tree(data if data.is_dir() else data.parent, options.encoding)
    images = Tree(options.image_dir.resolve()) if options.image_dir else tree
    if data.is_file():
        if suffix in (".yaml", ".yml"):
            return yolo.find_yolo(tree, data)
        require(suffix == ".json", f"{data} is not a data.yaml or a COCO file: pass its folder")
        beside = images.images or tree.root.name.lower() not in ("annotations", "annotation")
        return coco.find_coco([data], tree, images if beside else Tree(tree.root.parent))

    formats = _formats(tree)
    chosen = options.data_format or next(iter(formats), None)
    require(chosen in formats, f"{options.data} holds no {options.data_format or FORMATS}")
    if chosen == "voc":
        layout = voc.find_voc(tree, images, options.own_splits)
    elif chosen == "coco":
        layout = coco.find_coco(coco.coco_files(tree), tree, images)
    else:
        found = yolo.yaml_files(tree)
        require(len(found) < 2, f"{data} has several YAML files; pass one of {some_of(found)}")
        layout = yolo.find_yolo(tree, next(iter(found), None))
    if len(formats) > 1 and not options.data_format:
        layout.notes.append(f"{data} holds {some_of(formats)}; {chosen} is read (--data-format)")
    return layout


def _spelled_alike(objects: list[Objects], options: AnnotationOptions) -> Callable[[str], str]:
    """Refuses names that differ only by case or, if asked, maps each to its commonest spelling."""
    if options.name_case == "keep":
        return str
    spellings = defaultdict(list)
    for name, _ in Counter(composed(str(n)) for each in objects for n in each.names).most_common():
        spellings[name.casefold()].append(name)
    twins = [" and ".join(names) for names in spellings.values() if len(names) > 1]
    require(
        options.name_case or not twins,
        f"some class names differ only by case: {some_of(twins)}. Pass --name-case merge if each "
        "pair is one class, or --name-case keep if it is two",
    )
    return lambda name: spellings.get(composed(name).casefold(), [name])[0]


def _check_entries(
    parts: dict[str, list[Entry]], options: AnnotationOptions, notes: list[str]
) -> tuple[list[tuple[str, Entry, Objects]], list[str]]:
    """The split, entry and objects of each usable image, and why each other one is not usable."""
    rows, unreadable, bad_boxes = [], [], []
    for origin, entries in parts.items():
        for entry in entries:
            try:
                if entry.fault:
                    raise BadImage(entry.fault)
                header = probe(entry.path)
            except BadImage as error:
                unreadable.append(str(error))
                continue
            objects, faults = check_objects(entry, header, options.box_units, options.rotated)
            rows.append((origin, entry, objects))
            bad_boxes += faults
    require(
        rows and rows[0][0] == "train",
        f"no image of the training split can be read:{_lines(unreadable)}",
    )
    counts = Counter(entry.path for _, entry, _ in rows)
    twice = [entry.source or entry.id for _, entry, _ in rows if counts[entry.path] > 1]
    require(not twice, f"an image is annotated more than once, by {some_of(twice)}")
    if bad_boxes:
        count, named = f"{len(bad_boxes)} box(es) are bad", _lines(bad_boxes)
        require(options.skip_bad, f"{count}; mend them, or pass --skip-bad:{named}")
        notes.append(f"{count}, and are left out:{named}")
    return rows, unreadable


def _lines(problems: list[str], most: int = 20) -> str:
    rest = [f"and {len(problems) - most} more"] if len(problems) > most else []
    return "".join(f"\n  {line}" for line in problems[:most] + rest)


def read_annotations(options: AnnotationOptions) -> Annotations:
    layout = find_layout(options)
    parts, notes = choose_splits(layout, options, options.data), layout.notes
    rows, unreadable = _check_entries(parts, options, notes)
    origins, entries = np.array([row[0] for row in rows]), [row[1] for row in rows]
    spell = _spelled_alike([row[2] for row in rows], options)
    objects = [replace(o, names=np.array(list(map(spell, o.names)), str)) for _, _, o in rows]

    train = [each for each, origin in zip(objects, origins, strict=True) if origin == "train"]
    names = sorted({str(name) for each in train for name in each.names})
    classes = tuple(dict.fromkeys(map(spell, options.classes or names)))
    require(classes, f"the training split has no annotated objects{_lines(notes)}")
    for name in options.classes or ():
        require(
            any((~each.named(spell(name)).difficult).any() for each in train),
            f"the training split has no {name}, only {some_of(names, 20)}",
        )

    used = {entry.path for part in parts.values() for entry in part}
    if unused := [path for path in layout.images if path not in used]:
        why = "have no annotation, or are in no split that is used"
        notes.append(f"{len(unused)} image(s) {why}, and are left out: {some_of(unused, 3)}")
    if bare := [entry.id for entry in entries if not entry.source]:
        why = "have no label file, and count as background"
        notes.append(f"{len(bare)} image(s) {why}: {some_of(bare, 3)}")
    unseen = sorted({str(name) for each in objects for name in each.names} - set(names))
    if unseen and not options.classes:
        notes.append(f"the training split has no {some_of(unseen)}: not learned, and not scored")
    kinds, strata = find_strata(objects, origins, classes, options.rare_strata)
    ids, paths = [entry.id for entry in entries], [entry.path for entry in entries]
    files = Files(ids, paths, Multiclass(kinds), strata, origins, None)
    return Annotations(
        files, objects, classes, unreadable, notes, layout.class_ids, options.skip_bad
    )
