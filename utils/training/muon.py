"""Muon (Jordan et al. 2024): momentum, orthogonalised, for weights. AdamW for biases and norms."""

from typing import Any

import torch
from torch import Tensor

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

    def __init__(self, groups: list[dict[str, Any]], momentum: float) -> None:
        super().__init__(groups, {"lr": 0.0, "weight_decay": 0.0, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    update = self._update(parameter.grad, self.state[parameter], group["momentum"])
                    parameter.mul_(1 - group["lr"] * group["weight_decay"])
                    parameter.sub_(update, alpha=group["lr"])

    @staticmethod
    def _update(gradient: Tensor, state: dict[str, Any], momentum: float) -> Tensor:
        if not state:
            state.update(step=0, mean=torch.zeros_like(gradient))
            if gradient.ndim < 2:
                state["square"] = torch.zeros_like(gradient)
        state["step"] += 1
        mean = state["mean"].lerp_(gradient, 1 - momentum)
        if gradient.ndim < 2:
            square = state["square"].lerp_(gradient**2, 1 - BETA2) / (1 - BETA2 ** state["step"])
            return mean / (1 - momentum ** state["step"]) / (square.sqrt() + 1e-8)
        matrix = gradient.lerp(mean, momentum).flatten(1)  # Nesterov's look ahead
        return orthogonalise(matrix).reshape(gradient.shape) * (ADAM_RMS * max(matrix.shape) ** 0.5)
