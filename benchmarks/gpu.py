"""Run the CUDA tests and the large benchmarks, and print one table of targets.

With `--device cpu --scale 0.01` it is a dry run of the same code.
"""

import subprocess
import sys
from functools import partial
from pathlib import Path

import features
import gpytorch
import harness as h
import likelihood
import torch
import update

import gpytorch_metric as gm

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.tracking import roads

HOST = torch.device("cpu")
#: Problems of ``features.py``, and their sizes.
MODELS = {"vecchia": 200_000, "bernoulli": 100_000, "gradient": 5000, "vector-field": 5000, "mesh": 10_000}


def against_stock(table, n, device):
    x, y = h.sphere_data(n + 2, device)
    old, new, test = (x[:n], y[:n]), (x[n : n + 1], y[n : n + 1]), x[-1:]
    with torch.no_grad():
        stock_ms, *_ = update.fastest_stock(old, new, test, device)
        our_ms, found = update.fantasy(h.build(gm.MetricGP, *old, h.our_kernel()).eval(), *new, test, device)
        error = h.largest_error(found, h.dense_posterior(x[: n + 1], y[: n + 1], test))
    table.row(f"update + prediction, n = {n:,}", f"{stock_ms / our_ms:.1f}x", "20x", f"error {error:.0e}")

    with gpytorch.settings.fast_computations(False, False, False):
        stock_ms, expected = likelihood.measure(h.build(h.StockGP, *old, h.stock_kernel()), device)
    our_ms, found = likelihood.measure(h.build(gm.MetricGP, *old, h.our_kernel()), device)
    difference = h.largest_error(found, expected)
    table.row(
        f"exact training step, n = {n:,}", f"{stock_ms / our_ms:.1f}x", "2x", f"difference {difference:.0e}"
    )


def rmse(model, x, y):
    with torch.no_grad():
        return (model(x).mean - y).square().mean().sqrt().item()


def large_fit(table, n, device):
    model, results = gm.MetricGP(*h.sphere_data(n, device), h.our_kernel()), []
    seconds = h.seconds(lambda: results.append(gm.fit(model, progress=False)), device)
    note = f"{results[0].message}; RMSE {rmse(model, *h.sphere_data(1000, device, seed=1)):.3f}"
    table.row(f"exact fit in float64, n = {n:,}", f"{seconds:.1f} s", "completes", note)


def local_predictions(table, n, device):
    model = gm.LocalGP(*h.sphere_data(n, device), h.our_kernel(), progress=False)
    gm.fit(model, progress=False)
    test, errors = h.sphere_data(n, device, seed=1), []
    seconds = h.seconds(lambda: errors.append(rmse(model, *test)), device)
    table.row(
        f"{n:,} local predictions from {n:,} points", f"{seconds:.1f} s", "10 s", f"RMSE {errors[0]:.3f}"
    )


def against_host(table, job, work, device):
    """Times ``work(device)``, which gives a tensor, and compares it with the same on the CPU."""
    found = []
    own, host = (h.seconds(lambda d=d: found.append(work(d).cpu()), d) for d in (device, HOST))
    difference = h.largest_error(found[:1], found[1:])
    table.row(job, f"{own:.1f} s", f"the CPU's {host:.1f} s", f"difference {difference:.0e}")


def other_model(name, table, n, device):
    def work(device, n=n):
        torch.manual_seed(0)
        with torch.enable_grad():
            results = dict(zip([None, *features.CALLS], features.FEATURES[name](n, device), strict=True))
        return torch.stack(results["predict"])

    work(device, 30)
    against_host(table, f"{name}: fit and every call, n = {n:,}", work, device)


def street(table, scans, device):
    def work(device):
        tracker = gm.tracking.MultiTracker.on_road(0.03**2)
        return torch.tensor(list(roads.street_scores(tracker, scans=scans, device=device).values()))

    against_host(table, f"MultiTracker: {scans:,} simulated scans, scored", work, device)


def main():
    jobs = {
        "ratios": (against_stock, 10_000),
        "fit": (large_fit, 50_000),
        "local": (local_predictions, 10**6),
        **{name: (partial(other_model, name), n) for name, n in MODELS.items()},
        "tracker": (street, 1000),
    }
    options = h.arguments(__doc__, parts=["tests", *jobs], device="cuda", scale=True)
    device, table, failed = options.device, h.Table("job", "measured", "target", "accuracy"), False
    if "tests" in options.parts:
        command = [sys.executable, "-m", "pytest", "-q", "-m", "cuda"]
        result = subprocess.run(
            command, cwd=Path(__file__).parent.parent, capture_output=True, text=True, check=False
        )
        failed = result.returncode != 0
        table.row("CUDA tests", result.stdout.strip().splitlines()[-1], "all pass", "")
    for part, (job, n) in jobs.items():
        if part in options.parts:
            job(table, int(n * options.scale), device)
    if failed:
        sys.exit(result.stdout)


if __name__ == "__main__":
    main()
