"""Fields that vary, averaged hyperparameters and Tweedie amounts, beside a plain fit on held-out rows."""

import harness as h
import numpy as np
import pandas as pd
import torch
from gpytorch.kernels import ScaleKernel

import gpytorch_metric as gm

EARTH = gm.Sphere(2, radius=6371.0)
FILES = {
    "rain": ("sphere_north_american_rain.csv.gz", "summer_rain_mm"),
    "argo": ("sphere_argo2016.csv.gz", "temp100dbar_degC"),
    "modis": ("sphere_heaton_modis.csv.gz", "temp_degC"),
}


def read(options, name):
    file, column = FILES[name]
    table = pd.read_csv(options.data / file)
    x = EARTH.from_latlon(lat=table.lat_deg.to_numpy(), lon=table.lon_deg.to_numpy())
    return table, x.to(options.device), torch.tensor(table[column].to_numpy(), device=options.device)


def scores(model, x, y):
    """The mean CRPS, and whether each 95% interval holds its reading."""
    response = model.response(x)
    low, high = response.quantile([0.025, 0.975])
    return response.crps(y).mean().item(), ((low <= y) & (y <= high)).cpu().numpy()


def fitted(model, device):
    return h.seconds(lambda: gm.fit(model, progress=False), device)


def both_models(x, y, base, covariates=None):
    mean = covariates and gm.Trend(covariates)
    yield "stationary", gm.LocalGP(x, y, ScaleKernel(base()), mean, progress=False)
    kernel, noise = gm.NonstationaryKernel(base(), covariates), gm.VaryingNoise(covariates)
    yield "varying", gm.LocalGP(x, y, kernel, mean, noise, progress=False)


def real_field(options, name):
    table, x, y = read(options, name)
    train = np.arange(len(y)) % 5 > 0 if name == "argo" else np.array(table.split == "train")
    covariates = [3] if name == "rain" else None
    if covariates:
        x = torch.column_stack((x, x.new_tensor(table.elevation_m.to_list())))

    def base():
        return gm.ChordalKernel(EARTH, gm.Matern(0.5), active_dims=[0, 1, 2])

    out = h.Table(name, "CRPS", "coverage", "by region", "fit, s")
    for label, model in both_models(x[train], y[train], base, covariates):
        seconds, (crps, inside) = fitted(model, options.device), scores(model, x[~train], y[~train])
        regions = (
            pd.Series(inside).groupby(table.region[~train].to_numpy()).mean().items() if covariates else ()
        )
        listed = ", ".join(f"{region} {share:.1%}" for region, share in regions)
        out.row(label, f"{crps:.4g}", f"{inside.mean():.1%}", listed, seconds)


def stationary(options):
    """What the fields lose where nothing varies, under normal noise and Student's of three degrees."""
    out = h.Table("points", "noise", "runs", "with a field", "mean ratio of CRPS", "worst")
    for count, runs, tails in ((100, 20, "normal"), (1000, 10, "normal"), (100, 20, "t"), (1000, 10, "t")):
        ratios, varied = [], 0
        for seed in range(runs):
            rng = np.random.default_rng(seed)
            x = torch.from_numpy(rng.random((count + 400, 2)))
            root = torch.linalg.cholesky(h.dense_gram(x, x, 0.2) + 1e-9 * torch.eye(len(x)))
            errors = rng.normal(size=len(x)) if tails == "normal" else rng.standard_t(3, len(x)) / 3**0.5
            y = root @ torch.from_numpy(rng.normal(size=len(x))) + 0.2 * torch.from_numpy(errors)
            x, y, found = x.to(options.device), y.to(options.device), []
            for _, model in both_models(
                x[:count], y[:count], lambda: gm.ChordalKernel(gm.Euclidean(2), gm.Matern(1.5))
            ):
                varied += "varies" in gm.fit(model, progress=False).message
                found.append(scores(model, x[count:], y[count:])[0])
            ratios.append(found[1] / found[0])
        out.row(count, tails, runs, varied, f"{np.mean(ratios):.4f}", f"{max(ratios):.4f}")


def few(options):
    """Random points of each field, and 200 others to score."""
    out = h.Table("field", "points", "coverage of fit", "of FullyBayesian", "ratio of CRPS", "ratio of time")
    for name in FILES:
        _, x, y = read(options, name)
        for count in (10, 20, 40):
            rows = []
            for seed in range(options.runs):
                train, test = np.split(
                    np.random.default_rng(seed).choice(len(y), count + 200, False), [count]
                )
                model = gm.MetricGP(x[train], y[train], ScaleKernel(gm.ChordalKernel(EARTH, gm.Matern(1.5))))
                averaged = gm.FullyBayesian(model)
                times = fitted(model, options.device), h.seconds(averaged.members, options.device)
                (crps, inside), (other, covered) = (
                    scores(each, x[test], y[test]) for each in (model, averaged)
                )
                rows.append((inside.mean(), covered.mean(), crps, other, *times))
            plain, coverage, crps, other, fit_time, time = np.mean(rows, 0)
            out.row(name, count, f"{plain:.1%}", f"{coverage:.1%}", f"{other / crps:.3f}", time / fit_time)


def cod(options):
    table = pd.read_csv(options.data / "plane_pacific_cod.csv.gz")
    depth, train = np.log(table.depth_m), table.split == "train"
    x = table[["x_km", "y_km", "year"]].assign(
        depth=depth, square=depth**2, survey=pd.Categorical(table.year)
    )
    y = torch.tensor(table.density_kg_km2[~train].to_numpy(), device=options.device)

    def on(*columns, nu=0.5):
        return gm.ChordalKernel(gm.Euclidean(len(columns)), gm.Matern(nu), active_dims=columns)

    kernels = {
        "place": ScaleKernel(on("x_km", "y_km")),
        "place x depth + place x year": ScaleKernel(on("x_km", "y_km") * on("depth", nu=1.5))
        + ScaleKernel(on("x_km", "y_km") * on("year")),
    }
    out = h.Table("kernel", "aic", "CRPS", "coverage")
    for name, kernel in kernels.items():
        trend = gm.Trend(["depth", "square", "survey"])
        model = gm.LatentGP(x[train], table.density_kg_km2[train], kernel, gm.LogTweedie(), trend).to(
            options.device
        )
        aic, (crps, inside) = gm.fit(model, progress=False).aic, scores(model, x[~train], y)
        out.row(name, aic, f"{crps:.2f}", f"{inside.mean():.1%}")


def runs_option(parser):
    parser.add_argument("--runs", type=int, default=40, help="the draws of a few points from each field")


if __name__ == "__main__":
    others = {"stationary": stationary, "few": few, "cod": cod}
    options = h.arguments(__doc__, data=True, parts=[*FILES, *others], more=runs_option)
    # The first fit loads what the others share.
    fitted(gm.LocalGP(*h.sphere_data(1500, options.device), h.our_kernel()), options.device)
    for part in options.parts:
        others[part](options) if part in others else real_field(options, part)
        print()
