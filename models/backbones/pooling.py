"""Keeps padded average pooling out of the channels-last layout on GPUs.

Before torch 2.14.1, CUDA's channels-last `avg_pool2d` ignores the padding in its backward pass,
and gives wrong gradients with no error. The contiguous kernel is right in every version.
"""

import torch
from torch import Tensor, nn

SAFE_DEVICES = ("cpu",)
# Blocks of torchvision and timm that call F.avg_pool2d on their input, with padding.
POOLING_BLOCKS = {"InceptionA", "InceptionC", "InceptionE", "GatherExcite"}


def safe_to_pool(x: Tensor) -> Tensor:
    if x.device.type in SAFE_DEVICES or not x.requires_grad:
        return x
    # `contiguous()` would leave a 1 x 1 map with its channels-last strides.
    return x.clone(memory_format=torch.contiguous_format)


def guard_average_pools(model: nn.Module) -> None:
    for layer in model.modules():
        is_padded = isinstance(layer, nn.AvgPool2d) and layer.padding not in (0, (0, 0))
        if is_padded or type(layer).__name__ in POOLING_BLOCKS:
            layer.register_forward_pre_hook(_guard)


def _guard(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return safe_to_pool(inputs[0])
