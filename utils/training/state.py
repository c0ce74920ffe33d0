"""How far a run has come. With the weights and the optimiser, this is all that resuming needs.

There is no generator state to store: each step seeds the generators from its position.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..evaluation.metrics import describe_scores, merit
from .stage import Stage

Record = dict[str, Any]  # a line of metrics.jsonl


def seed_of(*position: int) -> int:
    return int(np.random.SeedSequence([len(position), *position]).generate_state(1)[0])


def epoch_merit(record: Record, best_by: str | None) -> tuple[float, float]:
    """Higher is better. With no `best_by` all epochs tie, and the last one is kept."""
    scores = {k.removeprefix("val_"): v for k, v in record.items() if k.startswith("val_")}
    return merit(scores, best_by) if best_by and scores else (-math.inf, -math.inf)


@dataclass
class TrainState:
    seed: int
    row_losses: Tensor  # a running mean for every row, 0 until it is drawn
    stage: int = 0
    epoch: int = 0  # within the stage
    step: int = 0  # within the epoch
    total_steps: int = 0
    seconds: float = 0.0  # spent on this epoch's steps
    rows: Tensor | None = None  # what this stage trains on, once chosen
    pass_size: int = 0  # images in one forward pass, if this stage's batches do not fit in memory
    metrics: dict[str, Tensor] = field(default_factory=dict)  # of each sample of this epoch
    history: list[Record] = field(default_factory=list)
    best_epoch: int = 0  # counted from 1 over all stages
    # On the validation rows, by the best weights that were validated.
    best_outputs: Tensor = field(default_factory=lambda: torch.empty(0))

    def best_record(self) -> Record:
        """Empty until an epoch has ended."""
        return self.history[self.best_epoch - 1] if self.history else {}

    def stage_history(self) -> list[Record]:
        return self.history[len(self.history) - self.epoch :]

    def stage_losses(self) -> list[float]:
        """On validation, or on training where there is none."""
        return [r["val_loss" if "val_loss" in r else "train_loss"] for r in self.stage_history()]

    def schedule(self, stage: Stage) -> Callable[[float], float]:
        """The lr's scale at each fraction of this epoch."""
        epoch, losses = self.epoch, self.stage_losses()
        return lambda done: stage.schedule.lr_scale(epoch + done, stage.epochs, losses)

    def indices(self, stage: Stage) -> np.ndarray:
        """This epoch's rows in order, the same on every rank."""
        rows = stage.rows if self.rows is None else self.rows.numpy()
        generator = np.random.default_rng(seed_of(self.seed, self.stage, self.epoch))
        return stage.sampler(rows, self.epoch / stage.epochs, self.row_losses.numpy(), generator)

    def add(self, shards: list[dict[str, Tensor]]) -> None:
        """Take in each rank's metrics, which are 0 for the indices that it did not train on."""
        for shard in shards:
            for name, values in shard.items():
                self.metrics[name] = self.metrics.get(name, 0) + values

    def end_epoch(self, stage: Stage, scores: dict[str, float]) -> Record:
        indices = self.indices(stage)
        finite = self.metrics["loss"].isfinite()  # Under AMP a step may have been dropped.
        kept = finite.numpy() & (indices >= 0)
        losses, rows = self.row_losses.numpy(), indices[kept]
        latest = self.metrics["loss"].numpy()[kept]
        losses[rows] = np.where(losses[rows] > 0, (losses[rows] + latest) / 2, latest)
        # The lr in the middle of the epoch, of the backbone's last group if that is trained.
        base_lr = [lr for lr in stage.base_lrs if lr][-2:][0]
        lr = max(base_lr * self.schedule(stage)(0.5), stage.schedule.min_lr)
        record: Record = {
            "epoch": len(self.history) + 1,
            "stage": stage.name,
            **({} if stage.probe else {"lr": lr}),
            **{f"train_{k}": float(v[finite].double().mean()) for k, v in self.metrics.items()},
            **{f"val_{name}": value for name, value in scores.items()},
            "seconds": round(self.seconds, 3),
            "images_per_second": round(len(indices) / self.seconds, 1),
        }
        if epoch_merit(record, stage.best_by) >= epoch_merit(self.best_record(), stage.best_by):
            self.best_epoch = record["epoch"]
        self.history.append(record)
        self.epoch, self.step, self.seconds, self.metrics = self.epoch + 1, 0, 0.0, {}
        return record

    def stage_is_over(self, stage: Stage) -> bool:
        if self.epoch >= stage.epochs:
            return True
        if not (stage.patience and stage.best_by and self.epoch):
            return False
        merits = [epoch_merit(record, stage.best_by) for record in self.stage_history()]
        since = max(merits.index(max(merits)) + 1, stage.schedule.peak_epoch(stage.epochs))
        return self.epoch - since >= stage.patience

    def end_stage(self) -> None:
        self.stage, self.epoch, self.rows, self.pass_size = self.stage + 1, 0, None, 0

    def state_dict(self) -> dict[str, Any]:
        """Checkpoints call the metrics "measures"."""
        return {"measures" if name == "metrics" else name: v for name, v in vars(self).items()}

    @classmethod
    def from_state_dict(cls, stored: dict[str, Any]) -> "TrainState":
        return cls(**{"metrics" if name == "measures" else name: v for name, v in stored.items()})

    @classmethod
    def at_start(cls, seed: int, rows: int) -> "TrainState":
        return cls(seed, torch.zeros(rows))


def describe_epoch(record: Record, state: TrainState, stage: Stage) -> str:
    """The epoch's line in the terminal. A star marks the best so far."""
    scores = {k: v for k, v in record.items() if k.startswith(("train_", "val_"))}
    star = " *" if stage.best_by and state.best_epoch == record["epoch"] else ""
    if stage.probe:
        return f"{stage.name}  {describe_scores(scores)}{star}"
    return (
        f"{stage.name} {state.epoch}/{stage.epochs}  {describe_scores(scores)}  "
        f"lr {record['lr']:.1e}  {record['images_per_second']:.0f} images/s{star}"
    )
