"""The heat kernels of 2 x 2 and 3 x 3 positive definite matrices of determinant one, by quadrature.

The first is the hyperbolic plane's. For the second, the spherical functions are averages of the plane's over
the eigenvalues of a 2 x 2 corner, and ``tanh a tanh b tanh(a + b) = tanh a + tanh b - tanh(a + b)`` turns the
Plancherel density into the plane's times a polynomial. The integral over frequencies is then a Gaussian one.
"""

import math

import numpy as np

# The trapezoid rule of the Abel integrals: its step in log v, and its last v.
_ABEL_STEP, _ABEL_END = 0.2, 150.0
# The nodes for each eigenvalue of the corner, and the distances that the Abel integrals are splined from.
_CORNER_NODES, _KNOTS = 40, 160


def _abel_integrals(times: np.ndarray, d: np.ndarray) -> np.ndarray:
    """``exp(d^2 / 2t) int_d^inf r^k exp(-r^2 / 2t) / sqrt(cosh r - cosh d) dr``, ``(2, d, t)``; k = 1, 3."""
    v = np.exp(np.arange(math.log(_ABEL_END), math.log(min(times.min(), 1)) / 2 - 28, -_ABEL_STEP))
    d = d[:, None]
    r = np.hypot(d, v)
    measure = v**2 / np.sqrt(np.sinh((r + d) / 2) * np.sinh(v**2 / (2 * (r + d))))
    return np.stack((measure, measure * r**2)) @ np.exp((-(v[:, None] ** 2) / (2 * times)).clip(-200))


def log_diagonal(n: int, times: np.ndarray) -> np.ndarray:
    """``log(P_t(0) t^(dimension / 2))``, up to a constant."""
    return np.log(_abel_integrals(times, np.zeros(1))[n - 2, 0]) - (n - 1.5) * np.log(times)


def _corner(gap: float, other: float) -> tuple[np.ndarray, np.ndarray]:
    """Nodes ``y`` in ``(0, gap)``, and weights for ``1 / sqrt(s(y) s(gap - y) s(y + other))``, s = sinh(./2).

    Jacobi's substitution removes all three singularities, however close the third is.
    """
    from scipy.special import ellipj, ellipk

    parameter = gap / (gap + other)
    step = ellipk(parameter) / _CORNER_NODES
    sn, cn, _, _ = ellipj((np.arange(_CORNER_NODES) + 0.5) * step, parameter)
    sides = np.stack((gap * cn**2, gap * sn**2, gap * cn**2 + other))
    return sides[0], 2 * step / math.sqrt(gap + other) * np.sqrt(sides / np.sinh(sides / 2)).prod(0)


def heat_shapes(times: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """``P_t / P_t(0)``, ``(points, times)``, where successive log-eigenvalues differ by ``gaps`` above 0."""
    from scipy.interpolate import make_interp_spline

    origin = _abel_integrals(times, np.zeros(1))[:, 0]
    if gaps.shape[1] == 1:
        return _abel_integrals(times, gaps[:, 0] / 2)[0] / origin[0] * np.exp(-(gaps**2) / (8 * times))
    knots = np.sinh(np.linspace(0, np.arcsinh(gaps.sum(1).max() / 2), _KNOTS))
    plane = make_interp_spline(knots, _abel_integrals(times, knots).swapaxes(0, 1), k=7)
    shapes = []
    for upper, lower in gaps:
        (above, above_weights), (below, below_weights) = _corner(upper, lower), _corner(lower, upper)
        d = np.add.outer(above, below).ravel() / 2
        # The corner's log-determinant: the middle log-eigenvalue is (lower - upper) / 3.
        s = np.subtract.outer(above, below).reshape(-1, 1) + 2 * (lower - upper) / 3
        first, third = plane(d).swapaxes(0, 1)
        gaussians = np.exp((-(3 / 8 * s**2 + d[:, None] ** 2 / 2) / times).clip(-200))
        weights = np.outer(above_weights, below_weights).ravel() * np.sinh(d)
        shapes.append(weights @ (gaussians * (third - 9 / 4 * s**2 * first)))
    return np.array(shapes) / (8 * math.pi * origin[1])
