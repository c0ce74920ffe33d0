"""Losses. Each gives named metrics with a value for every sample; "loss" is the one minimised."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Criterion = Callable[[Tensor, Tensor], dict[str, Tensor]]


def class_logits(outputs: Tensor) -> Tensor:
    """A single logit z becomes (0, z), whose softmax is z's sigmoid."""
    return F.pad(outputs, (1, 0)) if outputs.shape[1] == 1 else outputs


def classification_loss(
    outputs: Tensor, targets: Tensor, smoothing: float = 0
) -> dict[str, Tensor]:
    """Cross-entropy, which for a single logit is exactly BCE with logits.

    `targets` are classes [B], or fractions [B, K] after MixUp or CutMix.
    """
    logits = class_logits(outputs)
    truth = targets if targets.ndim == 1 else targets.argmax(1)
    return {
        "loss": F.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing),
        "accuracy": torch.eq(logits.argmax(1), truth).float(),
    }


def multilabel_loss(outputs: Tensor, targets: Tensor, smoothing: float = 0) -> dict[str, Tensor]:
    """BCE, summed over the tags of each image. `targets` [B, K] are from 0 to 1."""
    smoothed = targets * (1 - smoothing) + smoothing / 2
    return {"loss": F.binary_cross_entropy_with_logits(outputs, smoothed, reduction="none").sum(1)}


def regression_loss(outputs: Tensor, targets: Tensor, absolute: bool = False) -> dict[str, Tensor]:
    """On standardised numbers [B, K]. Absolute errors aim at the median, not the mean."""
    if absolute:
        return {"loss": F.smooth_l1_loss(outputs, targets, reduction="none", beta=0.1).sum(1)}
    return {"loss": F.mse_loss(outputs, targets, reduction="none").sum(1)}
