"""For optimisers that drop an overflowed step on the device, as torch's fused ones do.

If an optimiser has `_step_supports_amp_scaling`, AMP's scaler does not wait for the GPU. It sets
`found_inf` and `grad_scale` on the optimiser for the length of the step.
"""

from typing import Any

import torch
from torch import Tensor


def unscale_for_step(optimizer: Any) -> Tensor:
    """Makes the gradients finite and unscaled. Returns 1, or 0 if the step must be dropped."""
    taken = (optimizer.found_inf == 0).float().reshape(())
    weights = (p for group in optimizer.param_groups for p in group["params"])
    grads = [p.grad.nan_to_num_(0, 0, 0) for p in weights if p.grad is not None]
    torch._foreach_mul_(
        grads, taken if optimizer.grad_scale is None else taken / optimizer.grad_scale.reshape(())
    )
    return taken
