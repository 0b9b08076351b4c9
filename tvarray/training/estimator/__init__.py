"""The simulated dataset and the trainer of the noise estimator."""
