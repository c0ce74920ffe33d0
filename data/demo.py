"""The embedded data set: scikit-learn's digits, written out as class folders of PNG files."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from .cache import cached_folder, entry_path

NOTICE = "no --data given: training on scikit-learn's digits, as a demonstration"
SIDE, PATCHES = 32, 4  # A ViT needs a few patches a side.
# Digits are far from the photos that DINOv2 knows, so more of its blocks are tuned, and faster.
PRETRAINED_VIT = {"freeze": 5, "lr": 1e-4, "epochs": 10, "sampler": "hard"}


def is_demo(data: Path | None) -> bool:
    """A demo that is resumed has the digits' folder as its stored --data."""
    return data is None or data.name == entry_path("digits").name


def defaults(smallest_side: int, patch: int, ranks: int, is_tuned_vit: bool) -> dict[str, Any]:
    """Option values for a short run. There are no flips, since a mirrored digit is not one."""
    side = max(SIDE, smallest_side, PATCHES * patch)
    batch_size = max(2, (32 if is_tuned_vit else 64) // ranks)
    recipe = {"image_size": (side, side), "epochs": 3, "batch_size": batch_size, "augment": "none"}
    return recipe | (PRETRAINED_VIT if is_tuned_vit else {})


def digits_folder() -> Path:
    def fill(folder: Path) -> None:
        from sklearn.datasets import load_digits

        digits = load_digits()
        for index, (image, label) in enumerate(zip(digits.images, digits.target, strict=True)):
            (folder / str(label)).mkdir(exist_ok=True)
            grey = np.round(image * 255 / 16).astype(np.uint8)
            Image.fromarray(grey).save(folder / str(label) / f"{index:04}.png")

    return cached_folder("digits", 0, fill)
