"""The image size and the recipe that an architecture gets when the user names none."""

import math
from typing import Any

from models.archs import Arch, find_arch
from models.build import ModelOptions, has_weights
from utils.errors import require
from utils.optim import OptimOptions
from utils.options import Size

# DINOv2 trains on a budget, counted in pixels: small sets get larger images and more epochs.
PIXELS_AN_EPOCH, PIXELS_IN_ALL = 1e8, 3e8
SMALLEST_SIDE, USUAL_SIDE, FEWEST_EPOCHS, MOST_EPOCHS = 112, 137, 3, 10
WIDEST_ASPECT = 4


def fit_size(arch: Arch, size: tuple[float, float]) -> Size:
    """The nearest size that the architecture takes."""
    if arch.fixed_size:
        return arch.size, arch.size
    height, width = (
        max(arch.min_size, round(side / arch.multiple) * arch.multiple) for side in size
    )
    return height, width


def choose_size(options: ModelOptions, wanted: Size | None, own: Size, images: int) -> Size:
    """The size asked for, or the images' own shape at no more than the architecture's area."""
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
        if options.arch.startswith("dinov2"):
            side = min(side, max(USUAL_SIDE, math.sqrt(PIXELS_AN_EPOCH / images)))
    stretch = math.sqrt(min(max(own[1] / own[0], 1 / WIDEST_ASPECT), WIDEST_ASPECT))
    return fit_size(arch, (side / stretch, side * stretch))


def default_recipe(
    options: ModelOptions, optim: OptimOptions, size: Size, images: int
) -> dict[str, Any]:
    """Option values by name. What the user typed goes over them."""
    arch = find_arch(options.arch)
    scale = 10 if optim.optimizer == "sgd" else 1  # The table's rates are for adaptive steps.
    if not has_weights(options):
        return {"lr": arch.scratch_lr * scale}
    if not options.arch.startswith("dinov2"):
        return {"lr": arch.lr * scale, "head_boost": max(1.0, 2e-3 / arch.lr)}
    epochs = round(PIXELS_IN_ALL / (images * size[0] * size[1]))
    return {
        "lr": arch.lr * scale,
        "augment": "none",
        "epochs": min(max(epochs, FEWEST_EPOCHS), MOST_EPOCHS),
        "freeze": 9,
        "layer_decay": 0.85,
        "head_boost": 5.0,
    }
