"""Deferring Ctrl-Z to the end of a transaction, whose locks would block the whole service."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_threads_in_transaction: list[int] = []
_is_suspend_requested = False


def install_suspend_handler() -> None:
    """Call once, in the main thread."""
    if hasattr(signal, "SIGTSTP") and signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL:
        signal.signal(signal.SIGTSTP, _request_suspend)


@contextmanager
def defer_suspension() -> Iterator[None]:
    _threads_in_transaction.append(threading.get_ident())
    try:
        yield
    finally:
        _threads_in_transaction.remove(threading.get_ident())
        _suspend_if_idle()


def _request_suspend(*_: object) -> None:
    global _is_suspend_requested
    _is_suspend_requested = True
    _suspend_if_idle()


def _suspend_if_idle() -> None:
    global _is_suspend_requested
    if _is_suspend_requested and not _threads_in_transaction:
        _is_suspend_requested = False
        os.kill(os.getpid(), signal.SIGSTOP)
