"""Gradients and averages as observations and queries, against dense references."""

import contextlib
import io
import math
import pickle
from functools import partial

import geoopt
import gpytorch
import pandas as pd
import pytest
import torch
from gpytorch import kernels
from gpytorch.kernels import ScaleKernel

import gpytorch_metric as gm
from gpytorch_metric.linalg.cholesky import CholeskyFactor

from ..interruptions import press_ctrl_c, run_until, stops
from ..oracle import SubclassGP, assert_close, assert_same_gradients, log_likelihood

GLOBE = gm.Sphere(2, radius=2.0)


def points(*shape):
    return torch.nn.functional.normalize(torch.randn(*shape, 3, dtype=torch.float64), dim=-1)


def function(x):
    return torch.sin(2 * x[..., 0]) + x[..., 1] * x[..., 2]


def gradient(x):
    full = torch.stack((2 * torch.cos(2 * x[..., 0]), x[..., 2], x[..., 1]), -1)
    return (full - (full * x).sum(-1, keepdim=True) * x) / GLOBE.radius


def kernel(**options):
    base = gm.ChordalKernel(GLOBE, gm.Matern(2.5), **options)
    scaled = ScaleKernel(base, batch_shape=options.get("batch_shape")).double()
    base.lengthscale = 1.6
    return scaled


def slope_mean(x):
    return 0.3 + x[..., 2]


class Dense:
    """A Matern 5/2 process in space with the mean `slope_mean`. A row is a weighted sum of its jets."""

    def __init__(self, scaled):
        self.scaled, self.rows, self.targets, self.noise = scaled, [], [], []

    @staticmethod
    def values(x):
        return [(point[None], x.new_tensor([[1.0, 0, 0, 0]])) for point in x]

    @staticmethod
    def slopes(x, directions):
        jets = torch.nn.functional.pad(directions, (1, 0))
        return [(point[None], jet[None]) for point, own in zip(x, jets, strict=True) for jet in own]

    @staticmethod
    def coordinates(x):
        return Dense.slopes(x, torch.eye(3) - x[:, :, None] * x[:, None, :])

    @staticmethod
    def averages(x, weights):
        jets = torch.nn.functional.pad((weights / weights.sum(-1, keepdim=True)).unsqueeze(-1), (0, 3))
        return list(zip(x, jets, strict=True))

    def add(self, rows, targets, noise):
        self.rows += rows
        self.targets += list(targets.flatten())
        self.noise += list(torch.as_tensor(noise, dtype=torch.float64).expand(len(rows)))

    def add_gradients(self, x, vectors, noise):
        basis = torch.linalg.svd(x[:, None, :]).Vh[:, 1:]
        self.add(self.slopes(x, basis), basis @ vectors[:, :, None], noise)

    @staticmethod
    def _flat(rows):
        x, jets = (torch.cat(parts) for parts in zip(*rows, strict=True))
        return GLOBE.radius * x, jets, torch.block_diag(*(x.new_ones(1, len(own)) for own, _ in rows))

    def covariance(self, rows, columns):
        (x, a, left), (y, b, right) = self._flat(rows), self._flat(columns)
        rate, steps = math.sqrt(5) / self.scaled.base_kernel.lengthscale, x[:, None] - y
        z = rate * (steps.square().sum(-1) + 1e-60).sqrt()
        first, second = (steps * a[:, None, 1:]).sum(-1), (steps * b[:, 1:]).sum(-1)
        mixed = a[:, 1:] @ b[:, 1:].T + a[:, :1] * second - first * b[:, 0]
        terms = a[:, :1] * b[:, 0] * (1 + z + z**2 / 3) + rate**2 / 3 * (1 + z) * mixed
        return (
            left @ ((terms - rate**4 / 3 * first * second) * (-z).exp()) @ right.T * self.scaled.outputscale
        )

    def mean(self, rows):
        x, jets, sums = self._flat(rows)
        return sums @ (jets[:, 0] * slope_mean(x / GLOBE.radius) + jets[:, 3] / GLOBE.radius)

    def _prior(self):
        return self.covariance(self.rows, self.rows) + torch.stack(self.noise).diag()

    def posterior(self, rows):
        solved = torch.linalg.solve(self._prior(), self.covariance(self.rows, rows))
        mean = self.mean(rows) + solved.T @ (torch.stack(self.targets) - self.mean(self.rows))
        return mean, self.covariance(rows, rows) - self.covariance(rows, self.rows) @ solved

    def log_likelihood(self):
        normal = torch.distributions.MultivariateNormal(self.mean(self.rows), self._prior())
        return normal.log_prob(torch.stack(self.targets)) / len(self.rows)

    def check(self, model, tolerance=1e-9):
        x, regions, weights = points(4), points(2, 5), torch.rand(2, 5, dtype=torch.float64)
        device = model.data_device()
        for asked, rows in (
            (x.to(device), self.values(x)),
            (gm.Gradient(x.to(device)), self.coordinates(x)),
            (gm.Average(regions.to(device), weights), self.averages(regions, weights)),
        ):
            found, (mean, covariance) = model(asked), self.posterior(rows)
            assert_close(found.mean.flatten().cpu(), mean, tolerance)
            assert_close(found.variance.flatten().cpu(), covariance.diagonal(), tolerance)
            assert_close(found.covariance_matrix.cpu(), covariance, tolerance)


