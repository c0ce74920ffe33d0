"""Whole images with their regions, for the shared-trunk detector.

Augmentation is a fixed list of views of each image, so that a frozen trunk runs once a view.
Row `view * images + image` is one view, and view 0 is the image as it is.
`models.detection.crops` offers `main` the same functions and constants for CatNet.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ...data.cache import key_of
from ...data.detection.dataset import DetectionSet, DetectorOptions
from ...data.detection.proposals import Proposals, are_boxes
from ...data.loader import Batch, Loader
from ...data.samplers import shuffle
from ...data.transforms.pipeline import augment, resize
from ...data.transforms.presets import Augmentation
from ...utils.box_ops import area, decode, encode, iou, roi_align, seen_through
from ...utils.evaluation.average_precision import Detections, mean_scores
from ...utils.options import Size
from ...utils.training.losses import DELTA_SCALE, region_loss
from ...utils.training.optim import OptimOptions
from ...utils.training.stage import Stage
from .postprocess import select_detections

DEFAULTS: dict[str, object] = {}
BATCH_SIZE = 8  # images, when detecting
COLOURS = Augmentation(brightness=0.3, contrast=0.3, saturation=0.3, hue=0.03, grey=0.15)
WINDOW_SIDES = 0.7, 1.7  # of a view, in image sides; above 1 it shrinks the objects
RANDOM_REGIONS, CLOSE_REGIONS, SHAKEN_OBJECTS = 32, 16, 16  # of each image, in each step
GRADED_IOU = 0.35, 0.85  # A region's target rises from 0 to 1 here, so better boxes rank higher.
REGRESSED_IOU = 0.4
TRUNK_SHARE = 0.05  # of the rate, for tuned pretrained layers
LOWEST_SCORE, THRESHOLD = 0.005, 0.5  # for average precision, and for `detect`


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


def object_table(data: DetectionSet) -> np.ndarray:
    """[N, M, 6]: box, class and whether it is difficult, padded with empty boxes."""
    number = {name: index for index, name in enumerate(data.learned_classes)}
    table = np.zeros((len(data.objects), max(len(o.names) for o in data.objects), 6), np.float32)
    for row in data.split.train:
        objects = data.objects[row]
        classes = [number[name] for name in objects.names]
        table[row, : len(classes)] = np.column_stack([objects.boxes, classes, objects.difficult])
    return table


@dataclass(frozen=True, kw_only=True)
class RegionLoader(Loader):
    """`targets` is the `object_table`."""

    proposals: np.ndarray  # [N, R, 4]
    windows: np.ndarray

    def __len__(self) -> int:
        return len(self.windows)

    def images(self, draws: np.ndarray, augmented: bool = False) -> Tensor:
        views, rows = np.divmod(draws, len(self.proposals))
        pixels = self.store.read(rows)
        images = resize(pixels, self.size)
        if not views.any():
            return images
        recoloured = self.runtime.send(views > 1).view(-1, 1, 1, 1)
        images = torch.where(recoloured, augment(pixels, self.size, COLOURS), images)
        return roi_align(images, self.runtime.send(self.windows[draws, None]), self.size)[:, :, 0]

    def context(self, rows: np.ndarray) -> tuple[Tensor, ...]:
        return (self.runtime.send(self.proposals[rows]),)

    def batch(self, draws: np.ndarray, augmented: bool) -> Batch:
        rows, windows = draws % len(self.proposals), torch.from_numpy(self.windows[draws, None])
        table = torch.from_numpy(self.targets[rows])
        whole, proposals = (
            seen_through(b, windows)
            for b in (table[..., :4], torch.from_numpy(self.proposals[rows]))
        )
        objects = whole.clamp(0, 1)
        ignored = (table[..., 5] > 0) | (area(objects) < area(whole) / 2)  # or mostly out of view
        boxes = choose_regions(proposals.clamp(0, 1), objects)
        targets = region_targets(boxes, objects, table[..., 4].long(), ignored, self.classes)
        send = self.runtime.send
        return Batch(self.inputs(draws), send(targets.numpy()), (send(boxes.numpy()),))


def _pick(boxes: Tensor, weights: Tensor, count: int) -> Tensor:
    picks = torch.multinomial(weights + 1e-9, count, replacement=True)
    return boxes.gather(1, picks[..., None].expand(-1, -1, 4))


def choose_regions(proposals: Tensor, objects: Tensor) -> Tensor:
    """[B, regions, 4]: any proposals, proposals close to objects, and the objects, shaken."""
    usable = (area(proposals) > 0).float()
    anywhere = _pick(proposals, usable, RANDOM_REGIONS)
    close = _pick(proposals, iou(proposals, objects).amax(2) ** 2 + usable * 1e-6, CLOSE_REGIONS)
    either = torch.cat([objects, anywhere], 1)  # An image may have no object.
    shaken = _pick(
        either, torch.cat([area(objects) ** 0.25, area(anywhere) * 1e-4], 1), SHAKEN_OBJECTS
    )
    noise = (
        torch.randn(shaken.shape)
        * torch.rand(*shaken.shape[:2], 1)
        * torch.tensor([0.2, 0.2, 0.35, 0.35])
    )
    return torch.cat([anywhere, close, decode(shaken, noise)], 1)


def region_targets(
    boxes: Tensor, objects: Tensor, classes: Tensor, ignored: Tensor, count: int
) -> Tensor:
    """[B, regions, count + 5]: a grade for each class (-1 to ignore), deltas, and their weight."""
    overlaps = iou(boxes, objects)  # [B, regions, M]
    counted, slots = overlaps * ~ignored[:, None], classes[:, None].expand_as(overlaps)
    best, best_ignored = (
        torch.zeros(*boxes.shape[:2], count).scatter_reduce(2, slots, part, "amax")
        for part in (counted, overlaps - counted)
    )
    low, high = GRADED_IOU
    grades = ((best - low) / (high - low)).clamp(0, 1)
    grades[best_ignored > best.clamp(min=low)] = -1
    overlap, nearest = counted.max(2, keepdim=True)
    weight = (overlap > REGRESSED_IOU).float()
    deltas = encode(boxes, objects.gather(1, nearest.expand(-1, -1, 4))) * DELTA_SCALE
    return torch.cat([grades, deltas * weight, weight], 2)


def outputs(data: DetectionSet) -> int:
    return len(data.learned_classes)


def stored_size(size: Size) -> Size:
    return size


def plan(
    data: DetectionSet,
    options: DetectorOptions,
    size: Size,
    seed: int,
    groups: int,
    pretrained: bool,
) -> tuple[Loader, list[Stage]]:
    scenes, windows = data.scenes, draw_windows(len(data.images), options.views, seed)
    digest, table = key_of(scenes.digest, windows.tobytes(), COLOURS), object_table(data)
    loader = RegionLoader(
        scenes.store,
        digest,
        table,
        outputs(data),
        size,
        options.batch_size,
        proposals=scenes.proposals,
        windows=windows,
    )

    def score(outputs: Tensor, rows: np.ndarray) -> dict[str, float]:
        found = decode_outputs(outputs, scenes.proposals[rows], len(data.classes), LOWEST_SCORE)
        return mean_scores(data.score(found, rows))

    tuned = min(options.tune_groups, groups - 1) if pretrained else groups - 1
    trunk_lr = options.lr * (TRUNK_SHARE if pretrained else 1)
    rates = (0.0,) * (groups - 1 - tuned) + (trunk_lr,) * tuned + (options.lr,)
    rows = np.concatenate(
        [data.split.train + view * len(data.images) for view in range(options.views)]
    )
    stage = Stage("main", options.epochs, rates, region_loss, rows, shuffle, data.split.val, score)
    return loader, [replace(stage, optim=OptimOptions(weight_decay=0.05))]


def detection_loader(scenes: Proposals, size: Size, batch_size: int) -> tuple[Loader, np.ndarray]:
    """A row is an image, with all its proposals."""
    windows = draw_windows(len(scenes.proposals), 1, 0)
    loader = RegionLoader(
        scenes.store,
        scenes.digest,
        np.empty(0),
        0,
        size,
        batch_size,
        proposals=scenes.proposals,
        windows=windows,
    )
    return loader, scenes.rows


def decode_outputs(
    outputs: Tensor, proposals: np.ndarray, classes: int, threshold: float
) -> Detections:
    """From outputs [N, R, learned classes + 4], for the first `classes` classes."""
    scores = outputs[..., :classes].sigmoid() * torch.from_numpy(are_boxes(proposals))[..., None]
    boxes = decode(torch.from_numpy(proposals), outputs[..., -4:] / DELTA_SCALE)
    return select_detections(boxes, scores, threshold)
