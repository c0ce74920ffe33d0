"""The command line, derived from the fields of the options dataclasses."""

import argparse
import inspect
import io
import os
import shlex
import sys
import time
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeVar, Union, get_args, get_origin, get_type_hints

from .distributed import DeviceOptions, Runtime, open_runtime
from .errors import UserError
from .interrupts import interrupts
from .options import Options, Size, flag

Kind = TypeVar("Kind", bound=Options)
OUT_OF_MEMORY = ("out of memory", "can't allocate memory")  # CUDA's words, and the CPU's


@dataclass(frozen=True)
class Flags:
    """Option values by name: those that the user typed, or those that a run stored."""

    values: Mapping[str, Any]

    def over(self, defaults: Kind) -> Kind:
        """`defaults`, with the fields that these flags name replaced."""
        names = {spec.name for spec in fields(defaults)} & self.values.keys()
        chosen = {name: self.values[name] for name in names}
        return replace(
            defaults, **{k: tuple(v) if type(v) is list else v for k, v in chosen.items()}
        )

    def backed_by(self, defaults: Mapping[str, Any]) -> "Flags":
        return Flags({**defaults, **self.values})

    def including(self, *settled: Options) -> "Flags":
        return Flags(
            {**self.values, **{k: v for options in settled for k, v in vars(options).items()}}
        )


@dataclass(frozen=True)
class Command:
    function: Callable[[Flags, Runtime], None]  # its docstring is the command's help
    options: Sequence[type[Options]]
    runs: Literal[1, "+"] | None = None  # how many run directories follow the command's name
    without: Collection[str] = ()  # fields of the options that this command has no use for


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see {self.prog} --help)")


def size(text: str) -> Size:
    height, _, width = text.lower().partition("x")
    return int(height), int(width or height)


def _argument(kind: Any) -> dict[str, Any]:
    """How argparse reads a field of this type."""
    if get_origin(kind) in (Union, types.UnionType):  # X | None
        kind = get_args(kind)[0]
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if kind == Size:
        return {"type": size, "metavar": "H[xW]"}
    if get_origin(kind) is Literal:
        return {"choices": get_args(kind)}
    if get_origin(kind) is not tuple:
        return {"type": kind, "metavar": {int: "N", float: "X", Path: "PATH"}.get(kind, "NAME")}
    items = get_args(kind)

    def comma_list(text: str) -> tuple:
        values = tuple(items[0](part.strip()) for part in text.strip(", ").split(","))
        if items[-1] is not ... and len(values) != len(items):
            raise argparse.ArgumentTypeError(f"takes {len(items)} values, with commas between")
        return values

    return {"type": comma_list, "metavar": "A,B"}


def _add_options(
    parser: argparse.ArgumentParser, options: type[Options], without: Collection[str]
) -> None:
    group = parser.add_argument_group(options.__name__.removesuffix("Options").lower())
    kinds = get_type_hints(options)
    for spec in fields(options):
        if spec.name in without:
            continue
        default = spec.default
        shown = ",".join(map(str, default)) if isinstance(default, tuple) else default
        text = spec.metadata["help"] + (f" (default: {shown})" if default else "")
        group.add_argument(
            flag(spec.name), help=text.replace("%", "%%"), **_argument(kinds[spec.name])
        )


def typed(*words: object) -> str:
    """A command as the user would type it, to start the program as it was started."""
    script = Path(sys.argv[0])
    start = ["python", str(script)] if script.name == "main.py" else ["podium"]
    return shlex.join([*start, *map(str, words)])


def parse(argv: Sequence[str], commands: Mapping[str, Command]) -> tuple[Command, Flags]:
    """The first command is the default one."""
    program = typed()
    parser = Parser(prog=program, description="Fine-tune image classifiers and detectors.")
    choices = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, command in commands.items():
        summary = inspect.getdoc(command.function)
        subparser = choices.add_parser(
            name,
            help=summary,
            description=summary,
            usage=f"{program} {name} {'RUN ' if command.runs else ''}[options]",
            epilog=f"Commands: {', '.join(commands)}. Each has its own --help.",
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
            prog=f"{program} {name}",
        )
        if command.runs:
            subparser.add_argument("runs", nargs=command.runs, type=Path, metavar="RUN")
        for options in (*command.options, DeviceOptions):
            _add_options(subparser, options, command.without)
    if not argv or argv[0].startswith("-"):
        argv = [next(iter(commands)), *argv]
    values = vars(parser.parse_args(argv))
    return commands[values.pop("command")], Flags(values)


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


def run_command(commands: Mapping[str, Command], argv: Sequence[str]) -> int:
    """The exit status: 0, 1 after an error, or 130 after a signal."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A class's name may not fit the terminal's code.
        sys.stdout.reconfigure(errors="replace")
    try:
        command, flags = parse(argv, commands)
        with interrupts.caught(), open_runtime(flags.over(DeviceOptions())) as runtime:
            command.function(flags, runtime)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if (message := _advice(error)) is None:
            raise
        if int(os.environ.get("LOCAL_RANK", 0)):
            time.sleep(5)  # If the first rank fails too, it speaks, and torchrun ends this one.
        print(f"error: {message}", file=sys.stderr)
        return 1
    return 0
