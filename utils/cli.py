"""The command line. Its flags are made from the fields of the options dataclasses."""

import argparse
import atexit
import gc
import inspect
import io
import os
import shlex
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

from .distributed import DeviceOptions, Runtime, open_runtime
from .errors import UserError
from .interrupts import interrupts
from .memory import keep_freed_memory
from .options import Config, Options, Size, Typed, field_types, flag

OUT_OF_MEMORY = ("out of memory", "can't allocate memory")  # CUDA's words, and the CPU's
# `--help` opens with these.
COMMON = (
    *("data", "output_dir", "output", "effort", "arch", "weights", "epochs", "batch_size", "lr"),
    *("image_size", "augment", "task", "metric", "folds", "resume"),
)
BY_DEVICE = {"effort": "quick, or standard on cuda"}  # defaults, for --help
# A repeated option overrides itself, which scripts rely on. For these, that would drop data.
ONLY_ONCE = ("data", "val_data", "test_data", "extra_data", "label_column")


@dataclass(frozen=True)
class Command:
    """`function` takes the run folders if it has any, each of `options`, and the runtime."""

    function: Callable[..., object]  # Its docstring is the command's help.
    options: Sequence[type[Options] | type[Config]]
    runs: Literal[1, "+"] | None = None  # how many run folders follow the command's name
    without: Collection[str] = ()  # options of those groups that this command has no use for
    defaults: Mapping[str, str] = field(
        default_factory=dict
    )  # for --help, where a recipe sets them

    def groups(self) -> list[type[Options]]:
        nested = (kind.groups() if issubclass(kind, Config) else [kind] for kind in self.options)
        return [*(group for groups in nested for group in groups), DeviceOptions]

    def names(self) -> list[str]:
        return [n for group in self.groups() for n in field_types(group) if n not in self.without]

    def __call__(self, typed: Typed, runtime: Runtime) -> Any:
        """A Config is passed as it was typed, since its defaults depend on the data."""
        runs = [typed["runs"]] if self.runs else []
        options = (typed if issubclass(kind, Config) else kind.of(typed) for kind in self.options)
        return self.function(*runs, *options, runtime)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see {self.prog} --help)")


class StoreOnce(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, value: Any, name: str | None = None) -> None:
        if (first := getattr(namespace, self.dest, value)) != value:
            parser.error(f"{name} takes one value, but was given {first} and {value}")
        setattr(namespace, self.dest, value)


def _argument(name: str, kind: Any) -> dict[str, Any]:
    """Values stay text here, and the options convert and check them."""
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    placeholders = {int: "N", float: "X", Path: "PATH", Size: "H[xW]", str: "NAME"}
    choices = "{" + ",".join(get_args(kind)) + "}" if get_origin(kind) is Literal else "A,B"
    action = StoreOnce if name in ONLY_ONCE else "store"
    return {"action": action, "metavar": placeholders.get(kind, choices)}


def _add_options(parser: argparse.ArgumentParser, command: Command) -> None:
    common = parser.add_argument_group("most used")
    for options in command.groups():
        group = parser.add_argument_group(options.__name__.removesuffix("Options").lower())
        for spec in fields(options):
            if spec.name in command.without:
                continue
            default = (BY_DEVICE | dict(command.defaults)).get(spec.name, spec.default)
            shown = ",".join(map(str, default)) if isinstance(default, tuple) else default
            text = spec.metadata["help"] + (f" (default: {shown})" if default else "")
            (common if spec.name in COMMON else group).add_argument(
                flag(spec.name),
                help=text.replace("%", "%%"),
                **_argument(spec.name, field_types(options)[spec.name]),
            )


def command_line(*words: object) -> str:
    """A command for the user to type, which starts the program as it was started."""
    script = Path(sys.argv[0])
    start = ["python", str(script)] if script.name == "main.py" else ["podium"]
    return shlex.join([*start, *map(str, words)])


def parse(argv: Sequence[str], commands: Mapping[str, Command]) -> tuple[Command, Typed]:
    """The first command is the default one."""
    program = command_line()
    parser = Parser(prog=program, description="Fine-tune image classifiers and detectors.")
    choices = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, command in commands.items():
        summary = inspect.getdoc(command.function)
        subparser = choices.add_parser(
            name,
            help=summary,
            description=f"{summary} Commands, each with its own --help: {', '.join(commands)}.",
            usage=f"{program} {name} {'RUN ' if command.runs else ''}[options]",
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
            prog=f"{program} {name}",
        )
        if command.runs:
            count = None if command.runs == 1 else command.runs
            subparser.add_argument("runs", nargs=count, type=Path, metavar="RUN")
        _add_options(subparser, command)
    if not argv or argv[0].startswith("-"):
        argv = [next(iter(commands)), *argv]
    typed = vars(parser.parse_args(argv))
    return commands[typed.pop("command")], typed


def _advice(error: Exception) -> str | None:
    """The message for an error that the user can mend. Any other keeps its traceback."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, MemoryError) or any(sign in str(error) for sign in OUT_OF_MEMORY):
        return (
            "out of memory: lower --batch-size (in train, --accumulate keeps the updates the same)"
        )
    if "more than 1 value per channel" in str(error):
        return "this network's BatchNorm needs a --batch-size of at least 2"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return None


def _skip_last_collection() -> None:
    """It spends a second on torch's objects. Without it, Triton would list its own as leaks."""
    if "triton" not in sys.modules:
        gc.freeze()


def run_command(commands: Mapping[str, Command], argv: Sequence[str]) -> int:
    """The exit status: 0, 1 after an error, or 130 after a signal.

    Settings of the whole process are made here, so that the Python API leaves them alone.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # The terminal may not encode every class name.
        sys.stdout.reconfigure(errors="replace")
    atexit.register(_skip_last_collection)
    try:
        command, typed = parse(argv, commands)
        with interrupts.caught(), open_runtime(DeviceOptions.of(typed)) as runtime:
            if runtime.device.type == "cpu":
                keep_freed_memory()
            command(typed, runtime)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if (message := _advice(error)) is None:
            raise
        if int(os.environ.get("LOCAL_RANK", 0)):
            # Usually rank 0 has the same error. It prints it, and torchrun then ends this rank.
            time.sleep(5)
        print(f"error: {message}", file=sys.stderr)
        return 1
    return 0
