"""Covariances, sites, their moments, and the hooks into GPyTorch."""
