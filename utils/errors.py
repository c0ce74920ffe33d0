"""The error that a user can mend. `main` prints it as a message, with no traceback."""

from collections.abc import Sequence


class UserError(Exception):
    """Names the file or option at fault, the cause and, where there is one, the remedy."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def some_of(items: Sequence[object], most: int = 5) -> str:
    """The first few items, for a message."""
    shown = ", ".join(str(item) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"
