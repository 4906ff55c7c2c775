"""A derivative or a trace is right, or raises."""

import copy
import importlib
import os
import pkgutil
from contextlib import suppress
from functools import partial

import gpytorch
import numpy as np
import pytest
import torch
from torch.autograd import forward_ad, functional
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, vmap

import gpytorch_metric as gm
from gpytorch_metric.linalg.host_autograd import from_host

from ..devices import skip_on_the_simulator
from ..spaces.metric_catalogue import lattice
from .problems import MODELS, SPHERE, assert_close, chordal, differences, model_of, moments, points

tracing = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
needs_trace = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no tracer")

SPACES = [gm.Torus(2), gm.SpecialEuclidean(3), gm.SpecialUnitary(2), gm.Hyperbolic(2), gm.LogEuclideanSPD(2)]
PROFILES = [gm.Matern(1.5), gm.Matern(2.2), gm.Gaussian(), gm.RationalQuadratic(), gm.Wendland()]
KERNELS = {
    **{repr(space): (space, partial(chordal, space=space)) for space in SPACES},
    **{repr(profile): (SPHERE, partial(gm.ChordalKernel, SPHERE, profile)) for profile in PROFILES},
    "learned": (SPHERE, partial(chordal, 2.2, learn_nu=True, learn_anisotropy=True)),
    "intrinsic": (SPHERE, partial(gm.IntrinsicMaternKernel, SPHERE)),
    "extrinsic": (SPHERE, partial(gm.ExtrinsicKernel, torch.tanh, gm.Matern(2.5))),
    "invariant": (SPHERE, lambda: gm.InvariantKernel(chordal(), -torch.eye(3))),
    "field": (SPHERE, partial(gm.VectorFieldKernel, SPHERE)),
    "rough": (SPHERE, partial(gm.GeodesicKernel, SPHERE, gm.Exponential())),
}


def custom_functions():
    for module in pkgutil.walk_packages(gm.__path__, "gpytorch_metric."):
        with suppress(ImportError):
            importlib.import_module(module.name)
    found, pending = [], [torch.autograd.Function]
    while pending:
        found += (kinds := pending.pop().__subclasses__())
        pending += kinds
    return [kind for kind in found if kind.__module__.startswith("gpytorch_metric.")]


def test_every_custom_function_refuses_transforms():
    """Their callers go round them. A rule for forward mode would give zeros when it is nested."""
    kinds = custom_functions()
    assert len(kinds) > 15
    for kind in kinds:
        for transform in (grad, jacfwd, vmap):
            with pytest.raises(RuntimeError, match="must override the setup_context"):
                transform(kind.apply)(torch.ones(2))
        with pytest.raises(NotImplementedError, match="implement the jvp"):
            kind.jvp(None)
        # With `once_differentiable`, a Hessian is zero in silence.
        assert not hasattr(kind.backward, "__wrapped__"), kind


def test_a_result_from_the_host_refuses_a_second_derivative():
    def cube(x):
        return from_host(x.item() ** 3, lambda gradient: [np.array(3 * x.item() ** 2 * gradient)], x) + x**2

    with pytest.raises(NotImplementedError, match="only first derivatives"):
        functional.hessian(cube, torch.tensor(2.0))


@pytest.mark.parametrize("name", KERNELS)
def test_kernels_against_differences(name):
    space, make = KERNELS[name]
    kernel, (x, y) = make().double(), points(4, space).split((1, 3))

    def row(x):
        return kernel(x, y).to_dense()

    def total(x):
        return row(x).square().sum()

    slopes, bends = differences(row, x), differences(grad(total), x)
    for found in (jacfwd(row)(x), jacrev(row)(x), functional.jacobian(row, x, vectorize=True)):
        assert_close(found, slopes, 1e-6)
    for found in (hessian(total)(x), jacfwd(jacfwd(total))(x)):
        assert_close(found, bends, 1e-5)
    assert_close(vmap(row)(torch.stack((x, x)))[1], row(x), 1e-12)


