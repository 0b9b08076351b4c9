"""Denoising models, their selection and their file format."""
