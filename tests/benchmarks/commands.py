"""Every command on small, many and large files. The networks are tiny, so the rest shows."""

import json
import shutil
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from tests.benchmarks.harness import measure, report, write_table
from tests.benchmarks.scale import make_sets
from tests.helpers import read_csv

TINY = "--arch", "tiny_cnn", "--image-size", "48x72"
BATCHES = "--batch-size", 32
TINY_DETECTOR = "--arch", "tiny_cnn", "--image-size", 64, "--epochs", 1, *BATCHES
OTHER_TASKS = {"tags": ("--task", "multilabel"), "numbers": ("--task", "regression")}
SMALL, PHOTOS, CAMERA = 300, 60, (4000, 3000)
API = """
import sys, time, main, podium
model, files = podium.load(sys.argv[1]), sys.argv[2]
model.predict(files)
if len(sys.argv) > 3:
    started = time.perf_counter()
    model.predict(files)
    print(f"again {time.perf_counter() - started:.4f}")
"""
GRAIN = np.random.default_rng(0).integers(-6, 7, (*CAMERA[::-1], 1), np.int16)


def save_as_camera(source, path):
    """12 megapixels, with grain so that the file is as large as a camera's."""
    pixels = np.asarray(Image.open(source).convert("RGB").resize(CAMERA)) + GRAIN
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=92)


def make_voc(source, folder, enlarged):
    names = (source / "ImageSets/Main/train.txt").read_text().split()[:PHOTOS]
    for part in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (folder / part).mkdir(parents=True)
    (folder / "ImageSets/Main/train.txt").write_text("\n".join(names))
    for name in names:
        image, notes = f"JPEGImages/{name}.jpg", f"Annotations/{name}.xml"
        (save_as_camera if enlarged else shutil.copy)(source / image, folder / image)
        x, y = np.divide(Image.open(folder / image).size, Image.open(source / image).size)
        tree = ElementTree.parse(source / notes)
        for tags, factor in (("width xmin xmax", x), ("height ymin ymax", y)):
            for node in (node for tag in tags.split() for node in tree.iter(tag)):
                node.text = str(round(float(node.text) * factor))
        tree.write(folder / notes)
    return folder


def relabelled(files, task, path):
    """A table of made-up tags or numbers for the files, or a COCO file of made-up boxes."""
    draws = np.random.default_rng(0).random((len(files), 3))
    if task == "tags":
        labels = (" ".join(f"t{int(20 * x) + 20 * at}" for at, x in enumerate(d)) for d in draws)
    else:
        labels = draws[:, 0]
    if task != "boxes":
        return write_table(path.with_suffix(".csv"), zip(files, labels, strict=True))
    boxes = [(at, x) for at, row in enumerate(draws) for x in row]
    coco = {
        "images": [{"id": at, "file_name": str(file)} for at, file in enumerate(files)],
        "categories": [{"id": kind, "name": f"c{kind}"} for kind in range(3)],
        "annotations": [
            {"id": n, "image_id": at, "category_id": n % 3, "bbox": [30 * x, 9 * (n % 3), 30, 20]}
            for n, (at, x) in enumerate(boxes)
        ],
    }
    path.with_suffix(".json").write_text(json.dumps(coco))
    return path.with_suffix(".json")


def note(label, done, more=""):
    report(label, f"{done.seconds:.1f} s, {done.megabytes:.0f} MB{more}", "")


def timed(bench, name, command, *arguments):
    note(f"{command}, {name}", bench.podium(command, *arguments))


def classify(bench, name, data, *task):
    """Labels do not change the work of `find-lr` or `export`, so those run for classes alone."""
    out = bench.scratch / name
    run, given = out / "run", ("--data", data, *task)
    timed(bench, name, "train", *given, *TINY, "--epochs", 1, "--output-dir", run)
    timed(bench, name, "predict", run, "--data", data, "--output", out / "predictions.csv")
    timed(bench, name, "inspect", *given, "--no-probe", "--output-dir", out / "inspect")
    timed(bench, name, "compare", run, "--tta", 2)
    if not task:
        timed(bench, name, "find-lr", *given, *TINY, "--output-dir", out / "find-lr")
        timed(bench, name, "export", run)
    return run


def find_boxes(bench, name, data, images):
    out = bench.scratch / name
    run = out / "run"
    timed(bench, name, "train-detector", "--data", data, *TINY_DETECTOR, "--output-dir", run)
    timed(bench, name, "detect", run, "--data", images, *BATCHES, "--output-dir", out / "found")
    timed(bench, name, "inspect", "--data", data, "--output-dir", out / "inspect")
    timed(bench, name, "export", run)
    return run


def other_tasks(bench, name, files):
    return {
        task: classify(
            bench, f"{name}, {task}", relabelled(files, task, bench.scratch / task), *how
        )
        for task, how in OTHER_TASKS.items()
    }


def commands(bench):
    scratch, small = bench.scratch, bench.ships("train", SMALL)
    rows = read_csv(small)
    files = [row["image"] for row in rows]
    runs = {"classes": classify(bench, f"{SMALL} ships", small)}
    runs |= other_tasks(bench, f"{SMALL} ships", files)
    for index, row in enumerate(rows[:PHOTOS]):
        save_as_camera(row["image"], scratch / f"camera/{row['label']}/{index}.jpg")
    classify(bench, f"{PHOTOS} at 12 MP", scratch / "camera")

    voc = next((bench.datasets / "cats").rglob("JPEGImages")).parent
    for name, enlarged in ((f"{PHOTOS} cats at 12 MP", True), (f"{PHOTOS} cats", False)):
        data = make_voc(voc, scratch / name / "voc", enlarged)
        runs["boxes"] = find_boxes(bench, name, data, data / "JPEGImages")

    for task, run in runs.items():
        command = ("detect", "--output-dir") if task == "boxes" else ("predict", "--output")
        output = scratch / f"one-{task}.csv"
        timed(bench, f"one image, {task}", command[0], run, "--data", files[0], command[1], output)
        done = measure("-c", API, run, files[0], "again")
        note(f"API, one image, {task}", done, f", then {done.said('again') * 1000:.0f} ms")


def many(bench):
    """The same on ten times the ships."""
    name, folder = "ten times ships", bench.scratch / "crops/large"
    make_sets(bench.datasets / "ships/train/train.csv", folder.parent)
    files = sorted(folder.rglob("*.jpg"))
    note(f"API, {name}", measure("-c", API, classify(bench, name, folder), folder))
    other_tasks(bench, name, files)
    find_boxes(bench, f"{name}, boxes", relabelled(files, "boxes", folder / "boxes"), folder)