def mixed(noise=0.01, device="cpu", **options):
    """Values, gradients at some of the same points, averages of two sizes, and values again."""
    x, regions, weights, later = points(8), points(2, 6), torch.rand(2, 6, dtype=torch.float64), points(2)
    weights[1, 4:] = 0
    means, dense = (function(regions) * weights).sum(-1) / weights.sum(-1), Dense(kernel())
    model = gm.MetricGP(x.to(device), function(x).to(device), kernel(), slope_mean, noise, **options).eval()
    model.observe(gm.Gradient(x[:3].numpy()), gradient(x[:3]).numpy())
    model.observe(gm.Average(regions.numpy(), weights), means.numpy(), noise=0.003)
    model.observe(later.numpy(), function(later).numpy())
    if noise is None:
        model.likelihood.noise, model.gradient_likelihood.noise = 0.01, 0.04
        dense.scaled = model.covar_module
    dense.add(dense.values(x), function(x), 0.01 if noise else model.likelihood.noise)
    dense.add_gradients(x[:3], gradient(x[:3]), noise or model.gradient_likelihood.noise)
    dense.add(dense.averages(regions, weights), means, 0.003)
    dense.add(dense.values(later), function(later), noise or model.likelihood.noise)
    return model, dense


def test_the_posterior_is_the_dense_one(device):
    model, dense = mixed(device=device)
    dense.check(model)
    with torch.inference_mode():
        dense.check(model)


def test_a_model_of_values_predicts_gradients_and_averages():
    x, dense = points(10), Dense(kernel())
    dense.add(dense.values(x), function(x), 0.01)
    dense.check(gm.MetricGP(x, function(x), kernel(), slope_mean, 0.01).eval())


def test_each_kind_learns_its_own_noise():
    model, dense = mixed(noise=None)
    dense.check(model)
    query = gm.Gradient(points(2))
    latent, noisy = model(query), model.likelihood(model(query))
    assert_close((noisy.variance - latent.variance).sum(-1), torch.tensor(2 * 0.04), 1e-7)
    assert_close((model.likelihood(latent, noise=0.5).variance - latent.variance).sum(-1), torch.tensor(1.0))
    found, expected = log_likelihood(model), dense.log_likelihood()
    assert_close(found, expected)
    assert_same_gradients(found, expected, list(model.parameters()))


def test_per_point_noise_and_a_start_from_gradients():
    x, dense, noise = points(5), Dense(kernel()), 0.01 + torch.rand(5, dtype=torch.float64)
    model = gm.MetricGP(gm.Gradient(x), gradient(x), kernel(), slope_mean, noise)
    dense.add_gradients(x, gradient(x), noise.repeat_interleave(2))
    objective = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    assert_close(objective(model(gm.Gradient(x)), gradient(x)) * 3 / 2, dense.log_likelihood())
    with pytest.raises(ValueError, match="Pass noise="):
        model.observe(gm.Average(x), 0.3)
    dense.add(dense.averages(x[None], torch.ones(1, 5).double()), torch.tensor([0.25]), 0.1)
    dense.check(model.observe(gm.Average(x), 0.25, noise=0.1))


