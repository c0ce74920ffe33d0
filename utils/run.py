"""The run directory. This is its only writer, and only the main rank writes."""

import json
import pickle
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from .distributed import Runtime
from .errors import UserError, require, some_of
from .evaluation.predictions import Predictions
from .files import PARTIAL, atomic_write, held_folder, write_json
from .options import Options, flag, option

FORMAT = 1
CONFIG, METRICS, SUMMARY, SPLIT = "config.json", "metrics.jsonl", "summary.json", "split.json"
WEIGHTS, CHECKPOINT, REPORT = "best.safetensors", "last.pt", "report.html"
# Files may move between a run and its resumption. The "data" digest tells if they changed.
MOVABLE = {"data", "val_data", "test_data", "image_dir", "output_dir", "resume"}


@dataclass(frozen=True)
class RunOptions(Options):
    output_dir: Path | None = option(None, "where the run is kept (default: runs/<arch>-<time>)")
    resume: bool = option(False, "continue the run in --output-dir, or start it")
    seed: int = option(0, "seeds the new weights, the order and the augmentation", 0, 2**32 - 1)


def make_config(task: str, options: Sequence[Options], **facts: Any) -> dict[str, Any]:
    """All that is needed to reopen a run, as it reads back from JSON."""
    values = {name: value for group in options for name, value in asdict(group).items()}
    config = {"format": FORMAT, "task": task, **facts, "options": values}
    return json.loads(json.dumps(config, default=str))


def _differences(stored: dict[str, Any], given: dict[str, Any]) -> list[str]:
    """Options that a later release adds are absent from `stored`, and are not compared."""
    found = ["the images, labels or split differ"] if stored["data"] != given["data"] else []
    for name, old in stored["options"].items():
        if name not in MOVABLE and old != given["options"].get(name, old):
            found.append(f"{flag(name)} was {old} and is now {given['options'][name]}")
    return found + [
        f"{name} was {stored[name]} and is now {given[name]}"
        for name in ("task", "classes", "ranks")
        if stored[name] != given[name]
    ]


def common_classes(runs: Sequence["Run"]) -> list[str]:
    first = runs[0].config["classes"]
    for run in runs:
        classes = run.config["classes"]
        require(
            classes == first,
            f"{run.folder} has the classes {some_of(classes)}, "
            f"and {runs[0].folder} has {some_of(first)}",
        )
    return first


def new_folder(name: str) -> Path:
    """Made here, so that runs which start in the same second get a folder each."""
    stem = f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    for number in count(1):
        folder = Path("runs", stem if number == 1 else f"{stem}-{number}")
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder


