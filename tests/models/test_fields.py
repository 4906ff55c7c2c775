"""A deviation, a lengthscale and a noise that vary, against dense formulas and the fields behind the data."""

import math
import pickle

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import MaternKernel, MultitaskKernel, RBFKernel, ScaleKernel

import gpytorch_metric as gm
from gpytorch_metric.fitting.information import Direction, Terms
from gpytorch_metric.inference.binding import bind
from gpytorch_metric.solvers.neighbours.blocks import Level

from ..oracle import assert_close

PLANE = gm.Euclidean(2)


def matern(space=PLANE, nu=1.5, **options):
    return gm.ChordalKernel(space, gm.Matern(nu), **options)


def paciorek(x, y, deviations, lengthscales):
    """The Matern 3/2 on coordinates, from the values of the fields on both sides."""
    mean = (lengthscales[0][:, None] ** 2 + lengthscales[1] ** 2) / 2
    r = math.sqrt(3) * (x[:, None] - y).norm(dim=-1) / mean.sqrt()
    volume = (torch.outer(*lengthscales) / mean) ** (x.shape[-1] / 2)
    return torch.outer(*deviations) * volume * (1 + r) * (-r).exp()


def with_random_fields(owner, x, kernel=None):
    """A kernel or a noise whose fields vary strongly."""
    owner.fields.place(x, kernel or owner.base_kernel, 8)
    owner.fields.weights.normal_(0, 0.6)
    return owner


def simulated(count, deviation=0.0, lengthscale=0.0, noise=0.0):
    """Points, readings, and the three true fields, whose logarithms are these multiples of one wave."""
    x = torch.rand(count, 2, dtype=torch.float64)
    wave = (math.pi * x[:, 0]).cos()
    s, length, error = (deviation * wave).exp(), 0.15 * (lengthscale * wave).exp(), 0.1 * (noise * wave).exp()
    gram = paciorek(x, x, (s, s), (length, length)) + error.square().diag()
    return x, 5 + torch.linalg.cholesky(gram) @ torch.randn(count, dtype=x.dtype), (s, length, error.square())


def varying_model(x, y, kind=gm.MetricGP, **options):
    return kind(x, y, gm.NonstationaryKernel(matern()), noise=gm.VaryingNoise(), **options)


def log_error(found, true):
    return (found / true).log().square().mean().sqrt().item()


@pytest.mark.parametrize(("space", "stock"), [(PLANE, False), (PLANE, True), (gm.Sphere(2), False)], ids=repr)
def test_values_are_those_of_the_formula(space, stock, device):
    x, base = space.random(60, dtype=torch.float64).to(device), MaternKernel(1.5) if stock else matern(space)
    kernel = with_random_fields(gm.NonstationaryKernel(base).to(device).double(), x)
    kernel.outputscale = 2.5
    fields = [(at(x), at(x[:7])) for at in (kernel.deviation, kernel.lengthscale_at)]
    assert fields[0][0].log().std() > 0.1 < fields[1][0].log().std()
    assert_close(kernel(x, x[:7]).to_dense(), paciorek(x, x[:7], *fields), 1e-10)
    assert_close(kernel(x, diag=True), fields[0][0].square(), 1e-10)
    assert torch.linalg.eigvalsh(kernel(x).to_dense())[0] > 0


@pytest.mark.parametrize("kind", [gm.MetricGP, gm.LocalGP, gm.VecchiaGP])
def test_posterior_is_the_dense_one(kind):
    x, y, _ = simulated(1300 if kind is not gm.MetricGP else 80)
    model, queries = varying_model(x, y, kind, mean=5.0).eval(), torch.rand(30, 2, dtype=x.dtype)
    kernel, likelihood = model.covar_module, model.likelihood
    kernel.base_kernel.lengthscale, likelihood.noise = 0.15, 0.01
    stationary = model(queries).mean
    with_random_fields(kernel, x), with_random_fields(likelihood, x, kernel)
    with torch.no_grad():
        cross = kernel(queries, x).to_dense()
        solved = torch.linalg.solve(kernel(x).to_dense() + likelihood.noise_at(x).diag(), cross.T).T
        variance = kernel.deviation(queries).square() - (solved * cross).sum(-1)
    prediction, tolerance = model(queries), 1e-8 if kind is gm.MetricGP else 0.15
    assert not torch.allclose(prediction.mean, stationary)
    assert ((prediction.mean - 5 - solved @ (y - 5)) / variance.sqrt()).square().mean().sqrt() < tolerance
    assert log_error(prediction.variance, variance) < tolerance
    assert_close(model.response(queries).variance, prediction.variance + likelihood.noise_at(queries), 1e-10)


