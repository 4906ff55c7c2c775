import math

import pytest
import torch
from gpytorch.kernels import ScaleKernel

import gpytorch_metric as gm

from ..devices import strict_devices
from ..memory import PeakMemory
from ..oracle import SPHERE, assert_close, assert_refit, covariance_of, metric_gp, our_kernel, sphere_data


@pytest.mark.parametrize("block", [1, 7, 90])
def test_equals_the_dense_formula_in_any_blocks(block, device):
    (x, y), (basis, _), (test, _) = (sphere_data(n, device=device) for n in (90, 25, 6))
    model = gm.RecursiveGP(our_kernel(), basis, mean=0.3, noise=lambda x: 0.01 + x[..., 0] ** 2)
    for points, targets in zip(x.split(block), y.split(block), strict=True):
        model.observe(points, targets)
    k = covariance_of(model)

    def through_basis(a, b):
        return k(a, basis) @ torch.linalg.solve(k(basis, basis), k(basis, b))

    noisy = through_basis(x, x).diagonal_scatter(k(x, x).diagonal() + 0.01 + x[:, 0] ** 2)
    solved = torch.linalg.solve(noisy, through_basis(x, test.requires_grad_()))
    found, mean, covariance = (
        model(test),
        0.3 + solved.T @ (y - 0.3),
        k(test, test) - through_basis(test, x) @ solved,
    )
    assert_close(found.mean, mean)
    assert_close(found.covariance_matrix, covariance)
    assert_close(
        *(
            torch.autograd.grad(value.sum(), test)[0]
            for value in (found.mean + found.variance, mean + covariance.diagonal())
        )
    )
    density = torch.distributions.MultivariateNormal(torch.full_like(y, 0.3), noisy).log_prob(y)
    assert model.count == 90 and model.log_likelihood == pytest.approx(density.item())


@pytest.mark.parametrize("noise", [1e-2, 1e-7])
@pytest.mark.parametrize("block", [1, 300])
def test_a_dense_basis_with_repeats_gives_the_exact_gp(noise, block):
    x, test = torch.rand(300, 1).double() * 7, torch.rand(9, 1).double() * 7
    y, kernel = x[:, 0].sin() + noise**0.5 * torch.randn(300), gm.ChordalKernel(gm.Circle(), gm.Gaussian())
    model = gm.RecursiveGP(kernel, torch.linspace(0, 4 * math.pi, 201).double(), noise=noise)
    for points, targets in zip(x.split(block), y.split(block), strict=True):
        model.observe(points, targets)
    exact = gm.MetricGP(x, y, kernel, noise=noise).eval()(test)
    assert_close(model(test).mean, exact.mean, 1e-6)
    torch.testing.assert_close(model(test).variance, exact.variance, rtol=1e-3, atol=0)


def test_forgetting_is_an_exponential_kernel_in_time():
    basis, y = sphere_data(12)
    model = gm.RecursiveGP(our_kernel(), basis, noise=0.05, forgetting=0.3)
    steps = torch.rand(12, dtype=torch.float64)
    for point, target, dt in zip(basis, y, steps, strict=True):
        model.observe(point, target, dt=dt.item())
    model.advance(0.7)
    times, k = torch.cat([steps.cumsum(0), (steps.sum() + 0.7).expand(12)]), covariance_of(model)
    joint = k(basis, basis).tile(2, 2) * torch.exp(-0.3 * (times[:, None] - times).abs())
    solved = torch.linalg.solve(joint[:12, :12] + 0.05 * torch.eye(12).double(), joint[:12, 12:])
    assert_close(model(basis).mean, solved.T @ y)
    assert_close(model(basis).covariance_matrix, joint[12:, 12:] - joint[12:, :12] @ solved)


def test_it_is_fitted_before_it_streams(dtype):
    (x, y), (test, _) = sphere_data(80, dtype=dtype), sphere_data(5, dtype=dtype)
    model, exact = gm.RecursiveGP(our_kernel(), x), metric_gp(x, y * 1e4)
    assert gm.fit(model, x, y * 1e4).converged and gm.fit(exact).converged
    assert_close(model(test).mean / 1e4, exact(test).mean / 1e4, 1e-3)
    assert model(test).mean.dtype == dtype
    with pytest.raises(ValueError, match="reset"):
        gm.fit(model, x, y)
    assert not model(test).mean.requires_grad
    with pytest.raises(RuntimeError, match="another covar_module"):
        model.covar_module = our_kernel(nu=0.5)
    model.likelihood.noise = 0.5
    with pytest.raises(RuntimeError, match="hyperparameter has changed"):
        model(test)
    assert_refit(model.reset().observe(x, y), test, 1e-4, x=x, y=y)


