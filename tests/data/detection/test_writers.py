import shutil

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from podium.data.detection.output import DetectOptions
from podium.data.detection.writers import Findings, label_files, write_coco, write_table, write_yolo
from podium.data.formats.annotations import AnnotationOptions, is_detection_data, read_annotations
from podium.utils.errors import UserError
from podium.utils.evaluation.average_precision import Detections
from tests.helpers import read_csv, read_json

IDS = ["=1+1.jpg", "empty.jpg", "night/b.jpg"]
BOXES = np.float32([[0.25, 0.25, 0.75, 0.5], [0, 0, 1, 1], [0.5, 0.5, 1, 0.75]])


def findings(folder, class_ids):
    (folder / "night").mkdir(parents=True)
    for name in IDS:
        Image.new("RGB", (40, 20)).save(folder / name)
    found = Detections(np.array([0, 0, 2]), np.array([0, 1, 0]), np.array([0.9, 0.8, 0.7]), BOXES)
    paths = [folder / name for name in IDS]
    return Findings(found, IDS, paths, np.array([[20, 40]] * 3), ["cat", "dog"], class_ids)


def assert_reads_back(data, class_ids):
    read = read_annotations(AnnotationOptions(data=data))
    assert [each.names.tolist() for each in read.objects] == [["cat", "dog"], [], ["cat"]]
    assert np.concatenate([each.boxes for each in read.objects]) == pytest.approx(BOXES)
    assert read.class_ids == class_ids


def test_the_table_has_pixels_and_keeps_names_as_text(tmp_path):
    write_table(tmp_path, findings(tmp_path, {}))
    first = list(read_csv(tmp_path / "detections.csv")[0].values())
    assert first == ["'=1+1.jpg", "cat", "0.9000", "10.0", "5.0", "30.0", "10.0"]


@pytest.mark.parametrize("class_ids", [{}, {"dog": 18, "cat": 3}])
def test_coco_reads_back_with_the_ids_of_the_training_data(tmp_path, class_ids):
    write_coco(tmp_path, findings(tmp_path, class_ids), None)
    assert not is_detection_data(tmp_path)  # Guesses are trained on only if they are named.
    assert_reads_back(tmp_path / "detections.coco.json", class_ids or {"cat": 1, "dog": 2})


def test_coco_results_load_against_the_file_that_lent_its_ids(tmp_path):
    truth = COCO()
    truth.dataset = {
        "images": [{"id": 0, "file_name": "C:\\old\\b.jpg"}, {"id": 40, "file_name": "empty.jpg"}],
        "categories": [{"id": 7, "name": "cat"}],
        "annotations": [],
    }
    truth.createIndex()
    write_coco(tmp_path, findings(tmp_path, {"cat": 1}), truth.dataset)
    (result,) = truth.loadRes(str(tmp_path / "detections.results.json")).anns.values()
    assert (result["image_id"], result["category_id"], result["bbox"]) == (0, 7, [20, 10, 20, 5])
    whole = read_json(tmp_path / "detections.coco.json")
    assert [image["id"] for image in whole["images"]] == [41, 40, 0]
    assert [category["id"] for category in whole["categories"]] == [7, 8]


@pytest.mark.parametrize(
    ("class_ids", "written"),
    [({"dog": 0, "fox": 1, "cat": 2},) * 2, ({"dog": 18, "cat": 3}, {"cat": 0, "dog": 1})],
)
def test_yolo_labels_read_back(tmp_path, class_ids, written):
    (tmp_path / "detections.yolo/labels").mkdir(parents=True)
    (stale := tmp_path / "detections.yolo/labels/earlier.txt").touch()
    write_yolo(tmp_path, findings(tmp_path / "photos", class_ids))
    assert not stale.exists()
    shutil.move(tmp_path / "photos", tmp_path / "detections.yolo/images")
    assert_reads_back(tmp_path / "detections.yolo", written)


def test_ids_come_from_the_only_coco_file_under_the_data(tmp_path):
    write_coco(tmp_path, findings(tmp_path, {}), None)
    assert DetectOptions(coco=True).id_source(tmp_path) is None
    (tmp_path / "detections.coco.json").rename(tmp_path / "truth.json")
    assert len(DetectOptions(coco=True).id_source(tmp_path)["images"]) == 3
    shutil.copy(tmp_path / "truth.json", tmp_path / "other.json")
    assert DetectOptions(coco=True).id_source(tmp_path) is None
    assert DetectOptions(coco=True, ids_from=tmp_path / "other.json").id_source(tmp_path)


def test_images_that_would_share_a_label_file_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"share the label file a\.txt"):
        label_files([tmp_path / "a.jpg", tmp_path / "a.png"])


@pytest.mark.parametrize(
    "name", ["detections.coco.json", "detections.results.json", "detections.yolo/labels/empty.txt"]
)
def test_own_files_are_replaced_but_not_a_strangers_or_corrected_labels(tmp_path, name):
    written, options = (
        findings(tmp_path / "photos", {}),
        DetectOptions(tmp_path, coco=True, yolo=True),
    )
    write_coco(tmp_path, written, None)
    write_yolo(tmp_path, written)
    options.check_output(written.paths)
    (tmp_path / name).write_text("0 0.5 0.5 0.1 0.1")
    with pytest.raises(UserError, match="would be lost"):
        options.check_output(written.paths)
