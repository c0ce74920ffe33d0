"""Podium: fine-tune an image model on your own files. See docs/api.md.

model = podium.train(data="photos", epochs=3, output_dir="runs/a")
podium.load("runs/a").predict("cat.jpg").labels
"""

from dataclasses import replace
from difflib import get_close_matches
from os import PathLike
from pathlib import Path
from typing import Any

from .main import COMMANDS
from .models.classifier import Classifier
from .models.detection.stored import Detected, StoredDetector
from .utils.devices import DeviceName
from .utils.distributed import DeviceOptions, local_runtime, open_runtime
from .utils.errors import UserError
from .utils.evaluation.predictions import Predictions
from .utils.run import Run

__all__ = [
    "Classifier",
    "Detected",
    "Predictions",
    "StoredDetector",
    "UserError",
    "load",
    "train",
    "train_detector",
]


def train(*, verbose: bool = True, **options: Any) -> Classifier:
    """Train a classifier, with a keyword for each flag of the `train` command."""
    return Classifier(_run("train", options, verbose))


def train_detector(*, verbose: bool = True, **options: Any) -> StoredDetector:
    """Train a detector, with a keyword for each flag of the `train-detector` command."""
    return StoredDetector(_run("train-detector", options, verbose))


def load(
    run: str | PathLike[str], device: DeviceName | None = None, amp: bool | None = None
) -> Classifier | Any:
    """A stored run, with its weights in memory: a `Classifier`, or a `StoredDetector`."""
    runtime = replace(local_runtime(DeviceOptions(device, amp)), verbose=False)
    stored = Run.open(Path(run), runtime)
    return StoredDetector(stored) if stored.config["task"] == "detection" else Classifier(stored)


def _run(name: str, options: dict[str, Any], verbose: bool) -> Run:
    """The finished run, opened for this process alone."""
    command = COMMANDS[name]
    for keyword in options.keys() - command.names():
        close = "".join(
            f"; did you mean {k}?" for k in get_close_matches(keyword, command.names(), 1)
        )
        raise TypeError(f"{name} has no option {keyword}{close}")
    typed = {keyword: value for keyword, value in options.items() if value is not None}
    # Training seeds torch's generators, which the caller gets back as they were.
    with open_runtime(DeviceOptions.of(typed), until_exit=True) as runtime, runtime.seeded(0):
        run = command(typed, replace(runtime, verbose=verbose))
    return Run(run.folder, replace(run.runtime.alone(), verbose=False))
