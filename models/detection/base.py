"""What a detector has to provide, and the options of `train-detector`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from ...data.dataset import PixelOptions
from ...data.detection.dataset import DetectionSet
from ...data.detection.proposals import SearchOptions
from ...data.formats.annotations import AnnotationOptions, Annotations
from ...data.loader import Loader
from ...data.pixels import Pixels
from ...data.splits import SplitOptions
from ...utils.distributed import Runtime
from ...utils.errors import require
from ...utils.evaluation.average_precision import Detections
from ...utils.options import Config, Options, Size, Typed, option
from ...utils.run import RunOptions
from ...utils.training.stage import Stage
from ..build import ModelOptions, build_model, download_weights, has_weights
from ..network import Network

BACKBONE_LR_SCALE = 0.05  # for tuned pretrained layers


@dataclass(frozen=True)
class DetectorOptions(Options):
    detector: Literal["dense", "regions"] = option(
        "dense",
        "learn the boxes, or score Selective Search's regions, as --search or --proposals imply",
        neutral="regions",
    )
    scored_images: int = option(0, "at the end, score only this many images of each split", 0)
    compare_boxes: bool = option(
        True, "images that look alike are not copies if their small objects differ", neutral=False
    )
    image_size: Size | None = option(
        None, "what the network sees (default: suits the images and their objects)", 32, 4096
    )
    epochs: int = option(6, "epochs; for CatNet, of each classification period", 1)
    batch_size: int = option(8, "images a batch, on each rank; for CatNet, crops", 1)
    lr: float = option(1e-3, "the peak lr of the new layers", 1e-12)
    views: int = option(4, "not CatNet: each image, its mirror, and zoomed copies", 1)
    tune_groups: int = option(0, "not CatNet: how many last groups of the backbone to train", 0)
    tta: int = option(2, "dense: 2 runs the head again, on its maps turned round", 1, 2, neutral=1)
    max_detections: int = option(300, "dense: the most boxes kept for an image", 1, 3000)
    head_version: int = option(2, "dense: 1 is the smaller head of earlier runs", 1, 2, neutral=1)
    mining_rounds: int = option(2, "CatNet: periods on hard negatives", 0)
    box_epochs: int = option(60, "CatNet: epochs of the box regressor", 1)
    catnet_recipe: Literal["revised", "report"] = option(
        "revised",
        "CatNet: mine and regress on many proposals, or keep to the report's crops and threshold",
        neutral="report",
    )
    augment_crops: bool = option(False, "CatNet: mirror, jitter and recolour the training crops")


@dataclass(frozen=True)
class DetectorConfig(Config):
    data: AnnotationOptions
    pixel: PixelOptions
    detector: DetectorOptions
    search: SearchOptions
    model: ModelOptions
    run: RunOptions
    split: SplitOptions


@dataclass(frozen=True)
class Pictures:
    """Decoded images to look for objects in."""

    pixels: Pixels
    sources: Sequence[Any]  # the file or picture of each of its rows
    rows: np.ndarray  # which of them. Detections count their images within these
    size: Size
    batch_size: int = 0  # 0 leaves it to the detector


@dataclass(frozen=True)
class Detector(ABC):
    """One method of detection. A new one is a file with a subclass, named in registry.py."""

    defaults: ClassVar[dict[str, Any]] = {}  # option values that it prefers to the usual ones
    threshold: ClassVar[float]  # of `detect`
    lowest_score: ClassVar[float]  # of the detections that average precision counts

    config: DetectorConfig
    runtime: Runtime

    @classmethod
    def defaults_under(cls, typed: Typed) -> dict[str, Any]:
        """Its `defaults`, with any that follow from other options."""
        return cls.defaults

    def download_weights(self) -> None:
        download_weights(self.config.model, self.runtime)

    def defaults_for(self, annotations: Annotations) -> dict[str, Any]:
        """Option values that suit this data set."""
        return {}

    def describe(self) -> str:
        options, (height, width) = self.config.detector, self.input_size()
        return f"{self.config.model.arch} at {height}x{width}, in batches of {options.batch_size}"

    def backbone(self, bands: int) -> Network:
        """--arch without its pooling. Its head is there to be replaced."""
        model = build_model(self.config.model, 1, bands)
        require(
            model.layout != "NC",
            f"{self.config.model.arch} cannot be a backbone: take DINOv2 or a CNN",
        )
        delattr(list(model.groups.values())[-2], "pool")
        return model

    def base_lrs(self, model: Network) -> tuple[float, ...]:
        """A pretrained backbone is frozen, but for --tune-groups. A random one is trained whole."""
        options, groups = self.config.detector, len(model.groups) - 1
        if not has_weights(self.config.model):
            return (options.lr,) * (groups + 1)
        tuned = min(options.tune_groups, groups)
        return (0.0,) * (groups - tuned) + (options.lr * BACKBONE_LR_SCALE,) * tuned + (options.lr,)

    @abstractmethod
    def input_size(self) -> Size:
        """What the network sees."""

    def stored_size(self, size: Size) -> Size:
        """What the images are decoded at."""
        return size

    @abstractmethod
    def outputs(self, data: DetectionSet) -> int:
        """How many classes the network learns."""

    @abstractmethod
    def build(self, classes: int, outputs: int, bands: int, size: Size) -> Network:
        """It learns `outputs` classes, and reports the first `classes` of them."""

    @abstractmethod
    def plan(self, data: DetectionSet, model: Network, size: Size) -> tuple[Loader, list[Stage]]:
        """What `fit` needs."""

    @abstractmethod
    def detect(self, model: Network, images: Pictures, classes: int, lowest: float) -> Detections:
        """The boxes that score at least `lowest`, which must not change those above it."""
