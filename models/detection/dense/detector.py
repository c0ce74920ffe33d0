"""The default detector, which learns where boxes are and needs no proposals."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ....data.cache import key_of
from ....data.detection.dataset import DetectionSet
from ....data.detection.loaders import COLOURS, WindowLoader, draw_windows, object_table
from ....data.formats.annotations import Annotations
from ....data.formats.objects import Objects
from ....data.loader import DeviceArray, Loader
from ....data.samplers import shuffle
from ....utils.evaluation.average_precision import Detections
from ....utils.evaluation.coco_scores import coco_average_precision, coco_means
from ....utils.options import Size
from ....utils.training.optim import OptimOptions
from ....utils.training.schedules import Schedule
from ....utils.training.stage import Stage
from ...backbones.dinov2 import PATCH
from ...inference import infer
from ...network import Network
from ...recipes import fit_size
from ...registry import find_arch
from ..base import Detector, Pictures
from ..postprocess import as_detections
from .loss import dense_loss
from .network import STRIDE, STRIDES, DenseHead, DenseNetwork, cell_boxes

SMALL_OBJECT = 22  # pixels that a small object should span
SIDES = 256, 576  # the least and the most, as the side of a square of the same area
MOST_ENLARGED, WIDEST_ASPECT = 2, 4
BATCH_SIZES = {"cpu": 4, "cuda": 16}  # when detecting


def choose_size(objects: Sequence[Objects], classes: Sequence[str]) -> Size:
    """The images' usual shape, at a size where their small objects can be seen."""
    heights, widths = np.array([each.size for each in objects], float).T
    wanted = [each.named(*classes) for each in objects]
    boxes = np.concatenate([each.boxes[~each.difficult] for each in wanted])
    names = np.concatenate([each.names[~each.difficult] for each in wanted])
    side = SIDES[0]
    if len(boxes):
        # Each class weighs the same, as it does in mAP. A tenth of the objects are "small".
        _, labels, counts = np.unique(names, return_inverse=True, return_counts=True)
        sides = np.sqrt((boxes[:, 2:] - boxes[:, :2]).prod(1))
        order = sides.argsort()
        small = sides[order][
            np.searchsorted(np.cumsum(1 / counts[labels[order]]), len(counts) / 10)
        ]
        side = np.clip(SMALL_OBJECT / small, *SIDES)
    side = min(side, MOST_ENLARGED * np.median(np.sqrt(heights * widths)))
    aspect = np.exp(np.log(widths / heights).mean()).clip(1 / WIDEST_ASPECT, WIDEST_ASPECT)
    return whole_cells((side / math.sqrt(aspect), side * math.sqrt(aspect)))


def whole_cells(size: tuple[float, float]) -> Size:
    height, width = (max(2, round(side / STRIDES[-1])) * STRIDES[-1] for side in size)
    return height, width


def choose_epochs(images: int) -> int:
    """More images get more steps, and fewer passes."""
    return min(max(round(400 / math.sqrt(images)), 6), 100)


class DenseDetector(Detector):
    defaults: ClassVar[dict[str, Any]] = {"batch_size": 4, "lr": 3e-3, "views": 1}
    threshold, lowest_score = 0.4, 0.005

    def defaults_for(self, annotations: Annotations) -> dict[str, Any]:
        pairs = zip(annotations.objects, annotations.files.origins, strict=True)
        objects = [each for each, origin in pairs if origin == "train"]
        return {
            "image_size": choose_size(objects, annotations.classes),
            "epochs": choose_epochs(len(objects) * self.config.detector.views),
        }

    def input_size(self) -> Size:
        return whole_cells(self.config.detector.image_size or (SIDES[0], SIDES[0]))

    def outputs(self, data: DetectionSet) -> int:
        return len(data.learned_classes)

    def build(self, classes: int, outputs: int, bands: int, size: Size) -> Network:
        arch = find_arch(self.config.model.arch)
        scale = PATCH / STRIDE if arch.multiple == PATCH else 1  # one patch for each place
        backbone_size = fit_size(arch, (size[0] * scale, size[1] * scale))
        model = DenseNetwork(self.backbone(bands), size, backbone_size)
        with torch.no_grad():
            channels = model.eval().features(torch.zeros(1, bands, *size)).shape[2]
        model.groups["head"] = DenseHead(channels, classes, outputs, bands, size)
        return model

    def plan(self, data: DetectionSet, model: Network, size: Size) -> tuple[Loader, list[Stage]]:
        options, pixels = self.config.detector, data.images.pixels
        windows = draw_windows(len(data.images), options.views, self.config.run.seed)
        loader = WindowLoader(
            DeviceArray(pixels.array, self.runtime),
            key_of("dense", pixels.digest, windows.tobytes(), COLOURS),
            object_table(data),
            self.outputs(data),
            size,
            options.batch_size,
            windows=windows,
        )

        def score(outputs: Tensor, rows: np.ndarray) -> dict[str, float]:
            found = as_detections(outputs, self.lowest_score)
            means = coco_means(coco_average_precision(found, data.truth(rows)))
            return {name: means[name] for name in ("map50", "map50_95") if name in means}

        lrs = self.base_lrs(model)
        stage = Stage(
            "main",
            options.epochs,
            lrs,
            partial(dense_loss, cells=len(cell_boxes(size))),
            loader.views_of(data.split.train),
            shuffle,
            data.split.val,
            score,
            Schedule(warmup=0.1),
            OptimOptions("muon", weight_decay=0.05, clip=5, ema=0.995),
            best_by="map50_95",
            augmented=any(lrs[:-1]),  # A backbone that is trained sees each new view itself.
        )
        return loader, [stage]

    def detect(self, model: Network, images: Pictures, classes: int, lowest: float) -> Detections:
        batch_size = images.batch_size or BATCH_SIZES[self.runtime.device.type]
        store = DeviceArray(images.pixels.array, self.runtime)
        loader = Loader(store, images.pixels.digest, np.empty(0), 0, images.size, batch_size)
        return as_detections(infer(model, loader, images.rows), lowest)
