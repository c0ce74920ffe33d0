"""Reads the PASCAL VOC layout: JPEGImages/, Annotations/ and the lists in ImageSets/Main/."""

import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from ...utils.errors import UserError, require, some_of
from ..decode import BadImage, probe, starts_like_image
from .tables import read_text

CORNERS = ("xmin", "ymin", "xmax", "ymax")
SECOND_COLUMN = re.compile(r"\s+(1|0|-1)$")  # of a class's list: present, difficult, absent


@dataclass(frozen=True)
class Objects:
    """Everything annotated in one image."""

    boxes: np.ndarray  # [M, 4] float32, as fractions of the image
    names: np.ndarray  # [M] str
    difficult: np.ndarray  # [M] bool

    def named(self, *names: str) -> "Objects":
        rows = np.isin(self.names, names)
        return Objects(self.boxes[rows], self.names[rows], self.difficult[rows])


@dataclass(frozen=True)
class VocSplit:
    """An entry an image, in the order of the split's list."""

    ids: list[str]
    paths: list[Path]
    objects: list[Objects]
    skipped: list[str]  # why each unreadable image was left out

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def class_names(self) -> list[str]:
        return sorted({str(name) for objects in self.objects for name in objects.names})


def has_split(root: Path, split: str) -> bool:
    return split in _split_names(find_year(root))


def read_voc(root: Path, split: str) -> VocSplit:
    """Reads ImageSets/Main/<split>.txt; with no lists at all, "train" is every annotated image."""
    year = find_year(root)
    splits = _split_names(year)
    require(
        split in splits,
        f"{_list_path(year, split)} does not exist; the splits are: {some_of(splits) or 'none'}",
    )
    annotations = _files_by_id(year / "Annotations", "*.[xX][mM][lL]")
    listed = _list_path(year, split)
    ids = _read_ids(listed, set(annotations)) if listed.is_file() else sorted(annotations)
    require(ids, f"the split '{split}' of {year} has no images")
    xml_paths = _one_file_each(ids, annotations, year / "Annotations")
    image_paths = _one_file_each(ids, _images_by_id(year / "JPEGImages"), year / "JPEGImages")

    voc = VocSplit(ids=[], paths=[], objects=[], skipped=[])
    for image_id, image_path, xml_path in zip(ids, image_paths, xml_paths, strict=True):
        try:
            header = probe(image_path)  # the size in the XML is often wrong
        except BadImage as error:
            voc.skipped.append(str(error))
            continue
        voc.ids.append(image_id)
        voc.paths.append(image_path)
        voc.objects.append(read_objects(xml_path, header.height, header.width, header.turned))
    reasons = "".join(f"\n  {reason}" for reason in voc.skipped)
    require(voc.ids, f"no image of the split '{split}' can be read:{reasons}")
    return voc


def read_objects(path: Path, height: int, width: int, turned: bool = False) -> Objects:
    """One annotation's objects, for an image of that upright size, which EXIF may have turned."""
    try:
        annotation = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, OSError, ValueError, LookupError) as error:
        raise UserError(f"{path} cannot be read as XML: {error}") from error
    require(annotation.tag == "annotation", f"{path} is not a VOC <annotation>")

    stated = [annotation.findtext(f"size/{side}", "").strip() for side in ("height", "width")]
    require(
        not (turned and height != width and stated == [str(width), str(height)]),
        f"{path} was drawn on the sideways pixels of an image that its EXIF tag turns upright: "
        "remove that tag, or annotate the upright picture",
    )
    boxes, names, difficult = [], [], []
    for number, element in enumerate(annotation.findall("object"), start=1):
        where = f"{path}, object {number}"
        names.append(element.findtext("name", "").strip())
        require(names[-1], f"{where}: it has no <name>")
        boxes.append(_read_box(element, height, width, where))
        difficult.append(element.findtext("difficult", "").strip().lower() in ("1", "true"))
    return Objects(
        np.array(boxes, np.float32).reshape(-1, 4), np.array(names, str), np.array(difficult, bool)
    )


def _read_box(element: ElementTree.Element, height: int, width: int, where: str) -> np.ndarray:
    try:  # the object's own <bndbox>, not one of a <part>
        corners = np.array([float(element.findtext(f"bndbox/{tag}", "")) for tag in CORNERS])
    except ValueError as error:
        raise UserError(f"{where}: <bndbox> needs the numbers {', '.join(CORNERS)}") from error
    # VOC counts pixels from 1, and a box includes its last pixel.
    box = ((corners - [1, 1, 0, 0]) / [width, height, width, height]).clip(0, 1)
    require(
        (box[2:] > box[:2]).all(),
        f"{where}: the box {corners.tolist()} is empty, or outside the {width}x{height} image",
    )
    return box


def find_year(root: Path) -> Path:
    """The one folder at or below `root` that holds Annotations/, such as VOCdevkit/VOC2012."""
    require(root.is_dir(), f"{root} is not a folder")
    years = _years(root, depth=4)
    require(years, f"{root} is not in the VOC layout: there is no Annotations folder under it")
    require(len(years) == 1, f"{root} holds several VOC sets; name one of {some_of(years)}")
    return years[0]


def _years(folder: Path, depth: int) -> list[Path]:
    if (folder / "Annotations").is_dir():
        return [folder]
    children = [child for child in sorted(folder.glob("*/")) if not _is_junk(child.name)]
    return [year for child in children for year in _years(child, depth - 1)] if depth else []


def _is_junk(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _list_path(year: Path, split: str) -> Path:
    return year / "ImageSets" / "Main" / f"{split}.txt"


def _split_names(year: Path) -> list[str]:
    names = [path.stem for path in year.glob("ImageSets/Main/[!.]*.txt")]
    return sorted(names, key=lambda name: ("_" in name, name)) or ["train"]  # class lists last


def _read_ids(path: Path, annotated: set[str]) -> list[str]:
    text = read_text(path)
    lines = [_spelling(line.strip()) for line in text.splitlines() if line.strip()]
    # A line such as "photo 1" may be a whole id.
    ids = [line if line in annotated else SECOND_COLUMN.sub("", line) for line in lines]
    return list(dict.fromkeys(ids))


def _spelling(image_id: str) -> str:
    return unicodedata.normalize("NFC", image_id).replace("\\", "/")


def _files_by_id(folder: Path, pattern: str) -> dict[str, list[Path]]:
    files = defaultdict(list)
    for path in sorted(folder.rglob(pattern)):
        inner = path.relative_to(folder)
        if not any(map(_is_junk, inner.parts)) and not path.is_dir():
            files[_spelling(str(inner.with_suffix("")))].append(path)
    return dict(files)


def _images_by_id(folder: Path) -> dict[str, list[Path]]:
    files = _files_by_id(folder, "*")
    for image_id, paths in files.items():
        if len(paths) > 1:  # labelling programs leave x.xml or x.txt beside x.jpg
            files[image_id] = list(filter(starts_like_image, paths)) or paths
    return files


def _one_file_each(ids: list[str], files: dict[str, list[Path]], folder: Path) -> list[Path]:
    missing = [image_id for image_id in ids if image_id not in files]
    require(not missing, f"{folder} has no file for {some_of(missing)}")
    twins = [path.name for image_id in ids if len(files[image_id]) > 1 for path in files[image_id]]
    require(not twins, f"{folder} has several files for one id: {some_of(twins)}")
    return [files[image_id][0] for image_id in ids]
