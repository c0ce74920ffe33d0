"""Keeps an epoch's losses on the device, and shows its progress."""

import time
from collections import defaultdict
from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from ..distributed import Runtime
from .stage import Stage
from .state import TrainState
from .tensorboard import TensorBoardLogger


class Meter:
    """As a context manager, it adds what it has kept to the state at the end."""

    def __init__(
        self,
        stage: Stage,
        state: TrainState,
        samples: int,
        steps: int,
        logger: TensorBoardLogger,
        runtime: Runtime,
    ) -> None:
        self.state, self.logger, self.runtime = state, logger, runtime
        # A value for every sample, so that ranks and resumed epochs add up exactly.
        self.metrics: dict[str, Tensor] = defaultdict(
            partial(torch.zeros, samples, device=runtime.device)
        )
        self.recent: list[Tensor] = []
        self.bar = runtime.bar(f"{stage.name} {state.epoch + 1}/{stage.epochs}", steps, state.step)

    def __enter__(self) -> None:
        self.started = time.perf_counter()

    def __exit__(self, error: object, *_: object) -> None:
        self.bar.close()
        if error is None:
            self.state.add(self.runtime.gather({k: v.cpu() for k, v in self.metrics.items()}))
            self.state.seconds += time.perf_counter() - self.started

    def update(self, positions: slice, metrics: Mapping[str, Tensor]) -> None:
        for name, values in metrics.items():
            self.metrics[name][positions] = values.detach()
        self.recent.append(self.metrics["loss"][positions].mean())

    def step(self) -> None:
        self.state.step += 1
        self.state.total_steps += 1
        self.bar.update()

    def recent_losses(self) -> Tensor:
        """The loss of each batch since the last call. This waits for the device."""
        losses, self.recent = torch.stack(self.recent).cpu(), []
        return losses

    def log(self, loss: float, lrs: Mapping[str, float]) -> None:
        self.bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
        self.logger.step(loss, lrs, self.state.total_steps)
