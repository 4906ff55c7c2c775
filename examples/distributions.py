"""Predict a number from a cloud of samples, with four distances between distributions.

Each input is 20 to 40 draws from a normal distribution in the plane. The target depends on that
distribution's mean and spread, so a model that sees only the sample mean cannot do well.
"""

import numpy as np
import torch
from gpytorch.kernels import ScaleKernel

import gpytorch_metric as gm

rng = np.random.default_rng(0)
means, spreads = rng.uniform(-1, 1, (120, 2)), rng.uniform(0.1, 1, 120)
clouds = [rng.normal(m, s, (rng.integers(20, 41), 2)) for m, s in zip(means, spreads, strict=True)]
y = torch.tensor(np.sin(means[:, 0]) + 3 * spreads)


def report(space, x):
    model = gm.MetricGP(x[:80], y[:80], ScaleKernel(gm.MetricKernel(space, gm.Matern(2.5))))
    gm.fit(model)
    error = (model(x[80:]).mean - y[80:]).square().mean().sqrt()
    print(f"RMSE {error:.2f} with {space}")


report(gm.Euclidean(2), np.array([cloud.mean(0) for cloud in clouds]))
for space in (
    gm.SlicedWasserstein(2),
    gm.DiagonalGaussianWasserstein(2),
    gm.MMD(2, size=40, bandwidth=1.0),
    gm.CramerVonMises(2, size=40, max_width=10.0),
):
    report(space, space.from_samples(clouds))
