import math
import pickle
import unittest

import gpytorch
import pytest
import torch
from gpytorch import kernels
from gpytorch.constraints import Interval, Positive
from gpytorch.test.base_kernel_test_case import BaseKernelTestCase

import gpytorch_metric as gm

from ..memory import PeakMemory
from ..oracle import SPHERE, assert_close, assert_same_gradients, gram, our_kernel, sphere_data

ROUGH = [gm.Exponential(), gm.Matern(0.5), gm.PoweredExponential(0.4)]
SMOOTH = [
    gm.Gaussian(),
    gm.Matern(1.5),
    gm.Matern(2.5),
    gm.PoweredExponential(1.5),
    gm.RationalQuadratic(1.0),
]
COMPACT = [gm.Askey(), gm.Spherical(), gm.Wendland(2), gm.Wendland(4)]


class OnSphere(BaseKernelTestCase):
    """GPyTorch's own checks, on points of the sphere where it would draw normal ones."""

    def create_data_no_batch(self):
        return SPHERE.random(50)

    def create_data_single_batch(self):
        return SPHERE.random(6).view(2, 3, 3)

    def create_data_double_batch(self):
        return SPHERE.random(300).view(3, 2, 50, 3)

    def check_active_dims(self, columns):
        points, padded = SPHERE.random(50), torch.randn(50, 10)
        padded[:, columns] = points
        found = self.create_kernel_no_ard(active_dims=columns)(padded).to_dense()
        self.assertAllClose(found, self.create_kernel_no_ard()(points).to_dense())

    def test_active_dims_list(self):
        self.check_active_dims([0, 4, 2])

    def test_active_dims_range(self):
        self.check_active_dims(list(range(3, 6)))


class TestGeodesicKernel(OnSphere, unittest.TestCase):
    def create_kernel_no_ard(self, **options):
        return gm.GeodesicKernel(SPHERE, gm.Wendland(), **options)


class TestChordalKernel(OnSphere, unittest.TestCase):
    def create_kernel_no_ard(self, **options):
        return gm.ChordalKernel(SPHERE, gm.Matern(1.5), **options)

    def create_kernel_ard(self, num_dims, **options):
        return self.create_kernel_no_ard(ard_num_dims=3, **options)


class Manhattan(gm.Space):
    validity = gm.Validity.NEGATIVE_TYPE

    def distance(self, x, y):
        return (x - y).abs().sum(-1)


class TestMetricKernel(BaseKernelTestCase, unittest.TestCase):
    def create_kernel_no_ard(self, **options):
        return gm.MetricKernel(Manhattan(), gm.Exponential(), **options)


def stock_rational_quadratic(**options):
    kernel = kernels.RQKernel(**options).double()
    kernel.alpha = torch.tensor(0.7, dtype=torch.float64)
    return kernel


@pytest.mark.parametrize(
    ("profile", "stock"),
    [
        (gm.Gaussian(), kernels.RBFKernel),
        *[
            (gm.Matern(nu), lambda nu=nu, **options: kernels.MaternKernel(nu, **options))
            for nu in (0.5, 1.5, 2.5)
        ],
        (gm.RationalQuadratic(0.7), stock_rational_quadratic),
    ],
)
@pytest.mark.parametrize("ard", [None, 4])
def test_equals_gpytorch_on_flat_space(profile, stock, ard, device):
    x, y = torch.randn(2, 9, 4, dtype=torch.float64, device=device)
    ours, reference = (
        gm.MetricKernel(gm.Euclidean(4), profile, ard_num_dims=ard).to(x),
        stock(ard_num_dims=ard).to(x),
    )
    ours.lengthscale = reference.lengthscale = x[0, : ard or 1].abs() + 1
    assert_close(ours(x, y).to_dense(), reference(x, y).to_dense())
    assert_close(ours(x, y, diag=True), reference(x, y).to_dense().diagonal())


def test_a_tiled_gram_matrix_and_its_gradients(device):
    x, y = (sphere_data(n, device=device)[0].requires_grad_() for n in (500, 300))
    kernel = our_kernel(torch.tensor([[[0.3]], [[0.8]]]), batch_shape=[2]).to(device)
    found, expected = kernel(x, y).to_dense(), gram(x, y, kernel.base_kernel.lengthscale, kernel.outputscale)
    assert_close(found, expected)
    assert_same_gradients(found, expected, [x, y, *kernel.parameters()])


