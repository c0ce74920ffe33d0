"""The whole state of training, kept together so that it is saved and restored together."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from ..interrupts import interrupts
from ..run import Run
from .optim import Updater
from .stage import Stage
from .state import Record, TrainState

# Epochs on cached features can be shorter than a save, which may take this share of the time.
SAVING_SHARE = 0.05


class Checkpoint:
    def __init__(self, run: Run, model: nn.Module, progress: TrainState) -> None:
        """Restores the model and the progress, if the run has a checkpoint."""
        self.run, self.model, self.progress = run, model, progress
        self.best: dict[str, Tensor] = {}
        self.updater: Updater | None = None
        self.updater_state: dict[str, Any] | None = None
        self.best_is_saved, self.next_save = False, 0.0
        if state := run.load_checkpoint():
            model.load_state_dict(state["model"])
            self.progress = TrainState(**state["progress"])
            self.best, self.updater_state = state["best"], state["updater"]

    def attach(self, updater: Updater) -> None:
        """Take on the stage's updater, restored if the checkpoint is from within this stage."""
        if self.updater_state:
            updater.load_state_dict(self.updater_state)
        self.updater = updater
        self.updater_state = None

    def end_epoch(self, stage: Stage, scores: dict[str, float], outputs: Tensor | None) -> Record:
        assert self.updater
        record = self.progress.end_epoch(stage, scores)
        if self.progress.best_epoch == record["epoch"]:
            weights = self.updater.scored.state_dict()
            self.best = {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}
            self.best_is_saved = False
            if outputs is not None:
                self.progress.best_outputs = outputs
        self.run.write_history(self.progress.history)
        if time.monotonic() >= self.next_save:
            self.save()
        return record

    def end_stage(self) -> None:
        self.model.load_state_dict(self.best)
        self.progress.end_stage()
        self.updater = None

    def save(self) -> None:
        """last.pt holds the best weights too, so a kill between the two files loses nothing."""
        started = time.monotonic()
        if self.best and not self.best_is_saved:
            self.run.save_weights(self.best)
            self.best_is_saved = True
        updater = self.updater.state_dict() if self.updater else self.updater_state
        weights = self.best if self.best and not updater else self.model.state_dict()
        self.run.save_checkpoint(
            {
                "model": weights,
                "best": self.best,
                "updater": updater,
                "progress": vars(self.progress),
            }
        )
        self.next_save = started + (time.monotonic() - started) / SAVING_SHARE

    @contextmanager
    def saved_at_end(self) -> Iterator[None]:
        """Also after a signal, but not after an error, which may leave a step half taken."""
        try:
            yield
        except KeyboardInterrupt:
            if self.progress.total_steps:
                self.save()
            raise
        with interrupts.holding():
            self.run.write_history(self.progress.history)
            self.save()
