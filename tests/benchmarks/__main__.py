"""Podium beside its peers, as a Markdown table. Needs Linux and a quiet machine."""

import argparse
import os
import tempfile
from pathlib import Path

import torch

from tests.benchmarks.augmentation import augmentation
from tests.benchmarks.commands import commands, many
from tests.benchmarks.generated import draw_ships
from tests.benchmarks.harness import Bench
from tests.benchmarks.loops import loops, quick
from tests.benchmarks.training import rivers, ships

ROWS = {row.__name__: row for row in (ships, rivers, augmentation, loops, quick, commands, many)}
DEFAULT_ROWS = {"cpu": ["ships", "rivers", "augmentation", "loops"], "cuda": ["loops"]}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "datasets",
        type=Path,
        nargs="?",
        help="holds ships/, scenes/, rivers/ and cats/ (default: drawn ships)",
    )
    parser.add_argument("--rows", nargs="+", choices=ROWS)
    parser.add_argument("--device", choices=DEFAULT_ROWS)
    parser.add_argument("--weights", choices=("default", "none"), default="default")
    given = parser.parse_args()
    device = given.device or ("cuda" if torch.cuda.is_available() else "cpu")
    gpu = f" and {torch.cuda.get_device_name()}" if device == "cuda" else ""
    print(f"torch {torch.__version__} on {len(os.sched_getaffinity(0))} cores{gpu}\n")
    print("| Measure | Podium | Peer | Ratio |\n|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        datasets = given.datasets or draw_ships(Path(scratch, "datasets"))
        bench = Bench(datasets.resolve(), Path(scratch), device, given.weights)
        for row in given.rows or DEFAULT_ROWS[device]:
            ROWS[row](bench)
