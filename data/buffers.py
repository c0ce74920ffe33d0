"""Batch-sized CPU tensors on recycled memory.

malloc hands large blocks back to the system, and faulting in the next costs as much as warping it.
"""

import math
import weakref
from collections import deque

import torch
from torch import Tensor

_spare: deque[Tensor] = deque(maxlen=2)  # a loop holds one batch while it makes the next


def empty(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Like `torch.empty`. The memory is reused only once the tensor and its views are gone."""
    if device.type != "cpu":
        return torch.empty(shape, device=device)
    length = math.prod(shape)
    memory = _spare.pop() if _spare else torch.empty(0)
    if not length <= len(memory) <= 2 * length:
        memory = torch.empty(length)
    lease = memory.numpy()[:length]  # lives exactly as long as the new tensor's storage
    weakref.finalize(lease, _spare.append, memory)
    return torch.from_numpy(lease).view(shape)
