import copy
import math
import pickle

import gpytorch
import pytest
import torch
from gpytorch.constraints import Interval
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel

import gpytorch_metric as gm

SPHERE = gm.Sphere(2)


def risky(space, profile, **options):
    return gm.MetricKernel(space, profile, allow_indefinite=True, **options)


class GreatCircleRBF(gpytorch.kernels.Kernel):
    has_lengthscale = True

    def forward(self, x1, x2, **_):
        return torch.exp(-((x1 @ x2.mT).clamp(-1, 1).acos() / self.lengthscale).square() / 2)


class GreatCircleExponential(GreatCircleRBF):
    def forward(self, x1, x2, **_):
        return torch.exp(-(x1 @ x2.mT).clamp(-1, 1).acos() / self.lengthscale)


class Taxicab(gm.Space):
    def __init__(self, validity):
        self.validity = validity

    def distance(self, x, y):
        return (x - y).abs().sum(-1)


@pytest.mark.parametrize(
    ("space", "profile"),
    [
        (SPHERE, gm.Gaussian()),
        (gm.Sphere(2, radius=6371.0), gm.Matern(1.5)),
        (gm.SpecialOrthogonal(3), gm.Exponential()),
        (gm.Torus(2), gm.Exponential()),
        # Random points refute none of the rest: they have to be moved.
        (gm.SPD(2), gm.Exponential()),
        (gm.SPD(3), gm.Exponential()),
        (gm.Sphere(30), gm.PoweredExponential(1.1)),
    ],
    ids=repr,
)
def test_a_counterexample_is_found_without_points_and_can_be_reproduced(space, profile, device):
    kernel = risky(space, profile).to(device)
    before, random_state = copy.deepcopy(kernel.state_dict()), torch.get_rng_state()
    report = gm.check_positive_definite(kernel)
    assert report.status == "refuted"
    torch.testing.assert_close(kernel.state_dict(), before, rtol=0, atol=0)
    assert kernel.training and kernel.raw_lengthscale.requires_grad and kernel.raw_lengthscale.grad is None
    assert torch.get_rng_state().equal(random_state)

    gram = profile(space.pairwise(report.points, report.points) / report.lengthscale)
    assert torch.linalg.eigvalsh(gram)[0].item() == pytest.approx(report.min_eigenvalue, rel=1e-6)
    assert report.min_eigenvalue < -1e-7
    assert report.lengthscale in report.failed and min(report.passed) < min(report.failed)


def test_the_report_lists_lengthscales_and_alternatives():
    report = pickle.loads(pickle.dumps(gm.check_positive_definite(risky(SPHERE, gm.Gaussian()))))
    text = " ".join(str(report).split())
    assert text.startswith("Refuted") and f"{report.passed[0]:.3g}" in text
    assert "ChordalKernel(Sphere" in text and "IntrinsicMaternKernel(Sphere" in text
    with pytest.raises(TypeError, match="status"):
        bool(report)


@pytest.mark.parametrize(
    "kernel",
    [
        gm.GeodesicKernel(SPHERE, gm.Exponential()),
        risky(SPHERE.chordal, gm.Gaussian()),
        gm.GeodesicKernel(SPHERE, gm.Wendland()),
        ScaleKernel(gm.IntrinsicMaternKernel(SPHERE, 1.5)) + RBFKernel() * MaternKernel(),
        gm.InvariantKernel(gm.ExtrinsicKernel(torch.nn.Linear(2, 3), gm.Gaussian()), -torch.eye(2)),
    ],
    ids=["exponential", "allowed but valid", "compact", "composite", "invariant"],
)
def test_theorems_need_no_points(kernel):
    report = gm.check_positive_definite(kernel)
    assert (report.status, report.points, report.passed) == ("guaranteed", None, ())


def test_a_compact_profile_without_its_bound_is_refuted():
    report = gm.check_positive_definite(risky(SPHERE, gm.Wendland()))
    assert report.status == "refuted" and min(report.failed) > math.pi


def test_only_lengthscales_within_the_constraint_count_and_passing_proves_nothing():
    kernel = risky(SPHERE, gm.Gaussian(), lengthscale_constraint=Interval(0.01, 0.1))
    report = gm.check_positive_definite(kernel)
    assert report.status == "unknown" and max(report.passed) <= 0.1 and not report.failed


def test_any_kernel_is_tested_on_given_points(dtype, device):
    points = SPHERE.random(100, dtype=dtype, device=device)
    assert gm.check_positive_definite(ScaleKernel(GreatCircleRBF()).to(points), points).status == "refuted"
    assert "no points" in gm.check_positive_definite(GreatCircleRBF()).reason


def test_rounding_is_not_a_counterexample(dtype):
    points = torch.nn.functional.normalize(1 + 1e-3 * torch.randn(150, 3, dtype=dtype), dim=-1).repeat(2, 1)
    kernel = GreatCircleExponential().double()
    kernel.lengthscale = 0.01
    assert torch.linalg.eigvalsh(kernel(points.double()).to_dense())[0] < 0
    assert gm.check_positive_definite(kernel, points.numpy()).status == "unknown"
    smooth = risky(Taxicab(gm.Validity.UNKNOWN), gm.Gaussian())
    assert gm.check_positive_definite(smooth, torch.rand(300, dtype=dtype)).status == "unknown"


