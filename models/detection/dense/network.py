"""The dense detector's network: taps of a backbone, which feed its head."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ....utils.options import Size
from ....utils.training.recompute import recomputed
from ...network import Network
from .pyramid import STRIDE

TAPS = 4


class DenseNetwork(Network):
    """The head reads several depths of the backbone, which is thus cached whole or not at all."""

    def __init__(self, backbone: Network, size: Size, backbone_size: Size) -> None:
        groups = dict(list(backbone.groups.items())[:-1])
        super().__init__(groups, backbone.mean.flatten().tolist(), backbone.std.flatten().tolist())
        self.prefix_tokens, self.backbone_size = backbone.prefix_tokens, backbone_size
        self.grid = size[0] // STRIDE, size[1] // STRIDE
        self.depth = len(groups)
        self.taps = {math.ceil((self.depth - 1) * (tap + 1) / TAPS) for tap in range(TAPS)}

    def forward(
        self, x: Tensor, *context: Tensor, start: int = 0, stop: int | None = None
    ) -> Tensor:
        """`context` is the images, if `x` is not, and then any windows and flips of theirs."""
        images, *view = context or (x,)
        if start == 0:
            x = self.features(x)
        if stop is not None:
            return x
        return self.groups["head"](x, self.normalise(images), *view)

    def normalise(self, images: Tensor) -> Tensor:
        return ((images - self.mean) / self.std).contiguous(memory_format=torch.channels_last)

    def features(self, images: Tensor) -> Tensor:
        """[B, 1 + places, channels]: a summary of the image, and then its map at STRIDE."""
        x, taps = F.interpolate(self.normalise(images), self.backbone_size, mode="bilinear"), []
        for index, group in enumerate(list(self.groups.values())[: self.depth]):
            x = recomputed(group, x) if self.recompute and group.training else group(x)
            if index in self.taps:
                taps.append(self.tap(x))
        return torch.cat(taps, 2)

    def tap(self, x: Tensor) -> Tensor:
        summary = x[:, :1] if x.ndim == 3 and self.prefix_tokens else None
        if x.ndim == 3:
            x = self.patch_map(x, self.backbone_size)
        elif self.misfit(*x.shape[1:3]) < self.misfit(*x.shape[2:]):  # Swin's are [B, H, W, C].
            x = x.permute(0, 3, 1, 2)
        places = F.interpolate(x, self.grid, mode="bilinear").flatten(2).transpose(1, 2)
        x = torch.cat([places.mean(1, keepdim=True) if summary is None else summary, places], 1)
        return F.layer_norm(x, x.shape[2:])

    def misfit(self, rows: int, columns: int) -> float:
        """How far a map's shape is from the image's."""
        return abs(math.log(rows * self.backbone_size[1] / (columns * self.backbone_size[0])))
