"""geoopt's manifolds in our kernels, and our manifolds in geoopt's optimisers."""

import copy
import math
import pickle

import geoopt
import pytest
import torch
from gpytorch.kernels import ScaleKernel

import gpytorch_metric as gm

from ..processes import run_python
from .manifold_catalogue import MANIFOLDS
from .test_manifold_distances import random, tensor

HILBERTIAN, NEGATIVE_TYPE, NEITHER = gm.Validity.HILBERTIAN, gm.Validity.NEGATIVE_TYPE, gm.Validity.NEITHER
SPD = geoopt.SymmetricPositiveDefinite
close = torch.testing.assert_close


def product(learnable=False):
    return geoopt.ProductManifold(
        (geoopt.Sphere(), (2, 3)),
        (geoopt.Scaled(geoopt.PoincareBall(0.5, learnable=learnable), 2.0), 2),
        (SPD(), (2, 2)),
        (geoopt.Euclidean(), 2),
    )


with pytest.warns(UserWarning):
    LOG_EUCLIDEAN, STEIN = SPD("LEM"), SPD("SM")

CASES = [
    (geoopt.Euclidean(1), (3,), HILBERTIAN),
    (geoopt.Euclidean(2), (2, 3), HILBERTIAN),
    (geoopt.Sphere(), (4,), NEGATIVE_TYPE),
    (geoopt.SphereExact(), (2,), NEGATIVE_TYPE),
    (geoopt.Lorentz(), (3,), NEGATIVE_TYPE),
    (geoopt.Lorentz(2.5), (4,), NEGATIVE_TYPE),
    (geoopt.PoincareBall(0.3), (3,), NEGATIVE_TYPE),
    (geoopt.Stereographic(-2.0), (2,), NEGATIVE_TYPE),
    (geoopt.Stereographic(0.0), (2,), HILBERTIAN),
    (geoopt.SphereProjection(0.7), (2,), NEGATIVE_TYPE),
    (SPD(), (3, 3), NEITHER),
    (LOG_EUCLIDEAN, (3, 3), HILBERTIAN),
    (geoopt.Scaled(geoopt.Scaled(geoopt.Sphere(), 3.0), 0.5), (3,), NEGATIVE_TYPE),
    (product(), (14,), NEITHER),
    (product(learnable=True), (14,), NEITHER),
    (geoopt.ProductManifold((geoopt.Euclidean(1), 2), (LOG_EUCLIDEAN, (2, 2))), (6,), HILBERTIAN),
    (geoopt.Stereographic(0.0, learnable=True), (2,), NEGATIVE_TYPE),
    (geoopt.Lorentz(2.0, learnable=True), (3,), NEGATIVE_TYPE),
    (geoopt.Scaled(geoopt.Sphere(), 2.0, learnable=True), (3,), NEGATIVE_TYPE),
]


@pytest.mark.parametrize(("manifold", "shape", "validity"), CASES, ids=[case[0].name for case in CASES])
def test_agrees_with_geoopt_where_that_is_accurate(manifold, shape, validity, dtype):
    sized, space = gm.as_space(manifold, shape), gm.as_space(manifold)
    x, y = random(sized, 12).chunk(2)
    wanted = manifold.dist(x.unflatten(-1, shape), y.unflatten(-1, shape)).to(dtype)
    x, y = x.to(dtype), y.to(dtype)
    assert space.validity == sized.validity == validity
    close(sized.distance(x, y), wanted, rtol=2e-5, atol=1e-5)
    kernel = gm.GeodesicKernel(manifold, gm.Exponential(), allow_indefinite=validity == NEITHER).to(dtype)
    kernel.lengthscale = 2.0
    close(kernel(x, y).to_dense().diagonal(), (-wanted / 2).exp(), rtol=2e-5, atol=1e-5)
    assert (kernel(x).to_dense().diagonal() == 1).all()


@pytest.mark.parametrize(("manifold", "shape", "validity"), CASES, ids=[case[0].name for case in CASES])
def test_keeps_the_contract_of_a_space(manifold, shape, validity):
    x, space = random(gm.as_space(manifold, shape), 20), gm.as_space(manifold)
    gm.testing.check_space(space, x)
    gm.testing.check_space(space.chordal, x)


def test_a_shape_gives_our_own_space():
    assert gm.as_space(geoopt.Sphere(), 3) == gm.Sphere(2)
    assert gm.as_space(geoopt.Lorentz(), 3) == gm.Hyperbolic(2)
    assert gm.as_space(geoopt.Stiefel(), (4, 2)) == gm.Stiefel(4, 2)
    with pytest.raises(ValueError, match="at least 2"):
        gm.as_space(SPD(), 3)
    with pytest.raises(NotImplementedError, match="shape="):
        gm.as_space(geoopt.Sphere()).random(3)


def test_stiefel_finds_its_columns():
    x = geoopt.Stiefel().random(6, 5, 2, dtype=torch.float64).flatten(1)
    space = gm.as_space(geoopt.Stiefel())
    close(space.pairwise(x, x), torch.cdist(x, x))
    x[4] *= 2
    with pytest.raises(ValueError, match=r"Row 4 .*orthonormal"):
        space.check_points(x)