@pytest.mark.parametrize("kind", [gm.MetricGP, gm.VecchiaGP])
def test_a_covariate_that_changes_leaves_no_stale_answer(kind):
    (x, y, _), slopes = simulated(40), torch.tensor([1.0, 0.0], dtype=torch.float64)
    kernel = with_random_fields(gm.NonstationaryKernel(matern(), lambda z: z @ slopes).double(), x)
    model = kind(x, y, kernel, mean=5.0, noise=0.01).eval()
    model(x[:3])
    slopes.mul_(0.5)
    assert_close(model(x[:3]).mean, kind(x, y, kernel, mean=5.0, noise=0.01).eval()(x[:3]).mean)


def test_an_export_takes_any_number_of_points():
    x, y, _ = simulated(20)
    model = varying_model(x, y).eval()
    with_random_fields(model.covar_module, x)
    program = torch.export.export(model.freeze(), (x[:2],), dynamic_shapes=({0: torch.export.Dim("points")},))
    assert_close(program.module()(x / 2)[1], model(x / 2).variance, 1e-9)


def test_gradients_are_the_slopes_of_the_values():
    x, y, _ = simulated(30)
    kernel = with_random_fields(gm.NonstationaryKernel(matern(nu=2.5)).double(), x)
    model = gm.MetricGP(x, y, kernel, noise=0.01).eval()
    # One query is the centre of a bump, and so a training point too.
    queries = torch.cat((kernel.fields.centres[:1], torch.rand(2, 2, dtype=x.dtype)))
    steps = 1e-4 * torch.eye(2, dtype=x.dtype)
    slopes = model(gm.Gradient(queries))
    for row, point in enumerate(queries):
        ends = model(torch.cat((point + steps, point - steps)))
        differences = torch.cat((torch.eye(2), -torch.eye(2)), 1).double() / 2e-4
        assert_close(slopes.mean[row], differences @ ends.mean, 1e-4)
        assert_close(
            slopes.variance[row], (differences @ ends.covariance_matrix @ differences.T).diag(), 2e-3
        )
    assert torch.autograd.gradgradcheck(lambda at: model(at).mean, queries.requires_grad_(), atol=1e-3)


def test_score_and_information_are_those_of_the_likelihood():
    """On one block the score is the exact one, and the information is the mean over simulated readings."""
    x, design = torch.rand(12, 2, dtype=torch.float64), torch.randn(12, 2, dtype=torch.float64)
    covariance, noise = bind(matern().double(), x), torch.full((12,), 0.1, dtype=x.dtype)
    gram = covariance.between(x, x).detach() + noise.diag()
    levels, direction = [Level(torch.arange(12)[None], 12, 1)], Direction(None, x, 0.0, noise / 2, design)
    changes = [torch.linalg.solve(gram, (noise * column).diag()) for column in design.T]
    readings = torch.linalg.cholesky(gram) @ torch.randn(12, 300, dtype=x.dtype)
    with torch.no_grad():
        found = [
            Terms(levels, covariance, x, noise, y[:, None]).score_and_information([direction])
            for y in readings.T
        ]
    solved = torch.linalg.solve(gram, readings[:, 0])
    score = torch.stack([(readings[:, 0] @ change @ solved - change.trace()) / 2 for change in changes])
    assert_close(found[0][0], score, 1e-9)
    expected = torch.tensor([[(a @ b).trace() / 2 for a in changes] for b in changes])
    assert (torch.stack([one[1] for one in found]).mean(0) - expected).norm() < 0.15 * expected.norm()


