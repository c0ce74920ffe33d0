"""Accuracy against minutes on a CPU, beside YOLO11n. pycocotools scores both on the test split.

python -m tests.benchmarks.yolo FOLDER --epochs 4 0 --minutes 7 --data BCCD [more of its flags]
FOLDER keeps Podium's runs, whose split and size YOLO takes, so each side can run on its own.
"""

import argparse
import contextlib
import io
import json
import tempfile
from pathlib import Path

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.benchmarks.harness import measure, module
from tests.helpers import read_json

# isort: split
import podium  # The imports above load the checkout under this name.
from podium.data.formats.annotations import AnnotationOptions, read_annotations


def splits_of(run):
    """The run's classes, and each of its splits as a list of (file, objects)."""
    config = read_json(run / "config.json")
    read = read_annotations(AnnotationOptions.stored(config["options"]))
    objects = {str(p): each for p, each in zip(read.files.paths, read.objects, strict=True)}
    return config["classes"], {
        name: [(Path(file), objects[file].named(*config["classes"])) for file in files.values()]
        for name, files in read_json(run / "split.json").items()
    }


def coco_scores(found, images, classes):
    """mAP50 and mAP50-95. `found` has each image's rows of corners, score and class."""

    def entry(image, corners, label):
        x0, y0, x1, y1 = map(float, corners)
        box, area = [x0, y0, x1 - x0, y1 - y0], (x1 - x0) * (y1 - y0)
        return {"image_id": image, "category_id": int(label), "bbox": box, "area": area}

    objects = [
        entry(image, box * (each.size[::-1] * 2), classes.index(name)) | {"iscrowd": int(ignored)}
        for image, (_, each) in enumerate(images)
        for box, name, ignored in zip(each.boxes, each.names, each.difficult, strict=True)
    ]
    boxes = [
        entry(image, row[:4], row[5]) | {"score": float(row[4])}
        for image, rows in enumerate(found)
        for row in rows
    ]
    if not boxes:
        return 0, 0
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = {
            "info": {},
            "images": [{"id": image} for image in range(len(images))],
            "categories": [{"id": label} for label in range(len(classes))],
            "annotations": [each | {"id": at} for at, each in enumerate(objects, 1)],
        }
        truth.createIndex()
        scoring = COCOeval(truth, truth.loadRes(boxes), "bbox")
        for step in scoring.evaluate, scoring.accumulate, scoring.summarize:
            step()
    return scoring.stats[1], scoring.stats[0]


def report(name, epochs, seconds, scores):
    print(
        f"| {name} | {epochs} | {seconds / 60:.1f} | {scores[0]:.3f} | {scores[1]:.3f} |",
        flush=True,
    )


def ours(run, epochs, flags):
    flags = *flags, *(("--epochs", epochs) if epochs else ()), "--device", "cpu"
    seconds = measure("main.py", "train-detector", *flags, "--output-dir", run).seconds
    classes, splits = splits_of(run)
    model = podium.load(run, device="cpu")
    got = model.predict([file for file, _ in splits["test"]], threshold=0.001)
    found = [
        np.column_stack([boxes, scores, [classes.index(label) for label in labels]])
        for boxes, scores, labels in zip(got.boxes, got.scores, got.labels, strict=True)
    ]
    scores = coco_scores(found, splits["test"], classes)
    report("Podium", model.config["options"]["epochs"], seconds, scores)


def theirs(run, minutes, folder):
    classes, splits = splits_of(run)
    for name in "train", "val":
        for kind in "images", "labels":
            (folder / name / kind).mkdir(parents=True)
        for index, (file, objects) in enumerate(splits[name]):
            (folder / name / f"images/{index}{file.suffix}").symlink_to(file.resolve())
            low, high = objects.boxes[:, :2], objects.boxes[:, 2:]
            labels = [classes.index(each) for each in objects.names]
            rows = np.column_stack([labels, (low + high) / 2, high - low])[~objects.difficult]
            np.savetxt(folder / name / f"labels/{index}.txt", rows, "%g")
    layout = {"path": str(folder), "train": "train/images", "val": "val/images", "names": classes}
    (folder / "data.yaml").write_text(json.dumps(layout))
    (folder / "test.txt").write_text("\n".join(str(file.resolve()) for file, _ in splits["test"]))
    module("peers.yolo11n", folder, minutes, max(read_json(run / "config.json")["size"]))
    for seconds, epochs, found in read_json(folder / "boxes.json"):
        scores = coco_scores(found, splits["test"], classes)
        report("YOLO11n from random weights", epochs, seconds, scores)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, nargs="+", default=[], help="0 is Podium's default")
    parser.add_argument("--minutes", type=float, nargs="+", default=[], help="of YOLO's training")
    given, flags = parser.parse_known_args()
    print("| Detector | Epochs | Minutes | mAP50 | mAP50-95 |\n|---|---|---|---|---|", flush=True)
    for epochs in given.epochs:
        ours(given.folder.resolve() / f"epochs-{epochs}", epochs, flags)
    if given.minutes and not (runs := sorted(given.folder.glob("epochs-*"))):
        parser.error(f"{given.folder} has no run of Podium's yet: pass --epochs too")
    for minutes in given.minutes:
        with tempfile.TemporaryDirectory() as scratch:
            theirs(runs[0], minutes, Path(scratch))