@pytest.mark.parametrize("gap", [0.0, 1e-15, 1e-9, 1e-7, 1e-6])
@pytest.mark.parametrize(("nu", "learn_nu"), [(1.5, False), (2.5, False), (2.2, False), (2.2, True)])
def test_hessian_at_nearly_equal_points_is_the_curvature(nu, learn_nu, gap):
    kernel = gm.ChordalKernel(gm.Euclidean(2), gm.Matern(nu), learn_nu=learn_nu).double()
    kernel.lengthscale, y = 1.0, torch.tensor([[0.3, -0.2]], dtype=torch.float64)
    found = hessian(lambda x: kernel(x[None], y).to_dense().sum())(y[0] + gap)
    assert_close(found, -nu / (nu - 1) * torch.eye(2).double(), 1e-5)


def test_a_rough_kernel_refuses_a_hessian_at_equal_points():
    kernel, y = gm.GeodesicKernel(SPHERE, gm.Exponential()).double(), points(3)
    with pytest.raises(ValueError, match="too rough"):
        hessian(lambda x: kernel(x, y).to_dense().sum())(y[:1].clone())
    assert hessian(lambda x: kernel(x).to_dense().sum())(y).isfinite().all()


def test_a_field_of_matrices_is_not_differentiated_in_part():
    space = gm.LogEuclideanSPD(2)
    kernel, (x, y) = gm.VectorFieldKernel(space).double(), points(2, space).split(1)
    row = partial(kernel.forward, x2=y)
    assert_close(jacrev(row)(x), differences(row, x), 1e-6)
    with pytest.raises(NotImplementedError, match="only first derivatives"):
        functional.jacobian(row, x)


@pytest.mark.parametrize("name", MODELS)
def test_models_against_ordinary_autograd(name):
    model, (x, steps) = model_of(name), points(4).split(2)
    both = partial(moments, model)
    # The first call is within a transform, and must leave nothing of it in the model.
    first = jacfwd(both)(x)
    slopes = functional.jacobian(partial(moments, copy.deepcopy(model)), x)
    for found in (first, jacrev(both)(x), functional.jacobian(both, x, vectorize=True)):
        assert_close(found, slopes, 1e-8)
    with forward_ad.dual_level(), torch.no_grad():
        tangent = forward_ad.unpack_dual(both(forward_ad.make_dual(x, steps))).tangent
    assert_close(tangent, (slopes * steps).sum((-2, -1)), 1e-8)

    def total(x):
        return both(x).square().sum()

    along = differences(lambda time: functional.jacobian(total, x + time * steps), x.new_zeros(1))[..., 0]
    assert_close((hessian(total)(x) * steps).sum((-2, -1)), along, 1e-5)


@pytest.mark.parametrize("name", ["learned nu", "intrinsic", "field", "trend"])
def test_reverse_mode_on_a_device(name, device):
    """Torch's own forward mode crashes on the simulated device."""
    if name in ("learned nu", "intrinsic") and os.environ.get("FAKE_ATOMICS"):
        skip_on_the_simulator(device, "sums in a random order under vmap")
    both, x = partial(moments, model_of(name, device)), points(2, device=device)
    slopes = functional.jacobian(both, x)
    for found in (jacrev(both)(x), functional.jacobian(both, x, vectorize=True)):
        assert_close(found, slopes, 1e-8)


class Loss(torch.nn.Module):
    def __init__(self, model, x):
        super().__init__()
        self.model, self.x = model, x

    def forward(self):
        if not self.model.training:
            return moments(self.model, self.x).square().sum()
        likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(self.model.likelihood, self.model)
        return likelihood(self.model(*self.model.train_inputs), self.model.train_targets)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", ["learned nu", "intrinsic", "trend"])
def test_forward_mode_in_the_hyperparameters(name, training):
    loss = Loss(model_of(name).train(training), points(2))
    parameters = dict(loss.named_parameters())
    expected = torch.autograd.grad(loss(), list(parameters.values()))
    found = jacfwd(lambda values: functional_call(loss, values, ()))(parameters)
    torch.testing.assert_close(tuple(found.values()), expected)


