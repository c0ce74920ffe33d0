"""A loader whose rows are crops of images."""

import zlib
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ...utils.box_ops import DELTA_SCALE, decode, encode, roi_align, seen_through
from ...utils.options import Size
from ..cache import key_of
from ..loader import Batch, Loader
from ..transforms.pipeline import augment, resize
from ..transforms.presets import Augmentation
from ..transforms.rng import chance, within
from .proposals import Proposals

COLOURS = Augmentation(brightness=0.3, contrast=0.3, saturation=0.3, grey=0.15)
JITTER = torch.tensor([0.05, 0.05, 0.1, 0.1])  # the largest deltas of an augmented box
WHOLE = torch.tensor([0.0, 0.0, 1.0, 1.0])


@dataclass(frozen=True, kw_only=True)
class CropLoader(Loader):
    """A row is a box in an image. `targets` [N, 5] are its class (0 for none) and its deltas."""

    owners: np.ndarray  # [N] the row of the image
    boxes: np.ndarray  # [N, 4]

    @classmethod
    def of(
        cls,
        proposals: Proposals,
        owners: np.ndarray,
        boxes: np.ndarray,
        targets: np.ndarray,
        size: Size,
        batch_size: int,
    ) -> Self:
        digest = key_of(proposals.digest, zlib.crc32(owners.tobytes() + boxes.tobytes()))
        store = proposals.store
        return cls(store, digest, targets, 0, size, batch_size, owners=owners, boxes=boxes)

    def stored_rows(self, indices: np.ndarray) -> np.ndarray:
        return np.unique(self.owners[indices])

    def images(self, indices: np.ndarray, augmented: bool = False) -> Tensor:
        if augmented:
            return self.batch(indices, True).inputs
        return self._crops(indices, self.boxes[indices])

    def batch(self, indices: np.ndarray, augmented: bool) -> Batch:
        """An augmented crop is jittered, recoloured and perhaps mirrored. Its deltas follow."""
        if not augmented:
            return super().batch(indices, False)
        boxes, targets = (torch.from_numpy(a[indices]) for a in (self.boxes, self.targets))
        true_boxes = decode(boxes, targets[:, 1:] / DELTA_SCALE)
        windows = decode(boxes, JITTER * within(1, len(boxes), 4))
        windows = torch.where(chance(0.5, len(boxes))[:, None], windows[:, [2, 1, 0, 3]], windows)
        targets[:, 1:] = encode(WHOLE, seen_through(true_boxes, windows)) * DELTA_SCALE
        crops = augment(self._crops(indices, windows.numpy()), self.size, COLOURS)
        return Batch(crops, self.runtime.send(targets.numpy()))

    def _crops(self, indices: np.ndarray, windows: np.ndarray) -> Tensor:
        owners, slots = np.unique(self.owners[indices], return_inverse=True)
        stored, send = self.store.read(owners), self.runtime.send
        if not stored.is_cpu:  # A copy of its image for each crop costs a GPU less than a loop.
            images = resize(stored, (stored.shape[2], stored.shape[3]))[send(slots)]
            return roi_align(images, send(windows[:, None]), self.size)[:, :, 0]
        crops = torch.empty(len(indices), stored.shape[1], *self.size)
        for slot, pixels in enumerate(stored.split(1)):
            (mine,) = np.nonzero(slots == slot)
            boxes = send(windows[mine][None])
            image = resize(pixels, (pixels.shape[2], pixels.shape[3]))
            crops[send(mine)] = roi_align(image, boxes, self.size)[0].transpose(0, 1)
        return crops
