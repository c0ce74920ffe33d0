"""The operations that NASNet's and PNASNet's cells are made of, with TensorFlow's padding."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .base import chain
from .workarounds import safe_to_pool

# On a CPU, the convolution kernels are much slower than a matrix product for maps of up
# to this many pixels. Small images spend nearly all their time on such maps.
SMALL_MAP = 16


def batch_norm(channels: int) -> nn.BatchNorm2d:
    return nn.BatchNorm2d(channels, eps=1e-3)


def pad_same(x: Tensor, kernel: int, stride: int, value: float = 0.0) -> tuple[Tensor, list[int]]:
    """TensorFlow's "same" padding, whose odd pixel goes at the end.

    Returns `x` and the even padding that the operation should still add, which saves a copy.
    """
    rows, columns = (max(kernel - (side % stride or stride), 0) for side in x.shape[2:])
    if rows % 2 == columns % 2 == 0:
        return x, [rows // 2, columns // 2]
    edges = (columns // 2, columns - columns // 2, rows // 2, rows - rows // 2)
    return F.pad(x, edges, value=value), [0, 0]


def is_small(x: Tensor) -> bool:
    return x.is_cpu and x.shape[2] * x.shape[3] <= SMALL_MAP and not torch.compiler.is_compiling()


class Pointwise(nn.Conv2d):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__(inputs, outputs, 1, stride, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        if not is_small(x):
            return super().forward(x)
        pixels = x[:, :, :: self.stride[0], :: self.stride[0]].permute(0, 2, 3, 1)
        return F.linear(pixels.contiguous(), self.weight.flatten(1), self.bias).permute(0, 3, 1, 2)


class Depthwise(nn.Conv2d):
    def __init__(self, channels: int, kernel: int, stride: int) -> None:
        super().__init__(channels, channels, kernel, stride, groups=channels, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        kernel, stride = self.kernel_size[0], self.stride[0]
        if not is_small(x):
            x, padding = pad_same(x, kernel, stride)
            return F.conv2d(x, self.weight, None, stride, padding, groups=self.groups)
        batch, channels, height, width = x.shape
        if height == width == 1:
            return x * self.weight[:, 0, kernel // 2, kernel // 2, None, None]
        # One matrix a channel, from its input pixels to its output pixels.
        rows, columns = (taps(side, kernel, stride).to(self.weight) for side in (height, width))
        joins = torch.einsum("kyY,lxX->klyxYX", rows, columns).reshape(kernel**2, -1)
        matrices = (self.weight.flatten(1) @ joins).view(channels, height * width, -1)
        pixels = transposed(x.permute(0, 2, 3, 1), channels).view(channels, batch, -1)
        y = transposed(torch.bmm(pixels, matrices), batch * matrices.shape[2])
        return y.view(batch, rows.shape[2], columns.shape[2], channels).permute(0, 3, 1, 2)


def transposed(x: Tensor, columns: int) -> Tensor:
    """`x` as a matrix, transposed and flat. Flattening makes its gradient contiguous too."""
    return x.flatten().view(-1, columns).t().flatten()


def taps(side: int, kernel: int, stride: int) -> Tensor:
    """[kernel, side, outputs]: whether a tap of the kernel joins an input to an output."""
    before = max(kernel - (side % stride or stride), 0) // 2
    offsets = torch.arange(side)[:, None] - torch.arange(0, side, stride) + before
    return offsets == torch.arange(kernel)[:, None, None]


def pool(x: Tensor, kind: str, stride: int) -> Tensor:
    """3 x 3 "max" or "avg" pooling, in which the padding does not count."""
    if x.shape[2] == x.shape[3] == 1:
        return x
    if kind == "max":
        x, padding = pad_same(x, 3, stride, -math.inf)
        return F.max_pool2d(x, 3, stride, padding)
    if stride == 1:
        return F.avg_pool2d(safe_to_pool(x), 3, 1, 1, count_include_pad=False)

    def average(x: Tensor) -> Tensor:
        x, padding = pad_same(x, 3, stride)
        return F.avg_pool2d(safe_to_pool(x) if any(padding) else x, 3, stride, padding)

    return average(x) / average(torch.ones_like(x[:1, :1]))


def projection(inputs: int, outputs: int) -> nn.Module:
    return chain(relu=nn.ReLU(), conv=Pointwise(inputs, outputs), bn=batch_norm(outputs))


def separable(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Module:
    """The papers' "separable convolution", applied twice. The caller applies the first ReLU."""
    return chain(
        depthwise1=Depthwise(inputs, kernel, stride),
        pointwise1=Pointwise(inputs, outputs),
        bn1=batch_norm(outputs),
        relu2=nn.ReLU(inplace=True),
        depthwise2=Depthwise(outputs, kernel, 1),
        pointwise2=Pointwise(outputs, outputs),
        bn2=batch_norm(outputs),
    )


class Halve(nn.Module):
    """A projection that halves the sides: half its channels see even pixels, and half odd ones."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.even = Pointwise(inputs, outputs // 2, stride=2)
        self.odd = Pointwise(inputs, outputs // 2, stride=2)
        self.bn = batch_norm(outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(x)
        shifted = F.pad(x, (0, 1, 0, 1))[:, :, 1:, 1:]
        return self.bn(torch.cat([self.even(x), self.odd(shifted)], dim=1))
