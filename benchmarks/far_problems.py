"""Seeded problems of 3,000 to 8,000 points on which near neighbours alone go wrong."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from gpytorch.kernels import AdditiveKernel, ProductKernel, ScaleKernel

import gpytorch_metric as gm

KINDS = ("weak", "sum", "moving", "clusters", "smooth", "rare")
QUERIES = 200


class Factor(NamedTuple):
    """A Matern of some columns, which is Gaussian for an infinite ``nu``."""

    columns: list[int]
    nu: float
    lengthscale: float


class Term(NamedTuple):
    variance: float
    factors: list[Factor]


class Problem(NamedTuple):
    kind: str
    #: The training points, followed by the queries.
    x: torch.Tensor
    terms: list[Term]
    noise: float
    mean: float = 0.0
    likelihood: Callable | None = None

    def kernel(self, terms=None):
        """A kernel of this form, with nothing set."""

        def factor(columns, nu, _):
            profile = gm.Gaussian() if nu == math.inf else gm.Matern(nu)
            return gm.ChordalKernel(gm.Euclidean(len(columns)), profile, active_dims=columns)

        def term(factors):
            parts = [factor(*one) for one in factors]
            return ScaleKernel(ProductKernel(*parts) if parts[1:] else parts[0])

        parts = [term(one.factors) for one in terms or self.terms]
        return (AdditiveKernel(*parts) if parts[1:] else parts[0]).double()


def problem(seed):
    """Each kind comes at an even seed and then at an odd one."""
    rng, kind = np.random.default_rng(seed), KINDS[seed // 2 % len(KINDS)]
    # The dense answer costs n^3, so most problems are small.
    count = round(3000 * (8 / 3) ** (rng.random() ** (12 if kind == "rare" else 4))) + QUERIES

    def between(low, high):
        return math.exp(rng.uniform(math.log(low), math.log(high)))

    def matern(columns, low, high, smoothness=(0.5, 1.5, 2.5)):
        return Factor(columns, float(rng.choice(smoothness)), between(low, high))

    def made(x, *rest):
        return Problem(kind, torch.tensor(rng.permutation(x)), *rest)

    plane = rng.random((count, 2))
    if kind == "weak":
        return made(plane, [Term(between(0.005, 0.1), [matern([0, 1], 0.08, 0.6)])], 1.0)
    if kind == "rare":
        from gpytorch.likelihoods import BernoulliLikelihood

        likelihood, mean = ((BernoulliLikelihood, -2.2), (gm.LogPoisson, rng.uniform(-3, 0)))[rng.integers(2)]
        return made(plane, [Term(between(0.1, 0.6), [matern([0, 1], 0.15, 0.5)])], 0.0, mean, likelihood)
    if kind == "sum":
        spaces, terms = [], []
        for _ in range(rng.integers(2, 5)):
            width, start = int(rng.integers(1, 3)), sum(space.shape[1] for space in spaces)
            sites = rng.random((count if rng.random() < 0.6 else rng.integers(30, 300), width))
            spaces.append(sites[rng.integers(len(sites), size=count)] if len(sites) < count else sites)
            terms.append(Term(between(0.1, 2), [matern(list(range(start, start + width)), 0.1, 0.8)]))
        return made(np.hstack(spaces), terms, between(0.02, 0.5))
    if kind == "moving":
        sensors = int(rng.integers(10, 60))
        steps = rng.normal(0, between(0.005, 0.05), (-(-count // sensors), sensors, 2))
        places = np.abs((rng.random((sensors, 2)) + steps.cumsum(0) + 1) % 2 - 1).reshape(-1, 2)[:count]
        terms = [Term(1.0, [matern([0, 1], 0.15, 0.8, (0.5, 1.5)), matern([2], 0.05, 0.5, (0.5, 1.5))])]
        terms += [Term(between(0.2, 2), [matern([0, 1], 0.1, 0.5)])] * int(rng.integers(2))
        return made(np.c_[places, np.sort(rng.random(count))], terms, between(0.01, 0.3))
    if kind == "clusters":
        centres = rng.random((rng.integers(5, 80), 2))
        x = centres[rng.choice(len(centres), count, p=rng.dirichlet(np.ones(len(centres))))]
        x = x + rng.normal(0, between(0.003, 0.04), (count, 2))
        # A tenth of the points, and so of the queries, lie between the clusters.
        x[: count // 10] = plane[: count // 10]
        return made(x, [Term(1.0, [matern([0, 1], 0.05, 0.5)])], between(0.01, 2))
    width = int(rng.integers(2, 4))
    factor = matern(list(range(width)), 0.12 * (width - 1), 0.5, (2.5, math.inf))
    return made(rng.random((count, width)), [Term(1.0, [factor])], between(1e-5, 1e-3))
