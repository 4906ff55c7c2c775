"""Values with gradients in the plane against GPyTorch's Matern52KernelGrad, and real wind on the sphere."""

import math

import gpytorch
import harness as h
import numpy as np
import torch
from gpytorch.kernels import Matern52KernelGrad, MaternKernel, MultitaskKernel, ScaleKernel

import gpytorch_metric as gm


class StockGradientGP(gpytorch.models.ExactGP):
    def __init__(self, x, y):
        super().__init__(x, y, gpytorch.likelihoods.MultitaskGaussianLikelihood(3, has_task_noise=False))
        self.mean_module = gpytorch.means.ConstantMeanGrad()
        self.covar_module = ScaleKernel(Matern52KernelGrad())

    def forward(self, x):
        return gpytorch.distributions.MultitaskMultivariateNormal(self.mean_module(x), self.covar_module(x))


def plane_data(n, device):
    x = torch.rand(n, 2, generator=torch.Generator().manual_seed(0), dtype=torch.float64).to(device) * 4
    a, b = (3 * x).unbind(-1)
    return x, torch.stack((a.sin() * b.cos(), 3 * a.cos() * b.cos(), -3 * a.sin() * b.sin()), -1)


def training_step(model, device):
    """The time of a step, and its log-likelihood and derivative in the lengthscale."""
    objective = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model.train())

    def step():
        model.zero_grad()
        value = objective(model(*model.train_inputs), model.train_targets)
        value.backward()
        return value.detach(), model.covar_module.base_kernel.raw_lengthscale.grad

    return h.median_ms(step, device, budget=2), step()


def with_gradients(x, y, base):
    model = h.build(gm.MetricGP, x, y[:, 0], ScaleKernel(base))
    return model.observe(gm.Gradient(x), y[:, 1:])


def steps(sizes, device):
    table = h.Table(
        "points",
        "stock, ms",
        "ours, ms",
        "ours, stock MaternKernel, ms",
        "difference",
        "one more gradient, ms",
    )
    for n in sizes:
        x, y = plane_data(n, device)
        stock = h.build(lambda x, y, _: StockGradientGP(x, y), x, y, ScaleKernel(MaternKernel()))
        stock.covar_module.base_kernel.lengthscale = x.new_tensor(h.LENGTHSCALE)
        stock.covar_module.outputscale = x.new_tensor(h.OUTPUTSCALE)
        with gpytorch.settings.max_cholesky_size(10**9):
            stock_ms, expected = training_step(stock, device)
        bases = gm.ChordalKernel(gm.Euclidean(2), gm.Matern(2.5)), MaternKernel(2.5)
        models = [with_gradients(x, y, base) for base in bases]
        ours = [training_step(model, device) for model in models]
        model, new = models[0].eval(), gm.Gradient(x[:1] + 0.1)
        update = h.median_ms(lambda: model.get_fantasy_model(new, y[:1, 1:]), device, 0.5)  # noqa: B023
        times = (f"{h.cell_text(ms)} ({stock_ms / ms:.1f}x)" for ms, _ in ours)
        table.row(n, stock_ms, *times, max(h.largest_error(found, expected) for _, found in ours), update)


def wind(folder, device):
    rows = np.genfromtxt(folder / "sphere_ncep_wind200.csv.gz", delimiter=",", names=True, dtype=None)
    x = h.SPHERE.from_latlon(lat=rows["lat_deg"], lon=rows["lon_deg"]).to(device)
    maps = x.new_tensor(np.stack((rows["east_m_s"], rows["north_m_s"]), -1))
    vectors = h.SPHERE.from_east_north(x, east=maps[:, 0], north=maps[:, 1], lon=rows["lon_deg"])
    train, test = (torch.as_tensor(rows["split"] == name, device=device) for name in ("train", "test"))
    axes = [h.SPHERE.from_east_north(x[test], east=own, north=1 - own) for own in (1.0, 0.0)]

    def field(family, **options):
        model = family(x[train], vectors[train], gm.VectorFieldKernel(h.SPHERE, **options))
        seconds = h.seconds(lambda: gm.fit(model, progress=False), device)
        with torch.no_grad():
            found = model.likelihood(model(x[test]))
            mean = torch.stack(h.SPHERE.to_east_north(x[test], found.mean), -1)
            return seconds, mean, torch.stack([found.variance_along(axis) for axis in axes], -1)

    def components():
        model = gm.MetricGP(
            x[train], maps[train], MultitaskKernel(gm.ChordalKernel(h.SPHERE, gm.Matern(2.5)), 2)
        )
        seconds = h.seconds(lambda: gm.fit(model, progress=False), device)
        with torch.no_grad():
            found = model.likelihood(model(x[test]))
            return seconds, found.mean, found.variance

    table = h.Table("model", "fit, s", "vector RMSE, m/s", "inside 95% intervals")
    for name, run in {
        "east and north as two tasks": components,
        "VectorFieldKernel": lambda: field(gm.MetricGP),
        "VectorFieldKernel in LocalGP": lambda: field(gm.LocalGP),
        "VectorFieldKernel, divergence-free": lambda: field(gm.MetricGP, kind="divergence-free"),
    }.items():
        seconds, mean, variance = run()
        errors = mean - maps[test]
        covered = (errors.abs() < 1.96 * variance.sqrt()).double().mean().item()
        table.row(name, seconds, math.sqrt(errors.square().sum(-1).mean()), f"{covered:.1%}")


def main():
    options = h.arguments(__doc__, sizes=[100, 500, 1000], parts=["steps", "wind"], data=True)
    if "steps" in options.parts:
        steps(options.sizes, options.device)
    if "wind" in options.parts:
        wind(options.data, options.device)


if __name__ == "__main__":
    main()
