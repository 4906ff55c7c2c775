"""Tangent vector fields and stock multitask kernels in the ready-made models."""

import math
import pickle

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import MultitaskKernel, ScaleKernel

import gpytorch_metric as gm

from ..oracle import SPHERE, assert_close, assert_same_gradients, log_likelihood, our_kernel

PLANE, TORUS = gm.Euclidean(2), gm.Torus(2, (4.0, 7.0))


def random(space, n):
    return space.random(n, dtype=torch.float64)


def wind(x):
    drift = torch.stack((x[..., 2].cos(), x[..., 0], x[..., 1] ** 2), -1)
    return drift - (drift * x).sum(-1, keepdim=True) * x


def field_kernel(space=SPHERE, nu=1.5, kind="full", **options):
    kernel = gm.VectorFieldKernel(space, nu, kind, **options).double()
    for place, part in enumerate(kernel.parts().values()):
        part.base_kernel.lengthscale, part.outputscale = 0.9 + 0.4 * place, 1.5 - place
    return kernel


def dense_gram(kernel, x, y):
    """On the sphere, from the Hessians of Matern 5/2 potentials in space."""
    identity, steps, total = torch.eye(3).double(), x[:, None] - y, 0
    sides = {
        "curl_free": lambda z: identity - z[:, :, None] * z[:, None, :],
        "divergence_free": lambda z: torch.linalg.cross(z[:, None, :], identity.expand(len(z), 3, 3)),
    }
    for name, part in kernel.parts().items():
        rate = math.sqrt(5) / part.base_kernel.lengthscale
        z = rate * (steps.square().sum(-1) + 1e-60).sqrt()[..., None, None]
        hessian = ((1 + z) * identity - rate**2 * steps[..., :, None] * steps[..., None, :]) * (-z).exp()
        total = total + part.outputscale * sides[name](x)[:, None] @ hessian @ sides[name](y).mT
    return total.transpose(1, 2).reshape(3 * len(x), 3 * len(y))


def dense_posterior(gram, x, y, noise, test):
    noisy = gram(x, x) + torch.diag(torch.as_tensor(noise).double().expand(y.shape).flatten())
    solved = torch.linalg.solve(noisy, gram(x, test))
    return (solved.T @ y.flatten()).view(len(test), -1), gram(test, test) - gram(test, x) @ solved


def assert_dense(model, x, y, noise=0.01, joint=True):
    test = random(SPHERE, 4)
    mean, covariance = dense_posterior(lambda *sides: dense_gram(field_kernel(), *sides), x, y, noise, test)
    found = model(test.to(model.data_device()))
    assert_close(found.mean.cpu(), mean, 1e-7)
    assert_close(found.variance.flatten().cpu(), covariance.diagonal(), 1e-7)
    east = SPHERE.from_east_north(test, east=1.0, north=0.0)
    blocks = covariance.view(4, 3, 4, 3).diagonal(dim1=0, dim2=2)
    assert_close(
        found.variance_along(east.numpy()).cpu(), torch.einsum("na,abn,nb->n", east, blocks, east), 1e-7
    )
    if joint:
        assert_close(found.covariance_matrix.cpu(), covariance, 1e-7)


def test_the_kernel_is_the_hessian_of_its_potentials(device):
    kernel, x, y = field_kernel(), random(SPHERE, 5), random(SPHERE, 3)
    expected, own = dense_gram(kernel, x, y), dense_gram(kernel, x, x)
    kernel, x, y = kernel.to(device), x.to(device), y.to(device)
    assert_close(kernel(x, y).to_dense().cpu(), expected)
    assert_close(kernel(x)[3:9, :6].to_dense().cpu(), own[3:9, :6])
    assert_close(kernel(x, diag=True).cpu(), own.diagonal())


FAMILIES = [gm.MetricGP, gm.LocalGP]


