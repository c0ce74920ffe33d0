"""A dense detector as one file with NMS inside, and its check against `detect`."""

from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from ...data.decode import probe
from ...data.formats.base import Source
from ...data.transforms.pipeline import resize
from ...utils.errors import require
from ...utils.files import atomic_write
from ...utils.options import Size
from ...utils.run import Run
from ..detection.dense.detector import DenseDetector
from ..detection.stored import Detected, StoredDetector
from .formats import export_model, load_exported
from .verify import TOLERANCE, Model, input_metadata, read_inputs

OUTPUT = (
    "float32 [N, detections, 6], best first and after NMS: xmin, ymin, xmax and ymax as fractions "
    "of the upright image, the score, and the index of the class. Keep the rows that score at "
    "least the threshold; rows that score 0 are padding"
)
LEAST_CHECKED = 3  # of each image's best boxes, even if they are under the threshold


class Resized(nn.Module):
    """A network that takes images of any size. Small ones are stored under its own size."""

    def __init__(self, network: nn.Module, size: Size) -> None:
        super().__init__()
        self.network, self.size = network, size

    def forward(self, images: Tensor) -> Tensor:
        return self.network(resize(images, self.size))


def export_detector(run: Run, path: Path, source: Source, int8: bool) -> str:
    """Returns the verdict of the check on `source`. A file that fails it is not left behind."""
    model = StoredDetector(run)
    require(
        isinstance(model.detector, DenseDetector),
        f"{run.folder} needs Selective Search, which no exported file can hold: "
        "train it again with --detector dense",
    )
    require(not int8, "--int8 is for classifiers: export a detector without it")
    metadata: dict[str, Any] = {
        "task": "detection",
        "classes": model.classes,
        "threshold": model.threshold,
    }
    metadata |= {"output": OUTPUT} | input_metadata(run.config)
    expected = model.predict(source.paths, threshold=0)
    module = Resized(model.module, model.size).eval()
    with atomic_write(path) as draft:
        export_model(module, tuple(metadata["size"]), metadata, draft, output_name="detections")
        return check_boxes(*load_exported(draft), source, expected)


def _largest_gap(rows: np.ndarray, others: np.ndarray) -> float:
    """From a row to the most alike of `others`, since boxes that tie may come in either order."""
    return float(np.abs(rows[:, None] - others).max(2).min(1, initial=np.inf).max(initial=0))


def check_boxes(model: Model, metadata: dict[str, Any], source: Source, expected: Detected) -> str:
    """Each side's boxes above the threshold must be among the other's."""
    gap, count = 0.0, 0
    for image, path in enumerate(source.paths):
        header, ours = probe(path), model(read_inputs([path], metadata))[0].numpy()
        boxes = expected.boxes[image] / ((header.width, header.height) * 2)
        classes = [metadata["classes"].index(label) for label in expected.labels[image]]
        theirs, ours = (
            np.column_stack([boxes, expected.scores[image], classes]),
            ours[ours[:, 4] > 0],
        )
        checked = max(
            LEAST_CHECKED, *((t[:, 4] >= metadata["threshold"]).sum() for t in (ours, theirs))
        )
        gap = max(gap, _largest_gap(ours[:checked], theirs), _largest_gap(theirs[:checked], ours))
        count += len(theirs[:checked])
    require(
        gap <= TOLERANCE,
        f"the exported model's boxes differ from detect's by {gap:.2g}, so it was not kept",
    )
    return (
        f"checked from file to boxes: {count} box(es) in {len(source.paths)} image(s) as detect, "
        f"corners and scores within {gap:.1g}"
    )
