"""What decides speed and accuracy on a GPU, checked on any device."""

from contextlib import contextmanager

import pytest
import torch

import gpytorch_metric as gm
from gpytorch_metric.linalg.cholesky import CholeskyFactor

from .launches import counted
from .oracle import assert_close, dense_posterior, log_likelihood, metric_gp, our_kernel, sphere_data


def training_step(n):
    model = metric_gp(*sphere_data(n))
    return lambda: log_likelihood(model).backward()


def update(n):
    model, new = metric_gp(*sphere_data(n)).observe(*sphere_data(1)), sphere_data(1)
    return lambda: model.observe(*new)(new[0]).variance


def many_predictions(n):
    model, test = metric_gp(*sphere_data(400)).observe(*sphere_data(1)), sphere_data(10 * n)[0]
    return lambda: model(test).variance


def local_predictions(n):
    model, test = gm.LocalGP(*sphere_data(20 * n), our_kernel(), noise=0.01).eval(), sphere_data(64)[0]
    model(test)
    return lambda: model(test).variance


def tracker_step(n):
    scan = torch.nn.functional.normalize(torch.randn(n, 2, dtype=torch.float64), dim=-1)
    tracker = gm.tracking.ContourTracker(noise=0.01).step(scan).step(scan)
    return lambda: tracker.step(scan)


JOBS = {training_step: 12, update: 35, many_predictions: 20, local_predictions: 20, tracker_step: 30}


@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.__name__)
def test_host_reads_are_few_and_do_not_grow(job):
    reads = []
    for n in (500, 2000):
        work = job(n)
        with counted() as counts:
            work()
        reads.append(counts.reads)
    assert 0 < reads[1] <= reads[0] <= JOBS[job]


@pytest.mark.parametrize("slopes", [0, 20])
def test_fit_factors_in_the_type_of_the_solves(slopes, device, monkeypatch):
    x, y = sphere_data(270, dtype=torch.float32, device=device)
    ours, reference = (gm.MetricGP(x, y, our_kernel(), solve_dtype=t) for t in (torch.float32, torch.float64))
    for model in (ours, reference) if slopes else ():
        model.observe(gm.Gradient(x[:slopes]), torch.linalg.cross(x[:slopes], x[-slopes:]), noise=1.0)
    expected, types, extended = gm.fit(reference), set(), CholeskyFactor.extended

    def recorded(factor, matrix, *more):
        types.add(matrix.like.dtype)
        return extended(factor, matrix, *more)

    monkeypatch.setattr(CholeskyFactor, "extended", recorded)
    found = gm.fit(ours)
    assert types == {torch.float32}
    assert found.converged
    assert found.log_likelihood == pytest.approx(expected.log_likelihood, abs=0.05)
    assert found.estimates["lengthscale"] == pytest.approx(expected.estimates["lengthscale"], rel=0.2)


@contextmanager
def reduced_products(device):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


REDUCED = {"tf32": reduced_products, "autocast": lambda device: torch.autocast(device.type, torch.bfloat16)}


@pytest.mark.parametrize("mode", REDUCED)
@pytest.mark.parametrize("solve_dtype", [torch.float64, torch.float32])
def test_reduced_precision_does_not_reach_the_solves(mode, solve_dtype, device):
    (x, y), (test, _) = (sphere_data(n, dtype=torch.float32, device=device) for n in (500, 50))
    model, reference = metric_gp(x[:450], y[:450], solve_dtype=solve_dtype), metric_gp(x, y)
    expected = log_likelihood(reference)
    with REDUCED[mode](device):
        found = model.observe(x[450:], y[450:])(test)
        variance, value = found.variance, log_likelihood(model)
        slopes = torch.autograd.grad(value, list(model.parameters()))
    mean, covariance = dense_posterior(model, test)
    assert_close(found.mean, mean, 1e-5)
    assert_close(variance, covariance.diagonal(), 1e-5)
    assert_close(value, expected, 1e-5)
    for slope, right in zip(slopes, torch.autograd.grad(expected, list(reference.parameters())), strict=True):
        assert_close(slope, right, 1e-5)


@pytest.mark.parametrize("mode", REDUCED)
@pytest.mark.parametrize(
    "space",
    [
        gm.Sphere(60),
        gm.SpecialOrthogonal(3),
        gm.SpecialOrthogonal(5),
        gm.SPD(4),
        gm.Grassmann(6, 2),
        gm.Hyperbolic(3),
    ],
    ids=repr,
)
def test_reduced_precision_does_not_reach_the_distances(mode, space, device):
    x, kernel = space.random(40).to(device), gm.ChordalKernel(space, gm.Matern(1.5)).to(device)

    def values():
        return [
            space.pairwise(x, x),
            space.distance(x, x.flip(0)),
            space.chordal.pairwise(x, x),
            kernel(x).to_dense(),
        ]

    expected = values()
    with REDUCED[mode](device):
        found = values()
    for ours, reference in zip(found, expected, strict=True):
        assert ours.dtype == torch.float32
        assert_close(ours, reference, 1e-4)


@pytest.mark.parametrize("space", [gm.Sphere(2), gm.Torus(2), gm.Hyperbolic(2)], ids=repr)
def test_an_intrinsic_kernel_gives_the_same_bits_every_time(space, device):
    """Otherwise every update would take the factor for stale."""
    x = space.random(20, dtype=torch.float64, device=device)
    kernel = gm.IntrinsicMaternKernel(space, 1.5).to(x)
    first = kernel(x).to_dense()
    assert all(kernel(x).to_dense().equal(first) for _ in range(3))
