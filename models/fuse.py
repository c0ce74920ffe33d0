"""BatchNorm folded into the convolution before it, which spares inference a pass over each map."""

import copy
from itertools import pairwise

from torch import nn

# Blocks in which, as in a Sequential, a convolution feeds only the norm declared after it.
BLOCKS = {
    "torchvision.models.resnet": ("BasicBlock", "Bottleneck"),
    "torchvision.models.inception": ("BasicConv2d",),
    "torchvision.models.googlenet": ("BasicConv2d",),
    "torchvision.models.densenet": ("_DenseLayer",),
    "timm.models.resnet": ("BasicBlock", "Bottleneck"),
    "timm.models._efficientnet_blocks": ("DepthwiseSeparableConv", "InvertedResidual"),
    "timm.layers.conv_bn_act": ("ConvNormAct",),
}
# Other subclasses may do more than their base class. timm's StdConv2d standardises its weights.
CONVS, NORMS = ("Conv2d", "Pointwise", "Conv2dSame"), ("BatchNorm2d", "BatchNormAct2d")


def _pairs(model: nn.Module) -> list[tuple[nn.Module, str, str]]:
    """Each (parent, convolution, norm)."""
    return [
        (parent, first, second)
        for parent in model.modules()
        if type(parent).forward is nn.Sequential.forward
        or type(parent).__name__ in BLOCKS.get(type(parent).__module__, ())
        for (first, conv), (second, norm) in pairwise(parent._modules.items())
        if type(conv).__name__ in CONVS and type(norm).__name__ in NORMS
    ]


def fuse_conv_bn[Model: nn.Module](model: Model) -> Model:
    """The model in eval mode, or a copy with the same outputs that reuses the other tensors."""
    # Some of timm's layers cache values from their weights in eval mode, until `train` is called.
    if not _pairs(model.train().eval()):
        return model
    model = copy.deepcopy(model, {id(t): t for t in (*model.parameters(), *model.buffers())})
    for parent, conv_name, norm_name in _pairs(model):
        conv, norm = getattr(parent, conv_name), getattr(parent, norm_name)
        statistics = norm.running_mean, norm.running_var, norm.eps
        conv.weight, conv.bias = nn.utils.fuse_conv_bn_weights(
            conv.weight, conv.bias, *statistics, norm.weight, norm.bias
        )
        # timm's BatchNormAct2d holds its activation as a child.
        setattr(parent, norm_name, getattr(norm, "act", nn.Identity()))
    return model
