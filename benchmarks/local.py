"""Local GPs against laGP and GPBoost (where they are installed), at scale, and search against search."""

import importlib.util
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from gpytorch.kernels import ScaleKernel
from harness import Table, arguments, our_kernel, sphere_data

import gpytorch_metric as gm

EARTH = gm.Sphere(2, radius=6371.0)
FILES = {
    "Argo": ("sphere_argo2016", "temp100dbar_degC"),
    "MODIS": ("sphere_heaton_modis", "temp_degC"),
    "ETOPO": ("sphere_etopo20", "elevation_m"),
    "AIRS": ("sphere_airs_co2", "co2_ppm"),
    "cloud": ("plane_modis_cloud", "cloud"),
}
LAGP = """
library(laGP)
train <- as.matrix(read.table("train.txt")); queries <- as.matrix(read.table("queries.txt"))
time <- system.time(out <- aGP(train[, 1:2], train[, 3], queries,
    start = 6, end = 50, close = 1050, method = "alc",
    d = list(start = {d}, mle = FALSE), g = list(start = {g}, mle = FALSE), omp.threads = 1, verb = 0))
cat(time[["elapsed"]], format(out$mean, digits = 15))
"""


def timed(work):
    """The result and the seconds. Results are moved to the host, which waits for a GPU."""
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def rmse(mean, truth):
    return (mean.cpu() - truth.cpu()).square().mean().sqrt().item()


def scores(mean, variance, truth):
    covered = (mean - truth.cpu()).abs() <= 1.96 * variance.sqrt()
    return f"{rmse(mean, truth):.4f}", f"{covered.double().mean():.1%}"


def observed(model, x):
    prediction = model.likelihood(model(x))
    return prediction.mean.cpu(), prediction.variance.cpu()


def square_problem(n, queries, lengthscale, noise, device, **options):
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(n + queries, 2, generator=generator, dtype=torch.float64)
    truth = torch.sin(25 * x[:, 0]) * torch.cos(19 * x[:, 1])
    y = truth[:n] + noise**0.5 * torch.randn(n, generator=generator, dtype=torch.float64)
    kernel = gm.MetricKernel(gm.Euclidean(2), gm.Gaussian()).double()
    kernel.lengthscale = lengthscale
    model = gm.LocalGP(x[:n].to(device), y.to(device), kernel, 0.0, noise, 50, progress=False, **options)
    return model, x[n:].to(device), truth[n:]


def lagp(options, lengthscale=0.05, noise=1e-4):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    model, x, truth = square_problem(
        40_000, 1500, lengthscale, noise, options.device, search="greedy", candidates=1050, start=6
    )
    mean, ours = timed(lambda: model(x).mean.cpu())
    torch.set_num_threads(threads)
    table = Table("50 of 1,050 candidates, one thread", "ms a query", "RMSE", "speed-up")
    table.row("LocalGP, greedy", 1e3 * ours / len(x), f"{rmse(mean, truth):.6f}", "")
    if not shutil.which("Rscript") or subprocess.run(["Rscript", "-e", "library(laGP)"]).returncode:
        print("R or its package laGP is not installed, so the comparison with it is skipped.")
        return
    with tempfile.TemporaryDirectory() as folder:
        np.savetxt(
            Path(folder, "train.txt"), torch.column_stack((*model.train_inputs, model.train_targets)).cpu()
        )
        np.savetxt(Path(folder, "queries.txt"), x.cpu())
        Path(folder, "run.R").write_text(LAGP.format(d=2 * lengthscale**2, g=noise))
        printed = subprocess.run(["Rscript", "run.R"], cwd=folder, capture_output=True, check=True).stdout
    theirs, *means = map(float, printed.split())
    table.row("laGP, alc", 1e3 * theirs / len(x), f"{rmse(torch.tensor(means), truth):.6f}", theirs / ours)


def real_data(name, options, count=None):
    """Training points and targets, then test points and targets.

    :param count: For ETOPO and AIRS, how many random rows to train on, with a quarter as many to test.
    """
    file, column = FILES[name]
    table = pd.read_csv(options.data / f"{file}.csv.gz")
    if count:
        areas = np.cos(np.radians(table.lat_deg)) if name == "ETOPO" else None
        chosen = np.random.default_rng(0).choice(
            len(table), count * 5 // 4, False, None if areas is None else areas / areas.sum()
        )
        table = table.iloc[chosen].reset_index()
    test = torch.tensor(np.asarray(table.split == "test" if "split" in table else table.index % 5 == 0))
    if name == "cloud":
        x = torch.tensor(table[["x_pixel", "y_pixel"]].to_numpy(float))
    else:
        x = EARTH.from_latlon(lat=table.lat_deg, lon=table.lon_deg)
    y = torch.tensor(table[column].to_numpy(float))
    return [part.to(options.device) for part in (x[~test], y[~test], x[test], y[test])]


def exponential(space=EARTH):
    return ScaleKernel(gm.ChordalKernel(space, gm.Exponential()))


def fitted(x, y, kernel=None, **settings):
    kernel = kernel or exponential()
    model = gm.LocalGP(x, y, kernel, progress=False, **settings)
    gm.fit(model, progress=False)
    return model


