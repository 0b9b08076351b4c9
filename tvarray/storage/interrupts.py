"""Delivery of interrupts that a library has suppressed.

Python discards a `KeyboardInterrupt` that is raised in a finaliser, and h5py runs many of those.
"""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

#: The signals that stop a command, after its temporary files are removed.
SIGNAL_NAMES = ("SIGINT", "SIGTERM", "SIGHUP")

_received_signals: list[int] = []


@contextmanager
def record_interrupts() -> Iterator[None]:
    """Raise `KeyboardInterrupt` for `SIGNAL_NAMES`, and record them for `raise_if_interrupted`.

    A signal that is already ignored, as under nohup, stays ignored.
    """
    signals = [getattr(signal, name) for name in SIGNAL_NAMES if hasattr(signal, name)]
    previous_handlers = {
        signum: signal.signal(signum, _handle_signal)
        for signum in signals
        if signal.getsignal(signum) != signal.SIG_IGN
    }
    previous_hook = sys.unraisablehook

    def report_unraisable(unraisable: Any) -> None:
        if unraisable.exc_type is not KeyboardInterrupt:
            previous_hook(unraisable)

    sys.unraisablehook = report_unraisable
    try:
        yield
    except Exception:  # A library may convert the interrupt to its own exception.
        raise_if_interrupted()
        raise
    else:
        raise_if_interrupted()
    finally:
        sys.unraisablehook = previous_hook
        for signum, handler in previous_handlers.items():
            signal.signal(signum, handler)
        _received_signals.clear()


def raise_if_interrupted() -> None:
    """Raise `KeyboardInterrupt` on the main thread if a recorded signal is not being handled.

    Cleanup code, which saves a checkpoint or a report, therefore runs to completion.
    """
    is_pending = _received_signals and not isinstance(sys.exception(), KeyboardInterrupt)
    if is_pending and threading.current_thread() is threading.main_thread():
        raise KeyboardInterrupt


def _handle_signal(signum: int, _frame: Any) -> None:
    _received_signals.append(signum)
    raise KeyboardInterrupt
