"""Noise models, noise estimation, and the normalisation of images for a denoiser."""
