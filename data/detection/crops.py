"""A loader whose rows are crops of images."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...utils.box_ops import roi_align
from ..loader import Loader
from ..transforms.pipeline import resize


@dataclass(frozen=True, kw_only=True)
class CropLoader(Loader):
    """A row is a box in an image. `targets` [N, 5] are its class (0 for none) and its deltas."""

    owners: np.ndarray  # [N] the row of the image
    boxes: np.ndarray  # [N, 4]

    def stored_rows(self, indices: np.ndarray) -> np.ndarray:
        return np.unique(self.owners[indices])

    def images(self, indices: np.ndarray, augmented: bool = False) -> Tensor:
        owners, slots = np.unique(self.owners[indices], return_inverse=True)
        stored, send = self.store.read(owners), self.runtime.send
        if not stored.is_cpu:  # A copy of its image for each crop costs a GPU less than a loop.
            images = resize(stored, (stored.shape[2], stored.shape[3]))[send(slots)]
            return roi_align(images, send(self.boxes[indices, None]), self.size)[:, :, 0]
        crops = torch.empty(len(indices), stored.shape[1], *self.size)
        for slot, pixels in enumerate(stored.split(1)):
            (mine,) = np.nonzero(slots == slot)
            boxes = send(self.boxes[indices[mine]][None])
            image = resize(pixels, (pixels.shape[2], pixels.shape[3]))
            crops[send(mine)] = roi_align(image, boxes, self.size)[0].transpose(0, 1)
        return crops
