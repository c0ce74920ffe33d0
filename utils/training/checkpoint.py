"""The whole state of training, kept together so that it is saved and restored together."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from ..interrupts import interrupts
from ..run import Run
from .optim import Optimizer
from .stage import Stage
from .state import Record, TrainState

# An epoch on cached features can be quicker than a save, so saving gets only this much of the time.
SAVING_FRACTION = 0.05


class Checkpoint:
    def __init__(self, run: Run, model: nn.Module, state: TrainState) -> None:
        """Restores the model and the state, if the run has a checkpoint."""
        self.run, self.model, self.state = run, model, state
        self.best: dict[str, Tensor] = {}
        self.optimizer: Optimizer | None = None
        self.optimizer_state: dict[str, Any] | None = None
        self.best_is_saved, self.next_save = False, 0.0
        if stored := run.load_checkpoint():
            model.load_state_dict(stored["model"])
            self.state = TrainState.from_state_dict(stored["progress"])
            self.best, self.optimizer_state = stored["best"], stored["updater"]

    def attach(self, optimizer: Optimizer) -> None:
        """Take on the stage's optimizer, restored if the checkpoint is from within this stage."""
        if self.optimizer_state:
            optimizer.load_state_dict(self.optimizer_state)
        self.optimizer = optimizer
        self.optimizer_state = None

    def end_epoch(self, stage: Stage, scores: dict[str, float], outputs: Tensor | None) -> Record:
        assert self.optimizer
        record = self.state.end_epoch(stage, scores)
        if self.state.best_epoch == record["epoch"]:
            weights = self.optimizer.scored.state_dict()
            self.best = {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}
            self.best_is_saved = False
            if outputs is not None:
                self.state.best_outputs = outputs
        self.run.write_history(self.state.history)
        if time.monotonic() >= self.next_save:
            self.save()
        return record

    def end_stage(self) -> None:
        self.model.load_state_dict(self.best)
        self.state.end_stage()
        self.optimizer = None

    def save(self) -> None:
        """last.pt holds the best weights too, so a kill between the two files loses nothing."""
        started = time.monotonic()
        if self.best and not self.best_is_saved:
            self.run.save_weights(self.best)
            self.best_is_saved = True
        optimizer = self.optimizer.state_dict() if self.optimizer else self.optimizer_state
        weights = self.best if self.best and not optimizer else self.model.state_dict()
        self.run.save_checkpoint(
            {
                "model": weights,
                "best": self.best,
                "updater": optimizer,
                "progress": self.state.state_dict(),
            }
        )
        self.next_save = started + (time.monotonic() - started) / SAVING_FRACTION

    @contextmanager
    def saved_at_end(self) -> Iterator[None]:
        """Also saves after a signal that the command line caught between two steps.

        Any other exception, such as Ctrl-C in a notebook, may leave a step half taken.
        """
        try:
            yield
        except KeyboardInterrupt:
            if interrupts.requested and self.state.total_steps:
                self.save()
            raise
        with interrupts.holding():
            self.run.write_history(self.state.history)
            self.save()
