"""A convergence study against refitting, and the covering of many points."""

import resource
import sys
from functools import partial

import numpy as np
import torch
from harness import (
    NOISE,
    SPHERE,
    StockGP,
    SubclassGP,
    Table,
    arguments,
    build,
    our_kernel,
    seconds,
    sphere_data,
)

import gpytorch_metric as gm

OBSERVATIONS = EVALUATED = CENTRES = 2000
COVERED, POSTERIOR_OBSERVATIONS = 100_000, 200
REFITS = (1, 250, 500, 750, 1000, 1250, 1500, 1750, 2000)


def truth(x):
    return torch.sin(3 * x[:, 0]) * x[:, 1]


def peak_gigabytes(device):
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if sys.platform == "darwin" else 1e9 / 1024
    )


def variograms(device):
    x, y = sphere_data(COVERED, device, seed=1)
    table = Table(f"variogram of {COVERED:,} points", "s", "pairs", "largest change with ten times the pairs")
    for name, reach in {"to half the largest distance": None, "to 1% of it": 0.0314}.items():
        find = partial(gm.diagnostics.variogram, SPHERE, x, y, max_distance=reach)
        found, finer = find(), find(max_pairs=20_000_000)
        change = (found.semivariance / finer.semivariance - 1).abs().max().item()
        table.row(name, seconds(find, device), int(found.pairs.sum()), f"{change:.1%}")


def coverings(device):
    points = sphere_data(COVERED, device, seed=1)[0]
    model = build(SubclassGP, *sphere_data(POSTERIOR_OBSERVATIONS, device), our_kernel()).eval()
    table = Table(f"{COVERED:,} points to {CENTRES:,} centres", "s", "peak GB of the process so far")
    for name, source in {
        "geodesic distance": SPHERE,
        "prior Dudley metric": model.covar_module,
        f"posterior Dudley metric, {POSTERIOR_OBSERVATIONS} observations": model,
    }.items():
        time = seconds(partial(gm.diagnostics.cover, source, points, CENTRES), device)
        table.row(name, time, peak_gigabytes(device))


def studies(device):
    (x, y), points = sphere_data(OBSERVATIONS, device), sphere_data(EVALUATED, device, seed=1)[0]
    kernel = build(SubclassGP, x, y, our_kernel()).covar_module

    def refit(kind, n):
        posterior = build(kind, x[:n], y[:n], our_kernel()).eval()(points)
        return posterior.variance.max(), (posterior.mean - truth(points)).abs().max()

    def study():
        return gm.diagnostics.convergence_study(SPHERE, kernel, truth, x, NOISE, points=points, runs=1)

    found = study().sup_variance[0]
    ours = min(seconds(study, device) for _ in range(3))
    table = Table(f"every n to {OBSERVATIONS:,}, on {EVALUATED:,} points", "s", "times the study", "error")
    table.row("convergence_study, one run", ours, 1.0, "")
    for name, kind in {"gm.ExactGP": SubclassGP, "GPyTorch's ExactGP with our kernel": StockGP}.items():
        error = max(abs(refit(kind, n)[0] - found[n - 1]).item() for n in REFITS[:3])
        times = [min(seconds(partial(refit, kind, n), device) for _ in range(2)) for n in REFITS]
        total = float(np.interp(np.arange(1, OBSERVATIONS + 1), REFITS, times).sum())
        table.row(f"refitting {name}, from {len(REFITS)} timed sizes", total, total / ours, error)


if __name__ == "__main__":
    options = arguments(__doc__)
    with torch.no_grad():
        coverings(options.device)
        print()
        studies(options.device)
        print()
        variograms(options.device)