def test_a_subclass_with_a_stock_likelihood():
    x, dense = points(6), Dense(kernel())
    model = SubclassGP(x, function(x), kernel(), mean=gm.models.means.FunctionMean(slope_mean)).eval()
    model.observe(gm.Gradient(x[:2]), gradient(x[:2])).gradient_likelihood.noise = 0.04
    dense.add(dense.values(x), function(x), model.likelihood.noise)
    dense.add_gradients(x[:2], gradient(x[:2]), 0.04)
    dense.check(model)
    assert model.likelihood(model(gm.Gradient(x))).variance.shape == (6, 3)
    assert_close(log_likelihood(model), dense.log_likelihood())


def test_the_factor_only_grows(monkeypatch):
    x, sizes = points(12), []
    model = gm.MetricGP(x, function(x), kernel()).eval()
    model(x)
    extended = CholeskyFactor.extended

    def counted(factor, matrix):
        sizes.append(matrix.size - factor.size)
        return extended(factor, matrix)

    monkeypatch.setattr(CholeskyFactor, "extended", counted)
    model(gm.Gradient(x)), model(gm.Average(x))
    model.observe(gm.Gradient(x[0]), gradient(x[0])).observe(gm.Average(x), 0.1).observe(points(1), [0.2])
    model.forget(14).forget([12, 13])
    model(x)
    assert model.train_functionals is None
    assert [size for size in sizes if size] == [2, 1, 1]


def test_forgetting_and_a_window():
    model, dense = mixed()
    model.forget([0, 10, 11, 14])
    for name in ("rows", "targets", "noise"):
        setattr(
            dense, name, [own for row, own in enumerate(getattr(dense, name)) if row not in (0, 10, 11, 14)]
        )
    dense.check(model)
    model, dense = mixed(window=6)
    dense.rows, dense.targets, dense.noise = dense.rows[-6:], dense.targets[-6:], dense.noise[-6:]
    dense.check(model)


def test_fantasies_have_batches_and_gradients():
    model, dense = mixed()
    x, test = points(2, 1).requires_grad_(), points(3)
    vectors, region = gradient(x.detach()), points(4)
    fantasy = model.get_fantasy_model(gm.Gradient(x), vectors).get_fantasy_model(gm.Average(region), [0.5])
    dense.check(model)
    dense.add_gradients(x.detach()[1], vectors[1], 0.01)
    dense.add(dense.averages(region[None], torch.ones(1, 4).double()), torch.tensor([0.5]), 0.01)
    assert_close(fantasy(test).mean[1], dense.posterior(dense.values(test))[0])

    def spread(x):
        x = torch.nn.functional.normalize(x, dim=-1)
        return model.get_fantasy_model(gm.Gradient(x), torch.zeros(1, 3))(test).variance.sum()

    assert torch.autograd.gradcheck(spread, x[0].detach().requires_grad_())


@pytest.mark.parametrize("asked", [gm.Gradient, gm.Average])
def test_predictions_are_differentiable_in_their_points(asked):
    model = mixed()[0]

    def moments(x):
        found = model(asked(x))
        return found.mean.sum() + found.variance.sum()

    assert torch.autograd.gradcheck(
        moments, torch.cat((points(1), model.train_inputs[0][:1])).requires_grad_(), atol=1e-4
    )


def test_saved_models_go_on():
    model, dense = mixed(noise=None)
    stream = io.BytesIO()
    torch.save(model.checkpoint(), stream)
    stream.seek(0)
    empty = gm.MetricGP(None, None, kernel(), slope_mean)
    twins = empty.load_checkpoint(torch.load(stream, weights_only=True)), pickle.loads(pickle.dumps(model))
    region = points(3)
    dense.add(dense.averages(region[None], torch.ones(1, 3).double()), torch.tensor([0.5]), 0.02)
    for twin in twins:
        dense.check(twin.observe(gm.Average(region), 0.5, noise=0.02))


def test_features_of_models_see_every_kind():
    model, dense = mixed()
    x = points(3)
    mean, covariance = dense.posterior(dense.values(x))
    watch = model.watch(x)
    assert_close(watch.mean, mean)
    draws = model.sample_paths(2000, features=1024)(x)
    assert ((draws.mean(0) - mean).abs() < 4 * (covariance.diagonal() / 2000).sqrt()).all()
    assert_close(draws.var(0) / covariance.diagonal(), torch.ones(3), 0.25)
    left_out = model.leave_one_out().mean[14]
    rows = [dense.rows.pop(14), dense.targets.pop(14), dense.noise.pop(14)][:1]
    assert_close(left_out, dense.posterior(rows)[0][0])


