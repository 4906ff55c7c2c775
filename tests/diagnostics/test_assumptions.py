import pickle

import gpytorch
import pytest
import torch
from torch.testing import assert_close

import gpytorch_metric as gm
from gpytorch_metric.diagnostics import check_assumptions, pointwise_bound

from ..spaces.manifold_catalogue import MANIFOLDS
from ..spaces.metric_catalogue import METRICS, points_of
from .problems import SPHERE, matern, model_at, points_on, rkhs_function
from .test_study import valid_kernel

OPEN = "cannot be checked"


def with_status(report, status):
    return {name for name, assumption in report.assumptions.items() if assumption.status == status}


def test_the_usual_model_on_the_sphere():
    model, (function, norm, _) = model_at(points_on(SPHERE, 50)), rkhs_function()
    report = check_assumptions(model)
    assert with_status(report, OPEN) == {
        "recurrently dense samples",
        "function in the RKHS",
        "continuous function",
    }
    assert not with_status(report, "fails") and report.variance == OPEN
    declared = check_assumptions(model, function=function, recurrently_dense=True)
    assert (declared.variance, declared.mean, declared.uniform) == ("holds", OPEN, OPEN)
    assert f"by {norm:.3g}" in declared["function in the RKHS"].reason
    assert pickle.loads(pickle.dumps(report)) == report
    assert all(name in str(report) for name in report.assumptions)
    with pytest.raises(TypeError, match="three outcomes"):
        bool(report)


def test_each_failure_is_named():
    x = points_on(SPHERE, 30)
    indefinite = gm.GeodesicKernel(SPHERE, gm.Gaussian(), allow_indefinite=True)
    for name, model in [
        ("positive noise", model_at(x, noise=0.0)),
        ("positive noise", model_at(x, noise=lambda z: z[:, 0].relu())),
        ("positive definite kernel", gm.MetricGP(x, x[:, 0], indefinite)),
        ("exact posterior", gm.MetricGP(x, x[:, 0], matern(), window=10)),
        ("exact posterior", gm.RecursiveGP(matern(), x)),
    ]:
        report = check_assumptions(model, recurrently_dense=True)
        assert with_status(report, "fails") == {name} and report.variance == report.uniform == "fails"
    assert check_assumptions(model_at(x), recurrently_dense=False).variance == "fails"


