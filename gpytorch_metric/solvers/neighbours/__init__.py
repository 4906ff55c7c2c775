"""The approximate solvers for large data, and the trees, orderings and designs that they rest on."""
