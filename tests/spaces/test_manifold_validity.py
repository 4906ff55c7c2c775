"""Each declared class, with a set of points that shows the next class up to be false."""

import itertools
import math

import numpy as np
import pytest
import torch
from gpytorch.kernels import ScaleKernel

import gpytorch_metric as gm

from .test_manifold_distances import random, rotation, tensor

PI = math.pi
QUARTERS = tensor([0, 1, 2, 3]) * PI / 2
AXES = tensor([[1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 1], [1, 1, -1], [1, -1, 1], [-1, 1, 1]])
AXES = AXES / AXES.norm(dim=-1, keepdim=True)
AXIS_WEIGHTS = [4] * 3 + [-3] * 4
HALF_TURNS = gm.SpecialOrthogonal(3).from_rotvec(AXES * PI)
PLANAR = gm.SpecialOrthogonal(2)


def ellipse(a, b, degrees):
    turn = rotation(2, math.radians(degrees))
    return turn @ tensor([a, b]).diag() @ turn.T


def padded(matrices, n):
    return torch.stack([torch.block_diag(m, torch.eye(n - len(m), dtype=m.dtype)) for m in matrices]).flatten(
        1
    )


STAR = [
    [math.cosh(1), math.sinh(1) * math.cos(a), math.sinh(1) * math.sin(a)]
    for a in (0, 2 * PI / 3, -2 * PI / 3)
]
ELLIPSES = [ellipse(1e3, 1e-3, 22.5 * k) for k in range(8)] + [
    ellipse(10.0**e, 10.0**e, 0) for e in (-3, -1, 1, 3)
]
NEEDLES = [ellipse(a, 0.01, t) for a in (4, 25) for t in (0, 45, 90, 135)]
CYLINDER = gm.SpecialEuclidean(2).from_pose(
    tensor([[1, 0], [-1, 0], [0, 0], [0, 0], [0, 0]]) * PI / 4, PLANAR.from_angle(QUARTERS[[0, 0, 2, 1, 3]])
)

NOT_HILBERTIAN = [
    (gm.Torus(1), QUARTERS[:, None], [1, -1, 1, -1], 2 * PI**2),
    (PLANAR, PLANAR.from_angle(QUARTERS), [1, -1, 1, -1], 2 * PI**2),
    (gm.ProjectiveSpace(1), PLANAR.from_angle(QUARTERS / 2)[:, :2], [1, -1, 1, -1], PI**2 / 2),
    (gm.Hyperbolic(2), tensor([*STAR, [1, 0, 0]]), [1, 1, 1, -3], 1.176),
    (gm.Simplex(3), tensor([[1, 0, 0], [0, 1, 0], [0.5, 0.5, 0], [0, 0, 1]]), [5, 5, -9, -1], 29.61),
]
NOT_NEGATIVE_TYPE = [
    (gm.Torus(2), tensor([[0, 0], [0, 2], [2, 0], [1, 1], [3, 3]]) * PI / 2, [2, 2, 2, -3, -3], 5.837),
    (gm.SpecialEuclidean(2), CYLINDER, [1, 1, 2, -2, -2], 0.9486),
    (gm.ProjectiveSpace(2), AXES, AXIS_WEIGHTS, 8.609),
    (gm.Grassmann(3, 1), AXES, AXIS_WEIGHTS, 8.609),
    (gm.Grassmann(3, 2), torch.linalg.svd(AXES[..., None]).U[..., 1:].flatten(1), AXIS_WEIGHTS, 8.609),
    (gm.SpecialOrthogonal(3), HALF_TURNS, AXIS_WEIGHTS, 2 * 8.609),
    (gm.SpecialOrthogonal(4), padded(HALF_TURNS.view(-1, 3, 3), 4), AXIS_WEIGHTS, 2 * 8.609),
    (
        gm.SpecialEuclidean(3),
        gm.SpecialEuclidean(3).from_pose([0, 0, 0], HALF_TURNS),
        AXIS_WEIGHTS,
        2 * 8.609,
    ),
    *[(gm.SPD(n), padded(ELLIPSES, n), [1] * 8 + [-2] * 4, 9.181) for n in (2, 3, 4)],
    *[(gm.BuresWassersteinSPD(n), padded(NEEDLES, n), [1, -1] * 4, 0.1178) for n in (2, 3)],
]
WITNESSES = [(2, *case) for case in NOT_HILBERTIAN] + [(1, *case) for case in NOT_NEGATIVE_TYPE]


