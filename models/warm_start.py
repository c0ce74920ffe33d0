"""`--weights RUN`: starting from an earlier run, and never holding out the images that it saw."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.dataset import ImageSet
from ..data.duplicates import find_duplicates, link_rows
from ..data.pixels import Decoder, ImageHeaders, load_pixels
from ..utils.distributed import Runtime
from ..utils.errors import require
from ..utils.files import file_digests
from ..utils.options import Typed, flag
from ..utils.run import SPLIT, TRAINED, Run, is_refit
from ..utils.tasks import Regression, Task
from .build import ModelOptions, download_weights
from .config import TrainConfig
from .network import Network

OUTPUT_KEYS = "groups.head.out.weight", "groups.head.out.bias"


def earlier_folder(options: ModelOptions) -> Path | None:
    folder = Path(options.weights).expanduser()
    return folder if options.weights not in ("default", "none") and folder.is_dir() else None


def earlier_run(options: ModelOptions, runtime: Runtime) -> Run | None:
    folder = earlier_folder(options)
    return Run.open(folder, runtime, "classification") if folder else None


def fetch_start(options: ModelOptions, runtime: Runtime) -> Run | None:
    """The earlier run, or None once the published weights are downloaded."""
    if not (run := earlier_run(options, runtime)):
        download_weights(options, runtime)
    return run


def with_earlier_network(typed: Typed, runtime: Runtime) -> Typed:
    """The earlier run's network and bands become the defaults."""
    if not (run := earlier_run(ModelOptions.of(typed), runtime)):
        return typed
    stored = run.config["options"]
    for name in ("arch", "head"):
        require(
            typed.get(name, stored[name]) == stored[name],
            f"--weights {run.folder} has {flag(name)} {stored[name]}, not {typed.get(name)}",
        )
    network = {name: stored[name] for name in ("arch", "head", "bands")}
    return network | {"token_merge": ModelOptions.stored(stored).token_merge} | dict(typed)


def starting_run(run: Run, fold: int, folds: int) -> Run:
    """A fold starts from the same fold, which has not seen its validation images."""
    members = run.members()
    require(
        len(members) in (1, folds),
        f"--weights {run.folder} has {len(members)} folds: pass --folds {len(members)}, "
        f"or start from one, such as {members[0].folder}",
    )
    return members[fold % len(members)]


def trained_files(run: Run) -> dict[str, str]:
    """The path and digest of every file that the run, or one that it started from, trained on."""
    if run.holds(TRAINED):
        return run.read_json(TRAINED)
    split = run.read_json(SPLIT)  # Older runs have only this, and no digests.
    parts = ("train", "val") if is_refit(run.config["options"]) else ("train",)
    return {file: "" for part in parts for file in split.get(part, {}).values()}


def seen_rows(run: Run, images: ImageSet, config: TrainConfig) -> np.ndarray:
    """A mask of the images that the run was trained on, also if they were moved or resized."""
    trained = {Path(file).resolve(): digest for file, digest in trained_files(run).items()}
    paths = [path.resolve() for path in images.paths]
    seen = np.array([path in trained for path in paths])
    elsewhere = sorted(trained.keys() - paths)
    if gone := {path: trained[path] for path in elsewhere if not path.is_file()}:
        seen |= np.isin(file_digests(paths), list(gone.values()))
        seen |= np.isin([p.name for p in paths], [p.name for p, known in gone.items() if not known])
    if others := [path for path in elsewhere if path.is_file()]:
        like_ours = images.stored_size, images.channels, config.data.bands
        dtype = np.result_type(images.pixels.array.dtype, ImageHeaders.of(others).dtype)
        decoder = Decoder(others, *like_ours, dtype, images.pixels.any_range)
        pixels = load_pixels(decoder, run.runtime)
        both = Joined(images.pixels.array, pixels.array)
        pairs = run.runtime.once_here(lambda: find_duplicates(both, turned=True))
        run.runtime.barrier()
        families = link_rows(both.shape[0], pairs)
        seen |= np.isin(families[: len(images)], families[len(images) :])
    return seen


@dataclass(frozen=True)
class Joined:
    """Two arrays of images that read as one, without a copy."""

    first: Any
    second: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.first) + len(self.second), *self.first.shape[1:]

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        is_first = rows < len(self.first)
        images = np.empty((len(rows), *self.shape[1:]), self.second.dtype)
        images[is_first] = self.first[rows[is_first]]
        images[~is_first] = self.second[rows[~is_first] - len(self.first)]
        return images


@torch.no_grad()
def load_earlier(model: Network, run: Run, task: Task, keep_statistics: bool) -> list[str]:
    """Load the run's weights, and its head's rows by class name. Returns the names carried over."""
    state, weights = model.state_dict(), run.weights()
    require(
        len(weights["mean"]) == len(state["mean"]),
        f"--weights {run.folder} takes {len(weights['mean'])} bands, and the images have "
        f"{len(state['mean'])}",
    )
    earlier = run.task
    old, new = (_head_rows(w, t) for w, t in ((weights, earlier), (state, task)))
    row_of = {name: row for row, name in enumerate(earlier.classes)}
    is_alike = isinstance(earlier, Regression) == isinstance(task, Regression)
    carried = [name for name in task.classes if name in row_of and is_alike]
    for row, name in enumerate(task.classes):
        if name in row_of and is_alike:
            new[row] = old[row_of[name]]
    if isinstance(task, Regression):
        new[:, -1] -= torch.tensor(task.mean, dtype=torch.float64)
        new /= torch.tensor(task.std, dtype=torch.float64)[:, None]
    if len(state[OUTPUT_KEYS[1]]) < len(new):  # --loss bce
        new = new[1:] - new[:1]
    head = dict(zip(OUTPUT_KEYS, (new[:, :-1], new[:, -1]), strict=True))
    statistics = {} if keep_statistics else {name: state[name] for name in ("mean", "std")}
    model.load_state_dict(weights | head | statistics)
    return carried


def _head_rows(weights: dict[str, Tensor], task: Task) -> Tensor:
    """[K, features + 1]: the weights and the bias that give each class's logit, or each number."""
    rows = torch.column_stack([weights[key] for key in OUTPUT_KEYS]).double()
    if isinstance(task, Regression):
        rows *= torch.tensor(task.std, dtype=torch.float64)[:, None]
        rows[:, -1] += torch.tensor(task.mean, dtype=torch.float64)
    return rows if len(rows) == len(task.classes) else torch.cat([-rows, rows]) / 2
