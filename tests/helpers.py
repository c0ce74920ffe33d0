"""Small data sets that the tests make themselves, and ways to run the commands."""

import csv
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from safetensors.torch import load_file

from podium import main
from podium.utils.distributed import Runtime
from podium.utils.run import Run

ROOT = Path(__file__).parents[1]
COLOURS = {"blue": (40, 60, 200), "green": (40, 190, 60), "red": (200, 50, 40)}
TINY_CNN = "--arch", "tiny_cnn", "--batch-size", 8
TINY = (*TINY_CNN, "--device", "cpu", "--no-amp")  # In float32, so that checks can be exact.


def photo(colour, generator, size=(24, 32)):
    return np.clip(generator.normal(colour, 45, (*size, 3)), 0, 255).astype(np.uint8)


def make_classes(folder, each=16, seed=0, colours=COLOURS):
    generator = np.random.default_rng(seed)
    for name, colour in colours.items():
        (folder / name).mkdir(parents=True)
        for index in range(each):
            Image.fromarray(photo(colour, generator)).save(
                folder / name / f"{name}{seed}_{index}.png"
            )
    return folder


def make_voc(folder, train=20, val=6):
    """Red boxes and blue discs on noise, 96 wide and 72 high. Every fourth image has no box."""
    generator = np.random.default_rng(0)
    scenes = []
    for index in range(train + val):
        image, objects = Image.fromarray(photo((128, 128, 128), generator, (72, 96))), []
        left = generator.permutation([2, 50])
        for name, x in zip(("disc", "box")[: 1 + (index % 4 > 0)], left, strict=False):
            width, height, y = generator.integers((24, 24, 2), (42, 42, 28)).tolist()
            pen, corners = ImageDraw.Draw(image), (x, y, x + width - 1, y + height - 1)
            pen.rectangle(corners, "red") if name == "box" else pen.ellipse(corners, "blue")
            objects.append((name, corners))
        scenes.append((image, objects))
    return write_voc(folder, scenes, train)


def write_voc(folder, scenes, train):
    """Each scene is an image and its (name, corners). Those after the first `train` are `val`."""
    for name in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (folder / name).mkdir(parents=True)
    for index, (image, objects) in enumerate(scenes):
        notes = ""
        for name, corners in objects:
            tags = zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
            box = "".join(f"<{tag}>{value + 1}</{tag}>" for tag, value in tags)
            notes += f"<object><name>{name}</name><bndbox>{box}</bndbox></object>"
        image.save(folder / "JPEGImages" / f"{index:03}.jpg", quality=95)
        (folder / "Annotations" / f"{index:03}.xml").write_text(f"<annotation>{notes}</annotation>")
    for name, ids in {"train": range(train), "val": range(train, len(scenes))}.items():
        (folder / "ImageSets/Main" / f"{name}.txt").write_text("".join(f"{i:03}\n" for i in ids))
    return folder


def cli(*arguments):
    """Run a command in this process, and give its exit status."""
    return main.main([str(argument) for argument in arguments])


def train(data, run, *more):
    assert cli("--data", data, "--output-dir", run, *TINY, "--epochs", 3, *more) == 0
    return run


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(*arguments, ranks=0, launcher=(), env=None, script=ROOT / "main.py"):
    """Start a command as its own process group, under torchrun if `ranks` is given."""
    torchrun = ["-m", "torch.distributed.run", f"--nproc_per_node={ranks}"]
    torchrun += launcher or ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return subprocess.Popen(
        [sys.executable, *(torchrun if ranks else []), script, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"} | (env or {}),
    )


def finish(process):
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    return output


def read_json(path):
    return json.loads(path.read_text())


def without_timings(value):
    if not isinstance(value, dict):
        return value
    return {key: without_timings(item) for key, item in value.items() if "second" not in key}


def history(run):
    lines = (run / "metrics.jsonl").read_text().splitlines()
    return [without_timings(json.loads(line)) for line in lines]


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def held_out(run, split="val"):
    return Run(run, Runtime(torch.device("cpu"))).predictions(split)


def weights(run):
    return load_file(run / "best.safetensors")


def assert_same_run(one, other):
    assert (one / "best.safetensors").read_bytes() == (other / "best.safetensors").read_bytes()
    assert history(one) == history(other)
    summaries = [without_timings(read_json(run / "summary.json")) for run in (one, other)]
    assert summaries[0] == summaries[1]
