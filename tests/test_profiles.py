import math

import numpy as np
import pytest
import scipy.special
import torch

import gpytorch_metric as gm

from .oracle import assert_close


def bessel_matern(nu):
    def value(r):
        z = math.sqrt(2 * nu) * r
        return 2 ** (1 - nu) / math.gamma(nu) * z**nu * scipy.special.kv(nu, z)

    return value


def inside(r):
    return np.maximum(1 - r, 0)


FORMULAE = {
    gm.Gaussian(): lambda r: np.exp(-(r**2) / 2),
    gm.Exponential(): lambda r: np.exp(-r),
    **{gm.Matern(nu): bessel_matern(nu) for nu in (0.5, 1.5, 2.5, 3.5, 15.5)},
    gm.Matern(math.inf): lambda r: np.exp(-(r**2) / 2),
    gm.PoweredExponential(0.3): lambda r: np.exp(-(r**0.3)),
    gm.PoweredExponential(2): lambda r: np.exp(-(r**2)),
    gm.RationalQuadratic(0.7): lambda r: (1 + r**2 / 1.4) ** -0.7,
    gm.Askey(): lambda r: inside(r) ** 2,
    gm.Spherical(): lambda r: np.where(r < 1, 1 - 1.5 * r + 0.5 * r**3, 0),
    gm.Wendland(2): lambda r: inside(r) ** 4 * (4 * r + 1),
    gm.Wendland(4): lambda r: inside(r) ** 6 * (35 * r**2 + 18 * r + 3) / 3,
    gm.Wendland(2, max_dimension=5): lambda r: inside(r) ** 5 * (5 * r + 1),
    gm.Wendland(4, max_dimension=1): lambda r: inside(r) ** 5 * (8 * r**2 + 5 * r + 1),
}


@pytest.mark.parametrize("profile", FORMULAE, ids=repr)
def test_values_and_slopes(profile, device):
    r = np.geomspace(1e-6, 50, 200)
    assert_close(profile(torch.tensor(r, device=device)).cpu(), torch.tensor(FORMULAE[profile](r)), 1e-12)
    assert torch.autograd.gradcheck(profile, torch.tensor(r[100::9], device=device, requires_grad=True))


@pytest.mark.parametrize("profile", FORMULAE, ids=repr)
def test_both_ends(profile, dtype):
    r = torch.tensor([0, 1e15], dtype=dtype, requires_grad=True)
    value = profile(r)
    assert value.dtype == dtype and value[0] == 1 and 0 <= value[1] < 1e-12
    assert torch.autograd.grad(value.sum(), r)[0].isfinite().all()


@pytest.mark.parametrize(
    "make",
    [
        lambda: gm.Matern(0),
        lambda: gm.Matern(math.nan),
        lambda: gm.PoweredExponential(2.1),
        lambda: gm.RationalQuadratic(-1),
        lambda: gm.Wendland(3),
    ],
)
def test_bad_shapes_are_refused(make):
    with pytest.raises(ValueError, match="not"):
        make()


@pytest.mark.parametrize("nu", [1.5, 2.5, 7.5])
def test_large_tiles_have_the_derivatives_of_small_ones(nu, device):
    r = (3 * torch.rand(5000, dtype=torch.float64, device=device)).requires_grad_()
    results = []
    for values in (gm.Matern(nu)(r), torch.cat([gm.Matern(nu)(part) for part in r.split(500)])):
        once = torch.autograd.grad(values.sum(), r, retain_graph=True)
        (slope,) = torch.autograd.grad(values.square().sum(), r, create_graph=True)
        results.append((values, once, slope, torch.autograd.grad(slope.sum(), r)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("profile", [gm.Gaussian(), gm.Matern(1.5), gm.Matern(2.5), gm.Matern(1.2)], ids=repr)
def test_values_do_not_depend_on_whether_a_gradient_is_wanted(profile):
    """Otherwise a fit could end at values that the prediction after it cannot factor."""
    r = 3 * torch.rand(5000, dtype=torch.float64)
    assert profile(r).equal(profile(r.clone().requires_grad_()))
