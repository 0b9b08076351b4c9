"""Figures of results, noise and models."""
