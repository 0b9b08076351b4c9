"""Image file input and output. Each format's module is imported on first use."""
