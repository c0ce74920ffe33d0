"""The run directory. This is its only writer, and only the main rank writes."""

import json
import pickle
import re
import shlex
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Literal, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from .distributed import Runtime
from .errors import UserError, require, some_of
from .evaluation.predictions import Predictions
from .files import PARTIAL, atomic_write, file_digest, held_folder, write_json
from .options import Config, Options, Typed, flag, option
from .tasks import Task, stored_task

FORMAT = 1
CONFIG, METRICS, SUMMARY, SPLIT = "config.json", "metrics.jsonl", "summary.json", "split.json"
WEIGHTS, CHECKPOINT, REPORT = "best.safetensors", "last.pt", "report.html"
LABEL_ISSUES, TRAINED = "label_issues.csv", "trained.json"
RUN_FILES = (
    *(CONFIG, METRICS, SUMMARY, SPLIT, WEIGHTS, CHECKPOINT, REPORT, LABEL_ISSUES, TRAINED),
    *(f"{split}.npz" for split in ("train", "val", "val_before_refit", "test")),
    "fold-[0-9]*",
)
TABLE_OPTIONS = ("data", "val_data", "test_data", "extra_data")
# Files may move between a run and its resumption. The "data" digest tells if they changed.
MOVABLE = {*TABLE_OPTIONS, "image_dir", "extra_image_dir", "output_dir", "resume"}
Effort = Literal["quick", "standard", "best"]


@dataclass(frozen=True)
class RunOptions(Options):
    output_dir: Path | None = option(None, "where the run is kept (default: runs/<arch>-<time>)")
    resume: bool = option(False, "continue the run in --output-dir, or start it")
    seed: int = option(0, "seeds the new weights, the order and the augmentation", 0, 2**32 - 1)
    effort: Effort = option(
        "quick", "chooses a whole recipe, and so how much time goes into a better model"
    )


def with_effort(typed: Typed, runtime: Runtime) -> Typed:
    """A GPU gets more by default. The run stores it, and keeps it on any other device."""
    return {"effort": "standard" if runtime.device.type == "cuda" else "quick", **typed}


def is_refit(options: Mapping[str, Any]) -> bool:
    """Whether the final weights have seen the validation images. Older runs have no probe."""
    return options["refit_epochs"] > 0 or options.get("probe") == "all"


def make_config(kind: str, options: Config, **metadata: Any) -> dict[str, Any]:
    """All that is needed to reopen a run, as it reads back from JSON."""
    values = options.values()
    # Absolute, so that the run can be resumed from any folder.
    values |= {name: value.absolute() for name, value in values.items() if isinstance(value, Path)}
    tables = (values[name] for name in TABLE_OPTIONS if values.get(name))
    digests = {str(table.resolve()): file_digest(table) for table in tables if table.is_file()}
    config = {"format": FORMAT, "task": kind, **metadata, "tables": digests, "options": values}
    return json.loads(json.dumps(config, default=str))


