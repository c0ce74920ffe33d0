"""New files through a stored run, decoded exactly as the run's own were."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ..data.formats.base import DataOptions, Source
from ..data.formats.sources import find_images
from ..data.loader import DeviceArray, Loader
from ..data.pixels import Decoder, ImageHeaders, Pixels, Problems, load_pixels
from ..data.transforms.presets import PRESETS, Augmentation
from ..utils.cli import Flags
from ..utils.distributed import Runtime
from ..utils.errors import UserError, require
from ..utils.evaluation.predictions import Predictions
from ..utils.files import file_digest
from ..utils.options import Options, option
from ..utils.run import SPLIT, Run
from ..utils.training.losses import class_logits

BATCH_SIZES = {"cpu": 16, "cuda": 64}  # More would cost a CPU memory, and gain it nothing.


@dataclass(frozen=True)
class PredictOptions(Options):
    output: Path = option(Path("predictions.csv"), "the table to write")
    probabilities: bool = option(False, "add a column for each class")
    like: Path | None = option(None, "a sample submission, whose columns, ids and order to follow")
    tta: int = option(1, "views of each image, whose logits are averaged", 1)
    blend: Path | None = option(
        None, "weights and views from `compare --output`, for the same runs"
    )
    batch_size: int | None = option(None, "images a batch (default: 16, or 64 on a GPU)", 1)

    def check_output(self, data: Path | None, images: Sequence[Path]) -> None:
        require(not self.output.is_dir(), f"--output {self.output} is a folder: name a file")
        require(not (self.like and self.probabilities), "with --like, the sample sets the columns")
        inputs = (path for path in (data, self.like, self.blend, *images) if path and path.exists())
        is_input = self.output.exists() and any(map(self.output.samefile, inputs))
        require(not is_input, f"--output {self.output} is one of the inputs")


def find_inputs(options: DataOptions) -> Source:
    """Missing files keep their rows, and are named along with the unreadable ones."""
    if options.data is None:
        raise UserError("pass --data: a folder of images, a list of ids, or one image")
    return find_images(options.data, replace(options, skip_bad=True))


def stored_source(run: Run, split: str) -> Source:
    files = run.members()[0].read_json(SPLIT)[split]
    return Source(list(files), [Path(path) for path in files.values()])


def decode_for(config: dict[str, Any], paths: Sequence[Path], runtime: Runtime) -> Pixels:
    bands, size = Flags(config["options"]).over(DataOptions()).bands, tuple(config["stored_size"])
    dtype = ImageHeaders.of(paths).dtype
    if config["dtype"] == "uint16" and dtype == np.uint8:
        runtime.log(
            "note: the run was trained on 16-bit files, and these 8-bit ones count as full range"
        )
    decoder = Decoder(paths, size, config["channels"], bands, dtype, config["any_range"])
    return runtime.main_process_first(lambda: load_pixels(decoder, runtime))


def require_readable(problems: Problems, consequence: str) -> None:
    named = "".join(f"\n  {problem}" for _, problem in sorted(problems.items()))
    require(not problems, f"{len(problems)} file(s) cannot be read, {consequence}:{named}")


def tta_views(config: dict[str, Any]) -> Augmentation:
    """The run's augmentation without holes or mixing, or the light preset if that leaves none."""
    views = replace(Flags(config["options"]).over(Augmentation()), cutout=0, mixup=0, cutmix=0)
    return PRESETS["light"] if views.describe() == "none" else views


@dataclass
class Predictor:
    infer: Callable[[Run, Loader, int], Tensor]  # a run's outputs for all rows, over some views
    batch_size: int | None = None
    problems: Problems = field(default_factory=dict)

    def predict(self, run: Run, source: Source, views: int) -> Predictions:
        """The mean logits of the run's folds. An unreadable file gets NaN, and joins `problems`."""
        config = run.config
        pixels = decode_for(config, source.paths, run.runtime)
        self.problems.update(pixels.problems)
        logits = np.full((len(source.ids), len(config["classes"])), np.nan, np.float32)
        if len(pixels.files):
            store, size = DeviceArray(pixels.array, run.runtime), tuple(config["size"])
            no_targets = np.zeros_like(pixels.files)
            batch_size = self.batch_size or BATCH_SIZES[run.runtime.device.type]
            loader = Loader(
                store, pixels.digest, no_targets, 1, size, batch_size, tta_views(config)
            )
            outputs = [self.infer(member, loader, views) for member in run.members()]
            logits[pixels.files] = np.mean([class_logits(output).numpy() for output in outputs], 0)
        return Predictions(source.ids, tuple(config["classes"]), logits)

    def held_out(self, run: Run, split: str, views: int) -> Predictions:
        """A stored split again, with TTA. A validation row is seen by its own fold alone."""
        members = run.members() if split == "val" else [run]
        stored, sources = run.predictions(split), [stored_source(m, split) for m in members]
        paths = [path for source in sources for path in source.paths]
        for path, digest in zip(paths, stored.digests or (), strict=True):
            require(
                path.is_file() and file_digest(path) == digest,
                f"{path} has moved or changed since {run.folder} was trained: pass --tta 1",
            )
        parts = [self.predict(*pair, views) for pair in zip(members, sources, strict=True)]
        return replace(stored, logits=np.vstack([part.logits for part in parts]))
