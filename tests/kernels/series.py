"""Intrinsic kernels by long series, image sums and spectral integrals. None mixes heat kernels."""

import math

import numpy as np
from scipy import integrate, special


def weight(eigenvalues, lengthscale, nu, dimension):
    if nu == math.inf:
        return np.exp(-(lengthscale**2) * eigenvalues / 2)
    return np.exp(-(nu + dimension / 2) * np.log1p(eigenvalues * lengthscale**2 / (2 * nu)))


def matern(distance, lengthscale, nu):
    if nu == math.inf:
        return np.exp(-((distance / lengthscale) ** 2) / 2)
    z = np.maximum(math.sqrt(2 * nu) * distance / lengthscale, 1e-30)
    return 2 * (z / 2) ** nu * special.kv(nu, z) / special.gamma(nu)


class SphereSeries:
    """Gegenbauer series at fixed angles. A taper stops the ringing; the tail at zero is integrated."""

    def __init__(self, dimension, angles, terms):
        self.dimension, self.angles, self.degrees = dimension, angles, np.arange(terms, dtype=float)
        if dimension == 1:
            self.harmonics = np.cos(np.outer(self.degrees, angles))
        elif dimension == 3:
            self.harmonics = np.sinc(np.outer(self.degrees + 1, angles) / np.pi) / np.sinc(angles / np.pi)
        else:
            x = np.cos(angles.astype(np.longdouble))
            rows = [np.ones_like(x), x]
            for m in range(1, terms - 1):
                rows.append(((2 * m + dimension - 1) * x * rows[-1] - m * rows[-2]) / (m + dimension - 1))
            self.harmonics = np.array(rows, dtype=float)

    def term(self, m, lengthscale, nu):
        n = self.dimension
        count = (
            np.where(m > 0, 2, 1) if n == 1 else (2 * m + n - 1) / (n - 1) * special.binom(m + n - 2, n - 2)
        )
        return count * weight(m * (m + n - 1), lengthscale, nu, n)

    def __call__(self, lengthscale, nu, stride=1):
        m = self.degrees[::stride]
        terms, end = self.term(m, lengthscale, nu), m[-1] + stride / 2
        tail = integrate.quad(lambda y: self.term(end / y, lengthscale, nu) * end / y**2, 0, 1, epsabs=0)[0]
        taper = special.erfc((m / len(self.degrees) - 0.6) / 0.07) / 2
        values = (terms * taper) @ self.harmonics[::stride] / (terms.sum() + tail / stride)
        return np.where(self.angles == 0, 1, values)


def torus(gaps, periods, lengthscale, nu):
    """The sum of Euclidean Materns over the images of each gap ``(N, dim)``; for the heat kernel too."""
    reach = lengthscale * (7 if nu == math.inf else 26 / math.sqrt(2 * nu) + 5)
    axes = [np.arange(-int(reach / period) - 1, int(reach / period) + 2) * period for period in periods]
    images = np.stack(np.meshgrid(*axes), -1).reshape(-1, len(periods))
    sums = [
        matern(np.linalg.norm(images + gap, axis=1), lengthscale, nu).sum() for gap in [0 * gaps[0], *gaps]
    ]
    return np.array(sums[1:]) / sums[0]


def hyperbolic_3(distance, lengthscale, nu):
    return matern(distance, lengthscale, nu) * np.where(
        distance > 0, distance / np.sinh(distance + 1e-300), 1
    )


def hyperbolic_2(distances, lengthscale, nu):
    """The inverse Abel transform of the Matern on a line, in Bessel functions."""
    rate = math.sqrt(2 * nu) / lengthscale
    gap = np.exp(np.arange(-70, 5.5, 0.05))
    d = np.append(0, distances)[:, None]
    s = d + gap
    shape = (
        matern(s, lengthscale, nu)
        if nu == math.inf
        else (rate * s) ** (nu - 0.5) * special.kv(nu - 0.5, rate * s)
    )
    values = (s * shape * gap / np.sqrt(np.sinh(d + gap / 2) * np.sinh(gap / 2))).sum(1)
    return values[1:] / values[0]


def hyperbolic(dimension, distances, lengthscale, nu):
    """The integral of spherical functions against the Plancherel density, for weights that fall fast."""
    half = (dimension - 1) / 2
    frequencies = np.arange(0.025, 60, 0.05)
    density = np.exp(
        2 * (special.loggamma(half + 1j * frequencies) - special.loggamma(1j * frequencies)).real
    )
    density *= weight(frequencies**2, lengthscale, nu, dimension)
    cosines, weights = special.roots_jacobi(600, half - 1, half - 1)
    heights = np.log(np.cosh(distances)[:, None] - np.outer(np.sinh(distances), cosines))
    spherical = (
        np.cos(frequencies[:, None, None] * heights) * np.exp(-half * heights) @ weights / weights.sum()
    )
    return density @ spherical / density.sum()
