"""From stored pixels [B,C,H,W] to the model's input, a batch at a time, on the pixels' device.

Integers come out in 0-1 and floats keep their range. The model does its own normalising.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ...utils.options import Size
from . import colour, filters
from .cutout import cut_holes
from .geometry import resample, warp
from .mixing import mix
from .presets import Augmentation
from .rng import chance, sometimes, uniform, within

__all__ = ["augment", "mix", "resize"]

CHUNK_BYTES = 5 << 20  # of float pixels that a CPU takes through every step before the next lot

Operation = Callable[[Tensor], Tensor]


def resize(pixels: Tensor, size: Size) -> Tensor:
    """The plain path of validation, prediction and export."""
    return resample(_to_float(pixels, torch.preserve_format, copy=False), size)


def augment(pixels: Tensor, size: Size, augmentation: Augmentation) -> Tensor:
    """`resize` with separate draws for each image, from torch's global generators."""
    a = augmentation
    if a == Augmentation(mixup=a.mixup, cutmix=a.cutmix) or not len(pixels):
        return resize(pixels, size)
    out = torch.empty((*pixels.shape[:2], *size), device=pixels.device)
    step = math.ceil(CHUNK_BYTES / 4 / pixels[0].numel()) if pixels.is_cpu else len(pixels)
    step = max(step, torch.get_num_threads())
    for chunk, views in zip(pixels.split(step), out.split(step), strict=True):
        warp(_recolour(chunk, a), a, out=views)
        sometimes(views, a.cutout, lambda x: cut_holes(x, a.cutout_holes, a.cutout_size))
    return out


def _to_float(pixels: Tensor, layout: torch.memory_format, copy: bool) -> Tensor:
    if pixels.is_floating_point():
        return pixels.to(torch.float32, memory_format=layout, copy=copy)
    return pixels.to(torch.float32, memory_format=layout).div_(torch.iinfo(pixels.dtype).max)


def _recolour(pixels: Tensor, a: Augmentation) -> Tensor:
    """Everything that happens at the stored size."""
    images = _to_float(pixels, torch.contiguous_format, copy=True)

    def clamped(x: Tensor) -> Tensor:
        return x if pixels.is_floating_point() else x.clamp_(0, 1)

    def in_range(operation: Operation) -> Operation:
        """Only 8-bit data can be trusted to fill 0-1. Other images are stretched to it and back."""

        def stretched(x: Tensor) -> Tensor:
            low, span = colour.own_range(x)
            return operation((x - low).div_(span)).mul_(span).add_(low)

        return lambda x: clamped(operation(x) if pixels.dtype == torch.uint8 else stretched(x))

    def clahe(x: Tensor) -> Tensor:
        return colour.clahe(x, uniform(*a.tone_clip, len(x)))

    def brighten(x: Tensor) -> Tensor:
        return x + colour.per_image(within(a.tone_change, len(x)), x)

    def stretch(x: Tensor) -> Tensor:
        gain = colour.per_image(1 + within(a.tone_change, len(x)), x)
        return x.mean((1, 2, 3), keepdim=True).lerp(x, gain)

    def shift_hsv(x: Tensor) -> Tensor:
        limits = a.hsv_hue, a.hsv_saturation, a.hsv_value
        return colour.shift_hsv(x, *(within(limit, len(x)) for limit in limits))

    def noise(x: Tensor) -> Tensor:
        return filters.add_noise(x, uniform(*a.noise_sigma, len(x)))

    def motion_blur(x: Tensor) -> Tensor:
        return filters.motion_blur(x, uniform(3, a.blur_length, len(x)), within(math.pi, len(x)))

    sometimes(images, a.tone, in_range(clahe), in_range(brighten), in_range(stretch))
    sometimes(images, a.hsv, in_range(shift_hsv))
    if a.brightness or a.contrast or a.saturation or a.hue or a.grey:
        count = len(images)
        brightness, contrast = 1 + within(a.brightness, count), 1 + within(a.contrast, count)
        saturation = (1 + within(a.saturation, count)) * ~chance(a.grey, count)
        images = colour.jitter(images, brightness, contrast, saturation, within(a.hue, count))
        images = clamped(images)
    sometimes(images, a.noise, in_range(noise))
    sometimes(images, a.blur, motion_blur, filters.median_blur, filters.box_blur)
    return images
