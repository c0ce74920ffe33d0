"""Keeps networks away from two faulty channels-last kernels. The maths stays the same.

- Before torch 2.14.1, the backward pass of CUDA's `avg_pool2d` ignores the padding, and gives
  wrong gradients with no error. The contiguous kernel is right in every version.
- On CPUs, oneDNN writes out of bounds in the backward pass of a strided 1 x 1 convolution with
  few input channels, such as the one that reads the image in MobileOne and FastViT.
"""

from functools import partial

import torch
from torch import Tensor, nn

SAFE_POOL_DEVICES = ("cpu",)
# Blocks of torchvision and timm that call F.avg_pool2d on their input, with padding.
POOLING_BLOCKS = {"InceptionA", "InceptionC", "InceptionE", "GatherExcite"}
FEW_CHANNELS = 16  # the floats in an AVX-512 register; with AVX2, the fault is below 8


def avoid_faulty_kernels(model: nn.Module) -> None:
    for layer in model.modules():
        is_padded_pool = isinstance(layer, nn.AvgPool2d) and layer.padding not in (0, (0, 0))
        if is_padded_pool or type(layer).__name__ in POOLING_BLOCKS:
            layer.register_forward_pre_hook(_before_pool)
        elif isinstance(layer, nn.Conv2d) and _is_narrow_and_strided(layer):
            layer.register_forward_pre_hook(partial(_subsample, layer.stride))
            layer.stride = (1, 1)


def safe_to_pool(x: Tensor) -> Tensor:
    if x.device.type in SAFE_POOL_DEVICES or not x.requires_grad:
        return x
    # `contiguous()` would leave a 1 x 1 map with its channels-last strides.
    return x.clone(memory_format=torch.contiguous_format)


def _before_pool(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return safe_to_pool(inputs[0])


def _is_narrow_and_strided(conv: nn.Conv2d) -> bool:
    is_pointwise = conv.kernel_size == (1, 1) and conv.padding == (0, 0)
    return is_pointwise and conv.stride != (1, 1) and conv.weight.shape[1] < FEW_CHANNELS


def _subsample(stride: tuple[int, ...], conv: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0][:, :, :: stride[0], :: stride[1]]