@pytest.mark.parametrize("space", [gm.Sphere(99), gm.Sphere(99).chordal, Manhattan()], ids=repr)
def test_memory_does_not_grow_with_the_dimension(space):
    x = gm.Sphere(99).random(700, dtype=torch.float64).requires_grad_()
    with PeakMemory() as memory:
        gm.MetricKernel(space, gm.Exponential())(x).to_dense().sum().backward()
    assert memory.peak < 4 * 700**2 * 8


VALID = [
    *[(space, profile) for space in (gm.Circle(), SPHERE, gm.Sphere(3)) for profile in ROUGH + COMPACT],
    *[
        (space, profile)
        for space in (gm.Circle().chordal, SPHERE.chordal)
        for profile in ROUGH + SMOOTH + COMPACT
    ],
    (gm.Euclidean(6), gm.Wendland(2, max_dimension=6)),
]


@pytest.mark.parametrize(("space", "profile"), VALID, ids=repr)
def test_accepted_pairs_are_positive_definite_wherever_training_goes(space, profile):
    kernel = gm.MetricKernel(space, profile, batch_shape=[6]).double()
    kernel.raw_lengthscale.data.copy_(torch.tensor([-4, -1, 0, 2, 8, 50]).view(6, 1, 1))
    assert torch.linalg.eigvalsh(kernel(space.random(100, dtype=torch.float64)).to_dense()).min() > -1e-11


@pytest.mark.parametrize("space", [gm.Circle(), SPHERE], ids=repr)
@pytest.mark.parametrize("profile", SMOOTH, ids=repr)
def test_refused_pairs_really_fail(space, profile):
    with pytest.raises(gm.InvalidKernelError, match=r"Feragen.*Use ChordalKernel"):
        gm.GeodesicKernel(space, profile)
    kernel = gm.GeodesicKernel(space, profile, allow_indefinite=True).double()
    kernel.lengthscale = 3.0
    assert torch.linalg.eigvalsh(kernel(space.random(100, dtype=torch.float64)).to_dense()).min() < -1e-2


@pytest.mark.parametrize(
    "space", [gm.Euclidean(4), gm.Sphere(3).chordal, gm.Sphere(5), Manhattan()], ids=repr
)
def test_compact_profiles_need_a_low_dimension(space):
    with pytest.raises(gm.InvalidKernelError):
        gm.MetricKernel(space, gm.Wendland())


def test_the_support_cannot_exceed_half_the_circumference():
    earth = gm.Sphere(2, radius=6371.0)
    kernel = gm.GeodesicKernel(earth, gm.Wendland(), lengthscale_constraint=Interval(1, math.pi * 6371))
    for constraint in (Positive(), Interval(1, 20_100), Interval(1, 100, transform=None)):
        with pytest.raises(gm.InvalidKernelError, match="up to 20015"):
            gm.GeodesicKernel(earth, gm.Wendland(), lengthscale_constraint=constraint)
        with pytest.raises(gm.InvalidKernelError):
            kernel.register_constraint("raw_lengthscale", constraint)
    with pytest.raises(ValueError, match="within"):
        kernel.lengthscale = 20_100
    with pytest.raises(AttributeError, match="new kernel"):
        kernel.profile = gm.Gaussian()


def test_batch_indexing_keeps_active_dims():
    kernel = gm.ChordalKernel(gm.Euclidean(2), gm.Gaussian(), batch_shape=[2], active_dims=[3, 1])
    kernel.lengthscale = [[[0.5]], [[2.0]]]
    x = torch.randn(5, 4)
    assert_close(kernel[1](x).to_dense(), kernel(x).to_dense()[1], 1e-6)
    assert_close(kernel.expand_batch((3, 2))(x).to_dense(), kernel(x).to_dense(), 1e-6)


def test_a_diagonal_as_long_as_the_batch():
    assert gm.ChordalKernel(SPHERE, gm.Gaussian(), batch_shape=[3])(SPHERE.random(3), diag=True).shape == (
        3,
        3,
    )


def test_a_lengthscale_keeps_all_its_digits_through_a_pickle():
    kernel = gm.ChordalKernel(
        SPHERE, gm.Gaussian(), lengthscale_prior=gpytorch.priors.GammaPrior(2, 2)
    ).double()
    kernel.lengthscale = 0.1
    assert pickle.loads(pickle.dumps(kernel)).lengthscale.item() == pytest.approx(0.1, rel=1e-14)


def test_misspelt_arguments_are_refused():
    with pytest.raises(TypeError, match="lenghtscale_prior"):
        gm.ChordalKernel(SPHERE, gm.Gaussian(), lenghtscale_prior=None)
    with pytest.raises(TypeError, match="Expected a profile"):
        gm.ChordalKernel(SPHERE, gm.Gaussian)
