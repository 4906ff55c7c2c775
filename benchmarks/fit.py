"""Whole fits on real data: exact ones beside scikit-learn and BoTorch, and Vecchia's beside R's GpGp.

Every fit starts from its library's defaults. The peers get standardised targets, or they would end lower.
"""

import math
import statistics
import subprocess
import tempfile
import warnings

import gpytorch
import harness as h
import numpy as np
import pandas as pd
import torch
from gpytorch.kernels import ScaleKernel

import gpytorch_metric as gm

FILES = {
    "argo": ("sphere_argo2016.csv.gz", "temp100dbar_degC"),
    "modis": ("sphere_heaton_modis.csv.gz", "temp_degC"),
    "etopo": ("sphere_etopo20.csv.gz", "elevation_m"),
}
GPGP = """
data <- as.matrix(read.table(commandArgs(TRUE)[1])); set.seed(0); library(GpGp)
time <- system.time(fit <- fit_model(data[, 4], data[, 1:3], NULL, "exponential_isotropic", silent=TRUE))
cat(time[["elapsed"]], format(fit$loglik, digits=12))
"""


def training_data(folder, name):
    file, column = FILES[name]
    table = pd.read_csv(folder / file)
    table = table[table.split == "train"] if "split" in table else table[table.index % 5 != 0]
    return h.SPHERE.from_latlon(lat=table.lat_deg, lon=table.lon_deg), torch.tensor(
        table[column].to_numpy(float)
    )


def ours(x, y):
    model, results = gm.MetricGP(x, y, h.our_kernel()), []
    seconds = h.seconds(lambda: results.append(gm.fit(model, progress=False)), x.device)
    return seconds, results[0].log_likelihood, results[0].evaluations


def botorch_fit(x, y):
    import botorch

    model = botorch.models.SingleTaskGP(
        x, y[:, None], likelihood=gpytorch.likelihoods.GaussianLikelihood(), covar_module=h.stock_kernel()
    )
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    seconds = h.seconds(lambda: botorch.fit_gpytorch_mll(mll), x.device)
    with torch.no_grad():
        per_point = mll(model.train()(x), model.train_targets).item()
    return seconds, len(y) * (per_point - math.log(y.std())), ""


def sklearn_fit(x, y):
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    kernel = kernels.ConstantKernel() * kernels.Matern(nu=1.5) + kernels.WhiteKernel()
    model, x, y = GaussianProcessRegressor(kernel, normalize_y=True), x.cpu().numpy(), y.cpu().numpy()
    seconds = h.seconds(lambda: model.fit(x, y), torch.device("cpu"))
    return seconds, model.log_marginal_likelihood_value_ - len(y) * math.log(y.std()), ""


def exact_fits(options):
    fits = {"gm.fit": ours, "BoTorch": botorch_fit, "scikit-learn": sklearn_fit}
    fits = {name: fit for name, fit in fits.items() if name == "gm.fit" or name in options.parts}
    table = h.Table("data", "n", "fit", "seconds", "ratio", "log-likelihood", "exact evaluations")
    for name in (own for own in ("argo", "etopo") if own in options.parts):
        x, y = (own.to(options.device) for own in training_data(options.data, name))
        order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
        for fit in fits.values():
            fit(x[order[-300:]], y[order[-300:]])
        for n in options.sizes:
            # Small fits are timed on several samples, as their medians and their mean log-likelihood.
            samples, first = order[: n * (15 if n <= 500 else 1)].split(n), None
            for label, fit in fits.items():
                times, values, counts = zip(*(fit(x[rows], y[rows]) for rows in samples), strict=True)
                first, median = first or statistics.median(times), statistics.median(times)
                value = f"{statistics.mean(values):.2f}"
                table.row(name, n, label, median, f"{median / first:.1f}x", value, statistics.median(counts))


def gpgp_fit(x, y):
    with tempfile.NamedTemporaryFile(suffix=".txt") as file:
        np.savetxt(file.name, torch.column_stack((x, y)))
        lines = GPGP.strip().replace("\n", "; ")
        output = subprocess.run(
            ["Rscript", "-e", lines, file.name], capture_output=True, text=True, check=True
        )
    return map(float, output.stdout.split())


def vecchia_fits(options):
    table = h.Table("data", "n", "fit", "seconds", "ratio", "log-likelihood")

    def local_fit(x, y):
        kernel, results = ScaleKernel(gm.ChordalKernel(h.SPHERE, gm.Exponential())), []
        x, y = x.to(options.device), y.to(options.device)
        seconds = h.seconds(
            lambda: results.append(gm.fit(gm.LocalGP(x, y, kernel), progress=False)), x.device
        )
        return seconds, results[0].log_likelihood

    for name in (own for own in ("argo", "modis") if own in options.parts):
        x, y = training_data(options.data, name)
        local_fit(x[::50], y[::50])
        first, value = local_fit(x, y)
        table.row(name, len(y), "LocalGP", first, "1.0x", f"{value:,.1f}")
        if "GpGp" in options.parts:
            seconds, value = gpgp_fit(x, y)
            table.row(name, len(y), "GpGp", seconds, f"{seconds / first:.1f}x", f"{value:,.1f}")


def main():
    parts = ["exact", "vecchia", *FILES, "BoTorch", "scikit-learn", "GpGp"]
    options = h.arguments(__doc__, sizes=[200, 2000, 5000], data=True, parts=parts)
    warnings.simplefilter("ignore")
    if "exact" in options.parts:
        exact_fits(options)
    if "vecchia" in options.parts:
        vecchia_fits(options)


if __name__ == "__main__":
    main()
