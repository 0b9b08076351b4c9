"""Lazy arrays, chunk stores and atomic writes."""