def gpboost_row(x, y, test, truth):
    from gpboost import GPModel

    x, y, test = (part.cpu().numpy() for part in (x, y, test))

    def fit_peer():
        peer = GPModel(
            gp_coords=x,
            cov_function="exponential",
            gp_approx="vecchia",
            num_neighbors=30,
            num_parallel_threads=torch.get_num_threads(),
        )
        return peer.fit(y=y, X=np.ones((len(y), 1)))

    peer, fitting = timed(fit_peer)
    found, predicting = timed(
        lambda: peer.predict(gp_coords_pred=test, X_pred=np.ones((len(test), 1)), predict_var=True)
    )
    return fitting, predicting, scores(torch.tensor(found["mu"]), torch.tensor(found["var"]), truth)


def against_gpboost(options, *sets):
    table = Table("data", "n", "model", "fit, s", "predict, s", "ratio", "RMSE", "95% coverage")
    for name, count in sets:
        x, y, test, truth = real_data(name, options, count)
        model, fitting = timed(lambda x=x, y=y: fitted(x, y))
        moments, predicting = timed(lambda model=model, test=test: observed(model, test))
        table.row(name, len(y), "LocalGP", fitting, predicting, "", *scores(*moments, truth))
        if importlib.util.find_spec("gpboost"):
            *seconds, accuracy = gpboost_row(x, y, test, truth)
            table.row(
                name, len(y), "GPBoost", *seconds, f"{sum(seconds) / (fitting + predicting):.1f}x", *accuracy
            )
        else:
            print("GPBoost is not installed, so the comparison with it is skipped.")


def gpboost(options):
    against_gpboost(options, ("Argo", None), ("ETOPO", 20_000), ("AIRS", 20_000))


def modis(options):
    against_gpboost(options, ("MODIS", None))


def workers(options):
    x, y, test, truth = real_data("MODIS", options)
    table, threads = (
        Table("MODIS, threads", "fit, s", "predict, s", "RMSE", "95% coverage"),
        torch.get_num_threads(),
    )
    for count in sorted({1, threads}):
        torch.set_num_threads(count)
        model, fitting = timed(lambda: fitted(x, y))
        moments, predicting = timed(lambda model=model: observed(model, test))
        table.row(count, fitting, predicting, *scores(*moments, truth))


def scale(options):
    """Run it alone: the peak is that of the whole process."""
    table = Table(
        "points",
        "fit, s",
        "100,000 predictions, s",
        "RMSE",
        "95% coverage",
        "peak GB",
        "observe + predict, ms",
    )
    test, truth = sphere_data(100_000, options.device, seed=1)
    for n in options.sizes:
        x, y = sphere_data(n, options.device)
        model, fitting = timed(lambda x=x, y=y: fitted(x, y, our_kernel()))
        moments, predicting = timed(lambda model=model: observed(model, test))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
        steps = [
            timed(lambda m=model, i=i: observed(m.observe(test[i], truth[i]), test[:1]))[1] for i in range(21)
        ]
        table.row(n, fitting, predicting, *scores(*moments, truth), peak, 1e3 * float(np.median(steps)))


def pruning(options):
    table = Table("lengthscale", "exhaustive, ms", "max_distance, ms", "speed-up", "examined", "same designs")
    for lengthscale in (0.005, 0.02, 0.3):
        model, x, _ = square_problem(100_000, 32, lengthscale, 1e-2, options.device, search="max_distance")
        pruned, fast = timed(lambda model=model, x=x: model.designs(x))
        model.search, model.candidates = "greedy", "all"
        exhaustive, slow = timed(lambda model=model, x=x: model.designs(x))
        share, same = pruned.examined.double().mean() / 100_000, pruned.indices.equal(exhaustive.indices)
        table.row(
            lengthscale, 1e3 * slow / len(x), 1e3 * fast / len(x), slow / fast, f"{share:.1%}", str(same)
        )


def searches(options):
    table = Table("data", "search", "size", "RMSE, all", "RMSE, sample", "ms a query", "examined")
    for name in ("Argo", "MODIS"):
        x, y, test, truth = real_data(name, options)
        model = fitted(x, y)
        sample = torch.randperm(len(test), generator=torch.Generator().manual_seed(0))[:100]
        for search, size, candidates in (
            ("multiscale", 120, None),
            ("nearest", 30, None),
            ("nearest", 60, None),
            ("nearest", 120, None),
            ("greedy", 30, None),
            ("greedy", 30, "all"),
            ("max_distance", 30, None),
            ("features", 30, None),
        ):
            model.search, model.size, model.candidates = search, size, candidates
            quick = search in ("multiscale", "nearest", "greedy") and candidates is None
            queries = test if quick else test[sample]
            mean, elapsed = timed(lambda model=model, queries=queries: model(queries).mean.cpu())
            errors = (
                [rmse(mean, truth), rmse(mean[sample], truth[sample])]
                if quick
                else [None, rmse(mean, truth[sample])]
            )
            share = model.designs(test[sample[:8]]).examined.double().mean() / len(x)
            label = f"`{search}`" + (", all candidates" if candidates else "")
            texts = ["" if error is None else f"{error:.3f}" for error in errors]
            table.row(name, label, size, *texts, 1e3 * elapsed / len(queries), f"{share:.2%}")


PARTS = {part.__name__: part for part in (scale, lagp, gpboost, modis, workers, pruning, searches)}

if __name__ == "__main__":
    chosen = [name for name in PARTS if name in sys.argv] or list(PARTS)
    sys.argv = [word for word in sys.argv if word not in PARTS]
    options = arguments(f"{__doc__} Name any of {', '.join(PARTS)} to run only those.", [10**6], data=True)
    # No timing includes the first import of SciPy.
    observed(fitted(*sphere_data(200, options.device)), sphere_data(1, options.device)[0])
    for name in chosen:
        PARTS[name](options)
        print()
