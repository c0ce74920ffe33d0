"""A stored run's model, rebuilt from its own files alone."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from ..utils.cli import Flags
from ..utils.errors import UserError
from ..utils.run import WEIGHTS, Run
from ..utils.training.losses import class_logits
from .build import ModelOptions, build_model
from .detection.detector import build_detector
from .fuse import fuse_conv_bn
from .network import Network


def _restore(run: Run, build: Callable[[ModelOptions, int, int], Network]) -> Network:
    config = run.config
    options = replace(Flags(config["options"]).over(ModelOptions()), weights="none")
    model = build(options, config["outputs"], config["channels"])
    try:
        model.load_state_dict(run.weights(), assign=True)
    except RuntimeError as error:
        raise UserError(f"{run.folder / WEIGHTS} does not fit the run's model") from error
    return fuse_conv_bn(model).place(run.runtime.device)


def load_classifier(run: Run) -> Network:
    def build(options: ModelOptions, outputs: int, bands: int) -> Network:
        with torch.device("meta"):  # skips the random initialisation
            return build_model(options, outputs, bands)

    return _restore(run, build)


def load_detector(run: Run) -> Network:
    """Its builder runs the trunk, which on the meta device would take seconds of imports."""
    return _restore(run, partial(build_detector, size=tuple(run.config["size"])))


class Ensemble(nn.Module):
    """What is exported: images at the stored size to the mean class logits of a run's folds."""

    def __init__(self, members: Sequence[Network], resize: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.members, self.resize = nn.ModuleList(members), resize

    def forward(self, images: Tensor) -> Tensor:
        images = self.resize(images)
        return torch.stack([class_logits(member(images)) for member in self.members]).mean(0)
