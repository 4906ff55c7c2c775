"""The distributions that models return, and their way into a stock GPyTorch model."""
