"""The size at which a network sees the images."""

import math

from ..utils.errors import require
from ..utils.options import Size
from ..utils.run import Effort
from .build import ModelOptions, has_weights
from .efforts import BUDGETS
from .registry import Arch, find_arch

SMALLEST_SIDE, USUAL_SIDE, MOST_ENLARGED, WIDEST_ASPECT = 112, 172, 1.25, 4
# Sets with few images or many classes gain little by tuning, so they get all that a probe sees.
SMALL_SET, MANY_CLASSES = 1200, 20


def fit_size(arch: Arch, size: tuple[float, float]) -> Size:
    """The nearest size that the architecture takes."""
    if arch.fixed_size:
        return arch.size, arch.size
    height, width = (
        max(arch.min_size, round(side / arch.multiple) * arch.multiple) for side in size
    )
    return height, width


def choose_size(
    options: ModelOptions,
    wanted: Size | None,
    own: Size,
    images: int,
    classes: int,
    effort: Effort = "quick",
) -> Size:
    """The size asked for, or the images' own shape at an area that suits the network."""
    arch = find_arch(options.arch)
    if wanted:
        require(
            min(wanted) >= arch.min_size and (not arch.fixed_size or set(wanted) == {arch.size}),
            f"--image-size must be {'exactly' if arch.fixed_size else 'at least'} "
            f"{arch.min_size} for {options.arch}",
        )
        return fit_size(arch, wanted)
    side = math.sqrt(own[0] * own[1])
    if has_weights(options):  # Pretrained filters see little in a thumbnail.
        side = max(side, SMALLEST_SIDE)
    if has_weights(options) and arch.blocks:
        # More patches tell finer classes apart, even if they come from enlarging.
        budget = BUDGETS[effort]
        least = min(side * budget.enlarged, budget.sides[0])
        most = min(max(side * MOST_ENLARGED, USUAL_SIDE), budget.sides[1])
        side = min(max(math.sqrt(budget.pixels_an_epoch / images), least), most)
        if images <= SMALL_SET or classes > MANY_CLASSES:
            side = max(side, arch.size)
    else:
        side = min(side, arch.size)
    stretch = math.sqrt(min(max(own[1] / own[0], 1 / WIDEST_ASPECT), WIDEST_ASPECT))
    return fit_size(arch, (side / stretch, side * stretch))
