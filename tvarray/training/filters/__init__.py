"""Training of the filter network."""
