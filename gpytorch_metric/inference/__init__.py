"""The exact posterior and likelihood, behind GPyTorch's hooks."""