def test_a_jacobian_has_its_whole_gradient_in_the_hyperparameters():
    model, x = model_of("plain"), points(2)
    scale = model.covar_module.raw_outputscale

    def steepness(value):
        scale.data = value.detach()[0]
        return jacrev(partial(moments, model))(x).square().sum()

    start = scale.detach().clone()[None]
    expected = differences(steepness, start)[0]
    assert_close(torch.autograd.grad(steepness(start), scale)[0], expected, 1e-6)


@pytest.mark.parametrize("part", ["mean", "embedding", "fantasy"])
@pytest.mark.parametrize("mode", ["jacfwd", "jacrev", "dual"])
def test_a_tensor_that_the_model_does_not_hold_is_followed(part, mode):
    (x, queries), held = points(12).split(10), [torch.tensor(1.0, dtype=torch.float64)]
    kernel = (
        gm.ExtrinsicKernel(lambda rows: rows * held[0], gm.Matern()) if part == "embedding" else chordal()
    )
    mean = (lambda rows: rows[..., 0] * held[0]) if part == "mean" else None
    model = gm.MetricGP(x, x[:, 1], kernel, mean).eval()
    model(queries)

    def predicted(value):
        held[0] = value[0]
        grown = model.get_fantasy_model(-x[:1] + (value - 1) * x[1:2], value) if part == "fantasy" else model
        return moments(grown, queries)

    one = torch.ones(1, dtype=torch.float64)
    if mode == "dual":
        with forward_ad.dual_level():
            found = forward_ad.unpack_dual(predicted(forward_ad.make_dual(one, one))).tangent[..., None]
    else:
        found = getattr(torch.func, mode)(predicted)(one)
    assert_close(found, differences(predicted, one), 1e-6)


@pytest.mark.parametrize("name", ["plain", "trend", "tasks", "field", "subclass", "recursive"])
def test_vmap_of_a_model(name):
    both, x = partial(moments, model_of(name)), points(6).view(3, 2, 3)
    assert_close(vmap(both)(x), torch.stack(list(map(both, x))), 1e-10)


def test_a_response_refuses_a_derivative():
    model = model_of("trend")
    with pytest.raises(TypeError, match="no derivatives"):
        jacrev(lambda rows: model.response(rows).mean)(points(3))


def test_points_are_still_checked_under_a_derivative():
    with pytest.raises(ValueError, match="unit vector"):
        jacfwd(partial(moments, model_of("plain")))(2 * points(2))


@tracing
@pytest.mark.parametrize("kind", [gm.LocalGP, gm.VecchiaGP])
def test_models_that_choose_neighbours_refuse(kind):
    x = points(20)
    both = partial(moments, kind(x, x[:, 0], chordal()).requires_grad_(False))
    for transform in (jacfwd(both), jacrev(both)):
        with pytest.raises(TypeError, match="chooses neighbours"):
            transform(x[:2])
    with forward_ad.dual_level(), pytest.raises(TypeError, match="chooses neighbours"):
        both(forward_ad.make_dual(x[:2], x[2:4]))
    if hasattr(torch.jit, "trace"):
        with pytest.raises(TypeError, match="a trace would freeze"):
            torch.jit.trace(lambda rows: both(rows), x[:2])


@tracing
@needs_trace
def test_a_trace_on_a_graph_is_right_or_refused():
    def row(side):
        kernel = gm.IntrinsicMaternKernel(gm.Graph(weights=lattice(side, side)), 2).requires_grad_(False)
        return lambda nodes: kernel.double().forward(nodes, first)

    first, second = torch.arange(6.0, dtype=torch.float64).view(2, 3, 1)
    small = row(4)
    assert_close(torch.jit.trace(small, first.clone(), check_trace=False)(second), small(second), 1e-12)
    with pytest.raises(TypeError, match="A trace would keep"):
        torch.jit.trace(row(46), first)