@pytest.mark.parametrize(
    ("kind", "truth"),
    [(gm.LocalGP, (1.0, 0.0, 1.0)), (gm.VecchiaGP, (0.0, 0.0, -1.2)), (gm.LocalGP, (0.0, 0.9, 0.0))],
    ids=["deviation and noise", "noise", "lengthscale"],
)
def test_fit_finds_the_fields(kind, truth):
    x, y, (deviation, lengthscale, noise) = simulated(1800, *truth)
    model, stationary = (
        varying_model(x[:1200], y[:1200], kind),
        kind(x[:1200], y[:1200], ScaleKernel(matern())),
    )
    result, plain = gm.fit(model), gm.fit(stationary)
    assert result.converged and "varies" in result.message and result.aic < plain.aic - 50
    kernel = model.covar_module
    # Dense readings determine this ratio, and not its two parts.
    assert (
        log_error(kernel.deviation(x) / kernel.lengthscale_at(x) ** 1.5, deviation / lengthscale**1.5) < 0.3
    )
    assert log_error(model.likelihood.noise_at(x), noise) < 0.45
    response = model.response(x[1200:])
    assert response.crps(y[1200:]).mean() < 0.985 * stationary.response(x[1200:]).crps(y[1200:]).mean()
    inside = ((y[1200:] - response.mean).abs() < 1.96 * response.stddev).double()
    assert all(0.9 < inside[side].mean() < 0.985 for side in (x[1200:, 0] < 0.4, x[1200:, 0] > 0.6))


@pytest.mark.parametrize("count", [3, 40, 400])
def test_fields_stay_constant_without_evidence(count):
    x, y, _ = simulated(count + 20)
    model, stationary = (
        varying_model(x[:count], y[:count]),
        gm.MetricGP(x[:count], y[:count], ScaleKernel(matern())),
    )
    result, plain = gm.fit(model), gm.fit(stationary)
    assert result.message.count("is constant, as the data shows no variation") == 3
    assert result.log_likelihood == pytest.approx(plain.log_likelihood, abs=1e-3)
    assert_close(model(x[count:]).mean, stationary(x[count:]).mean, 1e-8)


def test_fit_has_no_units_and_no_memory(device, dtype):
    x, y, _ = simulated(250, 1.0, 0.0, 1.0)
    x, y = x.to(device, dtype), y.to(device, dtype)
    model, scaled = varying_model(x, y), varying_model(1e4 * x, 1e-3 * y)
    assert "varies" in gm.fit(model).message
    gm.fit(scaled), gm.fit(scaled)
    assert log_error(1e3 * scaled.response(1e4 * x).stddev, model.response(x).stddev) < 0.03


def test_copies_of_records_do_not_take_the_noise():
    x, y, (*_, noise) = simulated(250, 1.0, 0.0, 1.0)
    model = varying_model(x.repeat(2, 1), y.repeat(2))
    assert "varies" in gm.fit(model).message
    assert log_error(model.likelihood.noise_at(x), noise) < 1


def test_covariates_by_name_and_by_level():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.random((500, 3)), columns=["height", "east", "north"])
    table["instrument"] = rng.choice(["old", "new", "spare"], 500)
    deviations = 0.05 * np.exp(2 * table.height) * np.where(table.instrument == "old", 4, 1)
    y = np.sin(5 * table.east) + deviations * rng.normal(size=500)
    kernel = gm.NonstationaryKernel(matern(active_dims=["east", "north"]), covariates=["height"])
    model = gm.MetricGP(table, y, kernel, noise=gm.VaryingNoise(["height", "instrument"]))
    gm.fit(model)
    found = model.likelihood.noise_at(table[table.columns[::-1]])
    assert log_error(found.sqrt(), torch.tensor(deviations.to_numpy())) < 0.12
    assert_close(
        model.likelihood.noise_at(table[:2].assign(height=[2.0, 50.0], instrument="new")).diff(),
        0 * found[:1],
        0.01,
    )
    with pytest.raises(ValueError, match="'depth' is missing"):
        gm.fit(gm.MetricGP(table.iloc[:, 1:3], y, ScaleKernel(matern()), noise=gm.VaryingNoise(["depth"])))


def ring():
    return gm.Graph.from_edges([(node, (node + 1) % 300) for node in range(300)])


