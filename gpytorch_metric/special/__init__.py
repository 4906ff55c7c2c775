"""Special functions: Matern correlations, splines, and the spectra of profiles."""
