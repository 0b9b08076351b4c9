"""The napari plugin. It uses tvarray's public API and its axis resolver."""
