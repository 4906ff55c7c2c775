"""Sparse precision matrices: their analysis, factors, selected inverses and derivatives."""
