"""What an exported file says of itself, and its check against `predict`, from file to answer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...data.dataset import PixelOptions
from ...data.decode import read_image
from ...data.formats.base import DataOptions, Source
from ...data.readers import JPEG_DRAFT
from ...data.transforms.pipeline import resize
from ...utils.errors import require
from ...utils.evaluation.predictions import Predictions
from ...utils.options import Options, option
from ...utils.run import SPLIT, Run
from ...utils.tasks import Multilabel, Regression
from ..build import ModelOptions
from ..classifier import stored_source
from ..stored import find_inputs
from .decisions import decide, output_metadata

CHECKED_IMAGES, TOLERANCE, TIE_TOLERANCE = 16, 2e-3, 0.01
INT8_SAMPLES, INT8_CHECKED_IMAGES, INT8_TOLERANCE = 32, 256, 0.1
Model = Callable[[Tensor], Tensor]
RESIZE = (
    "decode a JPEG at 1/2, 1/4 or 1/8 scale, the smallest that is at least jpeg_draft times the "
    "size (Pillow's Image.draft); lay any transparency over white; squash with Pillow's BILINEAR "
    "filter, so that the image has size (height, width) once it is upright; turn it upright by its "
    "EXIF tag; keep the bands, if any are listed; divide integers by their type's maximum; "
    "and pass float32 [N, channels, height, width]"
)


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


def input_metadata(config: dict[str, Any]) -> dict[str, Any]:
    """How an image file becomes the model's input."""
    return {
        "channels": config["channels"],
        "bands": DataOptions.stored(config["options"]).bands,
        "size": config["stored_size"],
        "jpeg_draft": JPEG_DRAFT,
        "fill_nodata": PixelOptions.stored(config["options"]).mask_nodata,
        "resize": RESIZE,
    }


def export_metadata(run: Run) -> dict[str, Any]:
    merged = {"token_merge": ModelOptions.stored(run.config["options"]).token_merge}
    return output_metadata(run.task) | input_metadata(run.config) | merged


def read_inputs(paths: Sequence[Path], metadata: dict[str, Any]) -> Tensor:
    """[N, C, H, W], with the settings in an exported file's metadata."""
    size, bands = tuple(metadata["size"]), metadata["bands"] and tuple(metadata["bands"])
    arrays = (read_image(path, size, bands, metadata["fill_nodata"]) for path in paths)
    images = (torch.from_numpy(array).permute(2, 0, 1)[None] for array in arrays)
    return torch.cat([resize(image, size) for image in images]).contiguous()


def _outputs(model: Model, metadata: dict[str, Any], paths: Sequence[Path]) -> np.ndarray:
    batches = (paths[at : at + CHECKED_IMAGES] for at in range(0, len(paths), CHECKED_IMAGES))
    return torch.cat([model(read_inputs(batch, metadata)) for batch in batches]).numpy()


def _agreement(outputs: np.ndarray, metadata: dict[str, Any], expected: Predictions) -> str:
    """How many labels are `predict`'s. Rounding may tip a close call, but the rule must match."""
    labels = expected.labels
    require(
        decide(expected.logits, metadata) == labels,
        "the exported decision rule does not give predict's labels, so the file was not kept",
    )
    if not metadata["decision"]:  # Plain numbers are never exactly equal.
        return f"{len(labels)} image(s)"
    same = sum(a == b for a, b in zip(decide(outputs, metadata), labels, strict=True))
    return f"{same} of {len(labels)} as predict"


def _moved(outputs: np.ndarray, expected: Predictions) -> float:
    """How far an image's probabilities or standardised numbers are from `predict`'s, on average."""
    task = expected.task
    moves = np.abs(task.values(outputs) - expected.values)
    # Tags and columns count by the one that moves most, so that many quiet ones cannot hide it.
    if isinstance(task, Regression):
        return float((moves / task.std).max(1).mean())
    return float((moves.max(1) if isinstance(task, Multilabel) else moves.sum(1) / 2).mean())


def check_export(
    model: Model, metadata: dict[str, Any], source: Source, expected: Predictions
) -> str:
    outputs, task = _outputs(model, metadata, source.paths), expected.task
    gaps, sizes, what, unit = np.abs(outputs - expected.logits), expected.logits, "logits", ""
    if isinstance(task, Regression):
        what, unit, sizes = "numbers", " standard deviations", (sizes - task.mean) / task.std
        gaps = gaps / task.std
    is_close = gaps.max(1) <= TOLERANCE * max(1, np.abs(sizes).max())
    # Where two merges of tokens tie, rounding may choose either, which moves that image a little.
    is_tie = metadata["token_merge"] and is_close.mean() >= 0.5
    require(
        is_close.all() or (is_tie and _moved(outputs, expected) <= TIE_TOLERANCE),
        f"the exported model's {what} differ from predict's by {gaps.max():.2g}{unit}, "
        "so it was not kept",
    )
    agreement = _agreement(outputs, metadata, expected)
    return f"checked from file to answer: {agreement}, {what} within {gaps.max():.1g}{unit}"


def check_int8(
    model: Model, metadata: dict[str, Any], source: Source, expected: Predictions
) -> str:
    outputs, task = _outputs(model, metadata, source.paths), expected.task
    moved = _moved(outputs, expected)
    if isinstance(task, Regression):
        text = f"numbers moved by {moved:.3f} standard deviations"
    else:
        text = f"probabilities moved by {moved:.3f}"
    verdict = f"{_agreement(outputs, metadata, expected)}, {text} on average"
    require(
        moved <= INT8_TOLERANCE,
        f"the 8-bit model is too far off ({verdict}), so it was not kept: export without --int8",
    )
    return f"checked from file to answer: {verdict}"
