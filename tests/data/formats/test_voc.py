import re
import shutil
from dataclasses import fields

import numpy as np
import pytest
from PIL import Image

from podium.data.formats.annotations import AnnotationOptions, read_annotations
from podium.utils.errors import UserError


def read(root, split="train", **options):
    return read_annotations(AnnotationOptions(data=root, train_list=split, **options))


def splits(found):
    origins = found.files.origins.tolist()
    rows = list(zip(origins, found.files.ids, strict=True))
    return {origin: [name for at, name in rows if at == origin] for origin in origins}


def bndbox(*corners):
    tags = ("xmin", "ymin", "xmax", "ymax")
    inner = "".join(f"<{tag}>{value}</{tag}>" for tag, value in zip(tags, corners, strict=False))
    return f"<bndbox>{inner}</bndbox>"


def thing(name="cat", corners=(11, 6, 30, 15), extra=""):
    return f"<object>{extra}<name>{name}</name>{bndbox(*corners)}</object>"


def add(year, image_id, *objects, suffix=".jpg", stated=(500, 0)):
    """A 40x20 image. A size with a 0 in it counts as not stated."""
    Image.new("RGB", (40, 20)).save(year / "JPEGImages" / f"{image_id}{suffix}", "JPEG")
    size = f"<size><width>{stated[0]}</width><height>{stated[1]}</height></size>"
    xml = f"<annotation>{size}{''.join(objects)}</annotation>"
    (year / "Annotations" / f"{image_id}.xml").write_text(xml)


def write_list(year, split, text, encoding="utf-8"):
    (year / "ImageSets/Main" / f"{split}.txt").write_bytes(text.encode(encoding))


@pytest.fixture
def year(tmp_path):
    year = tmp_path / "VOCdevkit/VOC2007"
    for folder in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (year / folder).mkdir(parents=True)
    add(year, "001", thing(), thing("dog", extra="<difficult>1</difficult>"))
    add(year, "002")
    add(year, "003", thing("person", extra="<difficult>0</difficult>"))
    write_list(year, "train", "002\n001\n")
    return year


def test_reads_the_listed_images_with_every_class(year):
    voc = read(year, "train")
    assert (voc.files.ids, voc.classes) == (["002", "001"], ("cat", "dog"))
    assert voc.files.paths == [year / "JPEGImages/002.jpg", year / "JPEGImages/001.jpg"]
    empty, pets = voc.objects
    assert empty.boxes.shape == empty.named("cat").boxes.shape == (0, 4)
    assert pets.boxes.dtype == np.float32
    assert (pets.names.tolist(), pets.difficult.tolist()) == (["cat", "dog"], [False, True])
    assert pets.named("dog", "sofa").difficult.tolist() == [True]


@pytest.mark.parametrize(
    ("corners", "pixels"),
    [
        ((1, 1, 40, 20), (0, 0, 40, 20)),
        ((11, 6, 11, 6), (10, 5, 11, 6)),
        ((" 11.5 ", 6.25, 30.5, 15.0), (10.5, 5.25, 30.5, 15)),
        ((0, -4, 55, 21), (0, 0, 40, 20)),
    ],
)
def test_corners_become_clipped_fractions_of_the_real_image(year, corners, pixels):
    add(year, "002", thing(corners=corners))
    assert read(year, "train").objects[0].boxes[0] * [40, 20, 40, 20] == pytest.approx(pixels)


def test_parts_are_ignored(year):
    add(year, "002", thing("person", extra=f"<part><name>head</name>{bndbox(1, 1, 4, 4)}</part>"))
    objects = read(year, "train").objects[0]
    assert objects.names.tolist() == ["person"]
    assert objects.boxes.tolist() == [[0.25, 0.25, 0.75, 0.75]]


def test_the_root_may_lie_above_one_year_but_not_two(year, tmp_path):
    (tmp_path / "__MACOSX/VOC2007/Annotations").mkdir(parents=True)
    assert (
        read(tmp_path, "train").files.ids == read(year.parent, "train").files.ids == ["002", "001"]
    )
    shutil.copytree(year, year.with_name("VOC2012"))
    with pytest.raises(UserError, match=r"VOC2007.*VOC2012"):
        read(tmp_path, "train")


@pytest.mark.parametrize(
    ("folder", "cause"), [("JPEGImages", "holds no VOC"), ("no", "not a folder")]
)
def test_a_wrong_root_is_refused(year, folder, cause):
    with pytest.raises(UserError, match=cause):
        read(year / folder, "train")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_class_list_gives_all_its_images_once(year, encoding):
    write_list(year, "cat_train", "001  1\r\n002 -1\r\n\r\n003\t0 \r\n001  1", encoding)
    assert read(year, "cat_train").files.ids == ["001", "002", "003"]


