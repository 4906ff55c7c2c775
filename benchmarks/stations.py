"""The exact solvers for sites by times: real stations, a long series, a complete table, and streams.

The part `table` also runs on an earlier release, for a comparison.
"""

import numpy as np
import pandas as pd
import torch
from gpytorch.kernels import LinearKernel, ScaleKernel
from graphs import potato
from harness import Table, arguments, median_ms, seconds
from local import rmse, timed
from scipy.optimize import minimize

import gpytorch_metric as gm

EARTH = gm.Sphere(2, radius=6371.0)


def matern(space, columns, nu=0.5):
    return gm.ChordalKernel(space, gm.Matern(nu), active_dims=columns)


def place():
    return matern(EARTH, [0, 1, 2])


def weather():
    return ScaleKernel(place() * matern(gm.Euclidean(1), [3]))


KERNELS = {
    "place + place x time": lambda: ScaleKernel(place()) + weather(),
    "and place x harmonic": lambda: (
        ScaleKernel(place()) + weather() + place() * LinearKernel(active_dims=[5, 6])
    ),
}


@torch.no_grad()
def predicted(model, x):
    found = model.likelihood(model(x))
    return found.mean, found.variance


def scores(found, truth):
    mean, variance = found
    return rmse(mean, truth), ((mean - truth).abs() < 1.96 * variance.sqrt()).double().mean().item()


def dense_error(model, x, y):
    """The relative difference of the log-density from that of a plain Cholesky factor."""
    noise, y = model.likelihood.noise.item(), y - y.mean()
    subset = gm.MetricGP(x, y, model.covar_module, mean=0.0, noise=noise).train()
    with torch.no_grad():
        gram = model.covar_module(x).to_dense() + noise * torch.eye(len(x)).to(x)
        dense = torch.distributions.MultivariateNormal(0 * y, gram).log_prob(y)
        return (subset.likelihood(subset(x)).log_prob(y) / dense - 1).abs().item()


def colorado(options, names=("place + place x time",)):
    """Monthly temperatures, with a trend in elevation and two yearly harmonics."""
    data = pd.read_csv(options.data / "stations_colorado_tmax.csv.gz")
    waves = [wave(k * np.pi / 6 * data.month) for k in (1, 2) for wave in (np.sin, np.cos)]
    places = EARTH.from_latlon(lat=data.lat_deg, lon=data.lon_deg)
    x = np.column_stack((places, 12 * (data.year - 1988) + data.month, data.elevation_m, *waves))
    x, y = (torch.tensor(np.asarray(each), device=options.device) for each in (x, data.tmax_degC))
    train, *held = (np.flatnonzero(data.split == name) for name in ("train", "gap", "station", "forecast"))
    table = Table(
        "Colorado",
        "fit, s",
        "predict, s",
        "gaps",
        "cover",
        "new stations",
        "cover",
        "forecasts",
        "cover",
        "against dense",
    )
    for name in names:
        model = gm.MetricGP(x[train], y[train], KERNELS[name](), mean=gm.Trend([4, 5, 6, 7, 8]))
        fitting = seconds(lambda model=model: gm.fit(model, progress=False), options.device)
        found, predicting = timed(lambda model=model: predicted(model, x[np.concatenate(held)]))
        parts = zip(*(each.split(list(map(len, held))) for each in found), held, strict=True)
        cells = [cell for *moments, rows in parts for cell in scores(moments, y[rows])]
        some = train[data.station.to_numpy()[train] % 8 == 0]
        table.row(name, fitting, predicting, *cells, dense_error(model, x[some], y[some]))
    climate = data.iloc[train].groupby(["station", "month"]).tmax_degC.mean().rename("usual")
    errors = (data.tmax_degC - data.join(climate, on=["station", "month"]).usual) ** 2
    gap, forecast = (float(errors.iloc[rows].mean() ** 0.5) for rows in held[::2])
    table.row("the station's mean of that month", "", "", gap, "", "", "", forecast, "", "")


def seasons(options):
    colorado(options, ["and place x harmonic"])


def by_celerite(times, y, asked):
    """Maximum likelihood by SciPy's L-BFGS-B from a good start, and the means, which take linear time."""
    import celerite2

    def process(position):
        sigma, rho, noise = np.exp(position[:3])
        kernel = celerite2.terms.Matern32Term(sigma=sigma, rho=rho)
        return celerite2.GaussianProcess(kernel, times, mean=position[3], diag=noise, check_sorted=False)

    start = [np.log(y.std()), np.log(10.0), np.log(y.var() / 10), y.mean()]
    best = minimize(lambda position: -process(position).log_likelihood(y), start, method="L-BFGS-B")
    return -float(best.fun), torch.tensor(process(best.x).predict(y, asked))


