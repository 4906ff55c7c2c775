import pickle

import gpytorch
import pytest
import torch

import gpytorch_metric as gm
from gpytorch_metric.diagnostics import check_assumptions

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