def test_a_trend_has_slopes_and_averages():
    x = torch.rand(6, 2, dtype=torch.float64)
    slopes = torch.tensor([3.0, -2.0], dtype=torch.float64)
    model = gm.MetricGP(
        x[:1], 1 + x[:1] @ slopes, gm.ChordalKernel(gm.Euclidean(2), gm.Gaussian()), gm.Trend([0, 1])
    )
    model.observe(gm.Gradient(x[1:3]), slopes.expand(2, 2))
    assert_close(model(gm.Average(x + 50)).mean, 1 + (x + 50).mean(0) @ slopes)
    assert_close(model(gm.Gradient(x + 50)).mean, slopes)


def chordal(space, **options):
    return gm.ChordalKernel(space, gm.Matern(2.5), **options)


def on_product():
    time = kernels.PeriodicKernel(active_dims=[3]) + kernels.RBFKernel(active_dims=[3])
    return ScaleKernel(chordal(GLOBE, active_dims=[0, 1, 2]) * time) + kernels.ConstantKernel()


PRODUCT = gm.as_space(geoopt.ProductManifold((geoopt.Sphere(), 3), (geoopt.Euclidean(1), 1)))
SPACES = [
    gm.Euclidean(1),
    gm.Circle(24.0),
    GLOBE,
    gm.Torus(2, (3.0, 5.0)),
    gm.ProjectiveSpace(2),
    gm.SpecialOrthogonal(3),
    gm.Hyperbolic(2, radius=2.0),
    gm.SpecialOrthogonal(4),
    gm.SpecialEuclidean(2, rotation_weight=0.5),
    gm.LogEuclideanSPD(2),
    gm.LogCholeskySPD(2),
    gm.BuresWassersteinSPD(2),
    gm.BuresWassersteinSPD(3),
    gm.Grassmann(4, 2),
    gm.Stiefel(4, 2),
    gm.Simplex(3),
    gm.as_space(geoopt.PoincareBall(0.5), shape=2),
    PRODUCT,
]
CASES = [(space, chordal) for space in SPACES] + [
    *((space, gm.IntrinsicMaternKernel) for space in SPACES[1:7]),
    (gm.Torus(3), gm.IntrinsicMaternKernel),
    (GLOBE, lambda space: gm.GeodesicKernel(space, gm.Wendland(4))),
    (GLOBE, lambda space: gm.ChordalKernel(space, gm.Matern(1.5), ard_num_dims=3)),
    (GLOBE, lambda space: gm.ChordalKernel(space, gm.Matern(3.2)) * gm.IntrinsicMaternKernel(space, 1.5)),
    (GLOBE, lambda space: gm.ExtrinsicKernel(torch.nn.Linear(3, 5), gm.Gaussian(), domain=space)),
    (GLOBE, lambda space: gm.InvariantKernel(chordal(space), -torch.eye(3))),
    (gm.Euclidean(2), lambda _: kernels.MaternKernel(2.5, ard_num_dims=2)),
    (gm.Euclidean(2), lambda _: kernels.MaternKernel(1.5) + kernels.LinearKernel()),
    (gm.Euclidean(2), lambda _: kernels.RQKernel() * kernels.PeriodicKernel()),
]


@pytest.mark.parametrize(
    "space, make", CASES, ids=lambda own: repr(own)[:24] if isinstance(own, gm.Space) else ""
)
def test_a_gradient_is_the_steepest_slope_per_unit_of_distance(space, make):
    x = space.random(6, dtype=torch.float64)
    model = gm.MetricGP(x[:3], torch.randn(3).double(), make(space), noise=1e-10).eval()
    with torch.no_grad():
        drawn = model(gm.Gradient(x[2:4])).sample()
        model.observe(gm.Gradient(x[2:4]), drawn)
        found, frame = model(gm.Gradient(x[2:])).mean, space.tangent_frame(x[2:])
        assert_close(found[:2], drawn, 1e-5)
        ahead, behind = (x[2:, None] + step * frame.velocities for step in (1e-6, -1e-6))
        assert_close(space.distance(ahead, behind), torch.tensor(2e-6).double(), 1e-10)
        slopes = (model(ahead).mean - model(behind).mean) / 2e-6
        assert_close(found, frame.vectors(slopes), 1e-4)
        diagonal = x[2:] + 1e-6 * frame.velocities.sum(-2)
        assert_close(space.distance(x[2:], diagonal), torch.tensor(1e-6 * slopes.shape[-1] ** 0.5), 1e-9)


