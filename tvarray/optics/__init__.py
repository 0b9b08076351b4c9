"""Computation, measurement and preprocessing of point spread functions."""
