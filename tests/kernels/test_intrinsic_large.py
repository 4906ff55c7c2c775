"""Intrinsic kernels without eigenvectors, against a dense eigendecomposition.

Small spaces are sent down the paths that large ones take.
"""

import math
import pickle

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch.kernels import ScaleKernel
from scipy import sparse

import gpytorch_metric as gm
from gpytorch_metric.compute import progress
from gpytorch_metric.linalg.sparse import entries as sparse_entries
from gpytorch_metric.linalg.sparse import operator as sparse_operator
from gpytorch_metric.solvers.dense.posterior import DensePosterior
from gpytorch_metric.solvers.sparse import SparsePosterior
from gpytorch_metric.spaces.spectra import finite

from ..spaces.metric_catalogue import globe, lattice
from .test_intrinsic import intrinsic


@pytest.fixture
def large(monkeypatch):
    """Call it to make the spaces that follow count as large, and perhaps as widely connected."""

    def switch(wide=False):
        monkeypatch.setattr(finite, "DENSE_NODES", 0)
        monkeypatch.setattr(finite, "_DENSE_WIDE_NODES", 0)
        if wide:
            monkeypatch.setattr(sparse_operator, "_MOST_WORK", 0)

    return switch


def bumpy_mesh(count=150):
    """Uneven triangles, and three vertices in no face."""
    vertices, faces = globe(count)
    vertices = vertices * [3, 1, 0.5] + 0.03 * np.random.default_rng(0).normal(size=vertices.shape)
    return gm.Mesh(np.r_[vertices, 9 + np.eye(3)], faces)


def roads():
    """Two pieces with uneven weights, and a lone node."""
    weights = sparse.triu(sparse.block_diag([lattice(12, 9), lattice(1, 30), [[0]]]), format="csr")
    weights.data *= np.random.default_rng(0).lognormal(size=weights.nnz)
    return gm.Graph(weights=weights + weights.T)


def citations():
    rng = np.random.default_rng(0)
    return gm.Graph.from_edges(
        [(node, int(node * rng.random() ** 2)) for node in range(1, 140) for _ in "ab"]
    )


def fixed_ends():
    return gm.OperatorSpace(4 * sparse.eye_array(132) - lattice(12, 11), np.linspace(1, 3, 132), dimension=2)


def everything(kernel):
    return kernel(kernel.space.all_points().to(kernel.raw_lengthscale)).to_dense()


@pytest.mark.parametrize(
    ("make", "options", "wide", "lengthscales"),
    [
        (bumpy_mesh, {}, False, (0.2, 1.5, 10)),
        (roads, {}, False, (0.5, 4, 100)),
        (roads, {"normalized": True}, False, (1, 40)),
        (fixed_ends, {}, False, (1, 8)),
        (citations, {}, True, (1, 10)),
        (lambda: gm.Graph(weights=np.ones((60, 60))), {}, True, (0.1, 2)),
        (citations, {"normalized": True}, True, (1, 1000)),
    ],
)
def test_entries_and_their_gradients(make, options, wide, lengthscales, large):
    small, settings = make(), [(nu, scale) for nu in (0.5, 1, 2.5, 20, math.inf) for scale in lengthscales]
    expected = [intrinsic(small, *setting, **options) for setting in settings]
    expected = [(kernel, everything(kernel)) for kernel in expected]
    large(wide)
    space, weights = make(), torch.randn_like(expected[0][1])
    for setting, (dense, matrix) in zip(settings, expected, strict=True):
        kernel = intrinsic(space, *setting, **options)
        found, variances = everything(kernel), kernel(space.all_points(), diag=True)
        if wide:
            # Only the mean variance is an estimate.
            scale = found.trace() / matrix.trace()
            assert scale.item() == pytest.approx(1, abs=0.03)
            found, variances = found / scale, variances / scale
        torch.testing.assert_close(found, matrix, atol=1e-7, rtol=1e-7)
        torch.testing.assert_close(variances, matrix.diagonal(), atol=1e-7, rtol=1e-7)
        slope = torch.autograd.grad(matrix, dense.raw_lengthscale, weights, retain_graph=True)[0]
        if not wide:
            torch.testing.assert_close(
                torch.autograd.grad(found, kernel.raw_lengthscale, weights)[0], slope, atol=1e-4, rtol=1e-5
            )


