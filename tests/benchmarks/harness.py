"""Whole processes, timed with an empty cache, and the tables of ships that they all share."""

import csv
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sklearn.model_selection import train_test_split

from tests.helpers import ROOT, read_csv

HELD_OUT = 750


@dataclass(frozen=True)
class Measured:
    seconds: float
    megabytes: float  # the process's peak resident memory, and the most that its workers added
    output: str

    def said(self, name):
        """The number that last followed `name` in the output."""
        return float(re.findall(rf"\b{name} ([\d.]+)", self.output)[-1])


def kilobytes(pid, file, field):
    text = Path(f"/proc/{pid}/{file}").read_text()
    return sum(map(int, re.findall(rf"{field}:\s+(\d+)", text)))


def measure(*arguments):
    """Run Python with these arguments."""
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("w+") as log:
        started, peak, workers = time.perf_counter(), 0, 0
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=ROOT,
            env=os.environ | {"PODIUM_CACHE": cache, "NO_ALBUMENTATIONS_UPDATE": "1"},
            stdout=log,
            stderr=log,
        )
        while process.poll() is None:
            with suppress(OSError):  # A worker has just ended.
                peak = max(peak, kilobytes(process.pid, "status", "VmHWM"))
                pids = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
                private = sum(kilobytes(pid, "smaps_rollup", "Private_Dirty") for pid in pids)
                workers = max(workers, private)
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.5)
        seconds = time.perf_counter() - started
        log.seek(0)
        output = log.read()
    if process.returncode:
        raise RuntimeError(f"{process.args} failed:\n{output}")
    return Measured(seconds, (peak + workers) / 1024, output)


def module(name, *arguments):
    return measure("-m", f"tests.benchmarks.{name}", *arguments)


def write_table(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("image", "label"), *rows])
    return path


def report(measure, ours, peer, ratio=None):
    """A row of the Markdown table."""
    print(f"| {measure} | {ours} | {peer} | {f'{ratio:.2f}x' if ratio else ''} |", flush=True)


@dataclass(frozen=True)
class Bench:
    datasets: Path
    scratch: Path
    device: str
    weights: str

    def podium(self, *arguments):
        return measure("main.py", *arguments, "--device", self.device)

    def train(self, name, *arguments):
        """The run's folder, and its measures."""
        run = self.scratch / name
        return run, self.podium(*arguments, "--weights", self.weights, "--output-dir", run)

    def ships(self, part, count=None, trained=None):
        """A table of the first `count` rows of "train" or "held". If only the first `trained`
        rows of "train" were used, "held" may take the others too."""
        folder = self.datasets / "ships/train"
        rows = [
            (folder / "images" / r["image"], r["category"]) for r in read_csv(folder / "train.csv")
        ]
        train, held = train_test_split(
            rows,
            test_size=min(HELD_OUT, len(rows) // 4),
            stratify=[label for _, label in rows],
            random_state=0,
        )
        chosen = (train if part == "train" else held + train[trained or len(train) :])[:count]
        return write_table(self.scratch / f"{part}-{len(chosen)}.csv", chosen)
