"""What an exported file says of itself, and its check against `predict`, from file to label."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...data.decode import read_image
from ...data.formats.base import DataOptions, Source
from ...data.transforms.pipeline import resize
from ...utils.errors import require
from ...utils.evaluation.predictions import Predictions
from ...utils.options import Options, option
from ...utils.run import SPLIT, Run
from ..classifier import stored_source
from ..stored import find_inputs

CHECKED_IMAGES, TOLERANCE = 16, 2e-3
INT8_SAMPLES, INT8_CHECKED_IMAGES, INT8_TOLERANCE = 32, 256, 0.1
Model = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class ExportOptions(Options):
    output: Path | None = option(None, "FILE.pt2 or FILE.onnx (default: model.pt2 in the run)")
    data: Path | None = option(None, "images to check the file on (default: the run's own)")
    int8: bool = option(False, "8-bit ONNX, faster on CPUs (default: model-int8.onnx in the run)")

    def path(self, run: Run) -> Path:
        path = self.output or run.folder / ("model-int8.onnx" if self.int8 else "model.pt2")
        require(path.suffix == ".onnx" or not self.int8, f"{path}: --int8 writes a .onnx file")
        return path

    def sources(self, run: Run) -> tuple[Source, Source]:
        """The images that set the 8-bit ranges, and those to check the file on."""
        samples = checked = (
            find_inputs(DataOptions(self.data), run.runtime)
            if self.data
            else stored_source(run, "train")
        )
        if self.int8 and not self.data and run.members()[0].read_json(SPLIT).get("val"):
            checked = stored_source(run, "val")
        count = INT8_CHECKED_IMAGES if self.int8 else CHECKED_IMAGES
        return _spread(samples, INT8_SAMPLES, run), _spread(checked, count, run)


def _spread(source: Source, count: int, run: Run) -> Source:
    paths = [path for path in source.paths[:: -(-len(source.ids) // count)] if path.is_file()]
    require(paths, f"the images of {run.folder} have moved: pass --data with a few to check on")
    return Source([str(path) for path in paths], paths)


def export_metadata(config: dict[str, Any]) -> dict[str, Any]:
    return {
        "classes": config["classes"],
        "channels": config["channels"],
        "bands": config["options"]["bands"],
        "size": config["stored_size"],
        "resize": "turn upright, lay any transparency over white, "
        "squash to size (height, width) with Pillow's BILINEAR filter, "
        "divide integers by their type's maximum, and pass float32 [N, channels, height, width]",
    }


def read_inputs(paths: Sequence[Path], metadata: dict[str, Any]) -> Tensor:
    """With only what the exported file says."""
    size, bands = tuple(metadata["size"]), metadata["bands"] and tuple(metadata["bands"])
    arrays = (torch.from_numpy(read_image(path, size, bands)).permute(2, 0, 1) for path in paths)
    return torch.cat([resize(array[None], size) for array in arrays]).contiguous()


def _logits(model: Model, metadata: dict[str, Any], paths: Sequence[Path]) -> np.ndarray:
    batches = (paths[at : at + CHECKED_IMAGES] for at in range(0, len(paths), CHECKED_IMAGES))
    return torch.cat([model(read_inputs(batch, metadata)) for batch in batches]).numpy()


def check_export(
    model: Model, metadata: dict[str, Any], source: Source, expected: Predictions
) -> str:
    logits = _logits(model, metadata, source.paths)
    gap = float(np.abs(logits - expected.logits).max())
    require(
        gap <= TOLERANCE * max(1, np.abs(expected.logits).max()),
        f"the exported model's logits differ from predict's by {gap:.2g}, so it was not kept",
    )
    same = sum(logits.argmax(1) == expected.logits.argmax(1))
    return (
        f"checked from file to label: {same} of {len(logits)} as predict, logits within {gap:.1g}"
    )


def check_int8(
    model: Model, metadata: dict[str, Any], source: Source, expected: Predictions
) -> str:
    """Rounding may tip close calls, so the limit is on how far the probabilities move."""
    ours = replace(expected, logits=_logits(model, metadata, source.paths))
    moved = np.abs(ours.probabilities - expected.probabilities).sum(1).mean() / 2
    same = sum(ours.logits.argmax(1) == expected.logits.argmax(1))
    verdict = f"{same} of {len(ours.ids)} as predict, probabilities moved by {moved:.3f} on average"
    require(
        moved <= INT8_TOLERANCE,
        f"the 8-bit model is too far off ({verdict}), so it was not kept: export without --int8",
    )
    return f"checked from file to label: {verdict}"
