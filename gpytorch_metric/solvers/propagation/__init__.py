"""Expectation propagation: Gaussian pseudo-observations in place of other targets."""