def _changed(names: Iterable[str], old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    return [
        f"{flag(name)} was {old[name]} and is now {new[name]}"
        for name in names
        if name not in MOVABLE and old[name] != new[name] and not _has_moved(name, old, new)
    ]


def _has_moved(name: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    """--weights may name a file or a run that is now elsewhere."""
    if name != "weights" or old[name] in ("default", "none"):
        return False
    return Path(new[name]).exists() and not Path(old[name]).exists()


def _other_data(stored: dict[str, Any], given: dict[str, Any]) -> list[str]:
    found = ["the images, labels or split differ"] if stored["data"] != given["data"] else []
    return found + [
        f"{name} was {stored[name]} and is now {given[name]}"
        for name in ("classes", "ranks")
        if stored[name] != given[name]
    ]


def common_task(runs: Sequence["Run"]) -> Task:
    """The first run's task. Runs can be blended only if they predict the same things."""
    first = runs[0].task
    for run in runs[1:]:
        task = run.task
        require(
            task.name == first.name,
            f"{run.folder} is a {task.name} run, and {runs[0].folder} a {first.name} one",
        )
        require(
            task.classes == first.classes,
            f"{run.folder} has the classes {some_of(task.classes)}, "
            f"and {runs[0].folder} has {some_of(first.classes)}",
        )
    return first


def new_folder(name: str) -> Path:
    """Made here, so that runs which start in the same second get a folder each."""
    stem = re.sub(r"[^\w.-]+", "-", name) + time.strftime("-%Y%m%d-%H%M%S")
    for number in count(1):
        folder = Path("runs", stem if number == 1 else f"{stem}-{number}")
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
    return folder


@dataclass(frozen=True)
class Run:
    """Machines need not share a disk: each reads its own folder, and the ranks gather that."""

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
                found = [str(file) for name in RUN_FILES for file in folder.glob(name)]
                for files in filter(None, runtime.gather(found)):
                    raise UserError(f"{files[0]} is in the way of a new run")
            for config in run._started()[:1]:
                run = cls(folder, runtime.for_run(config))
            try:
                yield run
            except KeyboardInterrupt:
                if (folder / CONFIG).exists():
                    flags = shlex.join(["--output-dir", str(folder), "--resume"])
                    runtime.log(f"\nstopped. To continue, repeat the command with: {flags}")
                raise

    @classmethod
    def open(cls, folder: Path, runtime: Runtime, kind: str | None = None) -> Self:
        run = cls(folder, runtime)
        require(run.holds(CONFIG), f"{folder} is not a run: it has no {CONFIG}")
        run.require_kind(run.config, kind)
        return cls(folder, runtime.for_run(run.config))

    def require_kind(self, config: dict[str, Any], kind: str | None) -> None:
        require(
            kind in (None, config["task"]), f"{self.folder} is a {config['task']} run, not {kind}"
        )

    def _started(self) -> list[dict[str, Any]]:
        """The config of each rank that has work here to continue."""
        names = SUMMARY, CHECKPOINT, f"fold-*/{CHECKPOINT}"
        started = any(any(self.folder.glob(name)) for name in names)
        return [c for c in self.runtime.gather(self.config if started else None) if c]

    def resumed(self, typed: Typed, options: type[Config], kind: str) -> Typed:
        """The options to go on with: all the stored ones, if there is work here to continue.

        Only what was typed is compared with them, so a later change of defaults refuses no run.
        """
        for config in self._started()[:1]:
            self.require_kind(config, kind)
            stored = options.stored(config["options"]).values()
            given = options.of(stored | dict(typed)).values()
            differences = "; ".join(_changed(filter(stored.__contains__, typed), stored, given))
            require(not differences, f"cannot resume {self.folder}: {differences}")
            return given | {"image_size": config["size"]}
        return with_effort(typed, self.runtime)

    def is_finished(self, config: dict[str, Any]) -> bool:
        """Also checks that the ranks, and any stored work, have the same data."""
        first, *others = self.runtime.gather(config)
        for rank, theirs in enumerate(others, 1):
            options = _changed(first["options"], first["options"], theirs["options"])
            differences = "; ".join(_other_data(first, theirs) + options)
            require(
                not differences, f"rank {rank} has other data or options than rank 0: {differences}"
            )
        for stored in self._started():
            differences = "; ".join(_other_data(stored, config))
            require(not differences, f"cannot resume {self.folder}: {differences}")
        if finished := self.runtime.any(self.holds(REPORT)):
            self.runtime.log(f"{self.folder} has finished already: see {self.folder / REPORT}")
        return finished

    def begin(self, config: dict[str, Any]) -> None:
        """A run that is continued keeps its config.json, which a new main machine is sent."""
        started, config = self._started(), config | {"amp": self.runtime.amp is not None}
        if not (started and self.holds(CONFIG)):
            self.write_json(CONFIG, started[0] if started else config)
        if self.runtime.is_main:
            for leftover in self.folder.glob(f"{PARTIAL}*"):
                leftover.unlink()

    def holds(self, name: str) -> bool:
        return (self.folder / name).is_file()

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

    @property
    def task(self) -> Task:
        """With the decision rule that was fitted on validation, once the run has finished."""
        summary = self.read_json(SUMMARY) if self.holds(SUMMARY) else {}
        return stored_task(self.config, summary.get("rule", ()))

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
        return self.read(f"{split}.npz", lambda path: Predictions.load(path, self.task))

    def validated_split(self) -> str:
        """After a refit, only the weights from before it have a validation score."""
        return "val_before_refit" if is_refit(self.config["options"]) else "val"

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
