"""Denoisers that wrap or combine other denoisers."""
