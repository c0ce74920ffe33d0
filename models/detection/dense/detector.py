"""The default detector, which learns where boxes are and needs no proposals."""

import math
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ....data.cache import key_of
from ....data.detection.dataset import DetectionSet
from ....data.detection.loaders import COLOURS, WindowLoader, draw_windows, object_table
from ....data.formats.annotations import Annotations
from ....data.loader import DeviceArray, Loader
from ....data.samplers import shuffle
from ....utils.evaluation.average_precision import Detections
from ....utils.evaluation.coco_scores import coco_average_precision, coco_means
from ....utils.options import Size, Typed
from ....utils.run import RunOptions
from ....utils.training.optim import OptimOptions
from ....utils.training.schedules import Schedule
from ....utils.training.stage import Stage
from ...backbones.dinov2 import PATCH
from ...efforts import arch_of_effort
from ...inference import infer
from ...network import Network
from ...registry import find_arch
from ...sizes import fit_size
from ..base import Detector, Pictures
from ..postprocess import as_detections
from . import recipes
from .head import DenseHead
from .loss import class_weights, dense_loss
from .network import DenseNetwork
from .pyramid import STRIDE

BATCHES = {"cpu": (4, 384), "cuda": (16, 576)}  # when detecting: images, of up to this side


class DenseDetector(Detector):
    defaults: ClassVar[dict[str, Any]] = {"batch_size": 4, "lr": 3e-3, "views": 1}
    threshold, lowest_score = 0.4, 0.005

    @classmethod
    def defaults_under(cls, typed: Typed) -> dict[str, Any]:
        recipe = recipes.RECIPES[RunOptions.of(typed).effort]
        return cls.defaults | arch_of_effort(recipe.arch, typed) | {"views": recipe.views}

    def defaults_for(self, annotations: Annotations) -> dict[str, Any]:
        options, recipe = self.config.detector, recipes.RECIPES[self.config.run.effort]
        pairs = zip(annotations.objects, annotations.files.origins, strict=True)
        objects = [each for each, origin in pairs if origin == "train"]
        size = options.image_size or recipes.choose_size(objects, annotations.classes, recipe)
        return {
            "image_size": size,
            "epochs": recipes.choose_epochs(len(objects), size, options.views, recipe),
            "batch_size": recipes.choose_batch_size(len(objects), size, recipe),
            "max_detections": recipes.choose_max_detections(objects),
        }

    def describe(self) -> str:
        options = self.config.detector
        return (
            f"effort {self.config.run.effort}: {super().describe()}, {options.views} view(s) of "
            f"each image, up to {options.max_detections} boxes an image"
        )

    def input_size(self) -> Size:
        side = recipes.LEAST_SIDE
        return recipes.whole_cells(self.config.detector.image_size or (side, side))

    def outputs(self, data: DetectionSet) -> int:
        return len(data.learned_classes)

    def build(self, classes: int, outputs: int, bands: int, size: Size) -> Network:
        arch = find_arch(self.config.model.arch)
        scale = PATCH / STRIDE if arch.multiple == PATCH else 1  # one patch for each place
        backbone_size = fit_size(arch, (size[0] * scale, size[1] * scale))
        model = DenseNetwork(self.backbone(bands), size, backbone_size)
        with torch.no_grad():
            channels = model.eval().features(torch.zeros(1, bands, *size)).shape[2]
        model.groups["head"] = DenseHead(
            channels, classes, outputs, bands, size, self.config.detector
        )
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

        names = np.concatenate([data.objects[row].names for row in data.split.train])
        counts = np.array([(names == name).sum() for name in data.learned_classes])
        weights = self.runtime.send(class_weights(counts, len(data.classes)))
        lrs = self.base_lrs(model)
        stage = Stage(
            "main",
            options.epochs,
            lrs,
            partial(dense_loss, size=size, weights=weights),
            loader.views_of(data.split.train),
            shuffle,
            data.split.val,
            score,
            Schedule(warmup=0.1),
            OptimOptions("muon", weight_decay=0.15, clip=5, ema=0.995),
            best_by="map50_95",
            augmented=any(lrs[:-1]),  # A backbone that is trained sees each new view itself.
        )
        return loader, [stage]

    def detect(self, model: Network, images: Pictures, classes: int, lowest: float) -> Detections:
        most, side = BATCHES.get(self.runtime.device.type, BATCHES["cpu"])
        fitting = math.ceil(most * side**2 / math.prod(images.size))
        batch_size = images.batch_size or min(most, fitting)
        store = DeviceArray(images.pixels.array, self.runtime)
        loader = Loader(store, images.pixels.digest, np.empty(0), 0, images.size, batch_size)
        return as_detections(infer(model, loader, images.rows), lowest)
