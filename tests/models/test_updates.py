"""Updates stay exact in any order of calls and modes, and a user's ``forward`` runs at every call."""

import gpytorch
import pytest
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import ScaleKernel

import gpytorch_metric as gm

SPHERE, SHIFT = gm.Sphere(2), 0.0


class Plain(gm.ExactGP):
    def __init__(self, x, y, kernel):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean_module, self.covar_module = gpytorch.means.ConstantMean(), kernel

    def forward(self, x):
        """The prior."""
        mean = self.mean_module(x)
        return gpytorch.distributions.MultivariateNormal(mean, self.covar_module(x))


class WithGlobal(Plain):
    def forward(self, x):
        return MultivariateNormal(self.mean_module(x) + SHIFT, self.covar_module(x))


class WithAttribute(Plain):
    shift = 0.0

    def forward(self, x):
        return MultivariateNormal(self.mean_module(x) + self.shift, self.covar_module(x))


class WithNumbers(Plain):
    def forward(self, x):
        return MultivariateNormal(self.mean_module(x) + x[..., 0], self.covar_module(x))


class Inherited(WithGlobal):
    def forward(self, x):
        return super().forward(x)


def data(n, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    x = SPHERE.random(n, generator=generator, dtype=torch.float64).to(device)
    return x, (3 * x[:, 0]).sin() + 2


def build(kind, x, y, noise=0.01):
    model = kind(x, y, ScaleKernel(gm.ChordalKernel(SPHERE, gm.Matern(1.5)))).to(x)
    model.likelihood.noise, model.mean_module.constant = x.new_tensor(noise), x.new_tensor(1.5)
    with torch.no_grad():
        model.eval()(x[:1])
    return model


def assert_exact(model, test):
    found = model(test)
    (x,), y, count = model.train_inputs, model.train_targets, len(model.train_targets)
    with torch.no_grad():
        prior = model.forward(torch.cat((x, test)))
        gram, mean = prior.covariance_matrix, prior.mean
        noisy = gram[:count, :count] + model.likelihood.noise * torch.eye(count).to(x)
        weights = torch.linalg.solve(noisy, gram[:count, count:]).mT
    close = {"atol": 1e-9, "rtol": 0}
    torch.testing.assert_close(found.mean, mean[count:] + weights @ (y - mean[:count]), **close)
    covariance = gram[count:, count:] - weights @ gram[:count, count:]
    torch.testing.assert_close(found.variance, covariance.diagonal(), **close)
    torch.testing.assert_close(found.covariance_matrix, covariance, **close)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_forward_runs_at_every_call(mode):
    x, y = data(45)
    model, calls = build(Plain, x[:40], y[:40]), []
    model.mean_module.forward = lambda x, plain=model.mean_module.forward: calls.append(1) or plain(x)
    with mode():
        for row in range(40, 45):
            model.observe(x[row], y[row])(x[:1])
    assert len(calls) == 10


@pytest.mark.parametrize("kind", [gm.MetricGP, Plain, WithNumbers])
@pytest.mark.parametrize("seed", range(3))
def test_any_order_of_calls_is_exact(kind, seed, device):
    x, y = data(900, device)
    model, used = build(kind, x[:30], y[:30]), 30
    generator = torch.Generator().manual_seed(seed)
    modes = torch.no_grad, torch.no_grad, torch.enable_grad, torch.inference_mode
    for action, size, mode in torch.randint(12, (40, 3), generator=generator).tolist():
        size = (1, 1, 1, 2, 7, 20)[size // 2]
        new = x[used : used + size], y[used : used + size]
        used += size
        with modes[mode // 3]():
            if action < 5:
                model.observe(*new)
            elif action < 9:
                assert_exact(model, x[-size:])
            elif action == 9:
                model.forget([-1, 3])
            elif action == 10 and mode < 9:
                model = model.get_fantasy_model(*new)
        if action == 11:
            model.covar_module.base_kernel.raw_lengthscale.data += 0.1
    assert_exact(model, x[-3:])


@pytest.mark.parametrize("kind", [gm.MetricGP, Plain])
def test_gradients_after_observations(kind):
    x, y = data(45)
    grown, fresh = build(kind, x[:40], y[:40]).observe(x[40:43], y[40:43]), build(kind, x[:43], y[:43])

    def gradients(model):
        test = x[-2:].clone().requires_grad_()
        found = model(test)
        return torch.autograd.grad((found.mean + found.variance).sum(), (test, *model.parameters()))

    torch.testing.assert_close(gradients(grown), gradients(fresh))


def replace_parameter(model):
    model.mean_module.raw_constant = torch.nn.Parameter(model.mean_module.raw_constant.detach().clone())
    assert_exact(model, model.train_inputs[0][:2])
    model.mean_module.raw_constant.data += 1


CHANGES = {
    "parameter": replace_parameter,
    "kernel": lambda model: setattr(model, "covar_module", gm.GeodesicKernel(SPHERE, gm.Exponential())),
    "constraint": lambda model: model.covar_module.register_constraint(
        "raw_outputscale", gpytorch.constraints.GreaterThan(1.0)
    ),
    "targets": lambda model: model.train_targets.mul_(2),
    "class": lambda model: setattr(model, "__class__", WithNumbers),
    "forward": lambda model: setattr(model, "forward", WithNumbers.forward.__get__(model)),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_changes_reach_a_grown_factor(change):
    x, y = data(45)
    model = build(Plain, x[:40], y[:40]).observe(x[40], y[40])
    CHANGES[change](model)
    assert_exact(model, x[-3:])


@torch.no_grad()
def test_a_forward_with_other_names_is_called_every_time(monkeypatch):
    x, y = data(45)
    models = [
        build(kind, x[:40], y[:40]).observe(x[40], y[40]) for kind in (WithGlobal, Inherited, WithAttribute)
    ]
    monkeypatch.setitem(globals(), "SHIFT", 3.0)
    models[-1].shift = 3.0
    for model in models:
        assert_exact(model, x[-3:])


@torch.no_grad()
def test_a_forward_that_happens_to_keep_the_first_points_is_called_for_others():
    class Squared(Plain):
        def forward(self, x):
            return MultivariateNormal(self.mean_module(x), self.covar_module(x * x))

    x = torch.tensor([[0.0, 1], [1, 1], [1, 0], [0.5, 0.3]], dtype=torch.float64)
    kernel = gm.ChordalKernel(gm.Euclidean(2), gm.Matern(1.5), active_dims=[0, 1])
    model = Squared(x[:2], x[:2, 0], kernel).double().eval().observe(x[2], x[2, 0])
    gram = kernel(x * x).to_dense()
    weights = torch.linalg.solve(gram[:3, :3] + model.likelihood.noise * torch.eye(3), x[:3, 0])
    torch.testing.assert_close(model(x[3:]).mean, gram[3:, :3] @ weights)


@torch.no_grad()
def test_a_batch_of_one_in_the_mean_stays_in_the_result():
    x, y = data(45)
    model = build(Plain, x[:40], y[:40])
    model.mean_module = gpytorch.means.ConstantMean(batch_shape=(1,)).double()
    assert [model(x[-3:]).mean.shape for _ in range(2)] == [(1, 3)] * 2


@torch.no_grad()
def test_float32_hyperparameters_with_float64_data():
    x, y = data(45)
    grown, fresh = (Plain(x[:n], y[:n], gm.ChordalKernel(SPHERE, gm.Matern(1.5))).eval() for n in (40, 41))
    grown(x[:1])
    torch.testing.assert_close(
        grown.observe(x[40], y[40])(x[-3:]).mean, fresh(x[-3:]).mean, atol=1e-12, rtol=0
    )


def indefinite():
    kernel = gm.GeodesicKernel(gm.Circle(), gm.Gaussian(), allow_indefinite=True)
    kernel.lengthscale = 2.0
    angles = torch.arange(8, dtype=torch.float64).unsqueeze(-1) * torch.pi / 4
    return kernel, 0.01, angles[:2], angles[2:]


def without_noise():
    x = data(10)[0]
    return gm.ChordalKernel(SPHERE, gm.Matern(1.5)), 1e-15, x, x[:1]


@pytest.mark.parametrize("case", [indefinite, without_noise])
@torch.no_grad()
def test_an_observation_that_breaks_the_factor_is_refused_at_once(case):
    kernel, noise, old, new = case()
    model = gm.MetricGP(old, old[:, 0], kernel, noise=noise).eval()
    model(old)
    with pytest.raises(gm.FactorizationError):
        model.observe(new, new[:, 0])
    assert len(model.train_targets) == len(old)
    assert_exact(model, old[:2])
