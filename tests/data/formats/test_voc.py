import shutil

import numpy as np
import pytest
from PIL import Image

from podium.data.formats.voc import has_split, read_voc
from podium.utils.errors import UserError


def bndbox(*corners):
    tags = ("xmin", "ymin", "xmax", "ymax")
    inner = "".join(f"<{tag}>{value}</{tag}>" for tag, value in zip(tags, corners, strict=False))
    return f"<bndbox>{inner}</bndbox>"


def thing(name="cat", corners=(11, 6, 30, 15), extra=""):
    return f"<object>{extra}<name>{name}</name>{bndbox(*corners)}</object>"


def add(year, image_id, *objects, suffix=".jpg"):
    """A 40x20 image, whose annotation gives the wrong size."""
    Image.new("RGB", (40, 20)).save(year / "JPEGImages" / f"{image_id}{suffix}", "JPEG")
    size = "<size><width>500</width><height>0</height></size>"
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
    voc = read_voc(year, "train")
    assert (voc.ids, len(voc), voc.class_names) == (["002", "001"], 2, ["cat", "dog"])
    assert voc.paths == [year / "JPEGImages/002.jpg", year / "JPEGImages/001.jpg"]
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
    assert read_voc(year, "train").objects[0].boxes[0] * [40, 20, 40, 20] == pytest.approx(pixels)


def test_parts_are_ignored(year):
    add(year, "002", thing("person", extra=f"<part><name>head</name>{bndbox(1, 1, 4, 4)}</part>"))
    objects = read_voc(year, "train").objects[0]
    assert objects.names.tolist() == ["person"]
    assert objects.boxes.tolist() == [[0.25, 0.25, 0.75, 0.75]]


def test_the_root_may_lie_above_one_year_but_not_two(year, tmp_path):
    (tmp_path / "__MACOSX/VOC2007/Annotations").mkdir(parents=True)
    assert read_voc(tmp_path, "train").ids == read_voc(year.parent, "train").ids == ["002", "001"]
    shutil.copytree(year, year.with_name("VOC2012"))
    with pytest.raises(UserError, match=r"VOC2007.*VOC2012"):
        read_voc(tmp_path, "train")


@pytest.mark.parametrize(
    ("folder", "cause"), [("JPEGImages", "VOC layout"), ("no", "not a folder")]
)
def test_a_wrong_root_is_refused(year, folder, cause):
    with pytest.raises(UserError, match=cause):
        read_voc(year / folder, "train")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_class_list_gives_all_its_images_once(year, encoding):
    write_list(year, "cat_train", "001  1\r\n002 -1\r\n\r\n003\t0 \r\n001  1", encoding)
    assert read_voc(year, "cat_train").ids == ["001", "002", "003"]


def test_unusual_ids_and_extensions(year):
    add(year, "photo 1", suffix=".JPEG")
    add(year, "v1.2", suffix=".jfif")
    add(year, "cafe\u0301", suffix=".png")
    write_list(year, "odd", "photo 1\nv1.2\ncaf\u00e9 -1\n")
    assert [path.suffix for path in read_voc(year, "odd").paths] == [".JPEG", ".jfif", ".png"]


def test_an_unknown_or_empty_split_is_refused(year):
    assert has_split(year.parent, "train") and not has_split(year, "val")
    with pytest.raises(UserError, match=r"val\.txt.*train"):
        read_voc(year, "val")
    write_list(year, "val", "\n")
    with pytest.raises(UserError, match="no images"):
        read_voc(year, "val")


def test_without_lists_train_is_every_annotated_image(year):
    shutil.rmtree(year / "ImageSets")
    (year / "Annotations/._001.xml").write_bytes(b"\0")
    shutil.copy(year / "JPEGImages/001.jpg", year / "JPEGImages/unlabelled.jpg")
    assert read_voc(year, "train").ids == ["001", "002", "003"]
    assert has_split(year, "train") and not has_split(year, "val")


@pytest.mark.parametrize("name", ["JPEGImages/001.jpg", "Annotations/001.xml"])
def test_a_missing_file_is_named(year, name):
    (year / name).unlink()
    with pytest.raises(UserError, match=name.split("/")[0] + ".*001"):
        read_voc(year, "train")


def test_a_label_file_beside_its_image_is_ignored(year):
    shutil.copy(year / "Annotations/001.xml", year / "JPEGImages")
    assert read_voc(year, "train").paths[1].name == "001.jpg"


def test_two_images_for_one_id_are_named(year):
    add(year, "001", suffix=".png")
    with pytest.raises(UserError, match=r"001\.jpg, 001\.png"):
        read_voc(year, "train")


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
    with pytest.raises(UserError, match=rf"001\.xml.*{cause}"):
        read_voc(year, "train")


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
        read_voc(year, "train")


def test_unreadable_images_are_set_aside_with_their_reasons(year):
    write_list(year, "all", "001\n002\n003\n")
    (year / "JPEGImages/001.jpg").write_bytes(b"")
    (year / "JPEGImages/002.jpg").write_text("not an image")
    voc = read_voc(year, "all")
    assert (voc.ids, voc.class_names, len(voc.skipped)) == (["003"], ["person"], 2)
    with pytest.raises(UserError, match="no image"):
        read_voc(year, "train")
