"""Execution of any function on overlapping tiles, with Dask."""
