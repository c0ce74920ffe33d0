"""Muon (Jordan et al. 2024): momentum, orthogonalised, for weights. AdamW for biases and norms."""

from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import Any

import torch
from torch import Tensor

from .scaling import unscale_for_step

# A quintic in the singular values, which takes each of them close to 1 in a few rounds.
LINEAR, CUBIC, QUINTIC, ROUNDS = 3.4445, -4.775, 2.0315, 4
ADAM_RMS = 0.2  # Updates are scaled to AdamW's usual size, so that one lr suits both.
BETA2 = 0.999


def orthogonalise(matrices: list[Tensor]) -> list[Tensor]:
    """Each matrix with its singular values near 1, times the root of its longer side.

    Newton-Schulz iteration runs on the Gram matrices, so the long side is used just twice, and
    matrices with the same short side share their kernels.
    """
    wide = [m if m.shape[0] <= m.shape[1] else m.T for m in matrices]
    for side in {len(m) for m in wide}:
        alike = [index for index, m in enumerate(wide) if len(m) == side]
        factors = _inverse_roots(torch.stack([wide[i] @ wide[i].T for i in alike]))
        for index, factor in zip(alike, factors, strict=True):
            matrix = wide[index]
            wide[index] = matrix.addmm(factor, matrix, beta=0, alpha=matrix.shape[1] ** 0.5)
    return [w if w.shape == m.shape else w.T for w, m in zip(wide, matrices, strict=True)]


def _inverse_roots(grams: Tensor) -> Tensor:
    """Roughly, of [count, side, side]."""
    traces = grams.diagonal(0, 1, 2).sum(1)[:, None, None] + 1e-14
    grams, factors = grams / traces, list[Tensor]()
    for _ in range(ROUNDS):
        if factors:
            grams = factors[-1] @ grams @ factors[-1]
        factors.append(torch.baddbmm(grams, grams, grams, beta=CUBIC, alpha=QUINTIC))
        factors[-1].diagonal(0, 1, 2).add_(LINEAR)
    return reduce(torch.bmm, reversed(factors)) * traces.rsqrt()


class Muon(torch.optim.Optimizer):
    """torch's own takes only 2-D weights, and computes in bfloat16, which many CPUs lack."""

    _step_supports_amp_scaling = True  # see scaling.py

    def __init__(self, groups: list[dict[str, Any]], momentum: float) -> None:
        super().__init__(groups, {"lr": 0.0, "weight_decay": 0.0, "momentum": momentum})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        taken = unscale_for_step(self) if hasattr(self, "found_inf") else 1.0
        for group, is_matrix in product(self.param_groups, (True, False)):
            lr, momentum = group["lr"], group["momentum"]
            weights = [
                p for p in group["params"] if p.grad is not None and (p.ndim > 1) == is_matrix
            ]
            if not weights:
                continue
            gradients, states = [p.grad for p in weights], [self._advance(p) for p in weights]
            means = [state["mean"] for state in states]
            _move_towards(means, gradients, (1 - momentum) * taken)
            if is_matrix:
                # Nesterov's look ahead
                updates = _muon_updates(torch._foreach_lerp(gradients, means, momentum))
            else:
                squares = [state["square"] for state in states]
                _move_towards(squares, torch._foreach_pow(gradients, 2), (1 - BETA2) * taken)
                updates = _adam_updates(means, squares, [s["step"] for s in states], momentum)
            if isinstance(taken, Tensor):
                torch._foreach_mul_(updates, taken)
            if group["weight_decay"]:
                torch._foreach_mul_(weights, 1 - lr * group["weight_decay"] * taken)
            torch._foreach_sub_(weights, updates, alpha=lr * (ADAM_RMS if is_matrix else 1))

    def _advance(self, weight: Tensor) -> dict[str, Any]:
        if not (state := self.state[weight]):
            state.update(step=0, mean=torch.zeros_like(weight))
            if weight.ndim < 2:
                state["square"] = torch.zeros_like(weight)
        state["step"] += 1  # A dropped step counts too, which moves only the bias correction.
        return state


def _move_towards(averages: list[Tensor], values: Sequence[Tensor], rate: Any) -> None:
    """`rate` may be a tensor, with which `_foreach_lerp_` would take one kernel a tensor."""
    if not isinstance(rate, Tensor):
        torch._foreach_lerp_(averages, list(values), rate)
        return
    changes = torch._foreach_sub(list(values), averages)
    torch._foreach_mul_(changes, rate)
    torch._foreach_add_(averages, changes)


def _muon_updates(directions: Sequence[Tensor]) -> list[Tensor]:
    # Channels go last, as they lie in memory, so that nothing is copied.
    moved = [direction.movedim(1, -1) for direction in directions]
    matrices = orthogonalise([each.flatten(1) for each in moved])
    return [m.reshape(each.shape).movedim(-1, 1) for m, each in zip(matrices, moved, strict=True)]


def _adam_updates(
    means: list[Tensor], squares: list[Tensor], steps: list[int], beta1: float
) -> list[Tensor]:
    roots = torch._foreach_sqrt(torch._foreach_div(squares, [1 - BETA2**step for step in steps]))
    torch._foreach_add_(roots, 1e-8)
    torch._foreach_mul_(roots, [1 - beta1**step for step in steps])
    return list(torch._foreach_div(means, roots))