@pytest.mark.parametrize(
    ("power", "space", "x", "weights", "value"), WITNESSES, ids=[repr(w[1]) for w in WITNESSES]
)
def test_witness(power, space, x, weights, value):
    c = tensor(weights)
    assert c.sum() == 0
    assert (c @ space.pairwise(x, x) ** power @ c).item() == pytest.approx(value, rel=5e-4)
    assert c @ space.chordal.pairwise(x, x) ** 2 @ c < 1e-9
    assert space.validity == (gm.Validity.NEGATIVE_TYPE if power == 2 else gm.Validity.NEITHER)
    with pytest.raises(gm.InvalidKernelError, match="Use ChordalKernel"):
        gm.GeodesicKernel(space, gm.PoweredExponential(power))


def test_the_hyperbolic_chord_is_not_the_one_of_the_lorentz_embedding():
    space, c = gm.Hyperbolic(2), tensor([1, -2, 1])
    x = tensor([[math.cosh(r), math.sinh(r), 0] for r in (0, 3, 6)])
    assert (c @ (2 * (space.pairwise(x, x) / 2).sinh()) @ c).item() == pytest.approx(6.003, rel=5e-4)
    assert c @ space.chordal.pairwise(x, x) ** 2 @ c < 0


def test_the_projective_chord_is_not_the_shorter_one_of_the_sphere():
    space, c = gm.ProjectiveSpace(2), tensor([-3, -3, -3, 3, 2, 2, 2])
    x = tensor([[1, 1, 0], [1, -1, 0], [0, 0, 1], [1, 0, -1], [1, 0, 1], [1, -2, 1], [1, 2, 1]])
    x = x / x.norm(dim=-1, keepdim=True)
    assert (c @ (2 * (space.pairwise(x, x) / 2).sin()) @ c).item() == pytest.approx(1.108, rel=5e-4)
    assert c @ space.chordal.pairwise(x, x) ** 2 @ c < 0


@pytest.mark.parametrize(
    ("space", "largest"),
    [
        (gm.SpecialOrthogonal(3), PI),
        (gm.ProjectiveSpace(3), PI / 2),
        (gm.Grassmann(3, 2), PI / 2),
        (gm.Torus(3, period=(2, 3, 4)), 1),
        (gm.SpecialEuclidean(2, rotation_weight=0.5), PI / 2),
        (gm.Simplex(4), 2 * PI),
    ],
    ids=repr,
)
def test_compact_profiles_are_valid_up_to_the_largest_support(space, largest):
    assert space.compact_support.largest == largest
    x = random(space, 200)
    distances = space.pairwise(x, x)
    for profile, share in itertools.product((gm.Askey(), gm.Wendland(4), gm.Spherical()), (1, 0.5)):
        gm.GeodesicKernel(space, profile)
        assert torch.linalg.eigvalsh(profile(distances / (share * largest)))[0] > -1e-10


@pytest.mark.parametrize(
    "space",
    [gm.SpecialOrthogonal(4), gm.SpecialEuclidean(3), gm.Torus(4), gm.Hyperbolic(2), gm.SPD(2)],
    ids=repr,
)
def test_compact_profiles_are_refused_without_a_proof(space):
    with pytest.raises(gm.InvalidKernelError):
        gm.GeodesicKernel(space, gm.Askey())


def test_magnetometer_reference(data_folder):
    data = np.genfromtxt(data_folder / "so3_broad21_magnetometer.csv", delimiter=",", names=True)
    space = gm.SpecialOrthogonal(3)
    x = space.from_quaternion(np.stack([data[f"q{axis}"] for axis in "wxyz"], -1), scalar_first=True)
    y = tensor(data["mag_x_uT"])
    test = np.floor(data["time_s"] / 2) % 5 == 0
    model = gm.MetricGP(x[~test][::4], y[~test][::4], ScaleKernel(gm.ChordalKernel(space, gm.Matern(2.5))))
    gm.fit(model, progress=False)
    with torch.no_grad():
        error = (model(x[test]).mean - y[test]).square().mean().sqrt()
    print(f"RMSE {error:.4f}")
    assert error <= 1.58
