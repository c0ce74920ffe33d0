"""Loaders whose rows are views of images, which carry their boxes along."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...utils.box_ops import area, roi_align, seen_through
from ..loader import Batch, Loader
from ..transforms.pipeline import augment, resize
from ..transforms.presets import Augmentation
from .dataset import DetectionSet

COLOURS = Augmentation(brightness=0.3, contrast=0.3, saturation=0.3, hue=0.03, grey=0.15)
WINDOW_SIDES = 0.7, 1.7  # of a view, in image sides; above 1 it shrinks the objects
LIGHT = Augmentation(brightness=0.2, contrast=0.3, saturation=0.2)
ZOOM, STRETCH, SHIFT, UNZOOMED = 1.35, 1.1, 0.05, 0.2  # of the windows that each step draws
LEAST_VISIBLE = 0.4  # An object with less of its area in view is ignored.
# A flip's number adds 1 for a window flipped across, 2 for one flipped down, 4 for a mirrored view.
FLIPS, HALF_TURN = 7, 3


def object_table(data: DetectionSet) -> np.ndarray:
    """[N, M, 6]: box, class and whether it is difficult, padded with empty boxes."""
    number = {name: index for index, name in enumerate(data.learned_classes)}
    table = np.zeros(
        (len(data.objects), max(1, *(len(o.names) for o in data.objects)), 6), np.float32
    )
    for row in data.split.train:
        objects = data.objects[row]
        classes = [number[name] for name in objects.names]
        table[row, : len(classes)] = np.column_stack([objects.boxes, classes, objects.difficult])
    return table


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

    def views_of(self, rows: np.ndarray) -> np.ndarray:
        """The rows of every view of these images."""
        return (np.arange(0, len(self), len(self.store.array))[:, None] + rows).ravel()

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


def random_windows(count: int) -> Tensor:
    """[count, 4]: zoomed and shifted, by torch's global generator."""
    sides = ZOOM ** (2 * torch.rand(count, 1) - 1) * STRETCH ** (2 * torch.rand(count, 2) - 1)
    low = (1 - sides) * torch.rand(count, 2) + SHIFT * (2 * torch.rand(count, 2) - 1)
    whole = torch.rand(count, 1) < UNZOOMED
    sides, low = sides.masked_fill(whole, 1), low.masked_fill(whole, 0)
    return torch.cat([low, low + sides], 1)


def flip_windows(windows: Tensor, flipped: Tensor) -> Tensor:
    """`flipped` [B, 2] says whether across, and whether down."""
    return torch.where(flipped.repeat(1, 2), windows.roll(2, 1), windows)


def objects_in(table: Tensor, *windows: Tensor) -> Tensor:
    """Rows [B, M, 6] of the `object_table`, as seen through each of `windows` [B, 4] in turn."""
    whole = visible = table[..., :4]
    for window in windows:
        whole, visible = (seen_through(boxes, window[:, None]) for boxes in (whole, visible))
        visible = visible.clamp(0, 1)
    ignored = (table[..., 5] > 0) | (area(visible) < LEAST_VISIBLE * area(whole))
    return torch.cat([visible, table[..., 4:5], ignored[..., None]], 2)


@dataclass(frozen=True, kw_only=True)
class WindowLoader(ViewLoader):
    """Each step sees each image through a new window. `targets` is the `object_table`.

    A frozen backbone does not run again for that: the head is given the window, and warps its maps.
    """

    def context(self, rows: np.ndarray) -> tuple[Tensor, ...]:
        return (self.images(rows),)

    def batch(self, indices: np.ndarray, augmented: bool) -> Batch:
        """The context is the images as the head sees them, its windows, and their one-hot flips."""
        rows, send = indices % len(self.targets), self.runtime.send
        table, views = torch.from_numpy(self.targets[rows]), torch.from_numpy(self.windows[indices])
        table = table[:, : max(1, int((area(table[..., :4]) > 0).sum(1).max()))]
        zooms, flipped = random_windows(len(rows)), torch.rand(len(rows), 2) < 0.5
        windows = flip_windows(zooms, flipped)
        targets = send(objects_in(table, views, windows).numpy())
        kinds = flipped[:, 0] + 2 * flipped[:, 1] + 4 * (views[:, 0] > views[:, 2])
        flips = send(torch.eye(1 + FLIPS)[kinds, 1:].contiguous().numpy())

        def through(images: Tensor, boxes: Tensor) -> Tensor:
            return roi_align(images, send(boxes.numpy())[:, None], self.size)[:, :, 0]

        pixels = self.store.read(rows)
        size = min(pixels.shape[2], self.size[0]), min(pixels.shape[3], self.size[1])
        images = augment(pixels, size, LIGHT)  # A window enlarges small images anyway.
        if (indices != rows).any():
            images = through(images, views)
        if augmented:  # The backbone sees the zoom itself. Flips stay the head's, as in `detect`.
            inputs = images = through(images, zooms)
            windows = flip_windows(torch.tensor([0.0, 0, 1, 1]).expand_as(zooms), flipped)
        else:
            inputs = self.inputs(indices)
        return Batch(inputs, targets, (through(images, windows), send(windows.numpy()), flips))