def test_unusual_ids_and_extensions(year):
    add(year, "photo 1", thing(), suffix=".JPEG")
    add(year, "v1.2", suffix=".jfif")
    add(year, "cafe\u0301", suffix=".png")
    write_list(year, "odd", "photo 1\nv1.2\ncaf\u00e9 -1\n")
    assert [path.suffix for path in read(year, "odd").files.paths] == [".JPEG", ".jfif", ".png"]


def test_an_unknown_or_empty_split_is_refused(year):
    with pytest.raises(UserError, match=r"no split 'val'.*train.*--train-list"):
        read(year, "val")
    write_list(year, "val", "\n")
    with pytest.raises(UserError, match="no images"):
        read(year, "val")


def test_without_lists_train_is_every_annotated_image(year):
    shutil.rmtree(year / "ImageSets")
    (year / "Annotations/._001.xml").write_bytes(b"\0")
    shutil.copy(year / "JPEGImages/001.jpg", year / "JPEGImages/unlabelled.jpg")
    assert read(year, "train").files.ids == ["001", "002", "003"]
    (note,) = read(year).notes
    assert note.startswith("1 image(s) have no annotation") and "unlabelled.jpg" in note


@pytest.mark.parametrize("name", ["JPEGImages/001.jpg", "Annotations/001.xml"])
def test_a_missing_file_is_named(year, name):
    (year / name).unlink()
    add(year, "002", thing())
    (problem,) = read(year).unreadable
    assert "001" in problem and name.split("/")[0] in problem


def test_a_label_file_beside_its_image_is_ignored(year):
    shutil.copy(year / "Annotations/001.xml", year / "JPEGImages")
    assert read(year, "train").files.paths[1].name == "001.jpg"


def test_two_images_for_one_id_are_named(year):
    add(year, "001", suffix=".png")
    add(year, "002", thing())
    assert re.search(r"001\.jpg, .*001\.png", read(year).unreadable[0])


@pytest.mark.parametrize(
    ("xml", "cause"),
    [
        ("", "XML"),
        ("<annotation><object>", "XML"),
        ("<?xml version='1.0' encoding='nonsense'?><annotation/>", "XML"),
        ("<html/>", "not a VOC"),
    ],
)
def test_a_broken_annotation_is_named(year, xml, cause):
    (year / "Annotations/001.xml").write_text(xml)
    add(year, "002", thing())
    assert re.search(rf"001\.xml.*{cause}", read(year).unreadable[0])


@pytest.mark.parametrize(
    ("broken", "cause"),
    [
        (thing(name=" "), "<name>"),
        (thing(corners=(1, 1, 9)), "numbers"),
        (thing(corners=(1, 1, "wide", 9)), "numbers"),
        (thing(corners=(1, 1, "nan", 9)), "empty"),
        (thing(corners=(30, 1, 10, 9)), "empty"),
        (thing(corners=(50, 1, 60, 9)), "outside the 40x20"),
    ],
)
def test_a_broken_object_is_named(year, broken, cause):
    add(year, "001", thing(), broken)
    with pytest.raises(UserError, match=rf"001\.xml, object 2.*{cause}"):
        read(year, "train")
    found = read(year, skip_bad=True)
    assert found.objects[1].names.tolist() == ["cat"]
    assert "1 box(es) are bad" in found.notes[0] and "001.xml, object 2" in found.notes[0]


def test_unreadable_images_are_set_aside_with_their_reasons(year):
    write_list(year, "all", "001\n002\n003\n")
    (year / "JPEGImages/001.jpg").write_bytes(b"")
    (year / "JPEGImages/002.jpg").write_text("not an image")
    voc = read(year, "all")
    assert (voc.files.ids, voc.classes, len(voc.unreadable)) == (["003"], ("person",), 2)
    with pytest.raises(UserError, match="no image"):
        read(year, "train")


def pixels_of(found, row=0):
    return found.objects[row].boxes[0] * [40, 20, 40, 20]


def test_a_stated_size_that_differs_stops_and_has_two_ways_out(year):
    add(year, "002", thing(corners=(11, 5, 30, 16)), stated=(80, 40))
    with pytest.raises(UserError, match=r"002\.xml.*80x40.*40x20.*units stated.*units pixels"):
        read(year)
    assert pixels_of(read(year, box_units="stated")) == pytest.approx([5, 2, 15, 8])
    assert pixels_of(read(year, box_units="stated"), 1) == pytest.approx([10, 5, 30, 15])
    assert pixels_of(read(year, box_units="pixels")) == pytest.approx([10, 4, 30, 16])


