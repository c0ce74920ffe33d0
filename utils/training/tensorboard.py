"""TensorBoard logging. The one step axis counts updates over all stages."""

from collections.abc import Mapping
from types import TracebackType
from typing import Any, Self

import torch
from torch import Tensor

from ..run import Run


class TensorBoardLogger:
    """Does nothing on ranks other than the main one."""

    def __init__(self, run: Run, step: int) -> None:
        """Events after `step`, which an interrupted run left behind, are purged."""
        self.writer, self.first_step = None, step + 1
        if run.runtime.is_main:
            from torch.utils.tensorboard import SummaryWriter  # slow, and `predict` needs none

            self.writer = SummaryWriter(str(run.folder), purge_step=self.first_step, flush_secs=10)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        if self.writer:
            self.writer.close()

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        if self.writer:
            for tag, value in values.items():
                self.writer.add_scalar(tag, value, step)

    def step(self, loss: float, rates: Mapping[str, float], step: int) -> None:
        self.scalars({"loss/step": loss} | {f"lr/{name}": lr for name, lr in rates.items()}, step)

    def epoch(self, record: Mapping[str, Any], step: int) -> None:
        """`val_loss` becomes `loss/val`, so that a measure's splits stand side by side."""
        values = {"speed/images_per_second": record["images_per_second"]}
        for key, value in record.items():
            split, _, name = key.partition("_")
            if split in ("train", "val"):
                values[f"{name}/{split}"] = value
        self.scalars(values, step)

    def images(self, tag: str, images: Tensor, step: int) -> None:
        """The first three bands of [B, C, H, W], stretched to the range that they use."""
        if self.writer:
            shown = images[:, torch.arange(3).clamp(max=images.shape[1] - 1)].float().cpu()
            shown = (shown - shown.min()) / (shown.max() - shown.min()).clamp(min=1e-12)
            self.writer.add_images(tag, shown, step)

    def figure(self, tag: str, figure: Any) -> None:
        if self.writer:
            self.writer.add_figure(tag, figure, self.first_step, close=False)

    def hyperparameters(
        self, options: Mapping[str, Any], scores: Mapping[str, Mapping[str, float]]
    ) -> None:
        """`scores` are the final ones, by split."""
        if self.writer:
            final = {f"final/{s}_{k}": v for s, values in scores.items() for k, v in values.items()}
            plain = {k: v if isinstance(v, int | float) else str(v) for k, v in options.items()}
            self.writer.add_hparams(plain, final, run_name=".", global_step=self.first_step)
