"""Extrinsic, anisotropic, invariant and space-time kernels."""

import copy
import math
import pickle

import pytest
import torch
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch import nn

import gpytorch_metric as gm

from ..devices import strict_devices

SPHERE, PLANE = gm.Sphere(2), gm.Euclidean(2)
MIRROR = torch.tensor([[1.0, 0.0], [0.0, -1.0]])
THIRD_TURN = torch.tensor([[-0.5, -(0.75**0.5)], [0.75**0.5, -0.5]], dtype=torch.float64)


def veronese(x):
    return (x.unsqueeze(-1) * x.unsqueeze(-2)).flatten(-2)


def network():
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.5), nn.Linear(8, 2))


def plane_kernel(**options):
    return gm.MetricKernel(PLANE, gm.Matern(2.5), **options)


def assert_likelihood_is_dense(model, gram):
    """The model's likelihood, and its gradients, against a dense Gram matrix that carries a graph."""
    (x,), y = model.train_inputs, model.train_targets
    found = ExactMarginalLogLikelihood(model.likelihood, model)(model(x), y)
    noisy = gram + 0.1 * torch.eye(len(x), dtype=x.dtype, device=x.device)
    expected = torch.distributions.MultivariateNormal(torch.zeros_like(y), noisy).log_prob(y) / len(y)
    parameters = list(model.covar_module.parameters())
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        torch.autograd.grad(found, parameters), torch.autograd.grad(expected, parameters)
    )


def test_an_extrinsic_kernel_is_the_stock_one_of_the_embedding(dtype, device):
    x, y = (SPHERE.random(n, dtype=dtype, device=device) for n in (12, 7))
    ours = gm.ExtrinsicKernel(veronese, gm.Matern(2.5), domain=SPHERE, ard_num_dims=9).to(x)
    stock = MaternKernel(2.5, ard_num_dims=9).to(x)
    ours.lengthscale = stock.lengthscale = torch.linspace(0.5, 2, 9).to(x)
    ours = pickle.loads(pickle.dumps(ours))
    expected = stock(veronese(x), veronese(y)).to_dense()
    with strict_devices():
        torch.testing.assert_close(ours(x, -y).to_dense(), expected)
    torch.testing.assert_close(ours(x[:7], y, diag=True), expected.diagonal())
    torch.testing.assert_close(ours(x.view(2, 6, 3), y.expand(2, 7, 3)).to_dense(), expected.view(2, 6, 7))


def test_a_network_gets_exact_gradients_and_no_stale_posterior(device):
    x = SPHERE.random(450, dtype=torch.float64, device=device)
    kernel = gm.ExtrinsicKernel(network(), gm.Gaussian())
    model = gm.MetricGP(x, x[:, 0].abs(), kernel, mean=0.0, noise=0.1)
    net = kernel.space.function

    def gram(a, b):
        gaps = net.eval()(a).unsqueeze(1) - net(b)
        return torch.exp(-gaps.square().sum(-1) / kernel.lengthscale**2 / 2)

    dense = gram(x, x)
    assert_likelihood_is_dense(model.train(), dense)
    model.eval()(x[:5]).mean.sum()
    with torch.no_grad():
        net[0].weight.mul_(2)
    weights = torch.linalg.solve(gram(x, x) + 0.1 * torch.eye(450).to(x), model.train_targets)
    torch.testing.assert_close(model(-x[:5]).mean, gram(-x[:5], x) @ weights)


@pytest.mark.filterwarnings("ignore:The fit")
def test_a_learned_embedding_finds_a_step():
    x = torch.linspace(-1, 1, 60).unsqueeze(-1)
    y = (x[:, 0] > 0) + 0.02 * torch.randn(60)
    net = nn.Sequential(nn.Linear(1, 3), nn.Tanh())
    likelihoods = [
        gm.fit(gm.MetricGP(x, y, ScaleKernel(kernel)), max_iterations=60).log_likelihood
        for kernel in (gm.ExtrinsicKernel(net, gm.Gaussian(), ard_num_dims=3), RBFKernel())
    ]
    assert likelihoods[0] > likelihoods[1] + 30


def test_bad_extrinsic_kernels():
    with pytest.raises(gm.InvalidKernelError, match="dim="):
        gm.ExtrinsicKernel(veronese, gm.Wendland(), dim=9)
    with pytest.raises(ValueError, match=r"shape \(4, 3\), but gave \(4, 9\)"):
        gm.ExtrinsicKernel(veronese, gm.Wendland(), dim=3)(SPHERE.random(4)).to_dense()
    with pytest.raises(ValueError, match=r"Row 0 .* unit vector"):
        gm.ExtrinsicKernel(veronese, gm.Gaussian(), domain=SPHERE)(torch.ones(2, 3)).to_dense()


