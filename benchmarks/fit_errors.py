"""How often 95% intervals from `gm.fit`'s standard errors hold the truth, in simulation."""

import argparse

import harness as h
import numpy as np
import torch

import gpytorch_metric as gm

LENGTHSCALE, NOISE = 0.25, 0.1
TRUTH = {"noise": NOISE, "intercept": 3.0, "column 2": 2.0, "column 3": -0.5, "lengthscale": LENGTHSCALE}


def coverage(kind, n, runs, device):
    """The trend has a smooth covariate, the height on the sphere, and a rough one."""
    generator, hits = torch.Generator().manual_seed(n), []
    x = h.SPHERE.random(n, generator=generator, dtype=torch.float64)
    lower = torch.linalg.cholesky(h.dense_gram(x, x, LENGTHSCALE) + NOISE * torch.eye(n))
    for _ in range(runs):
        rough, white = torch.randn(2, n, generator=generator, dtype=torch.float64)
        y = TRUTH["intercept"] + TRUTH["column 2"] * x[:, 2] + TRUTH["column 3"] * rough + lower @ white
        kernel = h.ScaleKernel(gm.ChordalKernel(h.SPHERE, gm.Matern(1.5), active_dims=[0, 1, 2]))
        model = kind(torch.column_stack((x, rough)).to(device), y.to(device), kernel, gm.Trend([2, 3]))
        estimates = gm.fit(model, progress=False).estimates
        hits.append(
            [abs(estimates[name][0] - value) < 1.96 * estimates[name][1] for name, value in TRUTH.items()]
        )
    return [f"{share:.1%}" for share in np.mean(hits, 0)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", type=torch.device)
    parser.add_argument("--runs", type=int, default=300)
    options = parser.parse_args()
    table = h.Table("model", "n", *TRUTH)
    for kind, n in ((gm.MetricGP, 200), (gm.MetricGP, 600), (gm.LocalGP, 1000)):
        table.row(kind.__name__, n, *coverage(kind, n, options.runs, options.device))


if __name__ == "__main__":
    main()