@pytest.mark.parametrize(
    "make", [on_product, lambda: gm.IntrinsicMaternKernel(gm.Torus(3), learn_nu=True, active_dims=[0, 1, 3])]
)
def test_the_likelihood_of_gradients_has_the_right_gradient(make):
    x = PRODUCT.random(4, dtype=torch.float64)
    model = gm.MetricGP(x, x[:, 0], make()).eval()
    model.observe(gm.Gradient(x), model(gm.Gradient(x)).sample())
    parameters = list(model.parameters())
    steps = [torch.randn_like(parameter) for parameter in parameters]
    found = sum(
        (own * step).sum()
        for own, step in zip(torch.autograd.grad(log_likelihood(model), parameters), steps, strict=True)
    )

    @torch.no_grad()
    def moved(size):
        for parameter, step in zip(parameters, steps, strict=True):
            parameter += size * step
        return log_likelihood(model)

    assert_close(found, (moved(1e-4) - moved(-2e-4)) / 2e-4, 1e-5)


def test_tables_and_missing_slopes():
    table = pd.DataFrame(torch.rand(5, 2).double().numpy(), columns=["a", "b"])
    slopes = pd.DataFrame({"da": table.b, "db": table.a})
    plane = gm.ChordalKernel(gm.Euclidean(2), gm.Gaussian())
    model = gm.MetricGP(table, table.a * table.b, plane, noise=1e-10)
    slopes.loc[2, "da"] = float("nan")
    with gpytorch.settings.observation_nan_policy("mask"):
        model.observe(gm.Gradient(table), slopes)
        assert_close(model(gm.Gradient(table)).mean[:, 1], torch.tensor(table.a.values), 1e-4)
        assert_close(
            model(gm.Average(table[["b", "a"]])).mean, torch.tensor((table.a * table.b).mean()), 1e-4
        )


def test_the_columns_of_vectors_are_never_swapped():
    table = pd.DataFrame(torch.rand(3, 2).double().numpy(), columns=["a", "b"])
    slopes, swapped = pd.DataFrame({"da": [1.0] * 3, "db": [2.0] * 3}), gm.Gradient(table[["b", "a"]])
    model = gm.MetricGP(table, table.a, chordal(gm.Euclidean(2)))
    for unclear in (slopes, slopes.to_numpy()):
        with pytest.raises(ValueError, match="order of the vectors' coordinates"):
            model.observe(swapped, unclear)
    model.observe(gm.Gradient(table), slopes)
    model = gm.MetricGP(None, None, chordal(gm.Euclidean(2))).load_checkpoint(model.checkpoint())
    model.observe(swapped, slopes[["db", "da"]])
    model.observe(swapped, slopes.set_axis(["a", "b"], axis=1)[["b", "a"]])
    assert model.train_targets[3:].tolist() == [1.0, 2.0] * 9
    for several in (gm.VectorFieldKernel(gm.Euclidean(2)), kernels.MultitaskKernel(kernels.RBFKernel(), 2)):
        for family in (gm.MetricGP, gm.LocalGP):
            model = family(table, slopes, several).observe(table, slopes[["db", "da"]])
            assert model.train_targets.tolist() == [[1.0, 2.0]] * 6


def through_numpy(x):
    return torch.from_numpy(x.detach().numpy()).sin()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "make",
    [
        lambda: (kernels.RBFKernel(), lambda x: through_numpy(x)[..., 0]),
        lambda: (kernels.RBFKernel(), lambda x: x.numpy()[..., 0]),
        lambda: (kernels.RBFKernel(), lambda x: x[..., 0] + x.detach()[..., 1]),
        lambda: (kernels.RBFKernel(), gm.Trend(through_numpy)),
        lambda: (gm.ExtrinsicKernel(through_numpy, gm.Gaussian()), None),
        lambda: (gm.InvariantKernel(chordal(gm.Euclidean(2)), [lambda x: -x.detach()]), None),
    ],
)
def test_a_function_that_autograd_cannot_follow_has_no_gradient(make, dtype):
    x = torch.rand(6, 2, dtype=dtype)
    model = gm.MetricGP(x, x[:, 0], *make()).eval()
    for call in (lambda: model(gm.Gradient(x[:1])), lambda: model.observe(gm.Gradient(x), x)):
        with pytest.raises(ValueError, match=r"autograd cannot follow.*torch operations"):
            call()
    assert model.train_functionals is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_jumps_kinks_and_ripples_of_a_mean_are_no_fault(dtype):
    x = torch.cat((torch.zeros(1, 2), torch.rand(11, 2))).to(dtype)
    for mean in (
        lambda x: (x[..., 0] > 0) + x[..., 1].relu(),
        lambda x: 1e4 + x[..., 0].float() ** 3,
        lambda x: x[..., 0] + x[..., 0].float().sin(),
        lambda x: x[..., 0] + (300 * x[..., 1] + 300 * x[..., 0]).sin() / 300,
    ):
        found = gm.MetricGP(None, None, kernels.RBFKernel(), mean).to(dtype).eval()(gm.Gradient(x)).mean
        assert_close(found, torch.func.grad(lambda x, mean=mean: mean(x).sum())(x), 1e-5)


