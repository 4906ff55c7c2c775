"""The Kalman filter as a root of a covariance matrix, in time linear in the number of its rows."""
