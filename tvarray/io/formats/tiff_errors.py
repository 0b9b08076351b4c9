"""Exceptions for the errors that tifffile only logs before it returns partial data.

A logging handler cannot detect them: levels, filters and `logging.disable` discard a record before
any handler runs. So the `error` method of tifffile's logger is wrapped. Outside
`raise_logged_errors`, and in other threads, it logs as usual.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import tifffile

_error_messages: ContextVar[list[str] | None] = ContextVar("error_messages", default=None)
_log_error = tifffile.logger().error


@contextmanager
def raise_logged_errors() -> Iterator[None]:
    """Raise `ValueError` on exit if tifffile reported an error in this context."""
    messages: list[str] = []
    token = _error_messages.set(messages)
    try:
        yield
    finally:
        _error_messages.reset(token)
    if messages:
        raise ValueError(messages[0])


def _record_error(message: Any, *args: Any, stacklevel: int = 1, **kwargs: Any) -> None:
    if (messages := _error_messages.get()) is None:
        _log_error(message, *args, stacklevel=stacklevel + 1, **kwargs)
    else:
        messages.append(str(message) % args if args else str(message))


vars(tifffile.logger())["error"] = _record_error
