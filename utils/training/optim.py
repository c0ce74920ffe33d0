"""One update of the weights: lrs, loss scaling, clipping, the step and weight averaging."""

import copy
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from ..distributed import Runtime
from ..errors import UserError
from ..options import Options, option
from .muon import Muon
from .rmsprop import RMSprop

BATCH_NORMS, NORM_STEPS = (nn.BatchNorm1d, nn.BatchNorm2d), 10
# Each overflow halves the loss scale, so sixteen in a row take it from the first to the least.
FIRST_SCALE, LEAST_SCALE = 2.0**12, 2.0**-4


@dataclass(frozen=True)
class OptimOptions(Options):
    optimizer: Literal["adamw", "adam", "sgd", "rmsprop", "muon"] = option(
        "adamw", "the update rule"
    )
    weight_decay: float = option(0.01, "on weights, not on biases and norms", 0)
    momentum: float = option(0.9, "SGD's momentum, RMSprop's smoothing, Adam's beta1", 0, 0.999)
    clip: float = option(0.0, "clip the gradient's norm to this", 0)
    accumulate: int = option(1, "batches to an update", 1)
    ema: float = option(0.0, "score and keep a moving average of the weights, e.g. 0.999", 0, 1)


class Diverged(UserError):
    def __init__(self, runtime: Runtime) -> None:
        remedy = "lower --lr" + (", or pass --no-amp" if runtime.amp else "")
        super().__init__(f"training diverged (the values are no longer finite): {remedy}")


class LrGroup(NamedTuple):
    base_lr: float  # the schedule scales this
    min_lr: float = 0.0


def _torch_optimizer(groups: list[dict[str, Any]], options: OptimOptions) -> torch.optim.Optimizer:
    if options.optimizer == "sgd":
        sgd = torch.optim.SGD(groups, momentum=options.momentum, fused=True)
        # The fused kernel would leave the momentum uninitialised if the first step were dropped.
        for parameter in (p for group in groups for p in group["params"] if options.momentum):
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return sgd
    if options.optimizer == "rmsprop":
        return RMSprop(groups, alpha=options.momentum)
    if options.optimizer == "muon":
        return Muon(groups, options.momentum)
    adam = torch.optim.AdamW if options.optimizer == "adamw" else torch.optim.Adam
    return adam(groups, betas=(options.momentum, 0.999), fused=True)


class Optimizer[Model: nn.Module]:
    """A torch optimiser with AMP's scaler, and an lr for each layer group in `lr_groups`.

    Only `check` waits for a GPU.
    """

    def __init__(
        self, model: Model, lr_groups: dict[str, LrGroup], options: OptimOptions, runtime: Runtime
    ) -> None:
        self.model, self.options, self.runtime = model.train(), options, runtime
        self.lr_groups, self.steps = lr_groups, 0
        groups = [
            {"params": params, "name": name, "weight_decay": decay}
            for name in lr_groups
            for is_weight, decay in ((True, options.weight_decay), (False, 0.0))
            if (params := self._parameters(name, is_weight))
        ]
        self.optimizer = _torch_optimizer(groups, options)
        # fp16 needs the scaling. bf16 does not, but the scaler also drops overflowed steps.
        self.scaler = torch.amp.GradScaler(
            runtime.device.type, FIRST_SCALE, enabled=bool(runtime.amp)
        )
        self.norms = [m for m in model.modules() if isinstance(m, BATCH_NORMS) and m.training]
        moving = [b for norm in self.norms for b in norm.buffers() if b.is_floating_point()]
        self.statistics = moving if runtime.amp else []
        self.last_finite: Tensor | None = None
        self.scored = copy.deepcopy(model) if options.ema else model  # the one to validate

    def _parameters(self, group: str, is_weight: bool) -> list[nn.Parameter]:
        parameters = self.model.get_submodule(f"groups.{group}").parameters()
        return [p for p in parameters if (p.ndim > 1) == is_weight]

    @property
    def lrs(self) -> dict[str, float]:
        return {group["name"]: group["lr"] for group in self.optimizer.param_groups}

    def begin(self, lr_scale: float) -> None:
        """Start an update, before its first forward pass."""
        for group in self.optimizer.param_groups:
            base_lr, min_lr = self.lr_groups[group["name"]]
            group["lr"] = max(base_lr * lr_scale, min_lr)
        # BatchNorm first takes a plain mean of the batches, or a short run would be scored with
        # mostly the initial statistics. Under --compile, each new momentum would recompile.
        batches = NORM_STEPS if self.runtime.compile else min(self.steps + 1, NORM_STEPS)
        for norm in self.norms:
            norm.momentum = 1 / batches
        if self.statistics:
            self.last_finite = torch.cat(self.statistics)

    def backward(self, loss: Tensor) -> None:
        self.scaler.scale(loss).backward()

    def step(self) -> None:
        if self.options.clip:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), self.options.clip)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.steps += 1
        self._mend_statistics()
        if self.options.ema:
            self._average()

    def check(self, losses: Tensor) -> float:
        """The mean of recent losses. Under AMP some may overflow, but not again and again."""
        finite = losses.isfinite()
        failed = not finite.all()
        if self.runtime.amp:
            failed = self.scaler.get_scale() <= LEAST_SCALE or (
                len(losses) > 2 and not finite.any()
            )
        if self.runtime.any(failed):
            raise Diverged(self.runtime)
        return float(losses[finite].mean())

    def _mend_statistics(self) -> None:
        """An overflow in the forward pass has reached BatchNorm before the scaler sees it."""
        if self.last_finite is not None:
            now = torch.cat(self.statistics)
            mended = torch.where(now.isfinite().all(), now, self.last_finite)
            torch._foreach_copy_(self.statistics, mended.split([len(s) for s in self.statistics]))

    @torch.no_grad()
    def _average(self) -> None:
        # The warm-up keeps the average within the last tenth of the steps, so it never lags far.
        decay = min(self.options.ema, (1 + self.steps) / (10 + self.steps))
        average, current = (
            [p for p in m.parameters() if p.requires_grad]
            + [b for b in m.buffers() if b.is_floating_point()]
            for m in (self.scored, self.model)
        )
        torch._foreach_lerp_(average, current, 1 - decay)

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
            "scored": self.scored.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]
        self.optimizer.load_state_dict(state["optimizer"])
        self.scored.load_state_dict(state["scored"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