def test_corners_in_0_1_stop_and_can_be_read_as_fractions(year):
    add(year, "001", thing(corners=(0.25, 0.5, 0.75, 1)))
    with pytest.raises(UserError, match=r"001\.xml.*0-1.*--box-units fractions"):
        read(year, skip_bad=True)
    assert pixels_of(read(year, box_units="fractions"), 1) == pytest.approx([10, 10, 30, 20])
    add(year, "001", thing(corners=(1, 1, 1, 1)))
    assert pixels_of(read(year), 1) == pytest.approx([0, 0, 1, 1])


CVAT = "<attributes><attribute><name>rotation</name><value>{}</value></attribute></attributes>"
ROLABELIMG = (
    "<robndbox><cx>20.5</cx><cy>10.5</cy><w>15</w><h>3</h><angle>1.5707963</angle></robndbox>"
)


@pytest.mark.parametrize(
    "rotated",
    [
        thing(corners=(13, 9, 28, 12), extra=CVAT.format(90.0)),
        f"<object><name>cat</name>{ROLABELIMG}</object>",
    ],
)
def test_a_rotated_box_stops_and_can_be_enclosed(year, rotated):
    add(year, "001", thing(extra=CVAT.format(0.0)))
    add(year, "002", rotated)
    with pytest.raises(UserError, match=r"002\.xml, object 1 is rotated by 90.*--rotated enclose"):
        read(year)
    assert pixels_of(read(year, rotated="enclose")) == pytest.approx([18, 2, 22, 18], abs=1e-4)
    assert pixels_of(read(year, rotated="ignore")) == pytest.approx([12, 8, 28, 12])


def test_a_polygon_becomes_its_box(year):
    points = "<x1>11</x1><y1>15</y1><x2>30</x2><y2>9</y2><x3>20</x3><y3>6</y3>"
    add(year, "002", f"<object><name>cat</name><polygon>{points}</polygon></object>")
    assert pixels_of(read(year)) == pytest.approx([10, 5, 30, 15])


def test_names_that_differ_only_by_case_stop(year):
    add(year, "002", thing("Cat"), thing("cat"))
    with pytest.raises(UserError, match=r"cat and Cat.*--name-case merge"):
        read(year)
    assert read(year, name_case="keep").classes == ("Cat", "cat", "dog")
    merged = read(year, name_case="merge", classes=("Cat",))
    assert merged.classes == ("cat",) and merged.objects[0].names.tolist() == ["cat", "cat"]


def test_list_ids_may_be_file_names_or_paths(year):
    write_list(year, "train", "002.jpg 1\nC:\\old\\JPEGImages\\001.JPG\n003.xml\n")
    assert read(year).files.ids == ["002", "001", "003"]


def test_a_lone_list_is_the_training_split_whatever_its_name(year):
    (year / "ImageSets/Main/train.txt").rename(year / "ImageSets/Main/default.txt")
    assert splits(read(year)) == {"train": ["002", "001"]}


def test_val_is_the_test_split_unless_a_labelled_test_list_is_there(year):
    add(year, "004", thing())
    write_list(year, "val", "003")
    write_list(year, "trainval", "001\n002\n003")
    released = {"train": ["002", "001"], "test": ["003"]}
    assert splits(read(year)) == released
    write_list(year, "test", "not_annotated")
    assert splits(read(year)) == released and "'test' is not labelled" in read(year).notes[0]
    write_list(year, "test", "004")
    assert splits(read(year)) == {"train": ["002", "001"], "val": ["003"], "test": ["004"]}
    assert splits(read(year, own_splits=False)) == splits(read(year, test_list="val")) == released
    assert splits(read(year, "trainval")) == {"train": ["001", "002", "003"], "test": ["004"]}
    write_list(year, "test", "004\n001")
    with pytest.raises(UserError, match="both lists have 001"):
        read(year)


def test_the_neutral_options_read_what_would_now_stop(year):
    add(year, "002", thing("Cat", extra=CVAT.format(30)), stated=(80, 40))
    neutral = {spec.name: spec.metadata["neutral"] for spec in fields(AnnotationOptions)}
    found = read_annotations(AnnotationOptions(**neutral | {"data": year}))
    assert pixels_of(found) == pytest.approx([10, 5, 30, 15])
    assert (found.classes, found.files.targets.tolist()) == (("Cat", "cat", "dog"), [0, 0])