def test_casts_and_fantasies_keep_the_stream(device):
    basis, y = sphere_data(20)
    model = gm.RecursiveGP(our_kernel(), basis, noise=0.01).observe(basis[:10], y[:10])
    fantasy = model.get_fantasy_model(basis[10:], y[10:])
    assert model.float()(basis.float()).mean.dtype == torch.float32
    basis, y = basis.to(device), y.to(device)
    assert_refit(model.to(device, torch.float64), basis, 1e-6, x=basis[:10], y=y[:10])
    assert_refit(fantasy.to(device), basis, x=basis, y=y)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, x, y: model.observe(x * 2, y), "Row 0 .* unit vector"),
        (lambda model, x, y: model.observe(x, y / 0), "Row 0 of y"),
        (lambda model, x, y: model.observe(x, y, noise=0.0), "is zero"),
        (lambda model, x, y: model.observe(x, y, dt=-1), "dt must be"),
    ],
)
def test_bad_input_changes_nothing(call, message):
    basis, y = sphere_data(10)
    model = gm.RecursiveGP(our_kernel(), basis, noise=0.01, forgetting=1).observe(basis, y)
    with pytest.raises(ValueError, match=message):
        call(model, basis, y)
    assert_refit(model, basis, x=basis, y=y)


def test_memory_is_constant_and_on_the_datas_device():
    x, y = sphere_data(200_000)
    model = gm.RecursiveGP(ScaleKernel(gm.ChordalKernel(SPHERE, gm.Gaussian())), x[:60], forgetting=0.1)
    with PeakMemory() as memory, strict_devices():
        assert model.observe(x, y).observe(x[0], y[0], dt=1)(x[:3]).variance.isfinite().all()
    assert memory.alive < 10 * 60**2 * 8


def fine_field(count):
    x = SPHERE.random(count, dtype=torch.float64)
    return x, torch.sin(6 * x[:, 0]) * torch.cos(6 * x[:, 1])


def smooth_kernel():
    return ScaleKernel(gm.ChordalKernel(SPHERE, gm.Matern(2.5)))


def test_a_chosen_basis_grows_with_the_stream_and_nears_the_exact_gp(device):
    (x, signal), (test, truth) = ((own.to(device) for own in fine_field(count)) for count in (1500, 200))
    y, model = signal + 0.1 * torch.randn(1500).to(device), gm.RecursiveGP(smooth_kernel())
    assert "basis" not in gm.fit(model, x[:200], y[:200]).message
    first = len(model.basis)
    for rows in torch.arange(200, 1500).split(400):
        model.observe(x[rows], y[rows])
    assert first < len(model.basis) < len(x) / 1.5
    exact = gm.MetricGP(x, y, model.covar_module, model.mean_module, model.likelihood.noise.item()).eval()
    found = model(test)
    assert (found.mean - truth).norm() < 1.25 * (exact(test).mean - truth).norm()
    assert (found.stddev >= 0.9 * exact(test).stddev).all()
    assert_close(
        gm.RecursiveGP(smooth_kernel()).to(device).load_checkpoint(model.checkpoint())(test).mean, found.mean
    )
    assert len(model.reset().basis) == 0 and len(model.advance(1.0).observe(x[0], y[0]).basis) == 1


def test_a_chosen_basis_that_holds_every_point_is_exact():
    (x, y), kernel = fine_field(20), smooth_kernel()
    kernel.base_kernel.lengthscale = 0.3
    model = gm.RecursiveGP(kernel, noise=0.001).observe(x[:8], y[:8]).observe(x[8:], y[8:])
    with pytest.raises(ValueError, match="Row 1"):
        model.observe(torch.stack((-x[0], 2 * x[0])), y[:2])
    assert model.basis.shape == (20, 3)
    assert_close(model(-x).mean, gm.MetricGP(x, y, kernel, noise=0.001).eval()(-x).mean, 1e-6)


def test_a_coarse_basis_is_named():
    x, y = fine_field(250)
    with pytest.warns(UserWarning, match="basis of 20 points is too coarse") as caught:
        result = gm.fit(gm.RecursiveGP(smooth_kernel(), x[:20]), x, y + 0.1 * torch.randn(250))
    assert "too coarse" in result.message and caught[0].filename == __file__
