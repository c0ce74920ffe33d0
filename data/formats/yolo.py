"""Reads YOLO: a text file of boxes an image, with the classes and splits in data.yaml."""

import os
import re
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from ...utils.errors import UserError, require, some_of
from .layouts import IMAGE_FOLDER, Layout, Tree, by_role, image_fault, read_lines, spelling
from .names import composed
from .objects import Box, Entry, around, centred
from .roles import role_in
from .tables import read_text

NAME_FILES = re.compile(r"(classes|labels)\.txt|.*\.(names|labels)", re.IGNORECASE)
_LINE = re.compile(rb"\W*\d+(\.0*)?([ \t,]+[-+.\de]+){4}", re.IGNORECASE)
_KEY = re.compile(rb"(?:^|[\r\n])\W*(\w+)\W?\s*:")
_SPLIT_KEYS = ("train", "val", "valid", "validation", "test")
_ROBOFLOW = re.compile(r"\.\./(train|valid|test)/images")  # It means those beside the file.
_NOTHING = ("", "~", "null", "None")


def yaml_files(tree: Tree) -> list[Path]:
    """The YAML files that describe a data set. Those nearest to the root hide the others."""
    found = []
    for path in tree.files(".yaml", ".yml"):
        keys = set(_KEY.findall(path.read_bytes().replace(b"\0", b"")))
        if keys & {b"names", b"nc"} and (b"train" in keys or path.stem in ("data", "dataset")):
            found.append(path)
    depth = min((len(path.parts) for path in found), default=0)
    found = [path for path in found if len(path.parts) == depth]
    return [path for path in found if path.stem == "data"] or found


def has_labels(tree: Tree) -> bool:
    """Whether a text file that is named like an image starts with a class and four numbers."""
    stems = {path.stem for path in tree.images} if tree.files(".txt") else set()
    return any(
        _LINE.match(path.read_bytes().replace(b"\0", b""))
        for path in tree.files(".txt")
        if path.stem in stems
    )


def find_yolo(tree: Tree, settings: Path | None) -> Layout:
    """The splits are those of the YAML file `settings`, or else lists, or else folders."""
    config = _read_yaml(settings, tree.encoding) if settings else {}
    names = _class_names(config, settings, tree)
    labels = _Labels(tree, names, keypoints="kpt_shape" in config)
    layout = Layout({}, tree.images, labels.class_ids, labels.notes)
    layout.class_ids.update({composed(name): k for k, name in names.items()})
    if not names:
        layout.notes.append("no data.yaml or classes.txt names the classes, so numbers stand in")
    given = {role_in(key): value for key, value in config.items() if key.lower() in _SPLIT_KEYS}
    values = {str(role): _as_list(value) for role, value in given.items() if _as_list(value)}
    if settings is None or not values:
        for name, path in tree.split_lists().items():
            layout.splits[name] = partial(labels.read_places, [path])
        for name, images in ({} if layout.splits else by_role(tree.images, tree.root)).items():
            layout.splits[name] = partial(labels.read_images, images)
        return layout

    require("train" in values, f"{settings} does not say where 'train' is")
    # Ultralytics demands a `val`, so authors point it at their test images. Choosing
    # checkpoints on those would flatter the test score.
    if "test" not in values and {role_in(value) for value in values.get("val", [])} == {"test"}:
        values["test"] = values.pop("val")
        layout.notes.append(f"'val' in {settings} names test images, so they are the test split")
    base = "".join(_as_list(config.get("path"))[:1])
    for role, written in values.items():
        places = [_locate(value, base, settings.parent) for value in written]
        if missing := [value for value, place in zip(written, places, strict=True) if not place]:
            problem = f"{settings} gives {some_of(missing)} for '{role}', which is not there"
            require(role != "train" and not any(places), f"{problem}: mend that path")
            layout.notes.append(problem)
        else:
            layout.splits[role] = partial(labels.read_places, list(filter(None, places)))
    return layout


def _as_list(value: Any) -> list[str]:
    values = value if isinstance(value, list) else [value or ""]
    return [spelling(str(each)) for each in values if each not in _NOTHING]


