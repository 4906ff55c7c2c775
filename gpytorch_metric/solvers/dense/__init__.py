"""The exact solver for any covariance: a Cholesky factor that grows, shrinks and is shared."""
