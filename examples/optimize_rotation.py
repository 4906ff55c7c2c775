"""Bayesian optimisation on SO(3): find the rotation that lays one point cloud on another."""

import math

import torch
from botorch.acquisition import LogExpectedImprovement
from gpytorch.kernels import ScaleKernel

import gpytorch_metric as gm

torch.manual_seed(0)
rotations = gm.SpecialOrthogonal(3)
hidden = rotations.random(1, dtype=torch.float64)
cloud = torch.randn(30, 3, dtype=torch.float64) * torch.tensor([1.0, 0.6, 0.3])
scan = cloud @ hidden.view(3, 3).T


def overlap(x):
    """Stands for an expensive experiment: how well the rotated cloud meets the scan."""
    misfit = (cloud @ x.view(-1, 3, 3).mT - scan).square().sum(-1)
    return torch.exp(-misfit / 2).mean(-1)


x = rotations.random(10, dtype=torch.float64)
kernel = ScaleKernel(gm.ChordalKernel(rotations, gm.Matern(2.5)))
y = overlap(x)
model = gm.botorch.SingleTaskGP(x, y, covar_module=kernel)
for step in range(20):
    if step % 5 == 0:
        gm.fit(model)
    trial, _ = gm.botorch.optimize_acqf(LogExpectedImprovement(model, best_f=y.max()), rotations)
    x, y = torch.cat([x, trial]), torch.cat([y, overlap(trial)])
    model.observe(trial, y[-1:])

guesses = rotations.random(len(x), dtype=torch.float64)
for label, best in (
    ("Bayesian optimisation", x[y.argmax()]),
    ("random search", guesses[overlap(guesses).argmax()]),
):
    degrees = math.degrees(rotations.distance(best, hidden).item())
    print(f"{label}: {degrees:.1f} degrees off after {len(x)} trials")
