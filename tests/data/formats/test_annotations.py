"""One small set, written in each format and layout, reads as the same boxes and splits."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from podium.data.formats.annotations import AnnotationOptions, is_detection_data, read_annotations
from podium.data.splits import hold_out
from podium.utils.errors import UserError

# The splits repeat their file names. Boxes are edges in pixels of a 40x20 image.
TRUTH = {
    "train": {
        "a": [("dog", 0, 0, 40, 20), ("cat", 10, 5, 30, 15)],
        "b": [],
        "c": [("cat", 1, 2, 4, 8)],
    },
    "val": {"a": [("dog", 20, 10, 40, 20)]},
    "test": {"a": [("cat", 5, 5, 6, 6)], "d": [("dog", 8, 4, 16, 12)]},
}
NAMES, COCO_IDS = ["dog", "cat"], {"dog": 18, "cat": 3}


def put(path, text=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (40, 20)).save(path) if text is None else path.write_text(text, "utf-8")


def each_image(root, pattern):
    for split, images in TRUTH.items():
        for stem, boxes in images.items():
            put(root / pattern.format(split, stem))
            yield split, stem, boxes


def voc(root, images, annotations):
    for split, stem, boxes in each_image(root, images):
        objects = "".join(
            f"<object><name>{name}</name><bndbox><xmin>{x0 + 1}</xmin><ymin>{y0 + 1}</ymin>"
            f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>"
            for name, x0, y0, x1, y1 in boxes
        )
        file = f"<filename>{Path(images.format(split, stem)).name}</filename>"
        put(root / annotations.format(split, stem), f"<annotation>{file}{objects}</annotation>")
    return root


def yolo(root, images="{}/images/{}.jpg", labels="{}/labels/{}.txt", **files):
    for split, stem, boxes in each_image(root, images):
        lines = [
            f"{NAMES.index(n)} {(x0 + x1) / 80} {(y0 + y1) / 40} {(x1 - x0) / 40} {(y1 - y0) / 20}"
            for n, x0, y0, x1, y1 in boxes
        ]
        if lines:  # A background image needs no file.
            put(root / labels.format(split, stem), "\n".join(lines))
    for name, text in files.items():
        put(root / name.replace("_", "."), text)
    return root


def coco(root, images="{}/{}.jpg", files="{}/_annotations.coco.json", name="{1}.jpg"):
    categories = [{"id": k, "name": n} for n, k in COCO_IDS.items()] + [{"id": 0, "name": "cat"}]
    content = {s: {"categories": categories, "images": [], "annotations": []} for s in TRUTH}
    for at, (split, stem, boxes) in enumerate(each_image(root, images)):
        image = {"id": 7 * at, "file_name": name.format(split, stem), "width": 40, "height": 20}
        content[split]["images"].append(image)
        content[split]["annotations"] += [
            {"image_id": 7 * at, "category_id": COCO_IDS[n], "bbox": [x0, y0, x1 - x0, y1 - y0]}
            for n, x0, y0, x1, y1 in boxes
        ]
    for split in TRUTH:
        put(root / files.format(split), json.dumps(content[split]))
    return root


def data_yaml(pattern="{}/images", names="[dog, cat]", **places):
    places = {split: pattern.format(split) for split in TRUTH} | places
    return "".join(f"{key}: {value}\n" for key, value in places.items()) + f"names: {names}\n"


def lists(pattern):
    return {f"{s}_txt": "\n".join(pattern.format(s, stem) for stem in TRUTH[s]) for s in TRUTH}


def voc_with_lists(root):
    for name, text in lists("{}-{}.jpg").items():
        put(root / name.replace("_", "."), text)
    return voc(root, "images/{}-{}.jpg", "xml/{}-{}.xml")


def read(data, **options):
    return read_annotations(AnnotationOptions(data=data, **options))


def as_truth(found):
    splits = {}
    for origin, path, o in zip(found.files.origins, found.files.paths, found.objects, strict=True):
        pixels = (o.boxes.astype(float) * (o.size[::-1] * 2)).round(3).tolist()
        boxes = [(name, *box) for name, box in zip(o.names.tolist(), pixels, strict=True)]
        splits.setdefault(origin, {})[path.stem[-1]] = boxes
    return splits


BY_KIND = "images/{}/{}.jpg", "labels/{}/{}.txt"
LAYOUTS = {
    "voc beside the images": lambda r: voc(r, "{}/{}.jpg", "{}/{}.xml"),
    "voc, split first": lambda r: voc(r, "{}/images/{}.jpg", "{}/annotations/{}.xml"),
    "voc, kind first": lambda r: voc(r, "images/{}/{}.png", "annotations/{}/{}.xml"),
    "voc, a set a split": lambda r: voc(r, "{}/JPEGImages/{}.jpg", "{}/Annotations/{}.xml"),
    "voc, folders in one set": lambda r: voc(r, "JPEGImages/{}/{}.jpg", "Annotations/{}/{}.xml"),
    "voc, by <filename>": lambda r: voc(r, "{}/img_{}.jpg", "{}/note_{}.xml"),
    "voc, loose lists": voc_with_lists,
    "yolo from Roboflow": lambda r: yolo(r, data_yaml=data_yaml("../{}/images")),
    "yolo, by its file": lambda r: yolo(r, pets_yml=data_yaml()) / "pets.yml",
    "yolo, from above": lambda r: yolo(r / "inner", data_yaml=data_yaml()).parent,
    "yolo, stale path": lambda r: yolo(
        r, *BY_KIND, data_yaml=data_yaml("images/{}", "{1: cat, 0: dog}", path="/gone/pets")
    ),
    "yolo, Windows paths": lambda r: yolo(r, data_yaml=data_yaml("D:\\my sets\\pets\\{}")),
    "yolo, stale lists": lambda r: yolo(
        r, *BY_KIND, data_yaml=data_yaml("{}.txt"), **lists("/gone/images/{}/{}.jpg")
    ),
    "yolo, classes.txt": lambda r: yolo(r, "{}/{}.jpg", "{}/{}.txt", classes_txt="dog\ncat\n"),
    "yolo, Darknet": lambda r: yolo(
        r, "obj/{}-{}.jpg", "obj/{}-{}.txt", obj_names="dog\ncat", **lists("data/obj/{}-{}.jpg")
    ),
    "coco from Roboflow": coco,
    "coco 2017": lambda r: coco(r, "{}2017/{}.jpg", "annotations/instances_{}2017.json"),
    "coco, stale paths": lambda r: coco(r, "images/{}/{}.jpg", "{}.json", "C:\\x\\{1}.jpg"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_format_and_layout_reads_as_the_same_boxes(tmp_path, layout):
    data = LAYOUTS[layout](tmp_path)
    found = read(data)
    assert is_detection_data(data)
    assert as_truth(found) == TRUTH
    assert (found.classes, found.unreadable) == (("cat", "dog"), [])
    assert len(set(found.files.ids)) == 6
    ids = {"voc": {}, "yol": {"dog": 0, "cat": 1}, "coc": COCO_IDS}[layout[:3]]
    assert found.class_ids == ids
    assert [note[:29] for note in found.notes] == ["1 image(s) have no label file"] * (
        layout.startswith("yolo")
    )


def test_classification_data_is_not_taken_for_detection_data(tmp_path):
    put(tmp_path / "cat/1.jpg")
    put(tmp_path / "cat/1.txt", "1 cat on 2 mats")
    put(tmp_path / "about.xml", "<about/>")
    put(tmp_path / "config.yaml", "train: true")
    put(tmp_path / "info.json", '{"images": [{"file_name": "1.jpg"}]}')
    assert not is_detection_data(tmp_path) and not is_detection_data(tmp_path / "info.json")
    with pytest.raises(UserError, match="holds no VOC XML, YOLO labels or COCO JSON"):
        read(tmp_path)


def test_of_several_formats_one_is_read_aloud(tmp_path):
    yolo(voc(tmp_path, "{}/images/{}.jpg", "{}/xml/{}.xml"), data_yaml=data_yaml())
    assert "holds yolo, voc; yolo is read" in read(tmp_path).notes[0]
    assert read(tmp_path, data_format="voc").class_ids == {}


@pytest.mark.parametrize(
    ("places", "splits", "note"),
    [
        ({"val": "test/images", "test": ""}, ["train", "test"], "names test images"),
        ({"val": "test/images"}, ["train", "test"], "'val' is part of 'test'"),
        ({"val": "train/images", "test": "null"}, ["train"], "'val' is part of 'train'"),
        ({"test": ""}, ["train", "val"], "2 image(s) have no annotation, or are in no split"),
        ({"test": "/gone/testing/images"}, ["train", "val"], "for 'test', which is not there"),
    ],
)
def test_no_folder_serves_as_two_splits(tmp_path, places, splits, note):
    found = read(yolo(tmp_path, data_yaml=data_yaml(**places)))
    assert as_truth(found) == {split: TRUTH[split] for split in splits}
    assert note in found.notes[0]


def test_test_images_without_labels_are_not_scored_as_background(tmp_path):
    shutil.rmtree(yolo(tmp_path, data_yaml=data_yaml()) / "test/labels")
    assert list(as_truth(read(tmp_path))) == ["train", "val"]


@pytest.mark.parametrize("layout", ["voc beside the images", "voc, split first", "coco 2017"])
def test_a_missing_image_is_not_replaced_by_its_namesake(tmp_path, layout):
    LAYOUTS[layout](tmp_path)
    next(tmp_path.glob("train*/**/a.jpg")).unlink()
    found = read(tmp_path)
    assert "which is missing" in found.unreadable[0]
    assert list(as_truth(found)["train"]) == ["b", "c"]


def test_yolo_polygons_keypoints_and_odd_names(tmp_path):
    yolo(tmp_path, data_yaml=data_yaml(names="[no, 007]"))
    put(tmp_path / "train/labels/b.txt", "\ufeff1.0\t0.25 0.75 0.5 0.25 0.75 0.5\r\n\r\n")
    put(tmp_path / "train/labels/lost.txt", "")
    found = read(tmp_path)
    assert as_truth(found)["train"]["b"] == [("007", 10, 5, 30, 15)]
    assert found.classes == ("007", "no") and "1 label file(s) have no image" in found.notes[0]
    put(tmp_path / "data.yaml", data_yaml(kpt_shape="[1, 2]"))
    put(tmp_path / "train/labels/b.txt", "1 0.5 0.5 0.5 0.5 0.1 0.1")
    assert as_truth(read(tmp_path))["train"]["b"] == [("cat", 10, 5, 30, 15)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("2 0.5 0.5 0.1 0.1", "class 2 has no name"),
        ("cat 0.5 0.5 0.1 0.1", "a class number"),
        ("0 0.5 0.5 0.1 0.1 45", "a class number"),
        ("0 0.5 0.5 0 0.1", "empty"),
        ("0 20 10 8 8", "not in fractions.*--box-units"),
    ],
)
def test_a_bad_yolo_line_is_named(tmp_path, line, cause):
    yolo(tmp_path, data_yaml=data_yaml())
    put(tmp_path / "train/labels/b.txt", f"\n{line}")
    with pytest.raises(UserError, match=rf"--skip-bad:\n.*b\.txt, line 2: .*{cause}"):
        read(tmp_path)
    assert as_truth(read(tmp_path, skip_bad=True)) == TRUTH


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (data_yaml(train="/gone/training"), "/gone/training for 'train', which is not there"),
        (data_yaml(nc=3), "nc: 3, but 2"),
        (data_yaml(names="[dog"), "cannot be read as YAML"),
        (data_yaml(train="[train/images, val/images]", test="."), "both lists have"),
    ],
)
def test_a_bad_yaml_file_is_named(tmp_path, text, cause):
    with pytest.raises(UserError, match=cause):
        read(yolo(tmp_path, data_yaml=text))


def test_files_as_other_systems_save_them(tmp_path):
    yolo(tmp_path, data_yaml=data_yaml(names="[dog, cafe\u0301]").replace("\n", "\r"))
    (tmp_path / "train/labels/c.txt").rename(tmp_path / "train/labels/c.TXT")
    found = read(tmp_path)
    assert as_truth(found)["train"]["c"] == [("caf\u00e9", 1, 2, 4, 8)]
    assert found.class_ids == {"dog": 0, "caf\u00e9": 1}


@pytest.mark.parametrize("suffix", ["xml", "json"])
@pytest.mark.parametrize(
    ("name", "encoding", "typed"), [("café", "cp1252", None), ("猫咪", "gbk", "gbk")]
)
def test_xml_and_json_in_other_encodings(tmp_path, suffix, name, encoding, typed):
    voc(tmp_path, "{}/{}.jpg", "{}/{}.xml") if suffix == "xml" else coco(tmp_path)
    for path in tmp_path.rglob(f"*.{suffix}"):
        path.write_text(re.sub(r"\bcat\b", name, path.read_text()), encoding)
    found = read(tmp_path, encoding=typed)
    assert set(found.classes) == {name, "dog"} and not found.unreadable


def test_a_yaml_file_may_hold_only_names_and_nameless_classes_are_announced(tmp_path):
    assert as_truth(read(yolo(tmp_path, data_yaml="names: [dog, cat]"))) == TRUTH
    found = read(yolo(tmp_path, data_yaml=""))
    assert found.classes == ("0", "1") and "numbers stand in" in found.notes[0]
    assert found.class_ids == {"0": 0, "1": 1}  # or `detect --yolo` would put "10" before "2"


def test_roboflows_paths_do_not_lead_to_a_set_in_the_folder_above(tmp_path):
    put(tmp_path / "train/images/other.jpg")
    put(tmp_path / "train/labels/other.txt", "0 .5 .5 .2 .2")
    assert as_truth(read(yolo(tmp_path / "pets", data_yaml=data_yaml("../{}/images")))) == TRUTH


def test_links_and_roundabout_paths(tmp_path):
    data = yolo(tmp_path / "pets", data_yaml=data_yaml())
    (data / "train/up").symlink_to(data)
    found = read(data / "train/../data.yaml")
    assert as_truth(found) == TRUTH and len(found.notes) == 1


def edit_coco(root, change):
    path = coco(root) / "train/_annotations.coco.json"
    change(content := json.loads(path.read_text()))
    path.write_text(json.dumps(content))
    return path


def test_coco_crowds_polygons_and_ids_as_text(tmp_path):
    polygons = [[10, 5, 20, 5, 20, 9], [25, 15, 30, 12, 28, 11]]
    more = [
        {"image_id": "7", "category_id": "3", "segmentation": polygons, "bbox": []},
        {"image_id": 7, "category_id": 18, "bbox": [0, 0, 8, 8], "iscrowd": 1},
    ]
    found = read(edit_coco(tmp_path, lambda content: content["annotations"].extend(more)))
    boxes = [("cat", 10, 5, 30, 15), ("dog", 0, 0, 8, 8)]
    assert as_truth(found) == {"train": TRUTH["train"] | {"b": boxes}}
    assert found.objects[1].difficult.tolist() == [False, True] and found.objects[1].crowds


@pytest.mark.parametrize(
    ("section", "change", "cause"),
    [
        ("images", {"width": 80}, "states a size of 80x20"),
        ("images", {"id": 7}, "two of its 'images' the same id"),
        ("images", {"file_name": "c.jpg"}, "annotated more than once"),
        ("annotations", {"category_id": 5}, "category 5 has no name"),
        ("categories", {"name": None}, "category 18 has no name"),
        ("annotations", {"bbox": [1, 2, 3]}, "needs a bbox"),
        ("annotations", {"attributes": {"rotation": 30}}, "rotated by 30"),
    ],
)
def test_a_bad_coco_file_is_named(tmp_path, section, change, cause):
    path = edit_coco(tmp_path, lambda content: content[section][0].update(change))
    with pytest.raises(UserError, match=re.escape(cause)):
        read(path)


def test_a_coco_file_finds_its_images_beside_its_folder_or_where_it_is_told(tmp_path):
    file = LAYOUTS["coco 2017"](tmp_path) / "annotations/instances_test2017.json"
    assert as_truth(read(file)) == {"train": TRUTH["test"]}
    moved = shutil.move(tmp_path / "test2017", tmp_path / ".elsewhere")
    assert as_truth(read(file, image_dir=Path(moved))) == {"train": TRUTH["test"]}


def test_each_class_gets_into_validation(tmp_path):
    for at in range(40):
        put(tmp_path / f"{at}.jpg")
        put(tmp_path / f"{at}.txt", "".join(f"{k} .5 .5 .2 .2\n" for k in {0, at // 2 * (at < 8)}))
    files = read(tmp_path).files
    assert files.classes == ("0", "1", "2", "3")
    assert np.bincount(files.targets).tolist() == [34, 2, 2, 2]
    held = hold_out(files.targets, np.arange(40), np.array([3, 1, 1, 1]), seed=0)
    assert set(files.targets[held]) == {0, 1, 2, 3}
