"""One epoch's training batches for this rank, in the same order however often it is resumed."""

import math
from collections.abc import Iterator
from itertools import product

import numpy as np

from ..utils.interrupts import interrupts
from ..utils.training.stage import Stage
from ..utils.training.state import TrainState, seed_of
from .loader import Batch, Loader
from .samplers import plan_steps


class Epoch:
    """Iterates from the state's step onward. Its length is the whole epoch's number of steps."""

    def __init__(self, loader: Loader, stage: Stage, state: TrainState) -> None:
        self.loader, self.runtime, self.first_group = loader, loader.runtime, loader.start
        self.augmented, self.indices = stage.augmented, state.indices(stage)
        self.seed, self.first_step = state.seed, state.step
        self.earlier_steps = state.total_steps - state.step
        self.plan = plan_steps(
            len(self.indices), loader.batch_size, stage.optim.accumulate, self.runtime.world_size
        )
        # Batches differ by one image. On a GPU, each size would be tuned and compiled anew.
        self.pass_size = 0
        if state.pass_size or self.runtime.device.type == "cuda":
            largest = int(np.diff(self.plan).max())
            self.pass_size = math.ceil(largest / math.ceil(largest / (state.pass_size or largest)))

    def __len__(self) -> int:
        return len(self.plan)

    def __iter__(self) -> Iterator[Batch]:
        """A batch is split after it is drawn and augmented, so the step stays the same."""
        for batch in self._batches():
            if size := self.pass_size:
                yield from (batch.part(at, size) for at in range(0, len(batch.targets), size))
            else:
                yield batch

    def _batches(self) -> Iterator[Batch]:
        runtime, plan = self.runtime, self.plan  # [steps, accumulate, ranks, 2]
        places = product(range(self.first_step, len(self)), range(plan.shape[1]))
        turns = (
            (step, index, slice(*plan[step, index, runtime.rank].tolist()))
            for step, index in places
        )
        for step, index, positions in self.loader.read_ahead(turns, lambda t: self.indices[t[2]]):
            if index == 0:
                if runtime.any(interrupts.requested):  # Every rank must stop after the same step.
                    interrupts.requested = True
                    return
                # Seeding each step by its position means that no generator's state is saved.
                runtime.seed(seed_of(self.seed, self.earlier_steps + step, runtime.rank, 0))
            yield self.loader.batch(self.indices[positions], self.augmented)._replace(
                positions=positions,
                # DDP averages over ranks. This weight makes that the mean over the step's images.
                weight=runtime.world_size / int(np.ptp(plan[step])),
                step=step,
                starts_step=index == 0,
                ends_step=index + 1 == plan.shape[1],
            )
