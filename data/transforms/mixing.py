"""MixUp and CutMix: each image is mixed with another of its batch, and so is its target."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .cutout import draw_spans
from .presets import Augmentation
from .rng import chance, send


def mix(
    images: Tensor, targets: Tensor, classes: int, augmentation: Augmentation
) -> tuple[Tensor, Tensor]:
    """MixUp or CutMix of each image with the one before it, and soft targets [B,classes]."""
    mixup, cutmix = augmentation.mixup, augmentation.cutmix
    if not (mixup or cutmix):
        return images, targets
    count, _, height, width = images.shape
    cut = chance(0.5 if mixup and cutmix else float(cutmix > 0), count)
    alpha = torch.where(cut, float(cutmix), float(mixup)).double()  # small alphas underflow floats
    fraction = torch.distributions.Beta(alpha, alpha).sample().float()  # the other image's

    # Its weight at a pixel is row x column: a box for CutMix, `fraction` everywhere for MixUp.
    rows, columns = (draw_spans((fraction.sqrt() * n).round().long(), n) for n in (height, width))
    rows, columns = rows.where(cut[:, None], fraction[:, None]), columns.where(cut[:, None], 1)
    weight = send(rows, images)[:, None, :, None] * send(columns, images)[:, None, None, :]
    fraction = send(rows.mean(1) * columns.mean(1), targets)[:, None]  # a box may have been clipped
    soft = F.one_hot(targets.long(), classes).float() if targets.ndim == 1 else targets
    return images.lerp(images.roll(1, 0), weight), soft.lerp(soft.roll(1, 0), fraction)
