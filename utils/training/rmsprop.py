"""RMSprop that drops an overflowed step on the device, as torch's fused optimisers do."""

from typing import Any

import torch

from .scaling import unscale_for_step


class RMSprop(torch.optim.RMSprop):
    """Without momentum or centring. With torch's own, AMP's scaler waits for the GPU each step."""

    _step_supports_amp_scaling = True  # see scaling.py

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        if not hasattr(self, "found_inf"):
            return super().step(closure)
        taken = unscale_for_step(self)
        for group in self.param_groups:
            weights = [p for p in group["params"] if p.grad is not None]
            if not weights:
                continue
            for p in (p for p in weights if not self.state[p]):
                self.state[p].update(step=torch.zeros(()), square_avg=torch.zeros_like(p))
            grads = [p.grad for p in weights]
            squares = [self.state[p]["square_avg"] for p in weights]
            if group["weight_decay"]:
                torch._foreach_add_(grads, weights, alpha=group["weight_decay"])
                torch._foreach_mul_(grads, taken)
            torch._foreach_mul_(squares, 1 - taken * (1 - group["alpha"]))
            torch._foreach_addcmul_(squares, grads, grads, 1 - group["alpha"])
            roots = torch._foreach_sqrt(squares)
            torch._foreach_add_(roots, group["eps"])
            torch._foreach_addcdiv_(weights, grads, roots, -group["lr"])
        return None