@pytest.mark.parametrize(
    ("space", "make"),
    [
        (gm.Circle(period=300), lambda space: gm.GeodesicKernel(space, gm.Exponential())),
        (ring(), lambda space: gm.IntrinsicMaternKernel(space, nu=1)),
        (None, lambda _: RBFKernel() * matern(gm.Euclidean(1))),
    ],
    ids=["geodesic", "graph", "product"],
)
def test_deviation_varies_where_the_lengthscale_may_not(space, make):
    x = torch.arange(300.0, dtype=torch.float64)
    y = (1.5 * (x * math.pi / 150).cos()).exp() * torch.randn(304).double().unfold(0, 5, 1).mean(-1)
    kernel = gm.NonstationaryKernel(make(space))
    message = gm.fit(gm.MetricGP(x, y, kernel)).message
    assert "the deviation varies" in message and "no theorem lets it vary" in message
    rough, calm = kernel.deviation([0.0, 150.0])
    assert 8 < rough / calm < 40
    report = gm.check_positive_definite(kernel)
    assert report.status == "guaranteed" and "Paciorek" not in report.reason


def test_theorem_is_cited():
    report = gm.check_positive_definite(gm.NonstationaryKernel(matern(gm.Sphere(2))))
    assert report.status == "guaranteed" and "Paciorek and Schervish" in report.reason
    invalid = gm.GeodesicKernel(gm.Sphere(2), gm.Gaussian(), allow_indefinite=True)
    assert gm.check_positive_definite(gm.NonstationaryKernel(invalid)).status == "refuted"


def test_counts():
    x, latent, (deviation, *_) = simulated(400, 1.0)
    kernel = gm.NonstationaryKernel(matern())
    model = gm.LatentGP(x, torch.poisson((4 + 0.4 * (latent - 5)).exp()), kernel, gm.LogPoisson())
    assert "varies" in gm.fit(model).message
    roughness = kernel.deviation(x) / kernel.lengthscale_at(x) ** 1.5
    assert torch.corrcoef(torch.stack((roughness, deviation)).log())[0, 1] > 0.85


def test_streams_tasks_and_slopes():
    x = torch.rand(240, 1, dtype=torch.float64)
    noise, line = (0.02 + 0.4 * x[:, 0]).square(), gm.Euclidean(1)
    y = (5 * x).sin() + noise.sqrt()[:, None] * torch.randn(240, 2)
    stream = gm.RecursiveGP(gm.NonstationaryKernel(matern(line, 2.5)), x[:30], noise=gm.VaryingNoise())
    gm.fit(stream, x, y[:, 0])
    tasks = gm.MetricGP(
        x[:120], y[:120], MultitaskKernel(gm.NonstationaryKernel(matern(line)), 2), noise=gm.VaryingNoise()
    )
    gm.fit(tasks)
    slopes = gm.MetricGP(x, y[:, 0], gm.NonstationaryKernel(matern(line, 2.5)), noise=gm.VaryingNoise())
    gm.fit(slopes.observe(gm.Gradient(x[:20]), 5 * (5 * x[:20]).cos() + 0.1 * torch.randn(20, 1)))
    for model in (stream, tasks, slopes):
        assert log_error(model.likelihood.noise_at(x), noise) < 0.6


@pytest.mark.parametrize("growth", [0, 3])
def test_outputs_on_a_manifold(growth):
    x, circle = torch.rand(200, dtype=torch.float64), gm.Sphere(1)
    deviation = 0.02 * (growth * x).exp()
    angles = (6 * x).sin() + deviation * torch.randn(200)
    kernel = gm.NonstationaryKernel(matern(gm.Euclidean(1), 2.5))
    y = torch.stack((angles.cos(), angles.sin()), -1)
    model = gm.ManifoldValuedGP(x, y, kernel, circle, noise=gm.VaryingNoise())
    assert ("varies" in gm.fit(model).message) == bool(growth)
    logs = (model.parts[0].likelihood.noise_at(x).sqrt() / deviation).log()
    assert logs.std() < 0.25


def test_a_kernel_without_a_space_is_the_reason_given():
    x, y, _ = simulated(100, noise=2.0)
    model = gm.MetricGP(x, y, gpytorch.kernels.LinearKernel(), noise=gm.VaryingNoise())
    assert "without a lengthscale" in gm.fit(model).message