def series(options):
    """The logarithm of hourly NOx under a Matern 3/2, with every tenth hour held out. It needs celerite2."""
    data = pd.read_csv(options.data / "circle_marylebone_nox.csv.gz")
    hours = ((pd.to_datetime(data.time_utc) - pd.Timestamp("1998")) / pd.Timedelta(hours=1)).to_numpy()
    y, held = np.log1p(data.nox_ppb.to_numpy()), np.arange(len(data)) % 10 == 0

    def ours():
        x, targets, asked = (
            torch.tensor(a, device=options.device) for a in (hours[~held], y[~held], hours[held])
        )
        model = gm.MetricGP(x[:, None], targets, ScaleKernel(matern(gm.Euclidean(1), None, 1.5)))
        return gm.fit(model, progress=False).log_likelihood, predicted(model, asked[:, None])[0].cpu()

    table = Table(f"NOx, {(~held).sum():,} hours", "fit and predict, ms", "log-likelihood", "RMSE")
    for name, job in (
        ("ours, with variances", ours),
        ("celerite2", lambda: by_celerite(hours[~held], y[~held], hours[held])),
    ):
        likelihood, mean = job()
        table.row(
            name, median_ms(job, options.device), f"{likelihood:.1f}", rmse(mean, torch.tensor(y[held]))
        )


def simulated(sites, steps, device):
    generator = torch.Generator().manual_seed(0)
    places = torch.rand(sites, 2, generator=generator, dtype=torch.float64).repeat(steps, 1)
    x = torch.column_stack((places, torch.arange(steps).repeat_interleave(sites)))
    y = (3 * x[:, 0] + x[:, 2] / 5).sin() * x[:, 1] + 0.2 * torch.randn(len(x), generator=generator)
    kernel = ScaleKernel(matern(gm.Euclidean(2), [0, 1], 1.5) * matern(gm.Euclidean(1), [2], 1.5))
    return x.to(device), y.to(device), kernel


def table(options):
    def job():
        return gm.fit(gm.MetricGP(*simulated(50, 50, options.device)), progress=False)

    likelihood = f"{job().log_likelihood:.2f}"
    Table("complete table", "fit, ms", "log-likelihood").row(
        "50 x 50", median_ms(job, options.device), likelihood
    )


def streamed(name, model, x, y, asked, step, device):
    """A row of the table of streams. The model holds the first of the points."""
    known = len(model.train_targets)
    once = median_ms(lambda: predicted(model, asked), device, budget=0.2)
    rounds = list(zip(x[known:].split(step), y[known:].split(step), strict=True))
    each = (
        1e3
        * seconds(lambda: [predicted(model.observe(*added), asked) for added in rounds], device)
        / len(rounds)
    )
    Table.row(name, once, each, each / once)


def streams(options):
    Table("stream", "prediction, ms", "observe and predict, ms", "ratio")
    for history in (100, 400, 1600):
        x, y, kernel = simulated(50, history + 101, options.device)
        model = gm.MetricGP(x[1 : 50 * history], y[1 : 50 * history], kernel, mean=0.0, noise=0.04).eval()
        streamed(
            f"50 stations after {history:,} times", model, x[1:-50], y[1:-50], x[-50:], 50, options.device
        )
    vertices, faces = potato(20_000)
    edges = np.unique(np.sort(np.concatenate((faces[:, :2], faces[:, 1:], faces[:, ::2]))), axis=0)
    for name, space, nu, lengthscale in (
        ("graph", gm.Graph.from_edges(edges), 2, 10.0),
        ("mesh", gm.Mesh(vertices, faces), 1, 0.3),
    ):
        kernel = gm.IntrinsicMaternKernel(space, nu)
        kernel.lengthscale, nodes = lengthscale, np.random.default_rng(0).permutation(20_000)[:5310]
        x, y = (torch.tensor(a, device=options.device) for a in (1.0 * nodes, np.sin(4 * vertices[nodes, 0])))
        model = gm.MetricGP(x[:5000], y[:5000], kernel, mean=0.0, noise=0.01).eval()
        streamed(f"{name} of 20,000 nodes", model, x[:-10], y[:-10], x[-10:], 1, options.device)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (colorado, seasons, series, table, streams)}
    options = arguments(__doc__, data=True, parts=list(parts))
    for name in options.parts:
        parts[name](options)
        print()