@pytest.mark.parametrize("family", FAMILIES)
def test_updates_give_the_dense_posterior(family, device):
    x = random(SPHERE, 12)
    y, joint = wind(x), family is gm.MetricGP
    model = family(x[:8].to(device), y[:8].to(device), field_kernel(), noise=0.01).eval()
    assert_dense(model, x[:8], y[:8], joint=joint)
    model.observe(x[8].numpy(), y[8].numpy()).observe(x[9:].numpy(), y[9:].numpy()).forget([0, 3])
    kept = [1, 2, *range(4, 12)]
    assert model.train_targets.shape == (10, 3)
    restored = family(None, None, gm.VectorFieldKernel(SPHERE, 1.5), noise=0.01).load_checkpoint(
        model.checkpoint()
    )
    for twin in (model, restored, pickle.loads(pickle.dumps(model))):
        assert_dense(twin, x[kept], y[kept], joint=joint)
    with torch.inference_mode():
        assert_dense(model, x[kept], y[kept], joint=joint)


@pytest.mark.parametrize("family", FAMILIES)
def test_per_point_noise_a_mean_and_a_window(family):
    x, noise = random(SPHERE, 9), 0.01 + torch.rand(9).double()
    model = family(x[:8], wind(x[:8]), field_kernel(), noise=noise[:8], window=6).observe(
        x[8], wind(x[8]), noise[8]
    )
    assert_dense(model, x[3:], wind(x[3:]), noise[3:, None], joint=False)
    model = family(x, wind(x), field_kernel(), mean=wind).eval()
    assert_close(model(-x).mean, wind(-x))


def test_fantasies_watches_and_left_out_vectors():
    x = random(SPHERE, 9)
    model = gm.MetricGP(x[:7], wind(x[:7]), field_kernel(), noise=0.01).eval()
    watch, fantasy = model.watch(x), model.get_fantasy_model(x[7:, None], wind(x[7:, None]))
    model.observe(x[8], wind(x[8]))
    assert_close(fantasy(x).mean[1], model(x).mean)
    assert_close(torch.stack((watch.mean, watch.variance)), torch.stack((model(x).mean, model(x).variance)))
    left_out = model.leave_one_out()
    assert_close(left_out.mean[7], fantasy.forget(7)(x[8:]).mean[0, 0])
    assert 0 < left_out.rmse < 1


@pytest.mark.parametrize("batched", ["queries", "fantasies"])
@pytest.mark.parametrize("index", [(1, 2), (1, 2, slice(1, 3)), (-1, slice(1, None)), (slice(None), 2)])
def test_members_of_a_batch_of_predictions_stay_tangent(batched, index, device):
    x, new = random(SPHERE, 7).to(device), random(SPHERE, 24).view(2, 3, 4, 3).to(device)
    model = gm.MetricGP(x, wind(x.cpu()).to(device), field_kernel(), noise=0.01).eval()
    if batched == "queries":
        whole, test, alone = model(new), new, model
    else:
        seen = wind(new.cpu()).to(device)
        whole, test = model.get_fantasy_model(new, seen)(x[:4]), x[:4].expand_as(new)
        alone = model.get_fantasy_model(new[index[:2]], seen[index[:2]])
    points = test[index]
    east, expected = SPHERE.from_east_north(points, east=1.0, north=0.0), model.likelihood(alone(points))
    for part in (model.likelihood(whole[index]), model.likelihood(whole)[index]):
        draws = part.sample(torch.Size([3]))
        assert (draws * points).sum(-1).abs().max() < 1e-12
        assert_close(part.covariance_matrix, expected.covariance_matrix)
        assert_close(part.variance_along(east), expected.variance_along(east))
        assert_close(part.log_prob(draws), expected.log_prob(draws))


@pytest.mark.parametrize("fast", [True, False], ids=["default", "as BoTorch sets it"])
def test_the_likelihood_counts_two_numbers_for_each_vector(fast):
    x = random(SPHERE, 7)
    model = gm.MetricGP(x, wind(x), field_kernel())
    basis = torch.block_diag(*torch.linalg.svd(x[:, None, :]).Vh[:, 1:])
    noisy = basis @ dense_gram(model.covar_module, x, x) @ basis.T + model.likelihood.noise * torch.eye(14)
    expected = torch.distributions.MultivariateNormal(x.new_zeros(14), noisy).log_prob(
        basis @ wind(x).flatten()
    )
    found = log_likelihood(model) * 21
    assert_close(found, expected)
    assert_same_gradients(found, expected, list(model.parameters()))
    with gpytorch.settings.observation_nan_policy("mask"), gpytorch.settings.fast_computations(log_prob=fast):
        assert_close(log_likelihood(model.observe(-x[0], [math.nan] * 3)) * 24, expected)


