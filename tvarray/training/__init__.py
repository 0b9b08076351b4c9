"""Training and evaluation of the models and of the noise estimator."""
