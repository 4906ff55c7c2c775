"""The ways to factor a noisy covariance, behind one interface and one function that chooses."""