@dataclass(frozen=True)
class Run:
    """Machines need not share a disk: each looks in its own folder, and they tell each other."""

    folder: Path
    runtime: Runtime

    @classmethod
    @contextmanager
    def claim(cls, options: RunOptions, name: str, runtime: Runtime) -> Iterator[Self]:
        """Hold a folder to write a run into, or refuse it. After a signal, say how to go on."""
        require(options.output_dir or not options.resume, "--resume needs the run's --output-dir")
        folder = options.output_dir or runtime.broadcast(runtime.is_main and new_folder(name))
        require(not folder.is_file(), f"--output-dir {folder} is a file")
        run = cls(folder, runtime)
        with held_folder(folder) if runtime.is_main else nullcontext():
            if any(runtime.gather((folder / CONFIG).exists() and run.config)):
                used = f"{folder} already holds a run: choose another --output-dir"
                require(options.resume, f"{used}, or continue its training with --resume")
            else:
                for file in (METRICS, SUMMARY, SPLIT, WEIGHTS, CHECKPOINT, REPORT):
                    require(not run.has(file), f"{folder / file} is in the way of a new run")
            try:
                yield run
            except KeyboardInterrupt:
                if (folder / CONFIG).exists():
                    flags = shlex.join(["--output-dir", str(folder), "--resume"])
                    runtime.log(f"\nstopped. To continue, repeat the command with: {flags}")
                raise

    @classmethod
    def open(cls, folder: Path, task: str, runtime: Runtime) -> Self:
        run = cls(folder, runtime)
        require((folder / CONFIG).is_file(), f"{folder} is not a run: it has no {CONFIG}")
        require(run.config["task"] == task, f"{folder} is a {run.config['task']} run, not {task}")
        return run

    def _continues(self, config: dict[str, Any]) -> bool:
        """Whether there is work here to continue. Work with another configuration is refused."""
        started = any(
            any(self.folder.glob(name)) for name in (SUMMARY, CHECKPOINT, f"fold-*/{CHECKPOINT}")
        )
        for stored in filter(None, self.runtime.gather(self.config if started else None)):
            differences = "; ".join(_differences(stored, config))
            require(not differences, f"cannot resume {self.folder}: {differences}")
        return started

    def is_finished(self, config: dict[str, Any]) -> bool:
        configs = self.runtime.gather(config)
        for rank, theirs in enumerate(configs):
            differences = "; ".join(_differences(configs[0], theirs))
            require(not differences, f"rank {rank} has another job than rank 0: {differences}")
        self._continues(config)
        if finished := self.has(REPORT):
            self.runtime.log(f"{self.folder} has finished already: see {self.folder / REPORT}")
        return finished

    def begin(self, config: dict[str, Any]) -> None:
        if not self._continues(config):
            self.write_json(CONFIG, config)
        if self.runtime.is_main:
            for leftover in self.folder.glob(f"{PARTIAL}*"):
                leftover.unlink()

    def has(self, name: str) -> bool:
        """Whether any machine has the file. All ranks must ask together."""
        return self.runtime.any((self.folder / name).exists())

    def fold(self, index: int) -> Self:
        return type(self)(self.folder / f"fold-{index + 1}", self.runtime)

    def members(self) -> list[Self]:
        """The runs that hold weights: the folds, or this run itself."""
        return [self.fold(index) for index in range(self.config.get("folds", 0))] or [self]

    @property
    def config(self) -> dict[str, Any]:
        config = self.read_json(CONFIG)
        version = config.get("format") if isinstance(config, dict) else None
        require(isinstance(version, int), f"{self.folder / CONFIG} is not a Podium run's")
        require(
            version == FORMAT,
            f"{self.folder} has run format {version}, and this release reads format {FORMAT}: "
            "upgrade Podium",
        )
        return config

    def read(self, name: str, reader: Callable[[Path], Any]) -> Any:
        path = self.folder / name
        require(path.is_file(), f"{path} is missing: has the run finished? (see --resume)")
        try:
            return reader(path)
        except (ValueError, RuntimeError, EOFError, OSError, SafetensorError) as error:
            raise UserError(f"{path} is damaged: {str(error).partition(chr(10))[0]}") from error
        except pickle.UnpicklingError as error:
            raise UserError(f"{path} is damaged, or holds more than tensors") from error

    def read_json(self, name: str) -> Any:
        return self.read(name, lambda path: json.loads(path.read_bytes()))

    def write(self, name: str, content: str | bytes) -> None:
        if self.runtime.is_main:
            with atomic_write(self.folder / name) as temporary:
                temporary.write_bytes(content.encode() if isinstance(content, str) else content)

    def write_json(self, name: str, value: Any) -> None:
        if self.runtime.is_main:
            write_json(self.folder / name, value)

    def write_history(self, history: Sequence[dict[str, Any]]) -> None:
        self.write(METRICS, "".join(json.dumps(record) + "\n" for record in history))

    def save_predictions(self, split: str, predictions: Predictions) -> None:
        if self.runtime.is_main:
            with atomic_write(self.folder / f"{split}.npz") as temporary:
                predictions.save(temporary)

    def predictions(self, split: str) -> Predictions:
        require(split in self.read_json(SUMMARY), f"{self.folder} has no {split} split")
        return self.read(f"{split}.npz", Predictions.load)

    def validated_split(self) -> str:
        """After a refit, only the weights from before it have a validation score."""
        return "val_before_refit" if self.config["options"]["refit_epochs"] else "val"

    def weights(self) -> dict[str, Tensor]:
        return self.read(WEIGHTS, load_file)

    def save_weights(self, weights: dict[str, Tensor]) -> None:
        if self.runtime.is_main:
            self.write(
                WEIGHTS, save({name: tensor.contiguous() for name, tensor in weights.items()})
            )

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        if self.runtime.is_main:
            with atomic_write(self.folder / CHECKPOINT) as temporary, temporary.open("wb") as file:
                try:
                    torch.save(state, file)
                except RuntimeError as error:  # torch wraps the OSError of a full disk
                    raise error.__context__ or error from None

    def load_checkpoint(self) -> dict[str, Any] | None:
        """The latest state on any machine: after a restart, another may be the main one."""
        state, reached = None, (-1,)
        if self.runtime.local_rank == 0 and (self.folder / CHECKPOINT).exists():
            state = self.read(CHECKPOINT, lambda path: torch.load(path, "cpu", weights_only=True))
            reached = tuple(state["progress"][key] for key in ("stage", "epoch", "step"))
        everyone = self.runtime.gather(reached)
        return self.runtime.broadcast(state, everyone.index(max(everyone)))
