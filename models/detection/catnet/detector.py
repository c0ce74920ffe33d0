"""CatNet as a detector: its defaults, and the way from proposals to detections."""

from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch

from ....data.detection.crops import CropLoader
from ....data.detection.dataset import DetectionSet
from ....data.detection.proposals import Proposals, are_boxes
from ....data.loader import Loader
from ....utils.box_ops import DELTA_SCALE, decode
from ....utils.errors import require
from ....utils.evaluation.average_precision import Detections
from ....utils.options import Size
from ....utils.training.stage import Stage
from ...inference import infer
from ...network import Network
from ..base import Detector, Pictures
from ..postprocess import nms_by_score_and_area, select_detections
from .network import catnet
from .samples import Crops
from .stages import catnet_stages

STORED_TIMES = 3  # Images are stored at this times the size of a crop.
THRESHOLD = 0.75  # the report's
CPU_BATCH_SIZE, GPU_BATCH_SIZE = 16, 128  # crops, when detecting


class CatNet(Detector):
    defaults: ClassVar[dict[str, Any]] = {
        "image_size": (128, 128),
        "search": "thorough",
        "proposals": 2000,
        "epochs": 15,
        "batch_size": 128,
        "lr": 1e-4,
        "val_share": 2 / 9,  # the report's 70 to 20
    }
    # Mining lowers every score, at times all below THRESHOLD. So validation chooses the cut.
    threshold, lowest_score = 0.5, 0.05

    def download_weights(self) -> None:
        require(
            self.config.model.weights in ("default", "none"), "catnet has no pretrained --weights"
        )

    def input_size(self) -> Size:
        return self.config.detector.image_size or self.defaults["image_size"]

    def stored_size(self, size: Size) -> Size:
        return STORED_TIMES * size[0], STORED_TIMES * size[1]

    def outputs(self, data: DetectionSet) -> int:
        return len(data.classes)

    def build(self, classes: int, outputs: int, bands: int, size: Size) -> Network:
        return catnet(outputs, bands, size)

    def plan(self, data: DetectionSet, model: Network, size: Size) -> tuple[Loader, list[Stage]]:
        options, images = self.config.detector, data.images
        proposals = Proposals.search(images.pixels, images.paths, self.config.search, self.runtime)
        crops = Crops.of(data, proposals, size, options.batch_size, self.config.run.seed)
        return crops.loader, catnet_stages(crops, options)

    def detect(self, model: Network, images: Pictures, classes: int, lowest: float) -> Detections:
        proposals = Proposals.search(
            images.pixels, images.sources, self.config.search, self.runtime
        )
        boxes = proposals.boxes[images.rows]  # [N, R, 4]
        real = are_boxes(boxes)
        on_cpu = self.runtime.device.type == "cpu"
        owners = images.rows[np.nonzero(real)[0]]
        batch_size = images.batch_size or (CPU_BATCH_SIZE if on_cpu else GPU_BATCH_SIZE)
        loader = CropLoader.of(
            proposals, owners, boxes[real], np.zeros_like(owners), images.size, batch_size
        )
        outputs = infer(model, loader, np.arange(len(owners)))  # [crops, 1 + classes + 4]
        moved, scores = torch.from_numpy(boxes), torch.zeros(*real.shape, classes)
        scores[real] = outputs[:, :-4].softmax(1)[:, 1:]
        moved[real] = decode(moved[real], outputs[:, -4:] / DELTA_SCALE)
        nms = partial(nms_by_score_and_area, confident=THRESHOLD)
        found = select_detections(moved, scores, min(lowest, THRESHOLD), nms)
        return found[found.scores >= lowest]


class ReportCatNet(CatNet):
    threshold = lowest_score = THRESHOLD  # Its average precision is that of the whole pipeline.
