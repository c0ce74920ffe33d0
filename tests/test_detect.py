"""`train-detector` and `detect`, end to end on drawn shapes."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import podium
from podium.data.formats.annotations import AnnotationOptions, read_annotations
from podium.data.formats.base import Source
from podium.models.detection.dense.detector import DenseDetector
from podium.models.export.detector import check_boxes
from podium.models.export.formats import load_exported
from podium.models.export.verify import read_inputs
from podium.utils.box_ops import iou
from podium.utils.errors import UserError
from tests.helpers import cli, read_csv, read_json

SHARED = "--arch", "tiny_cnn", "--image-size", 48, "--views", 4, "--lr", 3e-3, "--proposals", 60
DENSE = "--arch", "tiny_cnn", "--image-size", "64x96"
CATNET = (
    "--arch",
    "catnet",
    "--image-size",
    32,
    "--search",
    "fast",
    "--proposals",
    60,
    "--batch-size",
    32,
)


def train_detector(voc, run, *flags):
    flags = "--val-share", 0.2, "--no-amp", *flags
    assert cli("train-detector", "--data", voc, "--output-dir", run, *flags) == 0
    return run


@pytest.fixture(scope="module")
def detector(voc, tmp_path_factory):
    """It is taller than the images, which are thus stored under its size."""
    flags = "--arch", "tiny_cnn", "--image-size", 96, "--epochs", 14
    return train_detector(voc, tmp_path_factory.mktemp("detector"), *flags)


def test_the_region_detector_learns_and_is_not_exported(voc, tmp_path, fails):
    run = train_detector(voc, tmp_path, *SHARED, "--epochs", 14)
    assert read_json(run / "summary.json")["test"]["ap50"] > 0.9
    assert "needs Selective Search" in fails("export", run)


def test_the_dense_detector_learns_every_class(detector):
    test = read_json(detector / "summary.json")["test"]
    assert test["classes"].keys() == {"box", "disc"} and test["ap50"] > 0.9
    assert "Best pictures" in (detector / "report.html").read_text()


def test_detect_gives_pixels_of_the_upright_image(voc, detector, tmp_path, fails):
    truth = read_annotations(AnnotationOptions(data=voc, train_list="val"))
    exif = Image.Exif()
    exif[0x0112] = 6
    (tmp_path / "in").mkdir()
    sideways = (
        Image.open(truth.files.paths[1]).resize((192, 144)).transpose(Image.Transpose.ROTATE_90)
    )
    sideways.save(tmp_path / "in/turned.jpg", exif=exif, quality=95)
    (tmp_path / "in/broken.jpg").touch()
    assert "broken.jpg" in fails(
        "detect", detector, "--data", tmp_path / "in", "--output-dir", tmp_path / "out"
    )
    rows = read_csv(tmp_path / "out/detections.csv")
    assert sorted((row["image"], row["label"]) for row in rows) == [
        ("turned.jpg", "box"),
        ("turned.jpg", "disc"),
    ]
    for row in rows:
        box = torch.tensor([[float(row[key]) for key in ("xmin", "ymin", "xmax", "ymax")]])
        expected = truth.objects[1].named(row["label"]).boxes * np.float32([192, 144, 192, 144])
        assert iou(box, torch.from_numpy(expected)) > 0.65
    assert Image.open(tmp_path / "out/pictures/turned.detected.jpg").size == (192, 144)


def test_detect_replaces_only_pictures_that_are_as_it_wrote_them(voc, detector, tmp_path, fails):
    def flags(name):
        return (
            "detect",
            detector,
            "--data",
            voc / f"JPEGImages/{name}.jpg",
            "--output-dir",
            tmp_path,
        )

    first, second, renamed = (tmp_path / f"pictures/{n}.detected.jpg" for n in ("001", "002", "a"))
    assert cli(*flags("001")) == 0 and cli(*flags("001")) == 0
    shutil.copy(first, renamed)
    assert cli(*flags("002")) == 0
    assert renamed.exists() and not first.exists()
    Image.open(second).transpose(Image.Transpose.ROTATE_90).save(second)
    edited = second.read_bytes()
    assert "002.detected.jpg is not as `detect` wrote it" in fails(*flags("002"))
    assert cli(*flags("002"), "--no-pictures") == 0 and second.read_bytes() == edited


def test_detect_keeps_the_boxes_above_the_validated_threshold_in_each_format(
    voc, detector, tmp_path
):
    summary = read_json(detector / "summary.json")
    assert 0.3 < summary["test"]["map50_95"] < summary["test"]["map50"]
    assert summary["threshold"] != DenseDetector.threshold
    flags = "detect", detector, "--data", voc / "JPEGImages", "--no-pictures", "--output-dir"
    assert cli(*flags, tmp_path / "all", "--threshold", 0.005) == 0
    assert cli(*flags, tmp_path, "--coco", "--yolo") == 0
    rows, every = read_csv(tmp_path / "detections.csv"), read_csv(tmp_path / "all/detections.csv")
    assert rows == [row for row in every if float(row["score"]) >= summary["threshold"]]
    assert len(read_json(tmp_path / "detections.results.json")) == len(rows) < len(every)
    labels = [path.read_text() for path in tmp_path.glob("detections.yolo/labels/*.txt")]
    assert (len(labels), "".join(labels).count("\n")) == (26, len(rows))


@pytest.mark.parametrize("suffix", [".pt2", ".onnx"])
def test_an_exported_detector_goes_from_file_to_boxes(voc, detector, tmp_path, suffix):
    if suffix == ".onnx":
        pytest.importorskip("onnxscript")
    assert cli("export", detector, "--output", tmp_path / f"model{suffix}") == 0
    model, metadata = load_exported(tmp_path / f"model{suffix}")
    truth = read_annotations(AnnotationOptions(data=voc, train_list="val"))
    paths = truth.files.paths[1:4]
    for rows, objects in zip(model(read_inputs(paths, metadata)), truth.objects[1:], strict=False):
        assert sorted(metadata["classes"][int(c)] for c in rows[:2, 5]) == sorted(objects.names)
        assert iou(rows[:2, :4], torch.from_numpy(objects.boxes)).amax(0).min() > 0.65
    expected = podium.load(detector).predict(paths, threshold=0)
    expected.boxes[2][0, 0] += 1
    with pytest.raises(UserError, match="boxes differ"):
        check_boxes(model, metadata, Source(list(map(str, paths)), paths), expected)


def test_mistakes_are_named(voc, photos, trained, detector, tmp_path, fails):
    flags = "train-detector", "--output-dir", tmp_path, *SHARED
    assert "has no cat, only box, disc" in fails(*flags, "--data", voc, "--classes", "cat")
    assert "holds no VOC XML" in fails(*flags, "--data", photos)
    assert "both lists have" in fails(*flags, "--data", voc, "--test-list", "train")
    assert "is a classification run" in fails("detect", trained, "--data", photos)
    assert "is a detection run" in fails("predict", detector, "--data", photos)


def test_bad_images_of_both_lists_are_named_at_once_and_sideways_boxes_refused(
    voc, tmp_path, fails
):
    data = shutil.copytree(voc, tmp_path / "voc")
    flags = "train-detector", "--data", data, "--output-dir", tmp_path / "run", *SHARED
    (data / "JPEGImages/001.jpg").write_text("")
    (data / "JPEGImages/022.jpg").write_bytes((voc / "JPEGImages/022.jpg").read_bytes()[:2000])
    message = fails(*flags)
    assert "001.jpg is empty" in message and "022.jpg is truncated" in message
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(voc / "JPEGImages/002.jpg").save(data / "JPEGImages/002.jpg", exif=exif)
    size = "<size><width>96</width><height>72</height></size>"
    (data / "Annotations/002.xml").write_text(f"<annotation>{size}</annotation>")
    assert "002.xml was drawn on the sideways pixels" in fails(*flags)