@pytest.mark.parametrize("stock", [False, True])
def test_a_kinds_noise_does_not_depend_on_coincidences(stock):
    x = points(4)
    model = (SubclassGP if stock else gm.MetricGP)(x, function(x), kernel()).eval()
    model.observe(gm.Gradient(x), gradient(x)).observe(gm.Average(x), 0.0)
    model.gradient_likelihood.noise, model.average_likelihood.noise = 5.0, 7.0
    slopes, means = model(gm.Gradient(x)), model(gm.Average(points(3, 2)))
    usual = model.likelihood.noise.detach()

    def added(latent, **options):
        return model.likelihood(latent, **options).variance - latent.variance

    assert_close(added(means, noise=usual.expand(3)), usual, 1e-7)
    assert_close(added(slopes, noise=usual.expand(4)).sum(-1), 2 * usual, 1e-7)
    for index in (slice(None), slice(1, 3), torch.tensor([2, 0])):
        assert_close(added(means[index]), torch.tensor(7.0), 1e-6)
        assert_close(added(slopes[index]).sum(-1), torch.tensor(10.0), 1e-6)
        noisy, alone = model.likelihood(slopes)[index], model.likelihood(model(gm.Gradient(x[index])))
        assert_close(noisy.log_prob(gradient(x[index])), alone.log_prob(gradient(x[index])))


def test_a_nugget_of_gradients_is_not_lost_beside_that_of_values():
    x = points(4).float()
    model = gm.MetricGP(x, function(x), kernel(), noise=gm.KnownNoise(torch.ones(4)))
    model.covar_module.outputscale, model.likelihood.second_noise = 1e-8, 10.0
    model.observe(gm.Gradient(x), 1e-4 * gradient(x), noise=1e-8).gradient_likelihood.noise = 2e-8
    latent = model(gm.Gradient(x))
    assert_close(
        1e8 * (model.likelihood(latent, noise=1e-8).variance - latent.variance).sum(-1),
        torch.tensor(6.0),
        1e-4,
    )
    assert_close(
        1e8 * (model.gradient_likelihood(latent).variance - latent.variance).sum(-1), torch.tensor(4.0), 1e-4
    )


def test_vectors_are_checked_in_any_units_and_only_once():
    x = points(4)
    with pytest.raises(ValueError, match="not tangent"):
        gm.MetricGP(gm.Gradient(x.float()), 1e-7 * x.float(), kernel())
    field = GLOBE.from_east_north(x, east=torch.tensor([10, 10, 0.01, 0.01]), north=0.0) + 1e-3 * x
    model = gm.MetricGP(x, field, gm.VectorFieldKernel(GLOBE)).eval()
    assert model.observe(x[3], field[3]).forget([0, 1])(x).mean.isfinite().all()
    with pytest.raises(ValueError, match="not tangent"):
        model.set_train_data(x, x, strict=False)
    assert len(model.train_targets) == 3


class Cusp(kernels.Kernel):
    def forward(self, x1, x2, **options):
        return torch.exp(-(x1.unsqueeze(-2) - x2.unsqueeze(-3)).abs().sum(-1))


@pytest.mark.parametrize(
    "rough",
    [
        gm.ChordalKernel(GLOBE, gm.Matern(0.5)),
        gm.IntrinsicMaternKernel(GLOBE, 1.0),
        chordal(GLOBE) + gm.GeodesicKernel(GLOBE, gm.Exponential()),
        kernels.MaternKernel(0.5),
        Cusp(),
    ],
)
def test_a_rough_kernel_has_no_gradient(rough):
    x = points(4)
    model = gm.MetricGP(x, function(x), rough).eval()
    for call in (lambda: model(gm.Gradient(x)), lambda: model.observe(gm.Gradient(x), gradient(x))):
        with pytest.raises(ValueError, match=r"too rough.*Use"):
            call()
    assert model.train_functionals is None
    assert not hasattr(model, "gradient_likelihood")
    assert model.observe(gm.Average(x), 0.1)(x).mean.isfinite().all()


