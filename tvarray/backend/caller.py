"""Warnings attributed to the user's code."""

import sys
import warnings


def warn_at_caller(message: str, category: type[Warning] = UserWarning) -> None:
    """Issue a warning at the innermost stack frame outside tvarray."""
    frame, stacklevel, internal = sys._getframe(), 1, ("tvarray", "contextlib")
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(internal):
        frame, stacklevel = frame.f_back, stacklevel + 1
    warnings.warn(message, category, stacklevel=stacklevel)
