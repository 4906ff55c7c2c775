"""Kernels on SO(n), SU(n) and SPD(n) by other routes than the library's: Weyl's quotient, and integrals."""

from itertools import combinations

import numpy as np
import torch
from scipy.integrate import quad
from scipy.linalg import block_diag
from scipy.stats import special_ortho_group

import gpytorch_metric as gm


def torus_points(space, angles):
    """The elements of the maximal torus with these angles."""
    if isinstance(space, gm.SpecialUnitary):
        return space.from_matrix(np.array([np.diag(np.exp(1j * row)) for row in angles]))

    def rotation(row):
        blocks = [[[np.cos(a), -np.sin(a)], [np.sin(a), np.cos(a)]] for a in row]
        return block_diag(*blocks, np.eye(space.n % 2))

    return space.from_matrix(np.array([rotation(row) for row in angles]))


def weyl_series(space, angles, nu, lengthscale, top):
    """The character series over degrees below `top`, at distinct angles."""
    n, size, unitary = space.n, angles.shape[1], isinstance(space, gm.SpecialUnitary)
    if unitary:
        weights = np.array([(0, *rest) for rest in combinations(range(1, top), n - 1)], float)
        weights -= weights.mean(1, keepdims=True)
    else:
        weights = np.array(list(combinations(range(top), size))) + n % 2 / 2
    low, high = np.triu_indices(size, 1)
    factors = weights[:, high] - weights[:, low] if unitary else weights[:, high] ** 2 - weights[:, low] ** 2
    dimensions = factors.prod(1) * (weights.prod(1) if n % 2 and not unitary else 1)
    dimensions /= dimensions[0]
    eigenvalues = (weights**2).sum(1) - (weights[0] ** 2).sum()
    dimension = n * n - 1 if unitary else n * (n - 1) / 2
    if np.isinf(nu):
        variances = np.exp(-(lengthscale**2) * eigenvalues / 2)
    else:
        variances = (1 + lengthscale**2 * eigenvalues / (2 * nu)) ** -(nu + dimension / 2)
    copies = 1 + (weights[:, 0] > 0) if n % 2 == 0 and not unitary else 1
    wave = (lambda phase: np.exp(1j * phase)) if unitary else np.sin if n % 2 else np.cos
    values = []
    for row in angles:
        determinants = np.linalg.det(wave(weights[:, :, None] * row))
        values.append((copies * variances * dimensions) @ (determinants / determinants[0]).real)
    return np.array(values) / (copies * variances * dimensions**2).sum()


def line_times_plane(logs, nu, lengthscale):
    """The kernel on SPD(2) between I and diag(exp(logs)), from the hyperbolic plane's heat kernel."""
    flat, d = logs.sum() / 2**0.5, abs(logs[0] - logs[1]) / 2

    def heat(time, flat, d):
        def integrand(v):
            r = d + v * v
            return (
                2 * v * r * np.exp(-r * r / (2 * time)) / np.sqrt(np.sinh((r + d) / 2) * np.sinh(v * v / 2))
            )

        reach = min(12 * time**0.5, 100) ** 0.5
        return (
            quad(integrand, 0, reach, epsabs=0, epsrel=1e-11)[0] * np.exp(-(flat**2) / (4 * time)) / time**2
        )

    middle = lengthscale**2 / 2
    if np.isinf(nu):
        return heat(middle, flat, d) / heat(middle, 0, 0)
    times = middle * np.exp(np.arange(-24 / nu - 4, 5, 0.3))
    shares = times ** (nu + 1.5) * np.exp(-nu * times / middle)
    return np.divide(*(shares @ [heat(time, *where) for time in times] for where in ((flat, d), (0, 0))))


def spherical_integral(logs, lengthscale, nodes=20):
    """The heat kernel on SPD(3) between I and diag(exp(logs)): Harish-Chandra's integral over rotations."""
    heights, weights = np.polynomial.legendre.leggauss(nodes)
    turns = (np.arange(nodes) + 0.5) * np.pi / nodes
    z, phi, psi = np.meshgrid(heights, turns, turns, indexing="ij")
    ring = np.sqrt(1 - z * z)
    last = np.stack((ring * np.cos(phi), ring * np.sin(phi), z), -1)
    south = np.stack((z * np.cos(phi), z * np.sin(phi), -ring), -1)
    first = south * np.cos(psi)[..., None] + np.cross(last, south) * np.sin(psi)[..., None]
    shape = np.exp(logs - logs.mean())
    top, bottom = np.log(first**2 @ shape).ravel(), -np.log(last**2 @ (1 / shape)).ravel()
    measure = np.broadcast_to(weights[:, None, None], z.shape).ravel() * np.exp((bottom - top) / 2)
    # The frequencies (a, 0, -b), less their mean, on a grid that resolves the poles of tanh.
    step = min(0.12, 0.5 / lengthscale)
    grid = np.arange(-round(10 / lengthscale / step), round(10 / lengthscale / step) + 1) * step
    a, b = grid[:, None], grid
    density = np.exp(-(lengthscale**2) * (a * a + b * b + a * b) / 3)
    for gap in (a, b, a + b):
        density = density * gap * np.tanh(np.pi * gap)
    waves = (np.exp(1j * np.outer(top, grid)) @ density * np.exp(-1j * np.outer(bottom, grid))).sum(1).real
    flat = np.exp(-3 * logs.mean() ** 2 / (2 * lengthscale**2))
    return flat * measure @ waves / (2 * nodes**2 * density.sum())


def sampled_spherical_integral(logs, nu, lengthscale, count=200_000):
    """The same for any size and smoothness by plain sampling, for rows of log-eigenvalues."""
    rng, n = np.random.default_rng(0), logs.shape[1]
    normals = rng.standard_normal((count, n, n))
    frequencies = np.linalg.eigvalsh(normals + normals.swapaxes(1, 2)) / (2 * lengthscale)
    if np.isfinite(nu):
        frequencies /= np.sqrt(rng.chisquare(2 * nu, (count, 1)) / (2 * nu))
    low, high = np.triu_indices(n, 1)
    weights = np.tanh(np.pi * (frequencies[:, high] - frequencies[:, low])).prod(1)
    bases = torch.from_numpy(special_ortho_group.rvs(n, 5000, random_state=rng))
    exponents = (2 * np.arange(n) + 1 - n) / 4 + 1j * frequencies
    values = []
    for row in logs:
        roots = torch.linalg.cholesky(bases * torch.from_numpy(np.exp(row)) @ bases.mT).diagonal(
            dim1=1, dim2=2
        )
        powers = np.tile(2 * roots.log().numpy(), (count // 5000, 1))
        values.append(weights @ np.exp((exponents * powers).sum(1)).real / weights.sum())
    return np.array(values)
