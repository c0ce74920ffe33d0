"""Muon (Jordan et al. 2024): momentum, orthogonalised, for weights. AdamW for biases and norms."""

from typing import Any

import torch
from torch import Tensor

from .scaling import unscale_for_step

# A quintic in the singular values, which takes each of them close to 1 in a few rounds.
LINEAR, CUBIC, QUINTIC, ROUNDS = 3.4445, -4.775, 2.0315, 4
ADAM_RMS = 0.2  # Updates are scaled to AdamW's usual size, so that one lr suits both.
BETA2 = 0.999


def orthogonalise(matrix: Tensor) -> Tensor:
    """Newton-Schulz iteration on the Gram matrix, so that the long side is used just twice."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-7)
    gram, factors = matrix @ matrix.T, list[Tensor]()
    for _ in range(ROUNDS):
        if factors:
            gram = factors[-1] @ gram @ factors[-1]
        factors.append(torch.addmm(gram, gram, gram, beta=CUBIC, alpha=QUINTIC))
        factors[-1].diagonal().add_(LINEAR)
    return torch.linalg.multi_dot([*reversed(factors), matrix])


class Muon(torch.optim.Optimizer):
    """torch's own takes only 2-D weights, and computes in bfloat16, which many CPUs lack."""

    _step_supports_amp_scaling = True  # see scaling.py

    def __init__(self, groups: list[dict[str, Any]], momentum: float) -> None:
        super().__init__(groups, {"lr": 0.0, "weight_decay": 0.0, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        taken = unscale_for_step(self) if hasattr(self, "found_inf") else 1.0
        for group in self.param_groups:
            lr, momentum = group["lr"], group["momentum"]
            weights = [p for p in group["params"] if p.grad is not None]
            if not weights:
                continue
            rates = (1 - momentum) * taken, (1 - BETA2) * taken
            updates = [self._update(p.grad, self.state[p], momentum, *rates) for p in weights]
            if isinstance(taken, Tensor):
                torch._foreach_mul_(updates, taken)
            torch._foreach_mul_(weights, 1 - lr * group["weight_decay"] * taken)
            torch._foreach_sub_(weights, updates, alpha=lr)

    @staticmethod
    def _update(
        gradient: Tensor, state: dict[str, Any], momentum: float, rate: Any, square_rate: Any
    ) -> Tensor:
        if not state:
            state.update(step=0, mean=torch.zeros_like(gradient))
            if gradient.ndim < 2:
                state["square"] = torch.zeros_like(gradient)
        state["step"] += 1  # A dropped step counts too, which moves only the bias correction.
        mean = state["mean"].lerp_(gradient, rate)
        if gradient.ndim < 2:
            square = state["square"].lerp_(gradient**2, square_rate) / (1 - BETA2 ** state["step"])
            return mean / (1 - momentum ** state["step"]) / (square.sqrt() + 1e-8)
        matrix = gradient.lerp(mean, momentum).flatten(1)  # Nesterov's look ahead
        return orthogonalise(matrix).reshape(gradient.shape) * (ADAM_RMS * max(matrix.shape) ** 0.5)