def derivative(function, x, step=1e-5):
    """Entry (i, j) is that of coordinate i along axis j."""
    steps = step * torch.eye(x.shape[-1], dtype=x.dtype)
    return torch.stack([(function(x + own) - function(x - own)) / (2 * step) for own in steps], -1)


@pytest.mark.parametrize("space", [SPHERE, PLANE, TORUS, gm.Torus(3)], ids=repr)
@pytest.mark.parametrize("kind", ["divergence-free", "curl-free"])
def test_means_and_paths_have_no_divergence_or_no_curl(space, kind):
    x, test = random(space, 12), random(space, 5)
    frame = space.tangent_frame(x)
    y = frame.vectors(torch.randn(frame.axes.shape[:-1]).double())
    model = gm.MetricGP(x, y, field_kernel(space, 2.5, kind), noise=0.1).eval().requires_grad_(False)
    paths, axes = model.sample_paths(2, features=64), space.tangent_frame(test).axes
    for function in (lambda z: model(z).mean, paths):
        slopes = axes @ derivative(function, test) @ axes.mT
        trace, curl = slopes.diagonal(dim1=-2, dim2=-1).sum(-1).abs().max(), (slopes - slopes.mT).abs().max()
        none, some = (trace, curl) if kind == "divergence-free" else (curl, trace)
        assert none < 1e-6 < 0.1 < some


@pytest.mark.parametrize(
    "space",
    [SPHERE, TORUS, gm.Circle(), gm.Sphere(3, 2.0), gm.SpecialOrthogonal(3), gm.Hyperbolic(2), gm.SPD(2)],
    ids=repr,
)
def test_full_fields_are_tangent_and_have_the_stated_variance(space):
    x, kernel = random(space, 4), field_kernel(space)
    prior = gm.MetricGP(None, None, kernel).eval()(x)
    frame = space.chordal.tangent_frame(x)
    total = sum(part.outputscale for part in kernel.parts().values()) + (
        kernel.uniform.constant if kernel.uniform else 0
    )
    assert_close(prior.variance_along(frame.axes[:, 0]), total)
    assert torch.linalg.eigvalsh(kernel(x).to_dense())[0] > -1e-12
    model = gm.MetricGP(x[:2], prior.sample()[:2], kernel, noise=0.1).eval()
    draws = model.likelihood(model(x)).sample(torch.Size([4000]))
    assert_close(frame.vectors(frame.components(draws)), draws, 1e-12)
    assert_close(draws.var(0), model.likelihood(model(x)).variance, 0.1)
    if not isinstance(space, gm.Hyperbolic):
        assert_close(model.sample_paths(1500, features=512)(x).var(0), model(x).variance, 0.2)


def test_predictions_are_continuous_at_the_poles_the_equator_and_the_date_line():
    x = random(SPHERE, 20)
    model = gm.MetricGP(x, wind(x), field_kernel(), noise=0.01).eval()
    for lat, lon in [
        ([90, 90 - 1e-7, 90 - 1e-7], [0, 10, 190]),
        ([1e-7, 0, -1e-7], [179.9999999, 180, -179.9999999]),
    ]:
        found = model(SPHERE.from_latlon(lat=lat, lon=lon))
        assert_close(found.mean, found.mean[0], 1e-7)
        assert_close(found.variance, found.variance[0], 1e-7)


