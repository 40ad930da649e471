"""Scoped handlers for the signals that ask a process to stop."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

TERMINATION_SIGNALS = (signal.SIGTERM, signal.SIGHUP)  # their default action runs no cleanup
STOP_SIGNALS = (signal.SIGINT, *TERMINATION_SIGNALS)


@contextmanager
def handle_signals(signal_numbers: Sequence[int], handler: Any) -> Iterator[None]:
    """Install `handler`, except for a signal that is ignored, as under nohup. Only the main thread has handlers."""
    with ExitStack() as stack:
        for number in signal_numbers if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


@contextmanager
def defer_stop_signals() -> Iterator[None]:
    """Deliver a stop signal only after the block, which must be short."""
    received: list[int] = []
    try:
        with handle_signals(STOP_SIGNALS, lambda number, _frame: received.append(number)):
            yield
    finally:
        if received:
            signal.raise_signal(received[0])
