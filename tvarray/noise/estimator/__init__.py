"""The learned noise estimator: sampling, features, network and decoding, in that order."""
