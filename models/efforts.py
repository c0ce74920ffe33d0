"""What each --effort spends on DINOv2. `recipes.py` fits it to the data and to what was typed."""

from dataclasses import dataclass
from typing import Any

from ..utils.options import Typed
from ..utils.run import Effort


@dataclass(frozen=True)
class Budget:
    """It is counted in pixels, so that small sets get larger images and more epochs."""

    arch: str
    pixels_an_epoch: float
    pixels_in_all: float
    epochs: tuple[int, int]  # the fewest and the most
    sides: tuple[int, int]  # what large photos get, in the largest sets and in the smallest
    enlarged: float  # Smaller photos are enlarged this much even in the largest sets.
    tuned: int  # last blocks
    lr_scale: float  # of the architecture's lr. Under layer decay, the last block gets more.
    options: dict[str, Any]


BUDGETS: dict[Effort, Budget] = {
    "quick": Budget(
        arch="dinov2_small",
        pixels_an_epoch=6e7,
        pixels_in_all=2.5e8,
        epochs=(2, 10),
        sides=(172, 224),
        enlarged=1,
        tuned=3,
        lr_scale=1,
        options={"augment": "none", "patch_drop": 0.6},
    ),
    "standard": Budget(
        arch="dinov2_small",
        pixels_an_epoch=1.2e8,
        pixels_in_all=1e9,
        epochs=(4, 15),
        sides=(224, 224),
        enlarged=1,
        tuned=6,
        lr_scale=4 / 3,
        options={"augment": "light", "flip": 0.0, "layer_decay": 0.85, "ema": 0.999},
    ),
    "best": Budget(
        arch="dinov2_base",
        pixels_an_epoch=2e8,
        pixels_in_all=1e9,
        epochs=(5, 20),
        sides=(224, 336),
        enlarged=1.12,
        tuned=6,
        lr_scale=4 / 3,
        options={"augment": "light", "patch_drop": 0.5, "layer_decay": 0.85, "ema": 0.999},
    ),
}


def arch_of_effort(arch: str, typed: Typed) -> dict[str, str]:
    """Other weights than the default ones were chosen for the usual network, so that one stays."""
    return {"arch": arch} if typed.get("weights", "default") == "default" else {}
