"""VecchiaGP and LatentGP on real data, and their approximations against the exact GP."""

import importlib.util
import resource
import sys
from functools import partial

import numpy as np
import pandas as pd
import torch
from gpytorch.likelihoods import BernoulliLikelihood, StudentTLikelihood
from harness import Table, arguments, sphere_data
from local import EARTH, exponential, observed, real_data, rmse, scores, timed

import gpytorch_metric as gm

DRAWS = torch.Size([20])


def fitted(kind, x, y, *rest, space=EARTH, **options):
    model = kind(x, y, exponential(space), *rest, progress=False, **options)
    gm.fit(model, progress=False)
    return model


def simulation(options):
    x, y, test, truth = real_data("MODIS", options)
    model, fitting = timed(lambda: fitted(gm.VecchiaGP, x, y))
    draws, drawing = timed(lambda: model(test).sample(DRAWS).cpu())
    table = Table(
        "MODIS", "fit, s", "20 simulations, s", "RMSE", "95% coverage", "spread of the draws / stddev"
    )
    mean, variance = observed(model, test)
    spread = ((draws - mean).square() / variance).mean().sqrt().item()
    table.row("VecchiaGP", fitting, drawing, *scores(mean, variance, truth), spread)


def airs(options):
    """Run it alone: the peak is that of the whole process."""
    data = pd.read_csv(options.data / "sphere_airs_co2.csv.gz")
    x = EARTH.from_latlon(lat=data.lat_deg, lon=data.lon_deg).to(options.device)
    y = torch.tensor(data.co2_ppm.to_numpy(), device=options.device)
    lat, lon = torch.cartesian_prod(torch.arange(-89.5, 90), torch.arange(0.5, 360)).double().T
    grid, areas = EARTH.from_latlon(lat=lat, lon=lon).to(options.device), lat.deg2rad().cos()
    model, fitting = timed(lambda: fitted(gm.VecchiaGP, x, y))
    latent, mapping = timed(lambda: (found := model(grid), found.stddev.cpu())[0])
    drawing = timed(lambda: latent.sample(DRAWS).cpu())[1]
    average, averaging = timed(lambda: model(gm.Average(grid, areas)))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
    table = Table(
        "points", "fit, s", "map, s", "20 simulations, s", "global mean, s", "peak GB", "global mean, ppm"
    )
    result = f"{average.mean.item():.3f} ± {average.stddev.item():.3f}"
    table.row(len(y), fitting, mapping, drawing, averaging, peak, result)


def averages(options):
    """6,000 points whose noise has four times the variance of the signal."""
    x, y = sphere_data(6000, options.device)
    y = y + 2 * torch.randn(len(y), generator=torch.Generator().manual_seed(1)).to(y)
    points = sphere_data(3000, options.device, seed=2)[0]
    regions = torch.stack([points[:, 2] > least for least in (-2, 0.5, 0.98)]).double()
    table = Table(
        "stddev / the exact one", "globe", "a quarter", "a hundredth", "largest error of a mean / stddev"
    )
    for nu in (0.5, 1.5):
        kernel = gm.ChordalKernel(gm.Sphere(2), gm.Matern(nu)).double()
        kernel.lengthscale = 0.3
        with torch.no_grad():
            found, exact = (
                kind(x, y, kernel, 0.0, 4.0).eval()(gm.Average(points, regions))
                for kind in (gm.VecchiaGP, gm.MetricGP)
            )
            error = ((found.mean - exact.mean) / exact.stddev).abs().max().item()
            table.row(f"Matern {nu}", *(f"{ratio:.3f}" for ratio in found.stddev / exact.stddev), error)


