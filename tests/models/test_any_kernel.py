"""GPyTorch's own kernels, and a user's own `forward`, against a stock model with Cholesky forced."""

import copy

import gpytorch
import pytest
import torch
from gpytorch import kernels
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import ScaleKernel

import gpytorch_metric as gm

from ..oracle import (
    SPHERE,
    StockGP,
    SubclassGP,
    assert_close,
    assert_refit,
    assert_same_gradients,
    dense_log_likelihood,
    dense_posterior,
    log_likelihood,
    our_kernel,
    sphere_data,
)


class IgnoresDiag(kernels.Kernel):
    def forward(self, x1, x2, **options):
        return (x1 @ x2.mT + 1) ** 2


class Doubled(gm.ChordalKernel):
    def forward(self, x1, x2, **options):
        return 2 * super().forward(x1, x2, **options)


KERNELS = {
    "rbf ard": lambda: ScaleKernel(kernels.RBFKernel(ard_num_dims=3)),
    "rq + linear": lambda: kernels.RQKernel() + kernels.LinearKernel(),
    "stock + ours": lambda: ScaleKernel(kernels.MaternKernel()) + our_kernel(),
    "columns": lambda: ScaleKernel(gm.ChordalKernel(gm.Euclidean(2), gm.Gaussian(), active_dims=[2, 0])),
    "product": lambda: ScaleKernel(our_kernel() * kernels.PeriodicKernel(active_dims=[1])),
    "geodesic * circle": lambda: (
        gm.GeodesicKernel(SPHERE, gm.Exponential())
        * gm.ChordalKernel(gm.Circle(1.5), gm.Matern(2.5), active_dims=[0])
    ),
    "ignores diag": IgnoresDiag,
    "overrides forward": lambda: Doubled(SPHERE, gm.Gaussian()),
}


@pytest.mark.parametrize("name", KERNELS)
def test_pointwise_kernels(name, device, factored_rows):
    (x, y), (test, _) = sphere_data(420, device=device), sphere_data(20, device=device)
    model = SubclassGP(x[:-3], y[:-3], KERNELS[name]()).eval()
    model(test)
    factored_rows.clear()
    found = model.observe(x[-3:], y[-3:])(test.requires_grad_())
    assert factored_rows == [3]

    def covariance(a, b):
        return model.covar_module(a, b).to_dense()

    mean, matrix = dense_posterior(model, test, covariance=covariance)
    assert_refit(model, test, 1e-8, covariance=covariance)
    parameters = list(model.parameters())
    assert_same_gradients(found.mean + found.variance, mean + matrix.diagonal(), [test, *parameters], 1e-6)
    assert_same_gradients(log_likelihood(model), dense_log_likelihood(model, covariance), parameters)


class Network:
    """Learned features, normalised over whatever set they are called on while training."""

    def __init__(self, x, y):
        super().__init__(x, y, ScaleKernel(kernels.RBFKernel()), mean=gpytorch.means.LinearMean(2))
        self.features = torch.nn.Sequential(
            torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2), torch.nn.Tanh()
        ).to(y)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(self.features(x.flatten(0, -2)).unflatten(0, x.shape[:-1]))


class SumInForward:
    def __init__(self, x, y):
        super().__init__(x, y, kernels.RBFKernel())
        self.other = ScaleKernel(kernels.MaternKernel()).to(y)

    def forward(self, x):
        return MultivariateNormal(self.mean_module(x), self.covar_module(x) + self.other(x[..., :2] ** 2))


class ProductInForward(SumInForward):
    def forward(self, x):
        return MultivariateNormal(self.mean_module(x), self.covar_module(x).mul(self.other(x[..., :2])))


def twins(style, x, y):
    ours, stock = (type("Model", (style, base), {})(x, y) for base in (SubclassGP, StockGP))
    stock.load_state_dict(ours.state_dict())
    return ours, stock


def assert_twins_agree(models, value):
    with gpytorch.settings.max_cholesky_size(10**6), gpytorch.settings.detach_test_caches(False):
        found, expected = map(value, models)
        assert_close(found, expected, 1e-8)
        gradients = (
            torch.autograd.grad(total.sum(), list(model.parameters()), materialize_grads=True)
            for total, model in zip((found, expected), models, strict=True)
        )
        for ours, reference in zip(*gradients, strict=True):
            assert_close(ours, reference, 1e-7)


