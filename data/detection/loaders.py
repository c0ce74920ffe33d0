"""Loaders whose rows are crops of images, or fixed views of them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...utils.box_ops import roi_align
from ..loader import Loader
from ..transforms.pipeline import augment, resize
from ..transforms.presets import Augmentation

COLOURS = Augmentation(brightness=0.3, contrast=0.3, saturation=0.3, hue=0.03, grey=0.15)
WINDOW_SIDES = 0.7, 1.7  # of a view, in image sides; above 1 it shrinks the objects


@dataclass(frozen=True, kw_only=True)
class CropLoader(Loader):
    """A row is a box in an image. `targets` [N, 5] are its class (0 for none) and its deltas."""

    owners: np.ndarray  # [N] the row of the image
    boxes: np.ndarray  # [N, 4]

    def images(self, indices: np.ndarray, augmented: bool = False) -> Tensor:
        owners, slots = np.unique(self.owners[indices], return_inverse=True)
        crops = torch.empty(
            len(indices), self.store.array.shape[3], *self.size, device=self.runtime.device
        )
        for slot, pixels in enumerate(self.store.read(owners).split(1)):
            (mine,) = np.nonzero(slots == slot)
            boxes = self.runtime.send(self.boxes[indices[mine]][None])
            image = resize(pixels, (pixels.shape[2], pixels.shape[3]))
            crops[self.runtime.send(mine)] = roi_align(image, boxes, self.size)[0].transpose(0, 1)
        return crops


def draw_windows(images: int, views: int, seed: int) -> np.ndarray:
    """[views * images, 4]: the box of its image that each view shows. xmin > xmax mirrors it."""
    generator = np.random.default_rng(seed)
    least, most = WINDOW_SIDES
    sides = least * (most / least) ** generator.random((views, images, 1))
    sides = sides * generator.uniform(0.85, 1.15, (views, images, 2))
    sides[:2] = 1
    low = (1 - sides) * generator.random(sides.shape)
    windows = np.concatenate([low, low + sides], -1)
    windows[1::2] = windows[1::2][..., [2, 1, 0, 3]]
    return windows.reshape(-1, 4).astype(np.float32)


@dataclass(frozen=True, kw_only=True)
class ViewLoader(Loader):
    """A fixed list of views of each image, so that a frozen backbone runs once for each.

    Row `view * images + image` is one view, and view 0 is the image as it is.
    """

    windows: np.ndarray  # from `draw_windows`

    def __len__(self) -> int:
        return len(self.windows)

    def images(self, indices: np.ndarray, augmented: bool = False) -> Tensor:
        views, rows = np.divmod(indices, len(self.store.array))
        pixels = self.store.read(rows)
        images = resize(pixels, self.size)
        if not views.any():
            return images
        recoloured = self.runtime.send(views > 1).view(-1, 1, 1, 1)
        images = torch.where(recoloured, augment(pixels, self.size, COLOURS), images)
        windows = self.runtime.send(self.windows[indices, None])
        return roi_align(images, windows, self.size)[:, :, 0]
