"""What each architecture's builder returns: a network without a head, and how to read its files."""

import re
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor, nn

State = dict[str, Tensor]
# A map with its channels first or last, tokens [B, prefix + patches, C], or pooled features.
Layout = Literal["NCHW", "NHWC", "NLC", "NC"]


@dataclass(frozen=True)
class Backbone:
    groups: dict[str, nn.Module]  # in running order; the last is a Sequential, which takes `pool`
    channels: int  # C
    pool: nn.Module  # the groups' output -> [B, features]
    features: int
    classifier: nn.Module | None = None  # the groups' output -> ImageNet's 1000 logits
    source: nn.Module | None = None  # the same layers, if weight files know them by other names
    convert: Callable[[State], State] = dict  # a file's tensors -> the keys of `layers()`
    layout: Layout = "NCHW"  # of the groups' output
    prefix_tokens: int = 0  # the class and register tokens, which come before the patches
    needs_every_patch: bool = False  # rules out --patch-drop
    input_layers: list[nn.Module] | None = None  # that read the image, if not the first convolution

    def layers(self) -> nn.Module:
        """Every layer that a weight file fills."""
        if self.source is not None:
            return self.source
        return chain(**self.groups, top=self.classifier or self.pool)


class ClassToken(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x[:, 0]


class Permute(nn.Module):
    def __init__(self, *axes: int) -> None:
        super().__init__()
        self.axes = axes

    def forward(self, x: Tensor) -> Tensor:
        return x.permute(self.axes)


def chain(**layers: nn.Module) -> nn.Sequential:
    """A Sequential whose layers have names, which become the keys of a stored run."""
    return nn.Sequential(OrderedDict(layers))


def average_pool(**then: nn.Module) -> nn.Sequential:
    """[B, C, H, W] -> [B, C], and then any further layers."""
    return chain(average=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), **then)


def pooled(groups: dict[str, nn.Module], fc: nn.Linear) -> Backbone:
    """The usual ending of a CNN: average pooling and one linear layer."""
    return Backbone(groups, fc.in_features, average_pool(), fc.in_features, average_pool(fc=fc))


def rename(state: State, rules: dict[str, str | Callable[[re.Match[str]], str]]) -> State:
    """Apply each regular-expression rule in turn to every key."""
    renamed = {}
    for old, tensor in state.items():
        key = old
        for pattern, replacement in rules.items():
            key = re.sub(pattern, replacement, key)
        renamed[f"{old} (given twice)" if key in renamed else key] = tensor
    return renamed
