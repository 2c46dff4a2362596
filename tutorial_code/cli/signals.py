"""Ctrl-C, SIGTERM and SIGHUP, deferred until they cannot cut a row short or lose one."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import TypeVar

T = TypeVar("T")

# A reader that has stopped reading, or a download, must not defer a signal for ever.
SECONDS_TO_STOP = 10


class Signals(ExitStack):
    """While this is entered, a signal waits for `allowed` and is a KeyboardInterrupt there."""

    def __init__(self) -> None:
        super().__init__()
        self.exit_code = 0  # once a signal has come, what a shell reports for it
        self._allowed = self._ctrl_c_waits = False

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            for name in ("SIGINT", "SIGTERM", "SIGHUP"):
                number = getattr(signal, name, None)  # Windows has no SIGHUP
                if number and signal.getsignal(number) not in (signal.SIG_IGN, None):  # nohup
                    self.callback(signal.signal, number, signal.signal(number, self._handle))
        return self

    def survive_ctrl_c(self) -> None:
        """From now on, Ctrl-C ends only what is under way: it sets no exit code and no deadline."""

        def handle(_number: int, _frame: object) -> None:
            self._ctrl_c_waits = not self._allowed
            if self._allowed:
                self._allowed = False  # so that a second one cannot break into the tidying up
                raise KeyboardInterrupt

        if signal.getsignal(signal.SIGINT) == self._handle:
            signal.signal(signal.SIGINT, handle)

    @contextmanager
    def allowed(self) -> Iterator[None]:
        try:
            self._allowed = True
            if self.exit_code or self._ctrl_c_waits:
                self._allowed = self._ctrl_c_waits = False
                raise KeyboardInterrupt
            yield
        finally:
            self._allowed = False

    def allowed_between(self, items: Iterator[T]) -> Iterator[T]:
        """The items. A signal may stop the making of one, but not what the caller does with it."""
        made: list[T] = []
        while True:
            try:
                with self.allowed():
                    made.extend(islice(items, 1))
            except KeyboardInterrupt:
                yield from made
                raise
            if not made:
                return
            yield made.pop()

    def _handle(self, number: int, _frame: object) -> None:
        if self.exit_code:
            return  # a terminal that closes sends two, and the second must not stop the saving
        self.exit_code = 128 + number
        deadline = threading.Timer(SECONDS_TO_STOP, os._exit, [self.exit_code])
        self.callback(deadline.cancel)
        deadline.start()
        if self._allowed:
            raise KeyboardInterrupt
