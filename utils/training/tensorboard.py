"""TensorBoard logging. The step axis counts updates over all stages.

Events are written at once. SummaryWriter would write them from a thread, where a full disk
gives a traceback.
"""

import os
import time
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError
from ..run import Run


class TensorBoardLogger:
    """Does nothing on ranks other than the main one. Its imports are slow, so they come late."""

    def __init__(self, run: Run, step: int) -> None:
        self.enabled, self.first_step = run.runtime.is_main, step + 1
        self.path = run.folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
        if self.enabled:
            # A START makes TensorBoard drop the later events that an interrupted run left.
            self._write(self.first_step, file_version="brain.Event:2")
            self._write(self.first_step, session_log={"status": "START"})

    def _write(self, step: int, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        event = Event(wall_time=time.time(), step=step, **content)
        try:
            with self.path.open("ab") as file:
                RecordWriter(file).write(event.SerializeToString())
        except OSError as error:
            raise UserError(f"cannot write {self.path}: {error.strerror}") from error

    def scalars(self, values: Mapping[str, float], step: int) -> None:
        if self.enabled:
            scalars = [{"tag": tag, "simple_value": value} for tag, value in values.items()]
            self._write(step, summary={"value": scalars})

    def step(self, loss: float, lrs: Mapping[str, float], step: int) -> None:
        self.scalars({"loss/step": loss} | {f"lr/{name}": lr for name, lr in lrs.items()}, step)

    def epoch(self, record: Mapping[str, Any], step: int) -> None:
        """`val_loss` becomes `loss/val`, so that a metric's splits stand side by side."""
        values = {"speed/images_per_second": record["images_per_second"]}
        for key, value in record.items():
            split, _, name = key.partition("_")
            if split in ("train", "val"):
                values[f"{name}/{split}"] = value
        self.scalars(values, step)

    def images(self, tag: str, images: Tensor, step: int) -> None:
        """The first three bands of [B, C, H, W], stretched to the range that they use."""
        if self.enabled:
            from torch.utils.tensorboard.summary import image

            shown = images[:, torch.arange(3).clamp(max=images.shape[1] - 1)].float().cpu()
            shown = (shown - shown.min()) / (shown.max() - shown.min()).clamp(min=1e-12)
            self._write(step, summary=image(tag, shown, dataformats="NCHW"))

    def png(self, tag: str, png: bytes) -> None:
        if self.enabled:
            value = {"tag": tag, "image": {"encoded_image_string": png}}
            self._write(self.first_step, summary={"value": [value]})

    def hyperparameters(
        self, options: Mapping[str, Any], scores: Mapping[str, Mapping[str, float]]
    ) -> None:
        """`scores` are the final ones, by split."""
        if self.enabled:
            from torch.utils.tensorboard.summary import hparams

            final = {f"final/{s}_{k}": v for s, values in scores.items() for k, v in values.items()}
            plain = {k: v if isinstance(v, int | float) else str(v) for k, v in options.items()}
            for summary in hparams(plain, final):
                self._write(self.first_step, summary=summary)
            self.scalars(final, self.first_step)