def test_in_a_stock_model():
    class Stock(gpytorch.models.ExactGP):
        def __init__(self, x, y):
            super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
            self.kernel = gm.NonstationaryKernel(matern())

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(5 + 0 * x[..., 0], self.kernel(x))

    x, y, _ = simulated(300, 1.3)
    model = Stock(x, y).double()
    assert "varies" in gm.fit(model).message
    ours = gm.MetricGP(x, y, model.kernel, mean=5.0, noise=model.likelihood.noise.item()).eval()
    assert_close(model(x[:5] + 0.01).mean, ours(x[:5] + 0.01).mean, 1e-6)


def test_saved_and_observed():
    x, y, _ = simulated(260, 1.0, 0.0, 1.0)
    model = varying_model(x[:250], y[:250])
    gm.fit(model)
    loaded = varying_model(None, None).load_checkpoint(model.checkpoint())
    for other in (loaded, pickle.loads(pickle.dumps(model))):
        assert_close(other.response(x).variance, model.response(x).variance, 1e-10)
    fresh = varying_model(x, y).eval()
    fresh.load_state_dict(model.state_dict())
    assert_close(model.observe(x[250:], y[250:])(x).mean, fresh(x).mean, 1e-8)


def test_function_samples_need_one_lengthscale():
    x, y, _ = simulated(20)
    kernel = with_random_fields(gm.NonstationaryKernel(matern()).double(), x)
    model = gm.MetricGP(x[:10], y[:10], kernel, noise=0.1).eval()
    with pytest.raises(NotImplementedError, match="Sample at fixed points"):
        model.sample_paths(2)(x)
    kernel.fields.weights[:, 1] = 0
    assert log_error(model.sample_paths(1000, features=1024)(x).std(0), model(x).stddev) < 0.1


def test_picture():
    plt = pytest.importorskip("matplotlib.pyplot")
    x, y, _ = simulated(40)
    model = varying_model(x, y)
    kernel = with_random_fields(model.covar_module, x)
    dots = gm.plot.field(model, "lengthscale").collections[0]
    assert np.allclose(dots.get_offsets(), x) and np.allclose(
        dots.get_array(), kernel.lengthscale_at(x).detach()
    )
    curve = gm.plot.field(model, positions=-np.arange(40)).lines[0]
    assert np.allclose(curve.get_ydata()[::-1], kernel.deviation(x).detach())
    gm.plot.field(model, "noise", x=x[:5].numpy()).figure.canvas.draw()
    with pytest.raises(TypeError, match="one NonstationaryKernel"):
        gm.plot.field(gm.MetricGP(x, y, ScaleKernel(matern())))
    plt.close("all")


def test_bad_arguments():
    with pytest.raises(TypeError, match="without batches"):
        gm.NonstationaryKernel(matern(batch_shape=[2]))
    with pytest.raises(TypeError, match="make it a column of x"):
        gm.VaryingNoise(np.random.rand(5))
    with pytest.raises(TypeError, match=r"Pass VaryingNoise\(\)"):
        gm.MetricGP(None, None, matern(), noise=gm.VaryingNoise)
    with pytest.raises(TypeError, match="no single lengthscale"):
        gm.NonstationaryKernel(matern() + matern()).lengthscale_at([[0.0, 0.0]])


def test_rain(data_folder):
    table, earth = pd.read_csv(data_folder / "sphere_north_american_rain.csv.gz"), gm.Sphere(2, radius=6371.0)
    x = np.c_[earth.from_latlon(lat=table.lat_deg, lon=table.lon_deg), table.elevation_m]
    y, train = table.summer_rain_mm.to_numpy(), (table.split == "train").to_numpy()
    kernel = gm.NonstationaryKernel(matern(earth, 0.5, active_dims=[0, 1, 2]), covariates=[3])
    model = gm.LocalGP(x[train], y[train], kernel, mean=gm.Trend([3]), noise=gm.VaryingNoise([3]))
    gm.fit(model)
    response = model.response(x[~train])
    low, high = response.quantile([0.025, 0.975]).numpy()
    coverage = (
        pd.Series((low <= y[~train]) & (y[~train] <= high)).groupby(table.region[~train].to_numpy()).mean()
    )
    assert response.crps(y[~train]).mean() <= 12.0
    assert coverage["south"] >= 0.8 and coverage.drop("south").between(0.9, 0.98).all()
