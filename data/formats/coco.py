"""Reads COCO JSON: one file, or one for each split."""

import json
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

from ...utils.errors import UserError, require
from .layouts import Layout, Tree, image_fault, spelling
from .names import composed
from .objects import Box, Entry, around, number
from .tables import read_text


def coco_files(tree: Tree) -> list[Path]:
    """The JSON files with images and shapes. COCO's own folder also has keypoints and captions."""
    paths = tree.files(".json")
    instances = [path for path in paths if path.name.startswith("instances")]
    others = ("person_keypoints", "captions", "stuff", "panoptic") if instances else ()
    return [path for path in paths if not path.name.startswith(others) and is_coco(path)]


def is_coco(path: Path) -> bool:
    """By its keys, so that a damaged file is still taken for one, and named."""
    raw = path.read_bytes().replace(b"\0", b"")
    return b'"file_name"' in raw and (b'"bbox"' in raw or b'"segmentation"' in raw)


def load_coco(path: Path, encoding: str | None = None) -> dict[str, Any]:
    """The file's content, with the keys that are needed checked."""
    try:
        content = _parse(path, encoding)
    except ValueError as error:
        raise UserError(f"{path} cannot be read as JSON: {error}") from error
    require(isinstance(content, dict) and "images" in content, f"{path} is not COCO: no 'images'")
    needed = {
        "images": ("id", "file_name"),
        "categories": ("id", "name"),
        "annotations": ("image_id",),
    }
    for section, keys in needed.items():
        content[section] = items = content.get(section) or []
        require(
            isinstance(items, list)
            and all(isinstance(item, dict) and item.keys() >= set(keys) for item in items),
            f"{path} is not COCO: each of its '{section}' needs {' and '.join(keys)}",
        )
        ids = [str(item["id"]) for item in items if "id" in keys]
        require(len(set(ids)) == len(ids), f"{path} gives two of its '{section}' the same id")
    return content


def _parse(path: Path, encoding: str | None) -> Any:
    try:
        return json.loads(path.read_bytes())
    except UnicodeDecodeError:
        return json.loads(read_text(path, encoding))


def category_ids(content: dict[str, Any]) -> dict[str, Any]:
    """Each class's id. Roboflow repeats a name as an unused supercategory, so used ids win."""
    used = {str(item.get("category_id")) for item in content["annotations"]}
    categories = sorted(content["categories"], key=lambda category: str(category["id"]) in used)
    return {_name(category): category["id"] for category in categories}


def _name(category: dict[str, Any]) -> str:
    return "" if category["name"] is None else composed(str(category["name"]).strip())


def find_coco(paths: list[Path], tree: Tree, images: Tree) -> Layout:
    """Each file is a split, named by its stem, or by its folder where the stems repeat."""
    names = [tree.name(path.with_suffix("")) for path in paths]
    folders = [tree.name(path.parent) for path in paths]
    if len(set(folders)) == 1:
        names = [path.stem for path in paths]
    elif len({path.name for path in paths}) == 1:
        names = folders
    layout = Layout({}, images.images)
    for name, path in zip(names, paths, strict=True):
        layout.splits[name] = partial(_read, path, tree.encoding, images, layout.class_ids)
    return layout


def _read(path: Path, encoding: str | None, images: Tree, class_ids: dict[str, int]) -> list[Entry]:
    content = load_coco(path, encoding)
    for name, value in category_ids(content).items():
        class_ids.setdefault(name, value)  # The training split is read first.
    # Ids are compared as text, since converters mix 7 and "7".
    names = {str(item["id"]): _name(item) for item in content["categories"]}
    boxes = defaultdict(list)
    for at, item in enumerate(content["annotations"], start=1):
        where = f"{path}, annotation {item.get('id', at)}"
        boxes[str(item["image_id"])].append(_read_box(item, names, where))
    entries = []
    for image in content["images"]:
        name, source = spelling(str(image["file_name"])), f"{path}, image {image['id']}"
        found = images.find_images(name, images.name(path))
        entries.append(
            Entry(
                images.name(found[0]) if found else name,
                found[0] if found else images.root / name,
                source,
                boxes.pop(str(image["id"]), []),
                stated=(round(number(image.get("height"))), round(number(image.get("width")))),
                crowds=True,
                fault=image_fault(found, f"{name} in {images.root} (see --image-dir)", source),
            )
        )
    for image_id in boxes:
        fault = f"{path} has annotations for the image {image_id}, which its 'images' lack"
        entries.append(Entry(image_id, path / image_id, str(path), fault=fault))
    return entries


def _read_box(item: dict[str, Any], names: dict[str, str], where: str) -> Box:
    name = names.get(str(item.get("category_id")))
    if not name:
        return Box(
            where, fault=f"the category {item.get('category_id')} has no name in 'categories'"
        )
    try:
        if any(item.get("bbox") or ()) or not item.get("segmentation"):
            x, y, width, height = map(float, item["bbox"])
            corners = [x, y, x + width, y + height]
        else:
            corners = around([value for polygon in item["segmentation"] for value in polygon])
    except (KeyError, TypeError, ValueError):
        return Box(where, fault="it needs a bbox of x, y, width and height, or a polygon")
    attributes = item.get("attributes")  # CVAT's
    degrees = number(attributes.get("rotation")) if isinstance(attributes, dict) else 0
    crowd = bool(number(item.get("iscrowd")) or number(item.get("ignore")))
    return Box(where, name, corners, crowd, degrees or number(item.get("rotation")))
