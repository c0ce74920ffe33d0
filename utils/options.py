"""Options are frozen dataclasses: `utils.cli` makes a flag of each field declared here."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from .errors import require

Size = tuple[int, int]  # height, width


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


@dataclass(frozen=True)
class Options:
    """Checks each field's range when built."""

    def __post_init__(self) -> None:
        for spec in fields(self):
            value, low, high = getattr(self, spec.name), spec.metadata["low"], spec.metadata["high"]
            allowed = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:g}"
            for number in value if isinstance(value, tuple) else (value,):
                if isinstance(number, int | float):
                    require(
                        math.isfinite(number) and low <= number <= high,
                        f"{flag(spec.name)} must be {allowed}, not {number:g}",
                    )
