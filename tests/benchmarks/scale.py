"""Start-up, epoch time and private memory of `train` on a set and on ten times as many files.

python -m tests.benchmarks.scale LABELS.csv [SIZE]    (Linux; the files are crops of its images)
"""

import re
import sys
import tempfile
import threading
import time
from itertools import takewhile
from pathlib import Path

import numpy as np
from PIL import Image

from podium.data.formats.base import DataOptions
from podium.data.formats.sources import find_splits
from tests.helpers import read_json, start

TIMES = 10


def make_sets(table, folder):
    source, generator = find_splits(DataOptions(table))["train"], np.random.default_rng(0)
    for index, (path, label) in enumerate(zip(source.paths, source.labels, strict=True)):
        image = Image.open(path).convert("RGB")
        for name in ("small", "large"):
            (folder / name / label).mkdir(parents=True, exist_ok=True)
        for copy in range(TIMES):
            box = (generator.uniform(0, 0.25, 4) + np.array([0, 0, 0.75, 0.75])) * (image.size * 2)
            image.crop(box.tolist()).save(file := folder / "large" / label / f"{index}-{copy}.jpg")
        (folder / "small" / label / file.name).hardlink_to(file)


def measure(data, folder, size="48x72"):
    flags = "--data", data, "--arch", "tiny_cnn", "--image-size", size, "--epochs", 1
    began, private = time.perf_counter(), [0]
    process = start(*flags, "--output-dir", folder / "run", env={"PODIUM_CACHE": str(folder)})

    def watch():
        while found := re.search(
            r"RssAnon:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()
        ):
            private.append(int(found[1]) / 1024)
            time.sleep(0.05)

    (watcher := threading.Thread(target=watch)).start()
    said = list(takewhile(lambda line: not line.startswith("stage main"), process.stdout))
    start_up = time.perf_counter() - began
    watcher.join()
    assert process.wait() == 0
    files, epoch = (
        len(list(data.rglob("*.jpg"))),
        read_json(folder / "run/metrics.jsonl")["seconds"],
    )
    how = "streamed" if any("on the fly" in line for line in said) else "cached"
    print(
        f"{files} files, {how}: start {start_up:.1f} s, epoch {epoch:.1f} s, {max(private):.0f} MB"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        make_sets(Path(sys.argv[1]), scratch := Path(name))
        for size in ("small", "large"):
            measure(scratch / size, scratch / f"work-{size}", *sys.argv[2:])
