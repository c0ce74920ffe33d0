"""BatchNorm folded into the convolution before it, which spares inference a pass over each map."""

import copy
from itertools import pairwise
from typing import TypeVar

from torch import nn

Model = TypeVar("Model", bound=nn.Module)
# torchvision's blocks in which, as in a Sequential, a convolution feeds only the norm after it.
BLOCKS = {"BasicBlock", "Bottleneck", "BasicConv2d", "_DenseLayer"}


def _pairs(model: nn.Module) -> list[tuple[nn.Module, str, str]]:
    """Each (parent, convolution, norm)."""
    return [
        (parent, first, second)
        for parent in model.modules()
        if type(parent).forward is nn.Sequential.forward or type(parent).__name__ in BLOCKS
        for (first, conv), (second, norm) in pairwise(parent.named_children())
        if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d)
    ]


def fuse_conv_bn(model: Model) -> Model:
    """The model in eval mode, or a copy with the same outputs, which shares the other layers."""
    if not _pairs(model.eval()):
        return model
    model = copy.deepcopy(model, {id(t): t for t in (*model.parameters(), *model.buffers())})
    for parent, conv_name, norm_name in _pairs(model):
        conv, norm = getattr(parent, conv_name), getattr(parent, norm_name)
        statistics = norm.running_mean, norm.running_var, norm.eps
        conv.weight, conv.bias = nn.utils.fuse_conv_bn_weights(
            conv.weight, conv.bias, *statistics, norm.weight, norm.bias
        )
        setattr(parent, norm_name, nn.Identity())
    return model
