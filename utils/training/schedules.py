"""lr schedules: a scale for the peak lr, as a function of the fractional epoch.

To add one, put its name in `Name`, and give it a case in `Schedule.lr_scale`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ..options import Options, option

Name = Literal["one-cycle", "stepped", "cosine", "restarts", "exponential", "plateau", "constant"]
# The stepped form of super-convergence, as fractions of the stage and of the peak lr. Over 80
# epochs at 1.2e-4 it starts at 1e-5, doubles every 15 epochs, and falls to 1e-6 from epoch 65.
STEP_LENGTH, STEPS_END, STEP_START, STEP_FLOOR = 15 / 80, 65 / 80, 1 / 12, 1 / 120
CYCLE_START = 1 / 25
DEFAULT_FACTORS = {"restarts": 1.0, "exponential": 0.9, "plateau": 0.1}


def _cosine(position: float, start: float, end: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * position)) / 2


@dataclass(frozen=True)
class Schedule(Options):
    schedule: Name = option("one-cycle", "how the lr moves in the main stage")
    warmup: float = option(0.15, "one-cycle: the fraction of the stage spent rising", 0, 0.99)
    period: float = option(2.0, "restarts: epochs to the first; exponential: epochs a step", 0.01)
    period_growth: float = option(2.0, "restarts: each period is this times the last", 1)
    lr_factor: float | None = option(
        None, "multiplies the lr at each restart (1), exponential step (0.9), plateau (0.1)", 0, 1
    )
    plateau_epochs: int = option(7, "plateau: epochs without a lower validation loss", 1)
    min_lr: float = option(0.0, "no lr falls below this", 0)

    def lr_scale(self, epoch: float, epochs: int, losses: Sequence[float] = ()) -> float:
        """`losses` are the stage's validation losses so far."""
        position = epoch / epochs
        factor = DEFAULT_FACTORS.get(self.schedule, 1) if self.lr_factor is None else self.lr_factor
        match self.schedule:
            case "one-cycle" if position < self.warmup:
                return CYCLE_START + (1 - CYCLE_START) * position / self.warmup
            case "one-cycle":
                return _cosine((position - self.warmup) / (1 - self.warmup), 1, 0)
            case "stepped" if position < STEPS_END:
                return min(1, STEP_START * 2 ** (position // STEP_LENGTH))
            case "stepped":
                return _cosine((position - STEPS_END) / (1 - STEPS_END), 1, STEP_FLOOR)
            case "cosine":
                return _cosine(position, 1, 0)
            case "restarts":
                peak, period = 1.0, self.period
                while epoch >= period:
                    epoch, peak, period = epoch - period, peak * factor, period * self.period_growth
                return _cosine(epoch / period, peak, 0)
            case "exponential":
                return factor ** (epoch // self.period)
            case "plateau":
                return factor ** self._plateaus(losses)
        return 1.0

    def peak_epoch(self, epochs: int) -> float:
        """When the lr stops rising. Early stopping counts from here."""
        rising = {"one-cycle": self.warmup, "stepped": 4 * STEP_LENGTH}
        return epochs * rising.get(self.schedule, 0)

    def _plateaus(self, losses: Sequence[float]) -> int:
        lowest, stale, count = math.inf, 0, 0
        for loss in losses:
            lowest, stale = (loss, 0) if loss < lowest else (lowest, stale + 1)
            if stale == self.plateau_epochs:
                stale, count = 0, count + 1
        return count
