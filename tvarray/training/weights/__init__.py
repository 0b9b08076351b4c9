"""Training of the models that predict the TV weight."""
