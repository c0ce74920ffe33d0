"""`train`, with every other epoch on ready-made batches. One process, so drift affects both alike.

python -m tests.benchmarks.own_step [the options of train]
"""

import sys
from unittest.mock import patch

from podium import engine, main
from podium.data.loader import Loader

read_batch, run_epoch, ready = Loader.batch, engine.run_epoch, {}


def ready_batch(loader, indices, augmented):
    if len(indices) not in ready:
        ready[len(indices)] = read_batch(loader, indices, augmented)
    return ready[len(indices)]


def alternating(model, optimizer, stage, loader, state, logger):
    with patch.object(Loader, "batch", read_batch if state.epoch % 2 else ready_batch):
        run_epoch(model, optimizer, stage, loader, state, logger)


if __name__ == "__main__":
    with patch.object(engine, "run_epoch", alternating):
        sys.exit(main.main(sys.argv[1:]))
