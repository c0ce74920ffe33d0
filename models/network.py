"""A network as layer groups in running order, so that any prefix can be frozen and cached."""

import hashlib
import math
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from ..utils.training.recompute import recomputed
from .backbones.base import Layout
from .backbones.merging import Merge
from .backbones.workarounds import avoid_faulty_kernels


def drop_patches(tokens: Tensor, fraction: float, prefix: int) -> Tensor:
    """Keep the prefix tokens in order, and random patches of each image [B, tokens, C]."""
    order = torch.rand(tokens.shape[:2], device=tokens.device)
    order[:, :prefix] = torch.arange(-prefix, 0, device=tokens.device)
    kept = order.argsort(1)[:, : max(prefix + 1, round(tokens.shape[1] * (1 - fraction)))]
    return tokens.take_along_dim(kept[..., None], dim=1)


class Network(nn.Module):
    """Takes images in 0-1 and normalises them itself. The last group is the head.

    One tensor passes from each group to the next, with the batch as its first axis.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, groups: dict[str, nn.Module], mean: Sequence[float], std: Sequence[float]
    ) -> None:
        super().__init__()
        self.groups = nn.ModuleDict(groups)
        avoid_faulty_kernels(self.groups)
        self.frozen: set[str] = set()
        self.patch_drop = 0.0  # the fraction of a ViT's patches that its trained blocks skip
        self.recompute = False  # whether trained groups run again for backward, to save memory
        self.layout: Layout = "NCHW"  # of the backbone's output before `pool`; never NHWC
        self.prefix_tokens = 0  # the class and register tokens, which come before the patches
        self.register_buffer("mean", torch.tensor(mean, dtype=torch.float32).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(std, dtype=torch.float32).view(-1, 1, 1))

    def forward(
        self, x: Tensor, *context: Tensor, start: int = 0, stop: int | None = None
    ) -> Tensor:
        """Run groups `start` to `stop`. `context`, such as a detector's boxes, goes to the head."""
        if start == 0:
            x = (x - self.mean) / self.std
        if x.ndim == 4:
            x = x.contiguous(memory_format=torch.channels_last)
        groups = list(self.groups.values())
        may_drop = self.patch_drop > 0
        for group in groups[start:stop]:
            if may_drop and group.training and x.ndim == 3:
                x, may_drop = drop_patches(x, self.patch_drop, self.prefix_tokens), False
            if group is groups[-1]:
                x = group(x, *context)
            else:
                x = recomputed(group, x) if self.recompute and group.training else group(x)
        return x

    def patch_map(self, tokens: Tensor, size: Sequence[int]) -> Tensor:
        """Tokens [B, prefix + patches, C] of images of `size` -> [B, C, rows, columns]."""
        patches = tokens[:, self.prefix_tokens :].transpose(1, 2)
        count = patches.shape[2]
        divisors = (rows for rows in range(1, count + 1) if count % rows == 0)
        rows = min(divisors, key=lambda rows: abs(math.log(rows**2 / count * size[1] / size[0])))
        return patches.unflatten(2, (rows, -1))

    def place(self, device: torch.device) -> Self:
        """Channels-last is the faster layout for convolutions, on CPUs and GPUs alike."""
        return self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def digest(self, stop: int) -> str:
        """Changes whenever the output of the first `stop` groups could."""
        prefix = nn.ModuleList(list(self.groups.values())[:stop])
        layers = [layer if isinstance(layer, Merge) else type(layer) for layer in prefix.modules()]
        digest = hashlib.sha256(repr(layers).encode())
        for tensor in (self.mean, self.std, *prefix.state_dict().values()):
            digest.update(tensor.cpu().contiguous().numpy().data)
        return digest.hexdigest()

    def set_output_bias(self, bias: np.ndarray) -> None:
        self.get_parameter("groups.head.out.bias").data.copy_(torch.from_numpy(bias))

    def freeze(self, lrs: Sequence[float]) -> None:
        """Freeze the groups whose lr is 0, and unfreeze the others."""
        self.frozen = {name for name, lr in zip(self.groups, lrs, strict=True) if lr == 0}
        for name, group in self.groups.items():
            group.requires_grad_(name not in self.frozen)

    def train(self, mode: bool = True) -> Self:
        """Frozen groups stay in eval mode, so that their BatchNorm statistics do not move."""
        super().train(mode)
        for name in self.frozen:
            self.groups[name].eval()
        return self