def test_ard_on_the_embedding_finds_the_axis_that_matters():
    torus = gm.Torus(2)
    x = torus.random(120, dtype=torch.float64)
    kernel = gm.ChordalKernel(torus, gm.Matern(2.5), ard_num_dims=4)
    gm.fit(gm.MetricGP(x, (2 * x[:, 0].cos()).sin() + 0.05 * torch.randn(120), ScaleKernel(kernel)))
    lengthscales = kernel.lengthscale.detach().flatten()
    assert lengthscales[0] * 10 < lengthscales[1:].min()
    stock = MaternKernel(2.5).double()
    stock.lengthscale = 1.0
    torch.testing.assert_close(kernel(x).to_dense(), stock(torus.embed(x) / lengthscales).to_dense())


@pytest.mark.parametrize(
    "base",
    [
        plane_kernel(ard_num_dims=2),
        ScaleKernel(RBFKernel(ard_num_dims=2)),
        plane_kernel() + RBFKernel(active_dims=[0]),
    ],
    ids=["ours", "stock", "sum"],
)
def test_an_invariant_kernel_is_the_mean_over_the_generated_group(base, device):
    base = copy.deepcopy(base).to(device, torch.float64)
    for parameter in base.parameters():
        nn.init.normal_(parameter)
    kernel = gm.InvariantKernel(base, [MIRROR.double(), THIRD_TURN])
    group = [
        (THIRD_TURN.matrix_power(k) @ MIRROR.double().matrix_power(m)).to(device)
        for k in range(3)
        for m in (0, 1)
    ]
    x = torch.randn(30, 2, dtype=torch.float64, device=device)
    expected = sum(base(x @ g.T, x @ h.T).to_dense() for g in group for h in group) / 36
    torch.testing.assert_close(kernel(x @ group[3].T, x).to_dense(), expected)
    torch.testing.assert_close(kernel(x[:5], x[5:10], diag=True), expected[:5, 5:10].diagonal())
    assert torch.linalg.eigvalsh(expected)[0] > -1e-10
    assert_likelihood_is_dense(gm.MetricGP(x, x[:, 0], kernel, mean=0.0, noise=0.1), expected)


def test_functions_and_the_isometric_shortcut_agree_with_matrices(dtype, device):
    base = plane_kernel(batch_shape=[3]).to(device, dtype)
    base.lengthscale = torch.tensor([0.5, 1, 2]).view(3, 1, 1)
    x = torch.randn(3, 2, dtype=dtype, device=device)
    expected = (base(x).to_dense() + base(x, -x).to_dense()) / 2
    for kernel in (
        gm.InvariantKernel(base, -torch.eye(2), isometric=True),
        gm.InvariantKernel(base, torch.neg),
    ):
        kernel = pickle.loads(pickle.dumps(kernel))
        torch.testing.assert_close(kernel(x).to_dense(), expected)
        torch.testing.assert_close(kernel(x, diag=True), expected.diagonal(dim1=-2, dim2=-1))
        torch.testing.assert_close(kernel[1](x).to_dense(), expected[1])


def test_a_symmetric_model_predicts_the_side_that_it_has_not_seen():
    circle, seen = gm.Circle(), torch.linspace(0, math.pi, 25, dtype=torch.float64)
    kernel = gm.InvariantKernel(
        gm.ChordalKernel(circle, gm.Matern(2.5)), lambda angle: -angle, isometric=True
    )
    model = gm.MetricGP(seen, (3 * seen).cos(), ScaleKernel(kernel), noise=1e-4)
    gm.fit(model)
    unseen = -torch.rand(20, dtype=torch.float64) * math.pi
    torch.testing.assert_close(model(unseen).mean, (3 * unseen).cos(), atol=0.02, rtol=0)


def test_bad_symmetries():
    x = torch.randn(6, 2)
    with pytest.raises(ValueError, match="more than 120"):
        gm.InvariantKernel(plane_kernel(), torch.linalg.matrix_exp(torch.tensor([[0.0, 1], [-1, 0]])))
    with pytest.raises(ValueError, match="determinant"):
        gm.InvariantKernel(plane_kernel(), torch.eye(2) / 2)
    with pytest.raises(ValueError, match="every element"):
        gm.InvariantKernel(plane_kernel(), lambda x: x @ THIRD_TURN.float())(x).to_dense()
    stretched = plane_kernel(ard_num_dims=2)
    stretched.lengthscale = [0.5, 3.0]
    with pytest.raises(ValueError, match="isometric"):
        gm.InvariantKernel(stretched, THIRD_TURN, isometric=True)(x).to_dense()


def test_space_and_time_multiply(device):
    place = gm.IntrinsicMaternKernel(SPHERE, 1.5, active_dims=[0, 1, 2])
    time = gm.MetricKernel(gm.Euclidean(1), gm.Exponential(), active_dims=[3])
    x = torch.cat((SPHERE.random(420, dtype=torch.float64), torch.rand(420, 1).double()), 1).to(device)
    model = gm.MetricGP(x, x[:, 0] * x[:, 3], place * time, mean=0.0, noise=0.1)
    gram = place(x).to_dense() * torch.exp(-(x[:, 3:] - x[:, 3]).abs() / time.lengthscale)
    assert_likelihood_is_dense(model, gram)
