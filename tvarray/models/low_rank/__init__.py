"""The local low-rank model, for long time series and images with many channels."""