def test_an_altered_stock_kernel_loses_its_theorem():
    class Arc(MaternKernel):
        forward = GreatCircleRBF.forward

    assert gm.check_positive_definite(Arc(), SPHERE.random(50)).status == "refuted"
    negative = ScaleKernel(RBFKernel(), outputscale_constraint=Interval(-2, 1))
    assert gm.check_positive_definite(negative, torch.randn(5, 2)).status == "refuted"


class Boxy(gm.Gaussian):
    def __call__(self, r):
        return torch.exp(-(r**8))


def test_no_guarantee_rests_on_an_untested_word():
    points = torch.rand(40, 2, dtype=torch.float64)
    squares = gm.MetricSpace.from_objects(range(20), lambda a, b: (a - b) ** 2, gm.Validity.HILBERTIAN)
    for kernel, given in (
        (gm.ExtrinsicKernel(torch.sin, Boxy()), points),
        (gm.MetricKernel(squares, gm.Gaussian()), None),
        (gm.MetricKernel(gm.MMD(1, 3, 1.0, Boxy()), gm.Gaussian()), None),
        (gpytorch.kernels.PolynomialKernel(power=-1), points),
        (gpytorch.kernels.PolynomialKernel(power=torch.tensor(0.5)), points),
    ):
        assert gm.check_positive_definite(kernel, given).status == "refuted", kernel
    assert "declared" not in str(
        gm.check_positive_definite(gm.MetricKernel(gm.SquareRoot(gm.Sphere(2)), gm.Gaussian()))
    )


def test_an_isometry_is_guaranteed_only_where_training_keeps_it():
    def swapped(**options):
        base = gm.MetricKernel(gm.Euclidean(2), gm.Gaussian(), **options)
        return gm.check_positive_definite(gm.InvariantKernel(base, [[0, 1], [1, 0]], isometric=True))

    assert swapped().status == "guaranteed" and "declared" in swapped().reason
    assert swapped(ard_num_dims=2).status == "unknown"


def test_a_declared_class_is_tested():
    points = torch.randn(60, 2)
    wrong = gm.check_positive_definite(
        gm.MetricKernel(Taxicab(gm.Validity.HILBERTIAN), gm.Gaussian()), points
    )
    assert wrong.status == "refuted" and "declares is wrong" in wrong.reason
    right = gm.MetricKernel(Taxicab(gm.Validity.NEGATIVE_TYPE), gm.Exponential())
    assert gm.check_positive_definite(right, points).status == "guaranteed"
    declared = gm.MetricSpace(Taxicab(None).distance, validity=gm.Validity.HILBERTIAN)
    assert gm.check_positive_definite(gm.MetricKernel(declared, gm.Gaussian()), points).status == "refuted"


def test_products_and_batches_find_their_own_points():
    place = ScaleKernel(risky(SPHERE, gm.Gaussian(), active_dims=[1, 2, 3]))
    report = gm.check_positive_definite(place * MaternKernel(active_dims=[0]))
    assert report.status == "refuted" and report.points.shape[1] == 4 and len(report.lengthscale) == 2
    assert gm.check_positive_definite(risky(SPHERE, gm.Gaussian(), batch_shape=[2])).status == "refuted"


def test_an_asymmetric_kernel_is_refuted():
    class Lopsided(gpytorch.kernels.Kernel):
        def forward(self, x1, x2, **_):
            return torch.exp(-(x1 - x2.mT).abs()) + 0.1 * (x1 - x2.mT)

    report = gm.check_positive_definite(Lopsided(), torch.arange(5.0))
    assert report.status == "refuted" and "transpose" in report.reason


def test_bad_input():
    kernel = risky(SPHERE, gm.Gaussian())
    with pytest.raises(TypeError, match="Expected a kernel"):
        gm.check_positive_definite(SPHERE)
    with pytest.raises(ValueError, match="Row 1 of the points has length 2"):
        gm.check_positive_definite(kernel, [[1.0, 0, 0], [0, 2, 0]])
    with pytest.raises(ValueError, match="Row 0 of points is not finite"):
        gm.check_positive_definite(kernel, [[math.nan, 0, 0]])


@pytest.mark.parametrize("count", [6, 300], ids=["at the test points", "at the data"])
def test_a_model_whose_kernel_has_turned_indefinite_raises(count, dtype, device):
    x = SPHERE.random(count, dtype=dtype, device=device)
    test = SPHERE.random(200, dtype=dtype, device=device)
    kernel = risky(SPHERE, gm.Gaussian())
    model = gm.MetricGP(x, x[:, 0], kernel, noise=1e-3).eval()
    kernel.lengthscale = 0.1
    assert (model(test).variance > 0).all()
    kernel.lengthscale = 2.0
    with pytest.raises(gm.FactorizationError, match="valid kernel"):
        _ = model(test).variance
