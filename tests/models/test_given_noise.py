"""``observe(noise=)`` stands in for the model's own noise, in every family."""

import pickle

import gpytorch
import pytest
import torch
from scipy.optimize import minimize_scalar

import gpytorch_metric as gm

from ..oracle import assert_close, covariance_of, our_kernel, sphere_data

FAMILIES = [gm.MetricGP, gm.LocalGP, gm.VecchiaGP]
NOISES = {"learned": None, "fixed": 0.3, "function": lambda x: 0.2 + x[..., 0].square()}


def usual(model, x):
    return model.likelihood.variances(x.shape[:-1], x).detach().expand(len(x)).clone()


def assert_dense(model, x, y, noise, test):
    k, found = covariance_of(model), model(test)
    weights = torch.linalg.solve(k(x, x) + torch.diag(noise), k(x, test))
    assert_close(found.mean, y @ weights)
    assert_close(found.variance, k(test, test).diagonal() - (weights * k(x, test)).sum(0))


@pytest.mark.parametrize("kind", NOISES)
@pytest.mark.parametrize("family", FAMILIES)
def test_it_lasts_through_updates_and_saving(family, kind, device):
    (x, y), (test, _) = sphere_data(14, device=device), sphere_data(3, device=device)

    def build(*data):
        return family(*data, our_kernel().to(device), 0.0, NOISES[kind], window=12).eval()

    model = build(x[:8], y[:8])
    noise = usual(model, x)
    noise[8:11] = noise.new_tensor([0.0, 5.0, 1e-3])
    with torch.no_grad():
        model(test)
        assert_dense(model.observe(x[8], y[8], noise=0.0), x[:9], y[:9], noise[:9], test)
        model.observe(x[9:11], y[9:11], noise=noise[9:11]).observe(x[11], y[11]).observe(x[12:], y[12:])
        assert_dense(model, x[2:], y[2:], noise[2:], test)
    for twin in (build(None, None).load_checkpoint(model.checkpoint()), model.float().double()):
        assert_close(
            twin.leave_one_out().predictive_variance - twin.leave_one_out().variance, noise[2:], 1e-5
        )
    if kind != "function":
        assert_close(pickle.loads(pickle.dumps(model))(test).mean, model(test).mean)
    with pytest.raises(ValueError, match="negative"):
        model.observe(x[0], y[0], noise=-1.0)
    assert "given_noise" not in model.forget([6, 7, 8]).checkpoint()


