"""Noise and blurs on float images [B,C,H,W]. Each parameter is a CPU tensor [B]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .rng import send


def add_noise(images: Tensor, sigma: Tensor) -> Tensor:
    """Sampling normals is slow on a CPU, so all images take their noise from one long sample."""
    length = images[0].numel()
    field = torch.randn(2 * length, device=images.device)
    starts = torch.randint(length, (len(images),)).tolist()
    noise = torch.stack([field[start : start + length] for start in starts]).view(images.shape)
    return noise.mul_(send(sigma, images).view(-1, 1, 1, 1)).add_(images)


def motion_blur(images: Tensor, length: Tensor, angle: Tensor) -> Tensor:
    """Averages along a centred line, `length` pixels long, at `angle` radians."""
    reach = int(length.max()) // 2
    x = torch.arange(-reach, reach + 1.0)
    y, cos, sin = x[:, None], angle.cos().view(-1, 1, 1), angle.sin().view(-1, 1, 1)
    along, across = (x * cos + y * sin).abs(), (y * cos - x * sin).abs()
    kernels = ((length.view(-1, 1, 1) + 1) / 2 - along).clamp(0, 1) * (1 - across).clamp(min=0)
    kernels = (kernels / kernels.sum((1, 2), keepdim=True)).repeat_interleave(images.shape[1], 0)
    planes = _pad(images, reach).flatten(0, 1)  # a depthwise convolution gives each its own kernel
    return F.conv2d(planes, send(kernels[:, None], images), groups=len(planes)).view_as(images)


def box_blur(images: Tensor) -> Tensor:
    """The mean of each 3x3 window."""
    above, level, below = _neighbours(_pad(images, 1), dim=2)
    left, centre, right = _neighbours((above + level).add_(below), dim=3)
    return (left + centre).add_(right).div_(9)


def median_blur(images: Tensor) -> Tensor:
    """The median of each 3x3 window, from its sorted columns: far faster than a general sort."""
    above, level, below = _neighbours(_pad(images, 1), dim=2)
    lower, upper = torch.minimum(above, level), torch.maximum(above, level)
    lows = _neighbours(torch.minimum(lower, below), dim=3)
    middles = _neighbours(below.clamp(lower, upper), dim=3)
    highs = _neighbours(upper.clamp_(min=below), dim=3)
    highest_low = torch.maximum(lows[0], lows[1]).clamp_(min=lows[2])
    lowest_high = torch.minimum(highs[0], highs[1]).clamp_(max=highs[2])
    return _median(highest_low, _median(*middles), lowest_high)


def _median(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    return torch.minimum(a, b).clamp_(min=torch.maximum(a, b).clamp_(max=c))


def _neighbours(padded: Tensor, dim: int) -> list[Tensor]:
    return [padded.narrow(dim, start, padded.shape[dim] - 2) for start in range(3)]


def _pad(images: Tensor, reach: int) -> Tensor:
    return F.pad(images, [reach] * 4, mode="replicate")