def cloud(options):
    x, y, test, truth = real_data("cloud", options)
    model, fitting = timed(lambda: fitted(gm.LatentGP, x, y, BernoulliLikelihood(), space=gm.Euclidean(2)))
    chances, predicting = timed(lambda: model.likelihood(model(test)).probs.cpu())
    table = Table("cloud mask", "fit, s", "predict, s", "log loss", "Brier score")
    for name, seconds, given in (
        ("LatentGP", (fitting, predicting), chances),
        ("share of clouds", ("", ""), y.mean().cpu()),
    ):
        loss = torch.nn.functional.binary_cross_entropy(given.expand_as(chances), truth.cpu()).item()
        table.row(name, *seconds, loss, (given - truth.cpu()).square().mean().item())


def outliers(options):
    """2% of Argo's training targets get an error with a standard deviation of 15 degrees."""
    x, y, test, truth = real_data("Argo", options)
    generator = torch.Generator().manual_seed(0)
    errors = (torch.rand(len(y), generator=generator) < 0.02) * 15 * torch.randn(len(y), generator=generator)
    table = Table("Argo", "targets", "fit and predict, s", "RMSE", "mean absolute error")
    for name, build in {
        "VecchiaGP": lambda targets: fitted(gm.VecchiaGP, x, targets),
        "LatentGP, Student-t": lambda targets: fitted(gm.LatentGP, x, targets, StudentTLikelihood()),
    }.items():
        for label, targets in (("clean", y), ("2% outliers", y + errors.to(y))):
            mean, seconds = timed(lambda build=build, targets=targets: build(targets)(test).mean.cpu())
            table.row(
                name, label, seconds, f"{rmse(mean, truth):.3f}", f"{(mean - truth.cpu()).abs().mean():.3f}"
            )


def our_log_rates(x, y, test):
    found = fitted(gm.LatentGP, x, y, gm.LogPoisson(), space=gm.Euclidean(2))(test)
    return found.mean.detach().cpu(), found.variance.detach().cpu()


def gpboost_log_rates(x, y, test):
    """At its fastest setting for this size."""
    from gpboost import GPModel

    x, y, test = (part.cpu().numpy() for part in (x, y, test))
    peer = GPModel(
        gp_coords=x,
        cov_function="exponential",
        likelihood="poisson",
        gp_approx="vecchia",
        num_neighbors=20,
        matrix_inversion_method="cholesky",
        num_parallel_threads=torch.get_num_threads(),
    ).fit(y=y, X=np.ones((len(y), 1)))
    found = peer.predict(
        gp_coords_pred=test, X_pred=np.ones((len(test), 1)), predict_var=True, predict_response=False
    )
    return torch.tensor(found["mu"]), torch.tensor(found["var"])


def counts(options):
    """1,200 Poisson counts in the unit square, and the logarithm of their rate at 300 other points."""
    models = {"LatentGP": our_log_rates}
    if importlib.util.find_spec("gpboost"):
        models["GPBoost"] = gpboost_log_rates
    table = Table("lengthscale", "log rate", "model", "fit and predict, s", "RMSE", "95% coverage")
    for seed, (lengthscale, level) in enumerate(((0.05, 1.0), (0.2, 2.0), (0.5, -0.5))):
        generator = torch.Generator().manual_seed(seed)
        x = torch.rand(1500, 2, generator=generator, dtype=torch.float64)
        root = torch.linalg.cholesky(torch.cdist(x, x).fill_diagonal_(0).div(-lengthscale).exp())
        truth = level + root @ torch.randn(len(x), generator=generator, dtype=torch.float64)
        x, y = x.to(options.device), torch.poisson(truth.exp(), generator).to(options.device)
        for name, model in models.items():
            moments, seconds = timed(partial(model, x[:1200], y[:1200], x[1200:]))
            table.row(lengthscale, level, name, seconds, *scores(*moments, truth[1200:]))


PARTS = {part.__name__: part for part in (airs, simulation, averages, cloud, outliers, counts)}

if __name__ == "__main__":
    options = arguments(__doc__, data=True, parts=list(PARTS))
    # No timing includes the first import of SciPy.
    fitted(gm.VecchiaGP, *sphere_data(200, options.device))
    for name in options.parts:
        PARTS[name](options)
        print()
