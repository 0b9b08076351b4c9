"""The pretrained model files, and the loader of all models."""
