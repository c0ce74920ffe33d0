"""A stored detector: what `detect` uses, and `podium.load` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from ...data.decode import probe
from ...data.detection.output import DetectOptions
from ...data.pixels import Pixels
from ...utils.evaluation.average_precision import Detections
from ...utils.run import SUMMARY, Run
from ..stored import Images, StoredModel, restore
from .base import DetectorConfig, Pictures
from .registry import resolve_detector


@dataclass(frozen=True)
class Detected:
    """Each field has an entry for every image, with its best detections first."""

    ids: list[str]
    labels: list[list[str]]
    scores: list[np.ndarray]  # [M]
    boxes: list[np.ndarray]  # [M, 4]: xmin, ymin, xmax, ymax, in pixels of the upright image


class StoredDetector(StoredModel):
    def __init__(self, run: Run, **changes: Any) -> None:
        """`changes` are options of the search, which replace the run's unless they are None."""
        super().__init__(run)
        values = DetectorConfig.stored(self.config["options"]).values() | {"weights": "none"}
        changes = {name: value for name, value in changes.items() if value is not None}
        if changes and values["detector"] == "dense":
            self.runtime.warn("a dense detector has no use for --search or --proposals")
        values |= changes
        self.detector = resolve_detector(values, self.runtime)
        with self.runtime.seeded(0):  # The random start must not use up the caller's generator.
            model = self.detector.build(
                len(self.classes), self.config["outputs"], self.config["channels"], self.size
            )
        self.networks = [restore(model, run)]
        summary = run.read_json(SUMMARY) if (run.folder / SUMMARY).is_file() else {}
        self.threshold: float = summary.get("threshold", self.detector.threshold)

    @property
    def module(self) -> nn.Module:
        """The network in eval mode. Only the dense detector's has its post-processing inside."""
        return self.networks[0]

    def predict(
        self, images: Images, threshold: float | None = None, batch_size: int = 0
    ) -> Detected:
        """For a file, a folder, a table of ids, a PIL image, an HWC array, or a list of images."""
        options = DetectOptions(threshold=threshold, batch_size=batch_size)
        ids, sources, pixels = self.read(images)
        found = self.detect(pixels, sources, options)
        parts = found.by_image(len(ids))
        scales = [(header.width, header.height) * 2 for header in map(probe, sources)]
        return Detected(
            ids,
            [[self.classes[index] for index in part.classes] for part in parts],
            [part.scores for part in parts],
            [part.boxes * scale for part, scale in zip(parts, scales, strict=True)],
        )

    def detect(self, pixels: Pixels, sources: Sequence[Any], options: DetectOptions) -> Detections:
        """`sources` are the files or pictures of the pixels' rows."""
        if not sources:
            return Detections(np.empty(0), np.empty(0), np.empty(0), np.empty((0, 4)))
        pictures = Pictures(pixels, sources, np.arange(len(sources)), self.size, options.batch_size)
        threshold = self.threshold if options.threshold is None else options.threshold
        return self.detector.detect(self.networks[0], pictures, len(self.classes), threshold)
