"""The derivatives of tabulated heat kernels in the squared distance, to about 1e-11 of their own size.

Each heat kernel is analytic in the squared distance and varies on one known scale. Differences are accurate
on that scale; closer to zero, where they would be all rounding, the derivative is extrapolated.
"""

import numpy as np

from ...special.spline import Grid

# Differences are used from this share of a kernel's width on.
_NEAREST = 0.2
# The squared distances that are extrapolated from, as multiples of the nearest.
_NODES = np.array([1, 2, 3.5, 5.5, 8, 10.5, 13])
# Kernels narrower than this many of the grid's offsets are Gaussians, and too narrow for its cells.
_RESOLVED = 5


def heat_slopes(times: np.ndarray, grid: Grid, shapes: np.ndarray) -> np.ndarray:
    """The derivatives in ``r^2`` of heat kernels ``shapes``, ``(times, knots)``, at the same knots."""
    from scipy.interpolate import make_interp_spline

    r, places = grid.knots(), np.arange(grid.cells + 1.0)
    # A compact space, or a curved one, limits the width of the late kernels.
    widths = np.sqrt(times / (1 + 4 * times))
    narrow = widths < _RESOLVED * grid.offset
    slopes = -np.exp(-(r**2) / (4 * times[:, None])) / (4 * times[:, None])
    per_cell = make_interp_spline(places, shapes[~narrow].T, k=7)(places[1:], 1).T
    slopes[~narrow, 1:] = per_cell * grid.density / (2 * r[1:] * (r[1:] + grid.offset))
    for row in np.flatnonzero(~narrow):
        nodes = np.searchsorted(r, _NEAREST * widths[row] * np.sqrt(_NODES))
        squares = (r[: nodes[-1] + 1] / r[nodes[-1]]) ** 2
        coefficients = np.linalg.solve(np.vander(squares[nodes]), slopes[row, nodes])
        slopes[row, : nodes[0]] = np.polyval(coefficients, squares[: nodes[0]])
    return slopes
