"""The fallback from a faster code path to the plain kernels."""

from tvarray.backend import warn_at_caller


class OptionalPath:
    """Records that the path `name`, whose results the plain kernels also give, has failed."""

    def __init__(self, name: str) -> None:
        self._name, self.has_failed = name, False

    def record_failure(self, error: Exception) -> None:
        """Set `has_failed`, and warn on the first failure only."""
        had_failed, self.has_failed = self.has_failed, True
        if not had_failed:
            cause = f"{type(error).__name__}: {error}"
            message = f"{self._name} failed ({cause}). Using the slower plain kernels."
            warn_at_caller(message, RuntimeWarning)