def test_accurate_where_geoopt_is_not():
    ends = tensor([[math.tanh(5), 0], [-math.tanh(5), 0]])
    assert gm.as_space(geoopt.PoincareBall()).distance(*ends).item() == pytest.approx(20, abs=1e-10)
    with pytest.raises(ValueError, match=r"Row 1 .*strictly inside"):
        gm.as_space(geoopt.PoincareBall(4.0)).check_points(tensor([[0, 0], [0.6, 0]]))
    with pytest.raises(ValueError, match="square matrix"):
        gm.as_space(SPD()).check_points(torch.eye(3))


@pytest.mark.parametrize(
    "make",
    [
        *(lambda k=k: geoopt.Stereographic(tensor(k), learnable=True) for k in (-0.5, 0.0, 0.5)),
        lambda: geoopt.PoincareBall(learnable=True),
        lambda: geoopt.Lorentz(learnable=True),
        lambda: geoopt.Scaled(geoopt.PoincareBall(), learnable=True),
    ],
)
def test_gradient_in_curvature_and_scale(make):
    manifold = make().double()
    (parameter,) = (p for p in manifold.parameters() if p.requires_grad)
    kernel = gm.GeodesicKernel(manifold, gm.Exponential()).double()
    assert any(p is parameter for p in kernel.parameters())
    x = torch.rand(300, 3, dtype=torch.float64) - 0.5
    (gradient,) = torch.autograd.grad(kernel(x).to_dense().mean(), parameter)
    values = []
    with torch.no_grad():
        for step in (1e-5, -2e-5):
            parameter += step
            values.append(kernel(x).to_dense().mean())
    close(gradient, (values[0] - values[1]) / 2e-5, rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize("learnable", [False, True])
def test_in_a_model(learnable):
    manifold = geoopt.Stereographic(0.5, learnable=learnable)
    x = torch.randn(80, 2, dtype=torch.float64) / 2
    y = x[:, 0].sin() + 0.05 * torch.randn_like(x[:, 0])
    model = gm.MetricGP(x[:60], y[:60], ScaleKernel(gm.ChordalKernel(manifold, gm.Matern(2.5))))
    gm.fit(model, progress=False)
    mean = model(x[60:]).mean
    assert (mean - y[60:]).std() < 0.1
    assert (manifold.k != 0.5) == learnable
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        close(twin(x[60:]).mean, mean)


@pytest.mark.filterwarnings("ignore:The fit stalled")
def test_fit_keeps_the_data_inside_a_ball_that_it_learns():
    space = gm.Hyperbolic(2)
    points = random(space, 100)
    x, y = space.to_poincare(points), space.distance(points, points[0]).sin() + 0.05 * torch.randn(100)
    ball = geoopt.PoincareBall(learnable=True)

    def model(x):
        return gm.MetricGP(x, y, ScaleKernel(gm.ChordalKernel(ball, gm.Matern(2.5))))

    with pytest.raises(ValueError, match="strictly inside"):
        gm.fit(model(2 * x), progress=False)
    assert gm.fit(model(x), progress=False).failed_evaluations
    assert ball.c * x.square().sum(-1).max() < 1


class Taxicab(geoopt.Euclidean):
    def dist(self, x, y, *, keepdim=False):
        return (x - y).abs().sum(-1, keepdim=keepdim)


def test_any_other_manifold_is_of_unknown_class():
    x = torch.randn(5, 3, dtype=torch.float64)
    for manifold in (Taxicab(1), STEIN, geoopt.ProductManifold((Taxicab(1), 3))):
        with pytest.raises(gm.InvalidKernelError, match="does not declare"):
            gm.GeodesicKernel(manifold, gm.Exponential())
    close(gm.as_space(Taxicab(1)).pairwise(x, x), torch.cdist(x, x, p=1))
    gm.testing.check_space(Taxicab(1), x)
    with pytest.raises(TypeError, match="does not implement `dist`"):
        gm.as_space(geoopt.BirkhoffPolytope())
    with pytest.raises(TypeError, match="Expected a space"):
        gm.as_space(geoopt.Sphere)


@pytest.mark.parametrize("space", MANIFOLDS, ids=repr)
def test_riemannian_adam_moves_our_rows(space, dtype):
    manifold = space.to_geoopt()
    assert gm.as_space(manifold) == space
    target = space.random(4, dtype=dtype)
    start = manifold.retr(
        target, manifold.egrad2rgrad(target, torch.randn_like(target)) / (4 * space.width**0.5)
    )
    points = geoopt.ManifoldParameter(start.clone(), manifold=manifold)
    optimizer = geoopt.optim.RiemannianAdam([points], lr=0.03, betas=(0.5, 0.99))
    for _ in range(25):
        optimizer.zero_grad()
        manifold.dist(points, target).square().sum().backward()
        optimizer.step()
    assert space.distance(points, target).sum() < 0.5 * space.distance(start, target).sum()
    manifold.assert_check_point_on_manifold(points)
    manifold.assert_check_vector_on_tangent(points, optimizer.state[points]["exp_avg"], atol=1e-4)
    assert pickle.loads(pickle.dumps(points)).manifold.space == space


def test_projection_never_gives_a_reflection():
    space = gm.SpecialEuclidean(3)
    manifold, rows = space.chordal.to_geoopt(), torch.randn(20, 12)
    assert not manifold.check_point_on_manifold(rows)
    space.check_points(manifold.projx(rows))
    space.check_points(manifold.random(2, 3, 12))


def test_geoopt_is_imported_on_first_use():
    assert run_python("-c", "import sys, gpytorch_metric; print('geoopt' in sys.modules)").strip() == "False"