@pytest.mark.parametrize("storage", ["tables", "columns", "few columns"])
@pytest.mark.parametrize("wide", [False, True])
def test_any_sequence_of_queries(storage, wide, large, monkeypatch, device):
    large(wide)
    space, rng = citations(), np.random.default_rng(0)
    options = {"learn_nu": True, "batch_shape": (2,), "normalized": True}
    kernel = gm.IntrinsicMaternKernel(space, 1.5, **options).to(device, torch.float64)
    kernel.lengthscale = torch.tensor([1.0, 5.0]).view(2, 1, 1)
    whole = everything(kernel)
    if storage != "tables":
        monkeypatch.setattr(sparse_entries, "_SMALL_TABLE", 0)
        monkeypatch.setattr(sparse_entries, "_TABLE_SHARE", 0)
    if storage == "few columns":
        monkeypatch.setattr(sparse_entries, "_WHOLE_COLUMNS", 0)
    kernel.space, parameters = citations(), list(kernel.parameters())
    sets = [torch.tensor(rng.integers(140, size=size), device=device) for size in (1, 3, 9, 12, 30, 60)]
    for step in range(20):
        x, y = (sets[index] for index in rng.integers(len(sets), size=2))
        found, expected = kernel(x, y).to_dense(), whole[:, x][..., y]
        torch.testing.assert_close(found, expected)
        if step % 5 == 0:
            weights = torch.randn_like(found)
            torch.testing.assert_close(
                *(
                    torch.autograd.grad(each, parameters, weights, retain_graph=True)
                    for each in (found, expected)
                )
            )
            matched = kernel(x, x.flip(0), diag=True)
            torch.testing.assert_close(matched, whole[:, x, x.flip(0)])


def observed(space, count, seed):
    generator = torch.Generator().manual_seed(seed)
    x = space.random(count, generator=generator, dtype=torch.float64)
    return x, (x[:, 0] / 30).sin() + 0.1 * torch.randn(count, generator=generator, dtype=torch.float64)


def model_on(space, nu, device, **options):
    x, y = observed(space, 90, 0)
    kernel = ScaleKernel(intrinsic(space, nu, 1.3)).double()
    model = gm.MetricGP(x, y, kernel, **options)
    return model.to(device)


def answers(model, space, device):
    """Everything that a model offers, and the gradients of some of it."""
    x, y = (each.to(device) for each in observed(space, 28, 1))
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model.train())
    found = [mll(model(*model.train_inputs), model.train_targets)]
    posterior = model.eval()(x)
    found += [posterior.mean, posterior.variance, posterior.covariance_matrix]
    for value in found[:4]:
        trained = [each for each in model.parameters() if each.requires_grad]
        found += torch.autograd.grad(value.sin().sum(), trained, retain_graph=True, materialize_grads=True)
    for groups in (None, torch.arange(90) % 7):
        left_out = model.leave_one_out(groups)
        found += [left_out.mean, left_out.variance]
    fantasy = model.get_fantasy_model(x[:3], torch.stack((y[:3], -y[:3])))(x.view(7, 1, 4, -1))
    changed = pickle.loads(pickle.dumps(model)).observe(x[:5], y[:5]).forget([0, 40])(x)
    assert model(x[:0]).covariance_matrix.shape == (0, 0)
    return [*found, fantasy.mean, fantasy.covariance_matrix, changed.mean, changed.variance]