def test_on_a_finite_space_all_can_be_decided():
    path = gm.Graph.from_edges([(node, node + 1) for node in range(9)])
    model = gm.MetricGP([0, 3], [0.0, 1.0], matern(path))
    assert check_assumptions(model, recurrently_dense=True).uniform == "holds"
    # Points 0 and 1 are at distance zero, so every function of the RKHS has one value on both.
    glued = gm.MetricSpace.from_matrix([[0.0, 0, 1], [0, 0, 1], [1, 1, 0]])
    model = gm.MetricGP([0, 2], [0.0, 1.0], gm.MetricKernel(glued, gm.Exponential()))
    for status, function in (("fails", lambda x: x[:, 0]), ("holds", lambda x: x[:, 0] // 2), (OPEN, None)):
        assert check_assumptions(model, function=function, recurrently_dense=True).mean == status


def test_an_offset_does_not_hide_a_function_outside_the_rkhs():
    glued = gm.MetricSpace.from_matrix([[0.0, 0, 1], [0, 0, 1], [1, 1, 0]])
    model = gm.MetricGP([0, 2], [0.0, 1.0], gm.MetricKernel(glued, gm.Exponential()))
    assert check_assumptions(model, function=lambda x: 1e6 + x[:, 0]).mean == "fails"


def test_small_eigenvalues_are_not_taken_for_zero():
    """The Gaussian is strictly positive definite on a line, so its RKHS on 30 points holds all functions."""
    places = torch.arange(30.0).double()
    line = gm.MetricSpace.from_matrix((places[:, None] - places).abs())
    kernel = gm.MetricKernel(line, gm.Gaussian(), allow_indefinite=True)
    kernel.lengthscale = 5.0
    report = check_assumptions(gm.MetricGP([0, 2], [0.0, 1.0], kernel), function=lambda x: x[:, 0] % 2)
    assert not with_status(report, "fails")


@pytest.mark.parametrize("lengthscale", [0.3, 1.0])
def test_definiteness_is_judged_at_the_present_lengthscale(lengthscale):
    graph, nodes = (
        gm.Graph.from_edges([(a, b) for a in (0, 1) for b in (2, 3, 4)]),
        torch.arange(5.0).double(),
    )
    kernel = gm.MetricKernel(graph, gm.Gaussian(), allow_indefinite=True)
    kernel.lengthscale = lengthscale
    gram = torch.exp(-((graph.pairwise(nodes[:, None], nodes[:, None]) / lengthscale) ** 2) / 2)
    report = check_assumptions(gm.MetricGP([0, 2], [0.0, 1.0], kernel), recurrently_dense=True)
    assert report.uniform == ("holds" if torch.linalg.eigvalsh(gram)[0] > 0 else "fails")
    assert (report.uniform == "holds") == (lengthscale == 0.3)


def test_a_basis_of_the_whole_space_is_exact():
    kernel = matern(gm.Graph.from_edges([(0, 1), (1, 2)]))
    for status, basis, forgetting in (("holds", 3, 0.0), ("fails", 2, 0.0), ("fails", 3, 0.1)):
        model = gm.RecursiveGP(kernel, torch.arange(basis).double(), forgetting=forgetting)
        assert check_assumptions(model)["exact posterior"].status == status


def test_a_missing_target_is_no_sample():
    x = points_on(SPHERE, 40)
    north = x[:, 2] > 0
    with gpytorch.settings.observation_nan_policy("mask"):
        masked, dropped = model_at(x, x[:, 0].where(north, torch.nan)), model_at(x[north])
        assert check_assumptions(masked) == check_assumptions(dropped)
        assert_close(*(pointwise_bound(model, x, 1.0).upper for model in (masked, dropped)))


@pytest.mark.parametrize("space", MANIFOLDS[::4] + METRICS[5:], ids=repr)
def test_what_is_claimed_of_each_space(space):
    x = points_of(space, 8)
    report = check_assumptions(gm.MetricGP(x, x[:, 0], valid_kernel(space)), x)
    assert not with_status(report, "fails")
    whole_families = (gm.Functions, gm.Wasserstein1D, gm.SlicedWasserstein, gm.MMD, gm.MetricSpace)
    if isinstance(space, whole_families):
        assert report["sigma-compact space"].status == report["finite Dudley integral"].status == OPEN
    if space in MANIFOLDS:
        assert report["sigma-compact space"].status == report["finite Dudley integral"].status == "holds"


@pytest.mark.parametrize(("features", "status"), [(lambda x: x, "holds"), (torch.floor, OPEN)])
def test_a_forward_of_ones_own(features, status):
    class Model(gm.ExactGP):
        def __init__(self, x):
            super().__init__(x, x[:, 0], gpytorch.likelihoods.GaussianLikelihood())
            self.mean_module, self.covar_module = gpytorch.means.ZeroMean(), gpytorch.kernels.RBFKernel()

        def forward(self, x):
            z = features(x)
            return gpytorch.distributions.MultivariateNormal(self.mean_module(z), self.covar_module(z))

    assert check_assumptions(Model(torch.randn(20, 2)), recurrently_dense=True).variance == status


def test_code_of_ones_own_is_not_vouched_for():
    x = points_on(SPHERE, 10)
    model = gm.MetricGP(
        x, x[:, 0], gm.ExtrinsicKernel(torch.sign, gm.Gaussian()), lambda z: z[:, 0], lambda z: 1.0
    )
    expected = {"continuous kernel", "continuous mean", "continuous noise", "positive noise"}
    assert with_status(check_assumptions(model), OPEN) >= expected