def test_east_and_north():
    table = pd.DataFrame(
        {"lat": [0.0, 45, -30, 90], "lon": [0.0, 90, 200, 0], "u": [1.0, 2, 3, 4], "v": [5.0, 6, 7, 8]}
    )
    table.index = list("abcd")
    x = SPHERE.from_latlon(lat=table.lat, lon=table.lon)
    vectors = SPHERE.from_east_north(x, east=table.u[::-1], north=table.v)
    assert_close(vectors[[0, 1, 3]], torch.tensor([[0, 1, 5], [-2, -(18**0.5), 18**0.5], [-8, 4, 0]]), 1e-6)
    assert_close(torch.stack(SPHERE.to_east_north(x, vectors), -1), torch.tensor(table[["u", "v"]].values))

    lon = np.arange(0.0, 360, 90)
    poles, east, north = SPHERE.from_latlon(lat=90.0, lon=lon), [1.0, 0, -1, 0], [0.0, -1, 0, 1]
    assert_close(SPHERE.from_east_north(poles, east=east, north=north, lon=lon), torch.tensor([0.0, 1, 0]))
    with pytest.warns(UserWarning, match="pass lon="):
        SPHERE.from_east_north(poles, east=east, north=north)
    with pytest.raises(ValueError, match="one for each point"):
        SPHERE.from_east_north(x, east=[1.0, 2.0], north=0.0)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_gridded_field_is_one_function(family):
    x = SPHERE.from_latlon(lat=np.array([[-30.0], [10], [50]]), lon=np.array([[0.0, 100, 200, 300]]))
    vectors = SPHERE.from_east_north(x, east=np.ones((3, 4)), north=np.zeros((3, 4)))
    model = family(x, vectors, field_kernel(), noise=0.01).eval()
    assert_dense(model, x.flatten(0, 1), vectors.flatten(0, 1), joint=False)
    assert model(x).mean.shape == (3, 4, 3)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("noise", [None, 0.05])
def test_a_stock_multitask_kernel(family, noise):
    x, test, y = random(SPHERE, 9), random(SPHERE, 3), torch.randn(9, 2).double()
    kernel = MultitaskKernel(our_kernel(), 2).double()
    model = family(x[:8], y[:8], kernel, mean=[0.5, -1.0], noise=noise).observe(x[8], y[8])
    level, variances = torch.tensor([0.5, -1.0]), noise or model.likelihood.task_noises
    mean, covariance = dense_posterior(
        lambda *sides: kernel(*sides).to_dense(), x, y - level, variances, test
    )
    found = model.likelihood(model(test))
    assert_close(found.mean, mean + level, 1e-7)
    assert_close(found.variance, covariance.diagonal().view(3, 2) + variances, 1e-7)


