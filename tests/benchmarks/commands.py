"""Every command on small, many and large files. The networks are tiny, so the rest shows."""

import shutil
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from tests.benchmarks.harness import report
from tests.benchmarks.scale import make_sets
from tests.helpers import read_csv

TINY = "--arch", "tiny_cnn", "--image-size", "48x72"
TINY_DETECTOR = "--arch", "tiny_cnn", "--image-size", 96, "--classes", "cat", "--epochs", 1
SMALL, PHOTOS, CAMERA = 300, 60, (4000, 3000)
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


def timed(bench, name, command, *arguments):
    done = bench.podium(command, *arguments)
    report(f"{command}, {name}", f"{done.seconds:.1f} s, {done.megabytes:.0f} MB", "")


def classify(bench, name, data):
    out = bench.scratch / name
    run, given = out / "run", ("--data", data)
    timed(bench, name, "train", *given, *TINY, "--epochs", 1, "--output-dir", run)
    timed(bench, name, "predict", run, *given, "--output", out / "predictions.csv")
    timed(bench, name, "inspect", *given, "--no-probe", "--output-dir", out / "inspect")
    timed(bench, name, "compare", run, "--tta", 2)
    timed(bench, name, "find-lr", *given, *TINY, "--output-dir", out / "find-lr")
    timed(bench, name, "export", run)
    return run


def commands(bench):
    scratch, small = bench.scratch, bench.ships("train", SMALL)
    rows = read_csv(small)
    run = classify(bench, f"{SMALL} ships", small)
    one = "--data", rows[0]["image"]
    timed(bench, "one image", "predict", run, *one, "--output", scratch / "one.csv")
    for index, row in enumerate(rows[:PHOTOS]):
        save_as_camera(row["image"], scratch / f"camera/{row['label']}/{index}.jpg")
    classify(bench, f"{PHOTOS} at 12 MP", scratch / "camera")

    voc = next((bench.datasets / "cats").rglob("JPEGImages")).parent
    for name, enlarged in ((f"{PHOTOS} cats", False), (f"{PHOTOS} cats at 12 MP", True)):
        data, out = make_voc(voc, scratch / name / "voc", enlarged), scratch / name
        run, pictures = out / "run", ("--output-dir", out / "found")
        timed(bench, name, "train-detector", "--data", data, *TINY_DETECTOR, "--output-dir", run)
        timed(bench, name, "detect", run, "--data", data / "JPEGImages", *pictures)
    timed(bench, "one image", "detect", run, *one, "--output-dir", scratch / "one")

    make_sets(bench.datasets / "ships/train/train.csv", scratch / "crops")
    classify(bench, "ten times ships", scratch / "crops/large")