@pytest.mark.parametrize(
    ("make", "nu", "options", "kind"),
    [
        (bumpy_mesh, 1, {}, SparsePosterior),
        (bumpy_mesh, 2, {"noise": 1e-4}, SparsePosterior),
        (lambda: bumpy_mesh().surface, 1, {"mean": gm.Trend([1])}, SparsePosterior),
        (roads, 1, {}, SparsePosterior),
        (fixed_ends, 1, {}, SparsePosterior),
        (lambda: bumpy_mesh().surface, 1.5, {"mean": gm.Trend([1])}, DensePosterior),
        (bumpy_mesh, 0.5, {}, DensePosterior),
    ],
)
def test_models_answer_as_with_all_eigenvectors(make, nu, options, kind, large, device):
    space = make()
    expected = answers(model_on(space, nu, device, **options), space, device)
    large()
    space = make()
    model = model_on(space, nu, device, **options)
    posterior = model.eval().current_posterior()
    assert isinstance(getattr(posterior, "base", posterior), kind)
    torch.testing.assert_close(answers(model, space, device), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("nu", [1, 2])
def test_one_lengthscale_of_a_whole_power_needs_no_expansion(nu, large):
    def predict(space):
        model = model_on(space, nu, "cpu").eval()
        posterior = model(space.all_points())
        total = posterior.mean.square().sum() + posterior.variance.sum()
        expanded = space.spectrum().discretization.operator.has_traces
        return expanded, total, torch.autograd.grad(total, list(model.parameters()))

    expected = predict(roads())
    large()
    torch.testing.assert_close(predict(roads()), expected)


def test_a_precision_that_float64_cannot_hold_gives_way_to_the_covariance(large):
    def predict():
        kernel = intrinsic(gm.Graph(weights=lattice(1, 1000)), 3, 3000.0)
        model = gm.MetricGP([0, 500], [0.0, 1.0], kernel, noise=0.01).eval()
        return model(torch.arange(0, 1000, 50)).variance

    expected = predict()
    large()
    torch.testing.assert_close(predict(), expected, atol=1e-7, rtol=0)


@pytest.mark.parametrize(("nu", "scaled"), [(1, True), (2, True), (1.5, True), (1, False)])
def test_samples_have_the_posterior_moments(nu, scaled, large, monkeypatch, device):
    large()
    monkeypatch.setattr("gpytorch_metric.solvers.sparse._FEW_POINTS", 0)
    space = bumpy_mesh()
    kernel = (
        ScaleKernel(intrinsic(space, nu, 1.3))
        if scaled
        else intrinsic(space, nu, 1.3) + intrinsic(space, nu, 9.0)
    )
    model = gm.MetricGP(*observed(space, 40, 0), kernel.double(), noise=0.01).to(device).eval()
    x = space.all_points().to(device)
    with torch.no_grad():
        posterior = model(x)
        for draws in (model.sample_paths(500)(x), posterior.sample(torch.Size([500]))):
            standard = (draws - posterior.mean) / posterior.stddev
            assert standard.mean(0).abs().max() < 0.25 and (standard.var(0) - 1).abs().max() < 0.35


def test_nu_is_learned(large):
    space = gm.Graph(weights=lattice(16, 16))
    truth = torch.linalg.cholesky(everything(intrinsic(space, 2, 3.0))).detach() @ torch.randn(256).double()
    fitted = []
    for _ in range(2):
        kernel = gm.IntrinsicMaternKernel(gm.Graph(weights=lattice(16, 16)), 1.0, learn_nu=True)
        model = gm.MetricGP(range(0, 256, 2), truth[::2], ScaleKernel(kernel), noise=1e-3)
        fitted.append((gm.fit(model).log_likelihood, kernel.nu.item()))
        large()
    assert fitted[1][0] == pytest.approx(fitted[0][0], abs=1e-3)
    assert fitted[1][1] == pytest.approx(fitted[0][1], rel=0.01)


def test_long_work_shows_a_progress_bar(large, monkeypatch, capsys):
    large()
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    everything(intrinsic(roads(), 1.5, 1.0))
    assert "Factorising the Laplacian" in capsys.readouterr().err
