"""What each architecture's builder returns: a network without a head, and how to read its files."""

import re
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

State = dict[str, Tensor]


@dataclass(frozen=True)
class Backbone:
    """`groups` end in a map [B, C, H, W] or in tokens [B, 1 + patches, C], class token first."""

    groups: dict[str, nn.Module]  # in running order; the last is a Sequential, which takes `pool`
    channels: int  # C
    pool: nn.Module  # the groups' output -> [B, features]
    features: int
    classifier: nn.Module | None = None  # the groups' output -> ImageNet's 1000 logits
    source: nn.Module | None = None  # the same layers, if weight files know them by other names
    convert: Callable[[State], State] = dict  # a file's tensors -> the keys of `layers()`

    def layers(self) -> nn.Module:
        """Every layer that a weight file fills."""
        if self.source is not None:
            return self.source
        return chain(**self.groups, top=self.classifier or self.pool)


class ClassToken(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x[:, 0]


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