def test_bad_fields_are_refused():
    x = random(SPHERE, 5)
    model = gm.MetricGP(x, wind(x), ScaleKernel(field_kernel()) + field_kernel(kind="curl-free"))
    for call, cause in [
        (lambda: gm.MetricGP(x, x, field_kernel()), r"Row 0 of y is not tangent.*from_east_north"),
        (lambda: model.observe(x[0], x[0]), "not tangent"),
        (lambda: model.observe(x, x[:, :2]), r"Pass shape \(5, 3\)"),
        (lambda: model.observe(2 * x, wind(x)), "unit vector"),
        (lambda: model(gm.Gradient(x)), "one output"),
        (lambda: gm.VectorFieldKernel(SPHERE, kind="solenoidal"), "kind must be"),
        (lambda: gm.VectorFieldKernel(SPHERE, nu=0), "above 0"),
        (lambda: gm.VectorFieldKernel(gm.Sphere(3), kind="divergence-free"), 'Use kind="full"'),
        (lambda: gm.VectorFieldKernel(gm.Hypercube(3)), "no tangent vectors"),
        (lambda: gm.MetricGP(x, wind(x), field_kernel() * our_kernel()), "not combined"),
        (lambda: gm.RecursiveGP(field_kernel(), x), "Use MetricGP"),
        (lambda: gm.MetricGP(x, wind(x), gpytorch.kernels.RBFKernelGrad()), "gm.Gradient"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            call()
    assert len(model.train_targets) == 5


@pytest.mark.parametrize("family", FAMILIES)
def test_a_fit_finds_both_parts_in_any_units(family):
    globe, truth = gm.Sphere(2, 6371.0), field_kernel()
    x = random(SPHERE, 150)
    with torch.no_grad():
        prior = gm.MetricGP(None, None, truth, noise=0.05).eval()
        y = prior.likelihood(prior(x)).sample()
    model = family(x, 1e3 * y, gm.VectorFieldKernel(globe, 1.5))
    assert gm.fit(model).converged
    assert_close(model.covar_module.lengthscale / 6371 / truth.lengthscale, torch.ones(2), 0.2)
    assert_close(model.likelihood.noise / 5e4, torch.ones(1), 0.3)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_fit_of_tasks_in_different_units(family):
    x, units = random(SPHERE, 100), torch.tensor([1e3, 1e-2]).double()
    exact = torch.stack((x[:, 0].exp(), x[:, 0].exp() + x[:, 1]), -1)
    kernel = MultitaskKernel(gm.ChordalKernel(SPHERE, gm.Matern(2.5)), 2)
    model = family(x[:80], ((exact + 0.05 * torch.randn(100, 2)) * units)[:80], kernel)
    gm.fit(model)
    assert (model(x[80:]).mean / units - exact[80:]).square().mean().sqrt() < 0.06
    assert_close(model.likelihood.task_noises.sqrt() / units, torch.tensor(0.05), 0.02)


@pytest.mark.parametrize("projection", [None, "mollweide"])
def test_the_wind_plot_shows_speed_and_direction(projection):
    figure = pytest.importorskip("matplotlib.figure").Figure()

    def westerly(x):
        return 10 * torch.linalg.cross(x.new_tensor([0, 0, 1]).expand_as(x), x)

    ax = gm.plot.wind(westerly, ax=figure.add_subplot(projection=projection), arrows=50)
    speeds, arrows = ax.collections
    latitudes = arrows.Y if projection else np.radians(arrows.Y)
    assert np.allclose(arrows.U, 10 * np.cos(latitudes)) and np.allclose(arrows.V, 0)
    assert speeds.get_array().max() == pytest.approx(10, rel=1e-3)
    x = random(SPHERE, 5)
    with pytest.raises(ValueError, match="sphere_map"):
        gm.plot.wind(gm.MetricGP(x, x[:, 0], our_kernel()).eval(), ax=ax)


def test_a_local_field_is_the_exact_one_of_the_nearest_points(device):
    x, test = random(SPHERE, 300), random(SPHERE, 3)
    model = gm.LocalGP(x[:290].to(device), wind(x[:290]).to(device), field_kernel(), noise=0.01, size=15)
    model(test.to(device))
    found = model.observe(x[290:].numpy(), wind(x[290:]).numpy())(test.to(device))
    left_out = model.leave_one_out().mean[:1].cpu()
    means = torch.cat((found.mean.cpu(), left_out))
    for place, point in enumerate(torch.cat((test, x[:1])).split(1)):
        near = x[torch.cdist(point, x)[0].argsort()[place // 3 :][:15]]
        mean, covariance = dense_posterior(
            lambda *sides: dense_gram(field_kernel(), *sides), near, wind(near), 0.01, point
        )
        assert_close(means[place], mean[0], 1e-7)
        if place < 3:
            assert_close(found.variance[place].cpu(), covariance.diagonal(), 1e-7)
    with pytest.raises(NotImplementedError, match="marginals"):
        found.sample()


@pytest.mark.parametrize("family", FAMILIES)
def test_marginals_are_tangent_and_have_each_points_covariance(family):
    x, test = random(SPHERE, 10), random(SPHERE, 1).requires_grad_()
    exact, model = (own(x, wind(x), field_kernel(), noise=0.01).eval() for own in (gm.MetricGP, family))
    joint, marginals = exact.likelihood(exact(test)), model.likelihood(model(test)).marginals()
    draws = marginals.sample((20_000,))
    assert_close((draws * test).sum(-1), torch.zeros(1))
    assert_close(draws[:, 0].T.cov(), joint.covariance_matrix, 0.03)
    assert_close(marginals.variance, joint.variance)
    assert_close(marginals.log_prob(wind(test))[0], joint.log_prob(wind(test)))
    assert_same_gradients(marginals.mean + marginals.variance, joint.mean + joint.variance, [test])
