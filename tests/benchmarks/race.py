"""Weighted F1 against seconds: the three efforts beside two peers on the same DINOv2 weights.

python -m tests.benchmarks.race DATASETS RESULTS.json [--only "ships/Podium quick" ...]

It takes hours on a CPU, so each result is added to RESULTS.json, and a rerun goes on from there.
The plot is drawn beside it. DATASETS holds ships/, and grocery/ with train.txt and test.txt.
"""

import argparse
import csv
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator
from safetensors.torch import save_file

from podium.models.backbones.base import rename
from podium.models.backbones.dinov2 import convert
from podium.models.experiment import Experiment
from podium.models.weights import find_weights, read_state
from podium.utils.distributed import Runtime
from podium.utils.report.figures import BLUE, GREEN, ORANGE
from tests.benchmarks.harness import Bench, module, write_table
from tests.helpers import read_json

SIZES = {"ships": (140, 210), "grocery": (224, 224)}  # the peers'; Podium chooses its own
SMALL = {"ships": "98x154", "grocery": "140"}  # for one epoch of `quick`, when seconds count
PEER_LRS = {"ships": 6e-6, "grocery": 1.5e-5}  # the best of 6e-6, 1.5e-5 and 4e-5 on validation
ENTRIES = {
    "Podium": ("small", "quick", "standard", "best"),
    "timm probe": ("",),
    "fastai": ("1 epoch", "3 epochs"),
}
COLOURS = dict(zip(ENTRIES, (BLUE, GREEN, ORANGE), strict=True))


def tables(bench, name):
    """What the peers train on and are scored on. On the ships, it is `train`'s own split."""
    folder = bench.datasets / name
    if name == "ships":
        typed = {"data": folder / "train/train.csv"}
        experiment = Experiment.prepare(typed, Runtime(torch.device("cpu")))
        images, split = experiment.images, experiment.splits[0]
        parts = [
            [(images.paths[row], images.targets[row]) for row in rows]
            for rows in (split.train, split.val)
        ]
    else:
        lists = [(folder / f"{part}.txt").read_text().splitlines() for part in ("train", "test")]
        parts = [[(folder / row[0], int(row[1])) for row in csv.reader(rows)] for rows in lists]
    return [write_table(bench.scratch / f"{at}.csv", rows) for at, rows in enumerate(parts)]


def weights_for_timm(folder):
    """The file that Podium loads, under timm's keys."""
    state = convert(read_state(find_weights("dinov2_small", "hf:facebook/dinov2-small").path), 12)
    rules = {
        r"^block12\.(?=norm\.)|(?<=^block12\.)block\.": "",
        r"^block(\d+)": lambda match: f"blocks.{int(match[1]) - 1}",
        r"\.(qkv|proj)\.": r".attn.\1.",
        r"\.(fc\d)": r".mlp.\1",
        r"scale(\d)": r"ls\1.gamma",
        "stem.patches": "patch_embed.proj",
        "stem.class_token": "cls_token",
        "stem.positions": "pos_embed",
    }
    save_file(rename(state, rules), path := folder / "dinov2.safetensors")
    return path


def race(bench, name, side, setting):
    """Every side keeps its last epoch, so the held-out images choose nothing."""
    train, held = tables(bench, name)
    if side == "Podium":
        scored, data = "test", ("--data", train, "--test-data", held, "--val-share", 0)
        if name == "ships":
            scored, data = "val", ("--data", bench.datasets / "ships/train/train.csv")
        small = "--effort", "quick", "--epochs", 1, "--image-size", SMALL[name]
        options = small if setting == "small" else ("--effort", setting)
        run, done = bench.train(f"{name}-{setting}", *data, *options)
        return {"f1": read_json(run / "summary.json")[scored]["f1"], "seconds": done.seconds}
    given = weights_for_timm(bench.scratch), train, held, *SIZES[name]
    tuning = (setting.split()[0], PEER_LRS[name]) if setting else ()
    done = module("peers.dinov2", side.split()[-1], *given, *tuning)
    return {"f1": done.said("score"), "seconds": done.seconds}


def label(name, side, setting):
    return f"{name}/{side} {setting}".strip()


def plot(results, path):
    figure = Figure((9, 3.4), 110, layout="constrained")
    for name, axes in zip(SIZES, figure.subplots(1, len(SIZES), sharex=True), strict=True):
        for side, settings in ENTRIES.items():
            found = {s: results[key] for s in settings if (key := label(name, side, s)) in results}
            points = [(result["seconds"], result["f1"]) for result in found.values()]
            axes.plot(*np.reshape(points, (-1, 2)).T, "o", color=COLOURS[side], label=side)
            for setting, point in zip(found, points, strict=True):
                axes.annotate(setting, point, (5, -11), textcoords="offset points", size=8)
        axes.set(title=name, xscale="log", xlabel="seconds", ylabel="weighted F1")
        axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), minor_locator=NullLocator())
        axes.xaxis.set_major_formatter("{x:g}")
        axes.margins(0.15)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(loc="lower right")
    figure.savefig(path)


if __name__ == "__main__":
    every = {
        label(name, side, setting): (name, side, setting)
        for name in SIZES
        for side, settings in ENTRIES.items()
        for setting in settings
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("datasets", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--only", nargs="+", choices=every, default=every)
    given = parser.parse_args()
    results = read_json(given.results) if given.results.exists() else {}
    with tempfile.TemporaryDirectory() as scratch:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        bench = Bench(given.datasets.resolve(), Path(scratch), device, "default")
        for key in given.only:
            if key not in results:
                results[key] = race(bench, *every[key])
                given.results.write_text(json.dumps(results, indent=1))
            print(
                f"{key}: F1 {results[key]['f1']:.3f}, {results[key]['seconds']:.0f} s", flush=True
            )
    plot(results, given.results.with_suffix(".png"))
