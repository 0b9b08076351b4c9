"""The conformance tests for backends. Requires pytest."""

from tvarray.testing.conformance import BackendConformance

__all__ = ["BackendConformance"]
