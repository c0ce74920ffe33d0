"""Reads PASCAL VOC: an XML file an image, in VOC's own folders or lying any other way."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from xml.etree import ElementTree

from ...utils.errors import UserError, require, some_of
from .layouts import Layout, Tree, by_role, image_fault, read_lines, spelling
from .names import NameIndex, has_image_suffix
from .objects import Box, Entry, around, centred, number
from .roles import role_in
from .tables import read_text

CORNERS = ("xmin", "ymin", "xmax", "ymax")
SECOND_COLUMN = re.compile(r"\s+(1|0|-1)$")  # of a class's list: present, difficult, absent


def is_voc(path: Path) -> bool:
    """By its first tag, so that a damaged annotation is still taken for one, and named."""
    with path.open("rb") as file:
        return bool(re.search(rb"<annotation[\s>/]", file.read(2048).replace(b"\0", b"")))


def standard_sets(tree: Tree) -> list[Path]:
    """The folders that hold both Annotations/ and JPEGImages/, such as VOCdevkit/VOC2012."""
    folders = {above for path in {xml.parent for xml in tree.files(".xml")} for above in _up(path)}
    sets = {folder.parent for folder in folders if folder.name == "Annotations"}
    found = [s for s in sorted(sets) if s.is_relative_to(tree.root) and (s / "JPEGImages").is_dir()]
    return found[:1] if tree.root in found else found


def _up(folder: Path) -> list[Path]:
    return [folder, *folder.parents]


def find_voc(tree: Tree, images: Tree, own_splits: bool = True) -> Layout:
    """The splits are the lists in ImageSets/Main, or else other lists, or else folders."""
    sets = standard_sets(tree)
    roles = {role_in(tree.name(folder)) for folder in sets} - {None}
    require(
        len(sets) < 2 or len(roles) == len(sets),
        f"{tree.root} holds several VOC sets; name one of {some_of(sets)}",
    )
    if len(sets) == 1:
        pictures = Tree(sets[0] / "JPEGImages") if images is tree else images
        tree = tree if sets[0] == tree.root else replace(tree, root=sets[0])
        files = _Files(replace(tree, root=sets[0] / "Annotations"), pictures, standard=True)
    else:
        files = _Files(tree, images, standard=False)
    main = [path for path in tree.files(".txt") if path.parent.match("ImageSets/Main")]
    lists = {path.stem: path for path in main if len(sets) < 2}
    if own_splits and not lists and len(sets) < 2:
        lists = tree.split_lists()
    if lists:
        names = sorted(lists, key=lambda name: ("_" in name, name))  # class lists last
        listed = {name: partial(files.read_list, lists[name]) for name in names}
        return Layout(dict(listed), files.images.images, val_is_test=True)
    paths = [files.xml[name] for name in sorted(files.xml)]
    groups = by_role(paths, files.tree.root) if own_splits else {"train": paths}
    return Layout(
        {name: partial(files.read_all, group) for name, group in groups.items()},
        files.images.images,
    )


@dataclass(frozen=True)
class _Files:
    """Pairs annotations with images."""

    tree: Tree
    images: Tree
    standard: bool  # Annotations/ID.xml goes with JPEGImages/ID.*, and with nothing else.

    @cached_property
    def _by_stem(self) -> dict[str, list[Path]]:
        found = defaultdict(list)
        for path in self.images.images:
            found[self.images.name(path.with_suffix(""))].append(path)
        return dict(found)

    @cached_property
    def xml(self) -> dict[str, Path]:
        """The annotations by id. Any XML file that is named like an image counts as one."""
        stems = {path.stem for path in self.images.images}
        return {
            self.tree.name(path.with_suffix("")): path
            for path in self.tree.files(".xml")
            if self.standard or path.stem in stems or is_voc(path)
        }

    def read_all(self, paths: list[Path]) -> list[Entry]:
        return [self.read(path) for path in paths]

    def read_list(self, path: Path) -> list[Entry]:
        ids = list(self.xml)
        index, entries = NameIndex(ids), {}
        for line in map(spelling, read_lines(path, self.tree.encoding)):
            # A line such as "photo 1" may be a whole id.
            name = line if line in self.xml else SECOND_COLUMN.sub("", line)
            found = index.find(line) or index.find(name)
            if not found and (has_image_suffix(name) or name.endswith(".xml")):  # a file's path
                found = index.find(Path(name).stem)
            if len(found) == 1:
                entries[ids[found[0]]] = self.read(self.xml[ids[found[0]]])
            else:
                count = "several annotations" if found else "no annotation"
                fault = f"{path} lists {name}, which has {count} in {self.tree.root}"
                entries[name] = Entry(name, self.images.root / name, fault=fault)
        return list(entries.values())

    def read(self, path: Path) -> Entry:
        name = self.tree.name(path.with_suffix(""))
        try:
            annotation = _parse(path, self.tree.encoding)
        except (ElementTree.ParseError, OSError, ValueError, LookupError, UserError) as error:
            return Entry(name, path, str(path), fault=f"{path} cannot be read as XML: {error}")
        if annotation.tag != "annotation":
            return Entry(name, path, str(path), fault=f"{path} is not a VOC <annotation>")
        found = self._find_images(path, name, annotation.findtext("filename", ""))
        height, width = (number(annotation.findtext(f"size/{s}")) for s in ("height", "width"))
        objects = enumerate(annotation.findall("object"), start=1)
        return Entry(
            name,
            found[0] if found else path,
            str(path),
            [_read_box(element, f"{path}, object {at}") for at, element in objects],
            stated=(round(height), round(width)),
            first_pixel=1,
            fault=image_fault(found, f"{name} in {self.images.root}", path),
        )

    @cached_property
    def _beside_images(self) -> set[Path]:
        """The folders that hold annotations together with their images."""
        return {path.parent for name, path in self.xml.items() if name in self._by_stem}

    def _find_images(self, path: Path, name: str, filename: str) -> list[Path]:
        if self.standard or name in self._by_stem:
            return self._by_stem.get(name, [])
        # <filename> comes second, since it goes stale when files are renamed.
        find = partial(self.images.find_images, near=name)
        found = find(path.stem) or find(spelling(filename).rpartition("/")[2])
        if path.parent in self._beside_images:  # A namesake in another folder is another image.
            return [image for image in found if image.parent == path.parent]
        return found


def _parse(path: Path, encoding: str | None) -> ElementTree.Element:
    try:
        return ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, ValueError):  # Expat guesses no encoding, and lacks GBK's kind.
        return ElementTree.fromstring(read_text(path, encoding))


def _read_box(element: ElementTree.Element, where: str) -> Box:
    """The object's own box, not that of a <part>."""
    name = element.findtext("name", "").strip()
    if not name:
        return Box(where, fault="it has no <name>")
    degrees = number(element.findtext("attributes/attribute[name='rotation']/value"))  # CVAT's
    shapes = {child.tag for child in element}
    try:
        if "bndbox" not in shapes and "robndbox" in shapes:  # roLabelImg's, in radians
            tags = "cx", "cy", "w", "h", "angle"
            *box, angle = (float(element.findtext(f"robndbox/{tag}", "")) for tag in tags)
            corners, degrees = centred(*box), math.degrees(angle)
        elif "bndbox" not in shapes and "polygon" in shapes:
            points = [e.text for e in element.iterfind("polygon//*") if e.tag[0] in "xy"]
            corners = around(points)
        else:
            corners = [float(element.findtext(f"bndbox/{tag}", "")) for tag in CORNERS]
            for tag in ("rotation", "angle", "bndbox/rotation", "bndbox/angle"):
                degrees = degrees or number(element.findtext(tag))
    except ValueError:
        return Box(where, fault=f"<bndbox> needs the numbers {', '.join(CORNERS)}")
    difficult = element.findtext("difficult", "").strip().lower() in ("1", "true")
    return Box(where, name, corners, difficult, degrees)