def test_bad_input_is_named_and_changes_nothing():
    model, dense = mixed()
    x = points(4)
    for call, cause in [
        (lambda: model.observe(gm.Gradient(x), gradient(x) + 0.1 * x), r"Row 0 of y is not tangent.*proju"),
        (lambda: model.observe(gm.Gradient(x), function(x)), r"Pass shape \(4, 3\)"),
        (lambda: model.observe(gm.Gradient(2 * x), gradient(x)), "unit vector"),
        (lambda: model.observe(gm.Gradient(x), gradient(x), noise=-1.0), "negative"),
        (
            lambda: model.observe(gm.Gradient(x[:3]), gradient(x[:3]), torch.ones(3, 3)),
            "one variance at each point",
        ),
        (lambda: gm.MetricGP(gm.Gradient(x), gradient(x), kernel(), gm.Trend()).eval()(x), "a value first"),
        (lambda: gm.Average(x, [1.0, 2.0]), "one weight for each point"),
        (lambda: gm.Average(x, [1.0, -1.0, 0, 0]), "sums to zero"),
        (lambda: gm.Average(x, [1.0, float("nan"), 0, 0]), "not finite"),
        (lambda: gm.Average(x[:0]), "at least one point"),
        (lambda: model.observe(gm.Average(x), function(x)), "one value for each average"),
        (lambda: model.observe(gm.Average(torch.cat((x, 2 * x))), 0.0), "unit vector"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
    dense.check(model)
    with pytest.raises(TypeError, match="MetricGP"):
        gm.LocalGP(x, function(x), kernel())(gm.Gradient(x))
    with pytest.raises(TypeError, match="MetricGP"):
        gm.LocalGP(gm.Average(x), 0.0, kernel())


def waves(x):
    return torch.sin(3 * x[..., 0]) * torch.cos(2 * x[..., 1]) + x[..., 0]


def fitted_to_waves(length=1.0, unit=1.0, values=40, errors=(0.02, 0.3, 0.1), mean=None, **options):
    torch.manual_seed(1)
    x, cells = 2 * torch.rand(40, 2).double(), 2 * torch.rand(40, 1, 2).double() + 0.2 * torch.rand(40, 3, 2)
    exact = waves(x), torch.func.grad(lambda x: waves(x).sum())(x), waves(cells).mean(-1)
    y, slopes, means = (own + error * torch.randn_like(own) for own, error in zip(exact, errors, strict=True))
    model = gm.MetricGP(None, None, ScaleKernel(chordal(gm.Euclidean(2), **options)), mean)
    model.observe(gm.Gradient(x * length), slopes * unit / length)
    if values:
        model.observe(x * length, (y + 50) * unit).observe(gm.Average(cells * length), (means + 50) * unit)
    return model, gm.fit(model), x, exact


def test_a_fit_finds_each_noise_in_any_units():
    model, result, x, _ = fitted_to_waves()
    assert result.converged
    assert model.gradient_likelihood.noise.sqrt().item() == pytest.approx(0.3, rel=0.25)
    assert model.average_likelihood.noise.sqrt().item() == pytest.approx(0.1, rel=0.3)
    assert model.likelihood.noise.sqrt() < 0.05
    assert log_likelihood(model).item() * 160 == pytest.approx(result.log_likelihood, abs=1e-6)
    slopes = torch.autograd.grad(log_likelihood(model), list(model.parameters()))
    assert max(slope.abs().max() for slope in slopes) < 1e-2
    rescaled = fitted_to_waves(1e6, 1e-4)[0]
    assert_close(rescaled(x * 1e6).mean / 1e-4, model.eval()(x).mean, 1e-5)


@pytest.mark.parametrize("options", [{"values": 0, "learn_nu": True}, {"mean": gm.Trend([0])}], ids=str)
def test_a_fit_to_exact_data_leaves_room_for_more(options):
    model, result, x, (_, slopes, _) = fitted_to_waves(errors=(0, 0, 0), **options)
    assert result.converged
    assert_close(model.observe(gm.Gradient(x), slopes)(gm.Gradient(x)).mean, slopes, 1e-2)


def test_a_batch_is_fitted_with_its_gradients():
    x, units = points(15), torch.tensor([[1.0], [30.0]]).double()
    model = gm.MetricGP(x[:3], function(x[:3]) * units, kernel(batch_shape=torch.Size([2])))
    model.observe(gm.Gradient(x), gradient(x) * units.unsqueeze(-1))
    assert gm.fit(model).converged
    alone = gm.MetricGP(x[:3], function(x[:3]), kernel()).observe(gm.Gradient(x), gradient(x))
    gm.fit(alone)
    assert_close(model(x).mean / units, alone(x).mean, 1e-3)


def test_replacing_the_data_never_turns_slopes_into_values():
    model, dense = mixed(noise=None)
    with pytest.raises(ValueError, match="strict=False"):
        model.set_train_data(model.train_inputs[0].flip(0))
    dense.check(model)
    x = points(20)
    model.set_train_data(x, x[:, 1], strict=False)
    assert gm.fit(model).converged
    assert_close(model(x).mean, x[:, 1], 1e-3)


def test_float32_inference_mode_and_pickled_predictions():
    x = points(6).float()
    embedded = gm.ExtrinsicKernel(torch.nn.Linear(3, 4), gm.Matern(1.5), domain=GLOBE)
    model = gm.MetricGP(x, function(x), embedded, solve_dtype=torch.float32)
    with torch.inference_mode():
        found = model.observe(gm.Gradient(x), gradient(x))(gm.Gradient(x))
        assert found.variance.dtype == found.sample().dtype == torch.float32
    with torch.no_grad():
        found = model(gm.Gradient(x))
    assert_close(pickle.loads(pickle.dumps(found)).variance, found.variance)


@pytest.mark.parametrize("nu, tolerance", [(1.5, 1e-4), (2.5, 1e-9), (math.inf, 1e-9)])
def test_autograd_through_a_stock_kernel_matches_the_closed_form(nu, tolerance):
    x, found = torch.rand(5, 2).double(), []
    stock, arguments = (kernels.RBFKernel, ()) if nu == math.inf else (kernels.MaternKernel, (nu,))
    for kind in (stock, type("Unknown", (stock,), {})):
        model = gm.MetricGP(x, x[:, 0], kind(*arguments, ard_num_dims=2)).observe(gm.Gradient(x), x)
        value = log_likelihood(model)
        found.append(
            torch.cat(
                [own.flatten() for own in (value, *torch.autograd.grad(value, list(model.parameters())))]
            )
        )
    assert_close(*found, tolerance)


def test_an_interrupted_first_gradient_is_observed_whole_or_not_at_all():
    x = points(5)

    def fresh():
        return gm.MetricGP(x[:4], function(x[:4]), kernel()).observe(x[4], function(x[4]))

    def observe(model):
        return model.observe(gm.Gradient(x), gradient(x))

    answers = {5: fresh()(x).mean, 15: observe(fresh())(x).mean}
    for stop in stops(partial(observe, fresh()), 12):
        model = fresh()
        with contextlib.suppress(KeyboardInterrupt):
            run_until(partial(observe, model), stop, press_ctrl_c)
        assert_close(model(x).mean, answers[len(model.train_targets)])
        assert hasattr(model, "gradient_likelihood") == (len(model.train_targets) == 15)


def test_a_model_that_starts_from_gradients_moves_to_their_device(device):
    x = torch.rand(12, 2, dtype=torch.float64)
    slopes = torch.func.grad(lambda x: waves(x).sum())(x)
    found, expected = (
        gm.MetricGP(gm.Gradient(x.to(own)), slopes.to(own), chordal(gm.Euclidean(2))).eval()(x.to(own)).mean
        for own in (device, "cpu")
    )
    assert found.device == device
    assert_close(found.cpu(), expected)


def test_a_fantasy_of_a_model_with_gradients_in_inference_mode():
    x = torch.rand(10, 2, dtype=torch.float64)
    model = gm.MetricGP(gm.Gradient(x), x, gm.ChordalKernel(gm.Euclidean(2), gm.Matern(2.5))).eval()
    expected = model.get_fantasy_model(x[:1], x[:1, 0])(x).mean
    with torch.inference_mode():
        assert_close(model.get_fantasy_model(x[:1], x[:1, 0])(x).mean, expected)
