"""A stored classifier: what `predict`, `compare` and `export` use, and `podium.load` returns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ..data.formats.base import Source
from ..data.loader import DeviceArray, Loader
from ..data.pixels import Pixels, Problems
from ..data.transforms.pipeline import resize
from ..data.transforms.presets import PRESETS, Augmentation
from ..utils.errors import require
from ..utils.evaluation.predictions import Predictions
from ..utils.files import file_digest
from ..utils.options import Options, Size, option
from ..utils.run import SPLIT, Run
from ..utils.tasks import Task
from .build import ModelOptions, build_model
from .inference import BATCH_SIZES, infer
from .network import Network
from .stored import Images, StoredModel, restore


@dataclass(frozen=True)
class PredictOptions(Options):
    output: Path = option(Path("predictions.csv"), "the table to write")
    probabilities: bool = option(False, "add a column for each class")
    like: Path | None = option(None, "a sample submission, whose columns, ids and order to follow")
    tta: int | None = option(None, "views of each image, whose logits are averaged (default: 1)", 1)
    blend: Path | None = option(
        None, "weights and views from `compare --output`, for the same runs"
    )
    batch_size: int | None = option(None, "images a batch (default: 16, or 64 on a GPU)", 1)

    def __post_init__(self) -> None:
        super().__post_init__()
        require(not (self.like and self.probabilities), "with --like, the sample sets the columns")


class Ensemble(nn.Module):
    """Images in 0-1 [B, C, H, W], of any size, to the mean logits of a run's folds [B, K]."""

    def __init__(self, members: Sequence[Network], size: Size, task: Task) -> None:
        super().__init__()
        self.members, self.size, self.task = nn.ModuleList(members), size, task

    def forward(self, images: Tensor) -> Tensor:
        images = resize(images, self.size)
        outputs = torch.stack([member(images) for member in self.members]).mean(0)
        return self.task.logits(outputs)


class Classifier(StoredModel):
    """A run of any task, or of folds."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.task = run.task
        self.networks = [self._load(member) for member in run.members()]
        # TTA uses the run's augmentation without holes or mixing, or else the light preset.
        views = replace(Augmentation.stored(self.config["options"]), cutout=0, mixup=0, cutmix=0)
        self._views = PRESETS["light"] if views.in_effect() == Augmentation() else views

    def _load(self, run: Run) -> Network:
        options = replace(ModelOptions.stored(self.config["options"]), weights="none")
        with torch.device("meta"):  # This skips the random initialisation.
            model = build_model(options, self.config["outputs"], self.config["channels"])
        return restore(model, run)

    @cached_property
    def module(self) -> nn.Module:
        """A plain module in eval mode, from images in 0-1 [B, C, H, W] to logits [B, K]."""
        return Ensemble(self.networks, self.size, self.task).eval()

    def predict(self, images: Images, tta: int = 1, batch_size: int | None = None) -> Predictions:
        """For a file, a folder, a table of ids, a PIL image, an HWC array, or a list of images."""
        options = PredictOptions(tta=tta, batch_size=batch_size)
        ids, _, pixels = self.read(images)
        return self.predict_pixels(ids, pixels, options.tta or 1, options.batch_size)

    def embed(self, images: Images, batch_size: int | None = None) -> np.ndarray:
        """The features that the head sees [N, D]. Those of several folds stand side by side."""
        loader = self._loader(self.read(images)[2], batch_size)
        backbones = (partial(network, stop=-1) for network in self.networks)
        return np.hstack([infer(each, loader, np.arange(len(loader))) for each in backbones])

    def predict_pixels(
        self, ids: list[str], pixels: Pixels, views: int = 1, batch_size: int | None = None
    ) -> Predictions:
        """The mean logits of the folds. A file that could not be read gets NaN."""
        outputs = torch.full((len(ids), self.config["outputs"]), torch.nan)
        if len(pixels.files):
            loader, rows = self._loader(pixels, batch_size), np.arange(len(pixels.files))
            total = sum(infer(network, loader, rows, views) for network in self.networks)
            outputs[pixels.files] = total / len(self.networks)
        return Predictions(ids, self.task, self.task.logits(outputs).numpy())

    def predict_source(
        self, source: Source, problems: Problems, views: int = 1, batch_size: int | None = None
    ) -> Predictions:
        """Adds the files that cannot be read to `problems`."""
        pixels = self.decode(source.paths)
        problems.update(pixels.problems)
        return self.predict_pixels(source.ids, pixels, views, batch_size)

    def _loader(self, pixels: Pixels, batch_size: int | None) -> Loader:
        store, no_targets = DeviceArray(pixels.array, self.runtime), np.zeros_like(pixels.files)
        batch_size = batch_size or BATCH_SIZES[self.runtime.device.type]
        return Loader(store, pixels.digest, no_targets, 1, self.size, batch_size, self._views)


def stored_source(run: Run, split: str) -> Source:
    files = run.members()[0].read_json(SPLIT)[split]
    return Source(list(files), [Path(path) for path in files.values()])


def predict_held_out(run: Run, split: str, views: int) -> Predictions:
    """A stored split again, with TTA. A validation row is seen by its own fold alone."""
    members = run.members() if split == "val" else [run]
    stored, sources = run.predictions(split), [stored_source(m, split) for m in members]
    paths = [path for source in sources for path in source.paths]
    for path, digest in zip(paths, stored.digests or (), strict=True):
        require(
            path.is_file() and file_digest(path) == digest,
            f"{path} has moved or changed since {run.folder} was trained: pass --tta 1",
        )
    parts = (Classifier(m).predict(s.paths, views) for m, s in zip(members, sources, strict=True))
    return replace(stored, logits=np.vstack([part.logits for part in parts]))