def _read_yaml(path: Path, encoding: str | None) -> dict[str, Any]:
    try:  # BaseLoader builds only text, lists and dicts, so the classes `no` and `007` survive.
        config = yaml.load(read_text(path, encoding), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{path} cannot be read as YAML: {' '.join(str(error).split())}") from error
    require(isinstance(config, dict), f"{path} is not a YOLO data file, with 'train' and 'names'")
    return config


def _class_names(config: dict[str, Any], settings: Path | None, tree: Tree) -> dict[int, str]:
    """By class number. Empty where nothing names the classes, so that numbers stand in."""
    names = config.get("names")
    if not isinstance(names, list | dict):
        files = [p for p in tree.files(".txt", ".names", ".labels") if NAME_FILES.fullmatch(p.name)]
        lists = {tuple(read_lines(path, tree.encoding)) for path in files}
        require(len(lists) < 2, f"the class names differ between {some_of(files)}: keep one file")
        names = list(lists.pop()) if lists else []
    pairs = list(names.items() if isinstance(names, dict) else enumerate(names))
    require(
        all(str(key).isdecimal() and isinstance(name, str) and name for key, name in pairs),
        f"'names' in {settings} must be a list of names, or give a name to each number",
    )
    count = str(config.get("nc") or len(pairs))
    require(
        not pairs or count == str(len(pairs)),
        f"{settings} has nc: {count}, but {len(pairs)} class name(s): mend one of them",
    )
    return {int(key): name.strip() for key, name in pairs}


def _locate(value: str, base: str, home: Path) -> Path | None:
    """The path as written or, if that is stale, its longest ending that exists under `home`."""
    parts = [part for part in Path(base, value).parts if part not in ("/", "..")]
    endings = [Path(*parts[start:]) for start in range(len(parts))]
    # Without its "train", train/images could turn into the images of every split.
    endings = [ending for ending in endings if role_in(value) in (None, role_in(ending))]
    for places in (
        [home / value[3:]] if not base and _ROBOFLOW.fullmatch(value) else [],
        [home / base / value],
        [home / value],
        *([home / ending] for ending in endings),
        *([child / ending for child in home.glob("[!._]*/")] for ending in endings),
    ):
        # Path.exists raises for a folder that may not be entered, such as another user's home.
        if len(found := list(filter(os.path.exists, places))) == 1:
            return Path(os.path.normpath(found[0]))
    return None


@dataclass(frozen=True)
class _Labels:
    """Pairs images with their label files."""

    tree: Tree
    names: dict[int, str]
    keypoints: bool  # They follow the box on each line.
    notes: list[str] = field(default_factory=list)
    class_ids: dict[str, int] = field(default_factory=dict)  # Nameless ones join as they are read.

    def read_places(self, places: list[Path]) -> list[Entry]:
        """Each place is a folder of images, or a text file that lists them."""
        entries = []
        for place in places:
            if place.is_dir():
                entries += self.read_images(Tree(place).images)
                continue
            for line in dict.fromkeys(map(spelling, read_lines(place, self.tree.encoding))):
                written = Path(os.path.normpath(place.parent / line))
                exists = os.path.isfile(written)  # noqa: PTH113
                found = [written] if exists else self.tree.find_images(line, place.name)
                fault = image_fault(found, line, f"a line of {place}")
                entries.append(Entry(line, written, fault=fault) if fault else self._read(found[0]))
        return entries

    def read_images(self, images: list[Path]) -> list[Entry]:
        entries = [self._read(image) for image in images]
        used = {Path(entry.source) for entry in entries if entry.source}
        folders = {path.parent for path in used} - {image.parent for image in images}
        strays = [
            path
            for path in self.tree.files(".txt")
            if path.parent in folders and path not in used and not NAME_FILES.fullmatch(path.name)
        ]
        if strays:
            self.notes.append(f"{len(strays)} label file(s) have no image: {some_of(strays)}")
        return entries

    def _read(self, image: Path) -> Entry:
        entry = Entry(self.tree.name(image), image, units="fractions")
        *folders, name = image.with_suffix(".txt").parts
        candidates = [
            Path(*folders[:at], labels, *folders[at + 1 :], name)
            for at in reversed(range(len(folders)))
            if IMAGE_FOLDER.search(folders[at])
            for labels in ("labels", "Labels", "annotations", folders[at].replace("image", "label"))
        ]
        candidates += [image.with_name(name), image.parent / "labels" / name]
        spelled = (path.with_suffix(suffix) for path in candidates for suffix in (".txt", ".TXT"))
        path = next(filter(os.path.isfile, spelled), None)
        if path is None:
            return entry
        try:
            lines = enumerate(read_text(path, self.tree.encoding).splitlines(), start=1)
        except UserError as error:
            return replace(entry, source=str(path), fault=str(error))
        rows = [(at, line.partition("#")[0].split()) for at, line in lines]
        boxes = [self._read_box(cells, f"{path}, line {at}") for at, cells in rows if cells]
        return replace(entry, source=str(path), boxes=boxes)

    def _read_box(self, cells: list[str], where: str) -> Box:
        try:
            index, *values = map(float, cells[:5] if self.keypoints else cells)
            corners = around(values) if len(values) >= 6 else centred(*values)
        except (TypeError, ValueError):
            needs = "a class number, and then x, y, width and height, or a polygon's points"
            return Box(where, fault=f"it needs {needs}, with spaces between")
        if not index.is_integer() or index < 0 or (self.names and index not in self.names):
            known = f"has no name; the numbers are {some_of(sorted(self.names), 8)}"
            return Box(where, fault=f"the class {cells[0]} {known if self.names else 'is not one'}")
        if not self.names:
            self.class_ids[str(int(index))] = int(index)
        return Box(where, self.names.get(int(index), str(int(index))), corners)
