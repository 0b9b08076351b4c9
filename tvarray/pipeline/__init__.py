"""Execution of a validated input: in memory, in chunks or in tiles."""