@pytest.mark.parametrize(("family", "count"), [(gm.MetricGP, 60), (gm.MetricGP, 300), (gm.VecchiaGP, 100)])
def test_a_fit_learns_the_noise_of_the_others(family, count):
    x, _ = sphere_data(count)
    given = torch.tensor([0.0] + [9.0] * (count // 2 - 1), dtype=x.dtype)
    rest = count - len(given)
    y = x[:, 0] + torch.cat((0.2 * torch.randn(rest), given.sqrt() * torch.randn(len(given))))
    model = family(x[:rest], y[:rest], our_kernel(), 0.0).observe(x[rest:], y[rest:], noise=given)
    result = gm.fit(model)
    gram = covariance_of(model)(x, x).detach()

    def loss(noise):
        noisy = gram + torch.diag(torch.cat((torch.full((rest,), noise).double(), given)))
        return -torch.distributions.MultivariateNormal(0 * y, noisy).log_prob(y).item()

    best = minimize_scalar(loss, bounds=(1e-3, 1.0))
    assert result.converged and result.estimates["noise"].value == pytest.approx(best.x, rel=0.02)
    assert result.log_likelihood == pytest.approx(-best.fun, abs=0.01)
    if family is gm.MetricGP:
        mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model.train())
        assert count * mll(model(x), y).item() == pytest.approx(-best.fun, abs=0.01)


def test_a_noise_that_no_observation_has_is_left_alone():
    x, y = sphere_data(20)
    model = gm.MetricGP(None, None, our_kernel()).observe(x, y, noise=0.0)
    model.likelihood.noise = 0.3
    assert gm.fit(model).converged and model.likelihood.noise.item() == pytest.approx(0.3)


def test_fantasies_and_new_data():
    (x, y), (test, _) = sphere_data(10), sphere_data(3)
    model = gm.MetricGP(x[:8], y[:8], our_kernel(), 0.0, 0.3).eval()
    noise = torch.tensor([0.3] * 8 + [2.0], dtype=x.dtype)
    assert_dense(model.get_fantasy_model(x[8:9], y[8:9], noise=2.0), x[:9], y[:9], noise, test)
    both = model.get_fantasy_model(x[8:, None], y[8:, None], noise=torch.tensor([[0.1], [2.0]]).double())
    assert_dense(model, x[:8], y[:8], noise[:8], test)
    assert_close(both(test).mean[1], model.observe(x[9], y[9], noise=2.0)(test).mean)
    model.set_train_data(x[1:], y[1:])
    assert_dense(model, x[1:], y[1:], noise[:1].expand(9), test)
    model.set_train_data(noise=noise.flip(0))
    assert_dense(model, x[1:], y[1:], noise.flip(0), test)


def test_it_goes_with_gradients():
    (x, y), (test, _) = sphere_data(10), sphere_data(3)
    slope = gm.Gradient(x[:1]), x[:1].cross(x[1:2], -1)
    model = gm.MetricGP(x[:8], y[:8], our_kernel(), 0.0, 0.3).observe(*slope).observe(x[8:], y[8:], noise=2.0)
    each = gm.MetricGP(x, y, our_kernel(), 0.0, [0.3] * 8 + [2.0] * 2).observe(*slope, noise=0.3)
    assert_close(model(test).mean, each(test).mean)
    assert_close(model.observe(*slope)(test).mean, each.observe(*slope, noise=0.3)(test).mean)


def test_inducing_points_refuse_it():
    x, y = sphere_data(10)
    kernel = gpytorch.kernels.InducingPointKernel(
        our_kernel(), x[:4], gpytorch.likelihoods.GaussianLikelihood()
    )
    with pytest.raises(ValueError, match="would be ignored"):
        gm.MetricGP(x[:8], y[:8], kernel).observe(x[8:], y[8:], noise=0.1)


def test_one_point_comes_with_a_variance_for_each_output(device):
    x, y = sphere_data(8, device=device)
    kernel = gm.ChordalKernel(gm.Sphere(2), gm.Matern(1.5), batch_shape=[2]).to(device)
    targets, noise = torch.stack((y, -y)), y.new_tensor([[0.1] * 7 + [2.0], [0.1] * 7 + [0.5]])
    model = gm.MetricGP(x[:7], targets[:, :7], kernel, 0.0, 0.1).observe(x[7], targets[:, 7], [2.0, 0.5])
    gram = kernel(x).to_dense()
    weights = torch.linalg.solve(gram + noise.diag_embed(), targets.unsqueeze(-1))
    assert_close(model(x).mean, (gram @ weights).squeeze(-1))


def test_a_fit_says_why_it_cannot_learn_the_noise():
    model = gm.MetricGP(None, None, our_kernel()).observe(*sphere_data(20), noise=0.1)
    assert "came with its noise, so the data does not determine noise" in gm.fit(model).message


@pytest.mark.parametrize(("noise", "status"), [(0.0, "fails"), (0.5, "cannot be checked")])
def test_the_theorems_assumptions_see_it(noise, status):
    x, y = sphere_data(8)
    model = gm.MetricGP(x[:7], y[:7], our_kernel(), noise=0.1).observe(x[7], y[7], noise=noise)
    report = str(gm.diagnostics.check_assumptions(model))
    assert f"positive noise: {status}" in report and "continuous noise: cannot be checked" in report


def test_it_is_refused_where_gpytorch_predicts():
    class Hooked(gm.MetricGP):
        def _get_train_prior_distribution(self, *arguments, **options):
            return super()._get_train_prior_distribution(*arguments, **options)

    x, y = sphere_data(8)
    with pytest.raises(ValueError, match="would be ignored"):
        Hooked(x[:7], y[:7], our_kernel()).observe(x[7], y[7], noise=2.0)
