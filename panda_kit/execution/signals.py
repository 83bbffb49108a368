"""Handlers for SIGINT (Ctrl-C) and SIGTERM.

Python lets only the main thread set a handler, so in other threads these contexts do nothing.
"""

import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any


def treat_sigterm_as_interrupt() -> AbstractContextManager[None]:
    """Return a context in which SIGTERM raises `KeyboardInterrupt`, as SIGINT does."""
    return _install_handler([signal.SIGTERM], signal.default_int_handler)


def handle_interrupts(callback: Callable[[], None]) -> AbstractContextManager[None]:
    """Return a context in which a signal calls `callback` instead of raising `KeyboardInterrupt`.

    The exception could be raised while a lock is held or a file is half written. Signals that are
    ignored, or that have the caller's own handler, are left as they are.
    """
    interrupting_signals = [
        signal_number
        for signal_number in (signal.SIGINT, signal.SIGTERM)
        if signal.getsignal(signal_number) is signal.default_int_handler
    ]
    return _install_handler(interrupting_signals, lambda *_: callback())


@contextmanager
def _install_handler(
    signal_numbers: Iterable[signal.Signals], handler: Callable[..., Any]
) -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(ValueError):  # not the main thread
            for signal_number in signal_numbers:
                previous_handler = signal.signal(signal_number, handler)
                stack.callback(signal.signal, signal_number, previous_handler)
        yield
