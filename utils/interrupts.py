"""Ctrl-C and SIGTERM stop the program at once, except while its state is half updated."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupts:
    def __init__(self) -> None:
        self.requested = False
        self.held = False

    def _receive(self, *_: object) -> None:
        first, self.requested = not self.requested, True
        if first and not self.held:
            raise KeyboardInterrupt

    @contextmanager
    def caught(self) -> Iterator[None]:
        """Within this, both signals raise KeyboardInterrupt, and only once."""
        earlier = [signal.signal(number, self._receive) for number in SIGNALS]
        try:
            yield
        finally:
            self.requested = False
            for number, handler in zip(SIGNALS, earlier, strict=True):
                signal.signal(number, handler)

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Within this, a signal only sets `requested`. It is raised at the end."""
        self.held = True
        try:
            yield
        finally:
            self.held = False
        if self.requested:
            raise KeyboardInterrupt


interrupts = Interrupts()  # There is one, since signal handlers belong to the process.
