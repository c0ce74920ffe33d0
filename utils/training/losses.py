"""Losses. Each gives named measures with a value for every sample; "loss" is the one minimised."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Loss = Callable[[Tensor, Tensor], dict[str, Tensor]]
DELTA_SCALE = 5.0  # Networks predict box deltas times this, which makes them about 1 in size.


def class_logits(outputs: Tensor) -> Tensor:
    """A single logit z becomes (0, z), whose softmax is z's sigmoid."""
    return F.pad(outputs, (1, 0)) if outputs.shape[1] == 1 else outputs


def classification_loss(
    outputs: Tensor, targets: Tensor, smoothing: float = 0
) -> dict[str, Tensor]:
    """Cross-entropy, which for a single logit is exactly BCE with logits.

    `targets` are classes [B], or shares [B, K] after MixUp or CutMix.
    """
    logits = class_logits(outputs)
    truth = targets if targets.ndim == 1 else targets.argmax(1)
    return {
        "loss": F.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing),
        "accuracy": torch.eq(logits.argmax(1), truth).float(),
    }


def region_loss(outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """The joint loss of outputs [B, R, K + 4] against `models.detection.regions.region_targets`."""
    grades, deltas, weight = targets[..., :-5], targets[..., -5:-1], targets[..., -1]
    each = F.binary_cross_entropy_with_logits(
        outputs[..., :-4], grades.clamp(min=0), reduction="none"
    )
    class_loss = (each * (grades >= 0)).sum(2).mean(1)
    box_loss = (_delta_loss(outputs[..., -4:], deltas) * weight).mean(1)
    return {"loss": class_loss + box_loss, "class_loss": class_loss, "box_loss": box_loss}


def crop_class_loss(outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """CatNet's outputs are logits and four deltas, and its targets a class and four deltas."""
    return classification_loss(outputs[:, :-4], targets[:, 0].long())


def crop_box_loss(outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
    return {"loss": _delta_loss(outputs[:, -4:], targets[:, 1:])}


def _delta_loss(deltas: Tensor, targets: Tensor) -> Tensor:
    return F.smooth_l1_loss(deltas, targets, reduction="none", beta=0.2).mean(-1)