@pytest.mark.parametrize("style", [Network, SumInForward, ProductInForward])
@pytest.mark.parametrize("batch", [(), (3,)])
def test_own_forward(style, batch, device):
    (x, y), (test, _) = sphere_data(404, device=device), sphere_data(*batch, 5, device=device)
    ours, stock = models = twins(style, x[:400], y[:400])

    def prediction(model):
        found = model.eval()(test)
        return found.mean + found.variance

    assert_twins_agree(models, log_likelihood)
    assert_twins_agree(models, prediction)
    ours.observe(x[400:], y[400:])
    stock.set_train_data(x, y, strict=False)
    assert_twins_agree(models, prediction)


def test_forward_is_called_once_and_features_keep_the_factor(dtype, factored_rows):
    x, y = sphere_data(420, dtype=dtype)
    model = twins(Network, x[:400], y[:400])[0]
    log_likelihood(model).backward()
    assert model.calls == 1
    model.eval()(x[:3])
    factored_rows.clear()
    for row in range(400, 420):
        model.observe(x[row], y[row])(x[: row % 7 + 1])
    assert factored_rows == [1] * 20


def test_kernels_evaluated_in_forward_still_run_in_float64():
    (x, y), (test, _) = sphere_data(300, dtype=torch.float32), sphere_data(5, dtype=torch.float32)
    single = twins(ProductInForward, x, y)[0].eval()
    single.likelihood.noise = 1.01e-4
    double = copy.deepcopy(single).double()
    torch.testing.assert_close(
        single(test).variance.double(), double(test.double()).variance, rtol=1e-5, atol=0
    )


class Hadamard(gm.ExactGP):
    def __init__(self, inputs, y):
        super().__init__(inputs, y, gpytorch.likelihoods.GaussianLikelihood())
        self.position, self.task = our_kernel(), kernels.IndexKernel(2, rank=1)

    def forward(self, x, task):
        return MultivariateNormal(x.new_zeros(x.shape[:-1]), self.position(x).mul(self.task(task)))


def test_several_inputs():
    (x, y), task = sphere_data(30), torch.randint(2, (30, 1))
    model = Hadamard((x[:20], task[:20]), y[:20]).double().eval().observe([x[20:25], task[20:25]], y[20:25])
    joint = model.forward(x, task).covariance_matrix
    solved = torch.linalg.solve(joint[:25, :25] + model.likelihood.noise * torch.eye(25), joint[:25, 25:])
    assert_close(model(x[25:], task[25:]).mean, solved.T @ y[:25])


def test_a_parameter_that_a_kernel_only_closes_over_gets_its_gradient():
    weight = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)

    class Closure(kernels.Kernel):
        def forward(self, x1, x2, **options):
            return torch.exp(weight * x1 @ x2.mT)

    model, test = SubclassGP(*sphere_data(400), Closure()).eval(), sphere_data(3)[0]
    covariance = model.covar_module.forward
    assert_same_gradients(model(test).mean, dense_posterior(model, test, covariance=covariance)[0], [weight])
    weight.data += 0.1
    assert_refit(model, test, covariance=covariance)
    assert_same_gradients(log_likelihood(model), dense_log_likelihood(model, covariance), [weight])


def test_inducing_points_take_gpytorchs_path():
    (x, y), (test, _) = sphere_data(60), sphere_data(5)

    def sparse(kind, count):
        likelihood = gpytorch.likelihoods.GaussianLikelihood()
        kernel = kernels.InducingPointKernel(our_kernel(), x[:10].clone(), likelihood)
        return kind(x[:count], y[:count], kernel, likelihood)

    assert_close(log_likelihood(sparse(SubclassGP, 60)), log_likelihood(sparse(StockGP, 60)))
    grown = sparse(SubclassGP, 50).eval().get_fantasy_model(x[50:], y[50:])
    assert_close(grown(test).mean, sparse(StockGP, 60).eval()(test).mean)
