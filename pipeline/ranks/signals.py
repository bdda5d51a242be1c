"""Requests to stop. A handler only takes note: saving inside one loses gradients or deadlocks the other ranks."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGUSR1, signal.SIGINT, signal.SIGTERM)  # a later one outranks an earlier one


class StopRequest:
    def __init__(self, notify: Callable[[int], None] | None) -> None:
        self.received: set[int] = set()
        self._notify = notify

    def install(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                signal.signal(number, self._handle)

    def _handle(self, number: int, _frame: object) -> None:
        if self._notify is not None:
            if number == signal.SIGINT and number in self.received:
                raise KeyboardInterrupt  # a second Ctrl-C does not wait for the save
            self._notify(number)
        self.received.add(number)


@contextmanager
def deferred(notify: Callable[[int], None] | None = None) -> Iterator[StopRequest]:
    """Pass `notify` in the process that the user started: ranks under it get each Ctrl-C twice."""
    before = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    request = StopRequest(notify)
    request.install()
    try:
        yield request
    finally:
        if threading.current_thread() is threading.main_thread():
            for number, handler in before.items():
                signal.signal(number, handler)
