"""The lr range test (Smith and Topin 2017, arXiv:1708.07120): a stage of one-step epochs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..errors import require
from ..options import Options, option
from ..outputs import require_own
from ..report.figures import figure_png, range_figure
from ..run import Run
from .stage import Stage

SMOOTHING_STEPS = 9
BLOWN_UP = 3  # times the starting loss


@dataclass(frozen=True)
class RangeOptions(Options):
    lr_range: tuple[float, float] = option((1e-6, 1.0), "the first and the last lr", 1e-12)
    steps: int = option(80, "steps from the one to the other", 10)
    min_lr = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.lr_range[0] < self.lr_range[1], "--lr-range takes its lower end first")

    def lr_scale(self, epoch: float, epochs: int, losses: Sequence[float]) -> float:
        """The lr itself, since the stage is built with a peak of 1."""
        return float(np.geomspace(*self.lr_range, self.steps)[int(epoch)])

    def peak_epoch(self, epochs: int) -> float:
        return epochs

    def stage(self, main: Stage, images: int, min_head_lr: float) -> Stage:
        """`images` is the size of a batch over all ranks."""
        return replace(
            main,
            name="range test",
            epochs=self.steps,
            schedule=self,
            min_head_lr=min_head_lr,
            sampler=lambda *position: main.sampler(*position)[: images * main.optim.accumulate],
        )

    def check_output(self, run: Run) -> None:
        require_own(run.folder / "find-lr.json", r'{\s*"suggestion"')
        require(
            run.holds("find-lr.json") or not run.holds("find-lr.png"),
            f"{run.folder / 'find-lr.png'} is not from this command: choose another --output-dir",
        )

    def write_result(self, losses: Sequence[float], run: Run) -> None:
        require(len(losses) >= SMOOTHING_STEPS, "the loss blew up at once: start --lr-range lower")
        lrs = [self.lr_scale(step, self.steps, ()) for step in range(len(losses))]
        lr = suggest_lr(lrs, losses)
        run.write_json("find-lr.json", {"suggestion": lr, "rates": lrs, "losses": losses})
        run.write("find-lr.png", figure_png(range_figure(lrs, losses, smooth(losses), lr)))
        is_inside = 0 < smooth(losses).argmin() < len(losses) - 1
        fell = smooth(losses).min() < 0.9 * smooth(losses)[0]
        if not (is_inside and fell):
            run.runtime.log("note: the loss has no clear low point, so try a wider --lr-range")
        run.runtime.log(f"plot: {run.folder / 'find-lr.png'}\nsuggested: --lr {lr:.2g}")


def smooth(losses: Sequence[float]) -> np.ndarray:
    """A centred moving mean, which does not lag as a running one would."""
    reach = SMOOTHING_STEPS // 2
    return np.array(
        [np.mean(losses[max(0, i - reach) : i + reach + 1]) for i in range(len(losses))]
    )


def has_blown_up(losses: Sequence[float]) -> bool:
    return bool(np.mean(losses[-3:]) > BLOWN_UP * np.mean(losses[:3])) if losses else False


def suggest_lr(lrs: Sequence[float], losses: Sequence[float]) -> float:
    """A third of the lr with the lowest smoothed loss, beyond which training breaks down."""
    return lrs[int(smooth(losses).argmin())] / 3
