"""Deferral of SIGINT and SIGTERM until a checkpoint is written."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def defer_signals() -> Iterator[Callable[[], bool]]:
    """Yield a function that returns whether a signal is pending, and deliver that signal on exit.

    A second SIGINT is delivered at once. SIGTERM never is: a scheduler and torchrun each send one.
    """
    pending: list[int] = []
    # Only the main thread may set handlers, and only it receives signals.
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {
        number: handler
        for number in (signal.SIGINT, signal.SIGTERM)
        if is_main_thread and (handler := signal.getsignal(number)) not in (None, signal.SIG_IGN)
    }

    def record_signal(number: int, frame: object) -> None:
        pending.append(number)
        if number == signal.SIGINT:
            signal.signal(number, previous_handlers[signal.SIGINT])

    for number in previous_handlers:
        signal.signal(number, record_signal)
    try:
        yield lambda: bool(pending)
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    if pending:
        signal.raise_signal(pending[0])
