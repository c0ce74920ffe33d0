"""Detections as a table, as COCO JSON and as YOLO labels."""

import json
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from ...utils.errors import require, some_of
from ...utils.evaluation.average_precision import Detections
from ...utils.files import file_digest, write_text
from ...utils.outputs import require_own
from ...utils.spreadsheet import write_csv
from ..cache import key_of
from ..formats.coco import category_ids
from ..formats.names import NameIndex

TABLE, COCO, RESULTS = "detections.csv", "detections.coco.json", "detections.results.json"
YOLO, WRITTEN = "detections.yolo", ".written"
COLUMNS = "image", "label", "score", "xmin", "ymin", "xmax", "ymax"
COCO_INFO = {"description": "Detections by Podium"}


@dataclass(frozen=True)
class Findings:
    """Detections, sorted by image, with all that a file needs to say about them."""

    found: Detections
    ids: Sequence[str]
    paths: Sequence[Path]
    sizes: np.ndarray  # [I, 2] each upright image's height and width
    classes: Sequence[str]
    class_ids: Mapping[str, Any]  # the training data's own numbers, if it had any

    def rows(self) -> list[tuple[int, int, float, list[float]]]:
        """The image, class, score and corners in pixels of each detection."""
        images, classes = self.found.images.astype(int), self.found.classes.astype(int)
        pixels = self.found.boxes * np.tile(self.sizes[images, ::-1], 2)
        columns = images, classes, self.found.scores, pixels
        return list(zip(*(column.tolist() for column in columns), strict=True))


def require_own_coco(folder: Path) -> None:
    require_own(folder / COCO, re.escape(json.dumps({"info": COCO_INFO})[:-1]))
    require_own(folder / RESULTS, r'\[(\]|\{"image_id": [^,]*, "category_id": [^,]*, "bbox": )')


def require_own_yolo(folder: Path) -> None:
    """People correct these labels in place, so those that changed since are never replaced."""
    record = folder / YOLO / WRITTEN
    require(
        not _yolo_files(folder)
        or (record.is_file() and record.read_text() == _yolo_digest(folder)),
        f"{folder / YOLO} has labels that `detect` did not write, and they would be lost: "
        "choose another --output-dir",
    )


def _yolo_files(folder: Path) -> list[Path]:
    return sorted([*folder.glob(f"{YOLO}/classes.txt"), *folder.glob(f"{YOLO}/labels/**/*.txt")])


def _yolo_digest(folder: Path) -> str:
    return key_of([(file.name, file_digest(file)) for file in _yolo_files(folder)])


def write_table(folder: Path, findings: Findings) -> None:
    rows = [
        [findings.ids[image], findings.classes[k], f"{score:.4f}", *(f"{x:.1f}" for x in box)]
        for image, k, score, box in findings.rows()
    ]
    write_csv(folder / TABLE, [COLUMNS, *rows])


def write_coco(folder: Path, findings: Findings, source: dict[str, Any] | None) -> None:
    """A whole COCO file, and the list that pycocotools scores. `source` lends its ids."""
    known = category_ids(source) if source else findings.class_ids
    categories = _fill_ids([known.get(name) for name in findings.classes], list(known.values()))
    listed = source["images"] if source else []
    index, found_ids = NameIndex(list(map(str, findings.paths))), [None] * len(findings.paths)
    for image in listed:
        name = str(image["file_name"])
        matches = index.find(name) or index.find(name.replace("\\", "/").rpartition("/")[2])
        if len(matches) == 1:
            found_ids[matches[0]] = image["id"]
    image_ids = _fill_ids(found_ids, [image["id"] for image in listed])

    results = [
        {
            "image_id": image_ids[image],
            "category_id": categories[k],
            "bbox": [round(value, 2) for value in (x0, y0, x1 - x0, y1 - y0)],
            "score": round(score, 5),
        }
        for image, k, score, (x0, y0, x1, y1) in findings.rows()
    ]
    images = zip(image_ids, findings.ids, findings.sizes.tolist(), strict=True)
    content = {
        "info": COCO_INFO,
        "images": [{"id": i, "file_name": n, "height": h, "width": w} for i, n, (h, w) in images],
        "categories": [
            {"id": k, "name": name} for k, name in zip(categories, findings.classes, strict=True)
        ],
        "annotations": [
            result | {"id": at, "area": round(np.prod(result["bbox"][2:]), 2), "iscrowd": 0}
            for at, result in enumerate(results, start=1)
        ],
    }
    write_text(folder / COCO, json.dumps(content))
    # pycocotools refuses results for an image that its ground truth lacks.
    scored = set(found_ids) if any(each is not None for each in found_ids) else set(image_ids)
    write_text(folder / RESULTS, json.dumps([r for r in results if r["image_id"] in scored]))


def _fill_ids(ids: Sequence[Any], taken: Sequence[Any]) -> list[Any]:
    """Each None becomes a number above all that are taken."""
    fresh = count(1 + max((int(each) for each in taken if str(each).isdecimal()), default=0))
    return [next(fresh) if each is None else each for each in ids]


def label_files(paths: Sequence[Path]) -> list[Path]:
    """Each image's YOLO label file, in the folders that the images have."""
    paths = [Path(os.path.normpath(path.absolute())) for path in paths]
    root = os.path.commonpath([path.parent for path in paths]) if paths else ""
    files = [path.relative_to(root).with_suffix(".txt") for path in paths]
    shared = [file for file, users in Counter(files).items() if users > 1]
    require(not shared, f"several images would share the label file {some_of(shared)}: rename them")
    return files


def write_yolo(folder: Path, findings: Findings) -> None:
    """A label file for every image, and classes.txt. Numbers with no gaps are kept as they were."""
    known = findings.class_ids
    keeps = set(known.values()) == set(range(len(known))) and known.keys() >= set(findings.classes)
    names = sorted(known, key=known.__getitem__) if keeps else list(findings.classes)
    for stale in _yolo_files(folder):
        stale.unlink()
    write_text(folder / YOLO / "classes.txt", "".join(f"{name}\n" for name in names))
    numbers = [names.index(name) for name in findings.classes]
    files = label_files(findings.paths)
    for file, found in zip(files, findings.found.by_image(len(files)), strict=True):
        low, high = found.boxes[:, :2], found.boxes[:, 2:]
        lines = [
            f"{numbers[k]} " + " ".join(f"{value:.6f}" for value in box) + "\n"
            for k, box in zip(found.classes, np.hstack([(low + high) / 2, high - low]), strict=True)
        ]
        write_text(folder / YOLO / "labels" / file, "".join(lines))
    write_text(folder / YOLO / WRITTEN, _yolo_digest(folder))
