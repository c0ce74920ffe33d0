"""The default recipe in one process on two cores, and in two CPU ranks on a core each.

python -m tests.benchmarks.ranks DATASETS [IMAGES]    (of the ships; each side has an empty cache)
"""

import os
import sys
import tempfile
import time
from pathlib import Path

from tests.benchmarks.harness import Bench
from tests.helpers import read_json, start


def measure(table, folder, ranks):
    env = {"PODIUM_CACHE": str(folder / "cache"), "OMP_NUM_THREADS": "1" if ranks else "2"}
    flags = "--data", table, "--device", "cpu", "--output-dir", folder / "run"
    began, used, load = time.perf_counter(), sum(os.times()[2:4]), os.getloadavg()[0]
    process = start(*flags, ranks=ranks, env=env)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    print(
        f"{ranks or 'no'} ranks: {time.perf_counter() - began:.1f} s, "
        f"{sum(os.times()[2:4]) - used:.1f} CPU s, load {load:.1f} to {os.getloadavg()[0]:.1f}, "
        f"F1 {read_json(folder / 'run/summary.json')['val']['f1']:.3f}",
        flush=True,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        bench = Bench(Path(sys.argv[1]).resolve(), Path(name), "cpu", "default")
        table = bench.ships("train", int(sys.argv[2]) if sys.argv[2:] else 600)
        for ranks in (2, 0):
            measure(table, bench.scratch / str(ranks), ranks)
