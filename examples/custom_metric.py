"""Bring your own metric, and find out which kernels it admits.

Travel time on a street grid is the Manhattan distance. It is of negative type, but not Hilbertian.
"""

import torch
from gpytorch.kernels import ScaleKernel

import gpytorch_metric as gm


def manhattan(x, y):
    return (x - y).abs().sum(-1)


torch.manual_seed(0)
x = torch.rand(200, 2, dtype=torch.float64)
y = (6 * manhattan(x, x.mean(0))).sin() + 0.05 * torch.randn(200)

city = gm.MetricSpace(manhattan, gm.Validity.NEGATIVE_TYPE)
gm.testing.check_space(city, x, invariances=[lambda points: points + 1, lambda points: points.flip(-1)])

gaussian = gm.MetricKernel(city, gm.Gaussian(), allow_indefinite=True)
print(gm.check_positive_definite(gaussian, x), end="\n\n")

exponential = gm.MetricKernel(city, gm.Exponential())
print(gm.check_positive_definite(exponential, x), end="\n\n")

model = gm.MetricGP(x[:150], y[:150], ScaleKernel(exponential))
gm.fit(model)
error = (model(x[150:]).mean - y[150:]).square().mean().sqrt()
print(f"RMSE {error:.2f}, against a spread of {y.std():.2f}")
