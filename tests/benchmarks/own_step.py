"""`train`, with every other epoch on ready-made batches. One process, so drift affects both alike.

python -m tests.benchmarks.own_step [the options of train]
"""

import sys
from unittest.mock import patch

from podium import engine, main
from podium.data.loader import Loader

read_batch, train_one_epoch, ready = Loader.batch, engine.train_one_epoch, {}


def ready_batch(loader, draws, augmented):
    if len(draws) not in ready:
        ready[len(draws)] = read_batch(loader, draws, augmented)
    return ready[len(draws)]


def alternating(model, stage, loader, updater, progress, board):
    with patch.object(Loader, "batch", read_batch if progress.epoch % 2 else ready_batch):
        train_one_epoch(model, stage, loader, updater, progress, board)


if __name__ == "__main__":
    with patch.object(engine, "train_one_epoch", alternating):
        sys.exit(main.main(sys.argv[1:]))
