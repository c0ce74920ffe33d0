"""The image size and the recipe that an architecture gets when the user names none."""

import math
from typing import Any

from ..utils.cli import Flags
from ..utils.errors import require
from ..utils.options import Size
from ..utils.training.optim import OptimOptions
from .build import ModelOptions, chosen_weights, has_weights
from .registry import Arch, find_arch

# The recipe on cached features has a budget in pixels: small sets get larger images, more epochs.
PIXELS_AN_EPOCH, PIXELS_IN_ALL, FEWEST_EPOCHS, MOST_EPOCHS = 6e7, 2.5e8, 2, 10
SMALLEST_SIDE, USUAL_SIDE, MOST_ENLARGED = 112, 172, 1.25
WIDEST_ASPECT, HEAD_LR, TOKEN_HEAD_LR = 4, 1e-3, 2e-3
PROBE_EPOCHS, SETTLE_EPOCHS = 3, 8


def fit_size(arch: Arch, size: tuple[float, float]) -> Size:
    """The nearest size that the architecture takes."""
    if arch.fixed_size:
        return arch.size, arch.size
    height, width = (
        max(arch.min_size, round(side / arch.multiple) * arch.multiple) for side in size
    )
    return height, width


def choose_size(options: ModelOptions, wanted: Size | None, own: Size, images: int) -> Size:
    """The size asked for, or the images' own shape, at no more than the architecture's area."""
    arch = find_arch(options.arch)
    if wanted:
        require(
            min(wanted) >= arch.min_size and (not arch.fixed_size or set(wanted) == {arch.size}),
            f"--image-size must be {'exactly' if arch.fixed_size else 'at least'} "
            f"{arch.min_size} for {options.arch}",
        )
        return fit_size(arch, wanted)
    side = min(math.sqrt(own[0] * own[1]), arch.size)
    if has_weights(options):  # Pretrained filters see little in a thumbnail.
        side = max(side, SMALLEST_SIDE)
        if arch.frozen:
            # More patches tell finer classes apart, even if they come from enlarging.
            largest = min(max(side * MOST_ENLARGED, USUAL_SIDE), arch.size)
            side = min(max(math.sqrt(PIXELS_AN_EPOCH / images), min(side, USUAL_SIDE)), largest)
    stretch = math.sqrt(min(max(own[1] / own[0], 1 / WIDEST_ASPECT), WIDEST_ASPECT))
    return fit_size(arch, (side / stretch, side * stretch))


def default_recipe(flags: Flags, size: Size, images: int, bands: int) -> dict[str, Any]:
    """Option values by name. What the user typed goes over them."""
    options = flags.over(ModelOptions())
    arch = find_arch(options.arch)
    # The table's rates are for adaptive steps.
    scale = 10 if flags.over(OptimOptions()).optimizer == "sgd" else 1
    if not has_weights(options):
        return {"lr": arch.scratch_lr * scale}
    is_torchvision_tag = chosen_weights(options).isupper() and not arch.weights.isupper()
    lr = Arch.lr if is_torchvision_tag else arch.lr
    if not arch.frozen or bands > 3:  # Further bands are learned in the first layer.
        return {"lr": lr * scale, "head_boost": max(1.0, HEAD_LR / lr)}
    pixels = images * size[0] * size[1]
    settles = pixels < 2 * PIXELS_AN_EPOCH and options.head in ("linear", "token")
    return {
        "lr": lr * scale,
        "head_boost": TOKEN_HEAD_LR / lr,
        "head": "token",
        "freeze": arch.frozen,
        "augment": "none",
        "patch_drop": 0.6,
        "batch_size": 16,
        "epochs": min(max(round(PIXELS_IN_ALL / pixels), FEWEST_EPOCHS), MOST_EPOCHS),
        "head_epochs": PROBE_EPOCHS if flags.values.get("epochs") == 0 else 0,
        "settle_epochs": SETTLE_EPOCHS if settles else 0,
        # A small validation share would pick an epoch by chance.
        "best_by": "loss" if flags.values.get("patience") else "last",
    }
