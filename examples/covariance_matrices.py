"""Predict a simulated source's strength from the covariance of three sensors, under several SPD metrics."""

import torch
from gpytorch.kernels import ScaleKernel

import gpytorch_metric as gm

TRAINING, HELD_OUT, SAMPLES = 150, 300, 400

torch.manual_seed(0)
# Three sources, whose powers span decades, reach the sensors through one mixing matrix.
log_powers = 2 * torch.randn(TRAINING + HELD_OUT, 3, dtype=torch.float64)
mixing = torch.eye(3, dtype=torch.float64) + 0.3 * torch.randn(3, 3, dtype=torch.float64)
sources = (log_powers / 2).exp()[..., None] * torch.randn(len(log_powers), 3, SAMPLES, dtype=torch.float64)
signals = mixing @ sources
x, y = gm.SPD(3).from_matrix(signals @ signals.mT / SAMPLES), log_powers[:, 0]

for space in (gm.LogEuclideanSPD(3), gm.LogCholeskySPD(3), gm.BuresWassersteinSPD(3), gm.Euclidean(9)):
    model = gm.MetricGP(x[:TRAINING], y[:TRAINING], ScaleKernel(gm.ChordalKernel(space, gm.Matern(1.5))))
    gm.fit(model, progress=False)
    errors = model(x[TRAINING:]).mean - y[TRAINING:]
    print(f"{space}: RMSE {errors.square().mean().sqrt():.3f}")

try:
    gm.GeodesicKernel(gm.SPD(3), gm.Matern(1.5))
except gm.InvalidKernelError as error:
    print(f"\n{error}")
