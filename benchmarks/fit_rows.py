"""Whole fits to vector fields, several tasks and averages. Put another checkout on PYTHONPATH to compare.

The search was tuned on seed 0.
"""

import warnings

import harness as h
import pandas as pd
import torch
from gpytorch.kernels import MultitaskKernel, ScaleKernel

import gpytorch_metric as gm

PLANE = gm.Euclidean(2)


def waves(x, count):
    """Random fields at ``x``, ``(..., count)``, with detail at all scales."""
    frequencies = 5 * torch.randn(2, 300, dtype=x.dtype) / torch.randn(3, 300).square().mean(0).sqrt()
    return (x @ frequencies + 7 * torch.rand(300)).cos() @ torch.randn(300, count, dtype=x.dtype) / 150**0.5


def wind(n, options):
    table = pd.read_csv(options.data / "sphere_ncep_wind200.csv.gz").query("abs(lat_deg) < 90")
    weights = torch.tensor(table.lat_deg.to_numpy()).deg2rad().cos()
    table = table.iloc[weights.multinomial(n).numpy()].reset_index()
    x = h.SPHERE.from_latlon(lat=table.lat_deg, lon=table.lon_deg)
    y = h.SPHERE.from_east_north(x, east=table.east_m_s, north=table.north_m_s)
    return gm.MetricGP(x, y, gm.VectorFieldKernel(h.SPHERE))


def flow(n, options):
    x = torch.rand(n, 2, dtype=torch.float64)
    return gm.MetricGP(x, waves(x, 2) + 0.2 * torch.randn(n, 2), gm.VectorFieldKernel(PLANE, 1.5))


def tasks(n, options):
    x = torch.rand(n, 2, dtype=torch.float64)
    shared, apart = waves(x, 4).split((1, 3), -1)
    y = shared * torch.tensor([1.0, -0.7, 0.5]) + 0.4 * apart + 0.2 * torch.randn(n, 3)
    kernel = MultitaskKernel(gm.ChordalKernel(PLANE, gm.Matern(1.5)), 3)
    return gm.MetricGP(x, y * torch.tensor([1.0, 10.0, 0.3]), kernel)


def averages(n, options):
    offsets = 0.02 * torch.cartesian_prod(*[torch.tensor([-1.0, 0.0, 1.0])] * 2)
    x = torch.rand(n, 1, 2, dtype=torch.float64) + offsets
    y = waves(x, 1).mean((-2, -1)) + 0.1 * torch.randn(n)
    return gm.MetricGP(gm.Average(x), y, ScaleKernel(gm.ChordalKernel(PLANE, gm.Matern(1.5))))


JOBS = {job.__name__: job for job in (wind, flow, tasks, averages)}


def main():
    options = h.arguments(
        __doc__,
        [500, 1200],
        True,
        list(JOBS),
        more=lambda parser: parser.add_argument("--seed", type=int, default=1),
    )
    warnings.simplefilter("ignore")
    table = h.Table("job", "n", "seconds", "log-likelihood", "exact evaluations")
    for name in options.parts:
        gm.fit(JOBS[name](20, options).to(options.device), progress=False)
        for n in options.sizes:
            torch.manual_seed(options.seed)
            model, results = JOBS[name](n, options).to(options.device), []
            seconds = h.seconds(lambda: results.append(gm.fit(model, progress=False)), options.device)  # noqa: B023
            table.row(name, n, seconds, f"{results[0].log_likelihood:.2f}", results[0].evaluations)


if __name__ == "__main__":
    main()
