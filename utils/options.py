"""Options are fields of frozen dataclasses. Each is a flag, a keyword and a key of config.json."""

import math
import types
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, Self, Union, get_args, get_origin

from .errors import UserError, require

Size = tuple[int, int]  # height, width
Typed = Mapping[str, Any]  # only the options that the user gave, by name


def option(
    default: Any, help: str, low: float = -math.inf, high: float = math.inf, neutral: Any = ...
) -> Any:
    """A field with its help text and, for numbers and tuples of them, the allowed range.

    `neutral` is its value in runs that were stored before it existed, if that is not `default`.
    """
    neutral = default if neutral is ... else neutral
    return field(
        default=default, metadata={"help": help, "low": low, "high": high, "neutral": neutral}
    )


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def field_types(cls: type) -> dict[str, Any]:
    """Each field's type, without its `| None`."""
    return {
        spec.name: get_args(spec.type)[0] if _is_union(spec.type) else spec.type
        for spec in fields(cls)
    }


def _is_union(kind: Any) -> bool:
    return get_origin(kind) in (Union, types.UnionType)


def describe_type(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return f"one of {', '.join(get_args(kind))}"
    if kind == Size:
        return "a side, or HEIGHTxWIDTH"
    if get_origin(kind) is tuple:
        count = "" if ... in get_args(kind) else f"{len(get_args(kind))} "
        return f"{count}values with commas between, each {describe_type(get_args(kind)[0])}"
    names = {int: "a whole number", float: "a number", bool: "True or False", Path: "a path"}
    return names.get(kind, "text")


def convert(value: Any, kind: Any) -> Any:
    """Text from a command line, JSON or a Python value, as `kind`. Raises if it is not one."""
    if get_origin(kind) is tuple:
        if isinstance(value, str):
            value = value.lower().split("x") if kind == Size else value.strip(", ").split(",")
            value = [part.strip() for part in value]
        items = [value] if isinstance(value, Real) else list(value)
        items *= 2 if kind == Size and len(items) == 1 else 1
        if items and (... in get_args(kind) or len(items) == len(get_args(kind))):
            return tuple(convert(item, get_args(kind)[0]) for item in items)
    elif get_origin(kind) is Literal:
        if value in get_args(kind):
            return value
    elif kind is str and isinstance(value, list | tuple):  # as for several --label-column
        return ",".join(convert(item, str) for item in value)
    elif kind is bool or isinstance(value, bool):
        if kind is type(value):
            return value
    elif isinstance(value, str | {int: Integral, float: Real}.get(kind, Path | Integral)):
        return kind(value)
    raise ValueError(value)


@dataclass(frozen=True)
class Options:
    """A group of options, whose types, choices and ranges are checked when it is built."""

    def __post_init__(self) -> None:
        kinds = field_types(type(self))
        for spec in fields(self):
            value, kind, name = getattr(self, spec.name), kinds[spec.name], flag(spec.name)
            if value is spec.default:
                continue
            try:
                object.__setattr__(self, spec.name, value := convert(value, kind))
            except (TypeError, ValueError):
                raise UserError(f"{name} must be {describe_type(kind)}, not {value!r}") from None
            low, high = spec.metadata["low"], spec.metadata["high"]
            allowed = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
            for number in value if isinstance(value, tuple) else (value,):
                if isinstance(number, int | float):
                    require(
                        math.isfinite(number) and low <= number <= high,
                        f"{name} must be {allowed}, not {number:g}",
                    )

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """From the values that are its own, and its defaults for the rest."""
        return cls(**{name: values[name] for name in field_types(cls) if name in values})

    @classmethod
    def stored(cls, values: Mapping[str, Any]) -> Self:
        """From a stored run's values. An option that the run lacks has its neutral value."""
        return cls.of({spec.name: spec.metadata["neutral"] for spec in fields(cls)} | dict(values))


@dataclass(frozen=True)
class Config:
    """All the option groups of a training command, a field each."""

    @classmethod
    def groups(cls) -> list[type[Options]]:
        return list(field_types(cls).values())

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        return cls(*(group.of(values) for group in cls.groups()))

    @classmethod
    def stored(cls, values: Mapping[str, Any]) -> Self:
        return cls(*(group.stored(values) for group in cls.groups()))

    def values(self) -> dict[str, Any]:
        return {name: value for group in vars(self).values() for name, value in vars(group).items()}
