"""How far a run has come. With the weights and the optimiser, this is all that resuming needs.

There is no generator state to store: every step seeds its draws from its own position.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..evaluation.metrics import describe_scores
from .stage import Stage

Record = dict[str, Any]  # a line of metrics.jsonl


def seed_of(*position: int) -> int:
    return int(np.random.SeedSequence([len(position), *position]).generate_state(1)[0])


def merit(record: Record, best_by: str | None) -> tuple[float, float]:
    """Higher is better. Equal scores are common on a small split, and the loss settles them."""
    if best_by is None or f"val_{best_by}" not in record:
        return -math.inf, -math.inf
    loss = record.get("val_loss", 0.0)
    return -loss if best_by == "loss" else record[f"val_{best_by}"], -loss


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
    measures: dict[str, Tensor] = field(default_factory=dict)  # of each draw of this epoch
    history: list[Record] = field(default_factory=list)
    best_epoch: int = 0  # counted from 1 over all stages
    # On the validation rows, by the best weights that were validated.
    best_outputs: Tensor = field(default_factory=lambda: torch.empty(0))

    def stage_history(self) -> list[Record]:
        return self.history[len(self.history) - self.epoch :]

    def stage_losses(self) -> list[float]:
        """On validation, or on training where there is none."""
        return [r["val_loss" if "val_loss" in r else "train_loss"] for r in self.stage_history()]

    def draws(self, stage: Stage) -> np.ndarray:
        """This epoch's rows in order, the same on every rank."""
        rows = stage.rows if self.rows is None else self.rows.numpy()
        generator = np.random.default_rng(seed_of(self.seed, self.stage, self.epoch))
        return stage.sampler(rows, self.epoch / stage.epochs, self.row_losses.numpy(), generator)

    def add(self, shares: list[dict[str, Tensor]]) -> None:
        """Take in each rank's measures, which are 0 for the draws that it did not train on."""
        for share in shares:
            for name, values in share.items():
                self.measures[name] = self.measures.get(name, 0) + values

    def end_epoch(self, stage: Stage, scores: dict[str, float]) -> Record:
        draws = self.draws(stage)
        finite = self.measures["loss"].isfinite()  # Under AMP a step may have been dropped.
        kept = finite.numpy() & (draws >= 0)
        losses, rows = self.row_losses.numpy(), draws[kept]
        latest = self.measures["loss"].numpy()[kept]
        losses[rows] = np.where(losses[rows] > 0, (losses[rows] + latest) / 2, latest)
        # The rate in the middle of the epoch, of the last group before the head that is trained.
        peak = [rate for rate in stage.rates if rate][-2:][0]
        share = stage.schedule.share(self.epoch + 0.5, stage.epochs, self.stage_losses())
        record: Record = {
            "epoch": len(self.history) + 1,
            "stage": stage.name,
            "lr": max(peak * share, stage.schedule.min_lr),
            **{f"train_{k}": float(v[finite].double().mean()) for k, v in self.measures.items()},
            **{f"val_{name}": value for name, value in scores.items()},
            "seconds": round(self.seconds, 3),
            "images_per_second": round(len(draws) / self.seconds, 1),
        }
        best = self.history[self.best_epoch - 1] if self.history else {}
        if merit(record, stage.best_by) >= merit(best, stage.best_by):
            self.best_epoch = record["epoch"]
        self.history.append(record)
        self.epoch, self.step, self.seconds, self.measures = self.epoch + 1, 0, 0.0, {}
        return record

    def stage_is_over(self, stage: Stage) -> bool:
        if self.epoch >= stage.epochs:
            return True
        if not (stage.patience and stage.best_by and self.epoch):
            return False
        merits = [merit(record, stage.best_by) for record in self.stage_history()]
        since = max(merits.index(max(merits)) + 1, stage.schedule.peak_epoch(stage.epochs))
        return self.epoch - since >= stage.patience

    def end_stage(self) -> None:
        self.stage, self.epoch, self.rows = self.stage + 1, 0, None

    @classmethod
    def at_start(cls, seed: int, rows: int) -> "TrainState":
        return cls(seed, torch.zeros(rows))


def describe_epoch(record: Record, progress: TrainState, stage: Stage) -> str:
    """The epoch's line in the terminal. A star marks the best so far."""
    scores = {k.replace("_", " "): v for k, v in record.items() if k.startswith(("train_", "val_"))}
    star = " *" if stage.best_by and progress.best_epoch == record["epoch"] else ""
    return (
        f"{stage.name} {progress.epoch}/{stage.epochs}  {describe_scores(scores)}  "
        f"lr {record['lr']:.1e}  {record['images_per_second']:.0f} images/s{star}"
    )
