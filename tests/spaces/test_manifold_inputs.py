"""Converters, random points, and what is and is not accepted as a point."""

import math

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch
from scipy.spatial.transform import Rotation

import gpytorch_metric as gm

from .test_manifold_distances import NEW, random, tensor

SO3, SE3 = gm.SpecialOrthogonal(3), gm.SpecialEuclidean(3)
ROTATIONS = Rotation.concatenate(
    [
        Rotation.from_quat(np.random.default_rng(0).normal(size=(20, 4))),
        Rotation.identity(),
        Rotation.from_rotvec(np.pi * np.eye(3)),
    ]
)
close = torch.testing.assert_close


@pytest.mark.parametrize("scalar_first", [True, False])
def test_rotation_converters_match_scipy(scalar_first):
    wanted = tensor(ROTATIONS.as_matrix()).flatten(1)
    q = np.roll(ROTATIONS.as_quat(), int(scalar_first), -1)
    x = SO3.from_quaternion(pd.DataFrame(q), scalar_first=scalar_first)
    close(x, wanted)
    assert x.equal(SO3.from_quaternion(-q, scalar_first=scalar_first))
    close(SO3.from_rotvec(ROTATIONS.as_rotvec()), wanted)
    close(SO3.from_matrix(ROTATIONS.as_matrix()), wanted)
    close((SO3.to_quaternion(x, scalar_first=scalar_first) * tensor(q)).sum(-1).abs(), tensor([1] * len(q)))


@pytest.mark.parametrize("scalar_first", [True, False])
def test_pose_converters_match_scipy(scalar_first):
    positions = np.random.default_rng(0).normal(size=(len(ROTATIONS), 3)) * 100
    transforms = pytest.importorskip("scipy", "1.16").spatial.transform
    motions = transforms.RigidTransform.from_components(positions, ROTATIONS)
    x = SE3.from_pose(positions, ROTATIONS.as_matrix())
    close(SE3.from_pose(positions, SO3.from_rotvec(ROTATIONS.as_rotvec())), x)
    close(SE3.from_matrix(motions.as_matrix()), x)
    close(SE3.to_matrix(x), tensor(motions.as_matrix()))
    for sign in (1, -1):
        q = sign * motions.as_dual_quat(scalar_first=scalar_first)
        close(SE3.from_dual_quaternion(q, scalar_first=scalar_first), x)


@pytest.mark.parametrize("pattern", ["{}", "q{}", "pose.{}_raw"])
def test_the_names_of_a_quaternions_columns_must_agree_with_its_order(pattern):
    rotations, poses = gm.SpecialOrthogonal(3), gm.SpecialEuclidean(3)
    table = pd.DataFrame([[1.0, 0, 0, 0]], columns=[pattern.format(letter) for letter in "wxyz"])
    assert rotations.from_quaternion(table, scalar_first=True).equal(torch.eye(3).double().view(1, 9))
    for convert, q in (
        (rotations.from_quaternion, table),
        (rotations.from_quaternion, table.iloc[0]),
        (poses.from_dual_quaternion, table.join(0 * table, rsuffix="_dual")),
    ):
        with pytest.raises(ValueError, match="stands for the order x, y, z, w"):
            convert(q, scalar_first=False)


def test_quaternion_order_has_no_default():
    with pytest.raises(TypeError, match="scalar_first"):
        SO3.from_quaternion([1, 0, 0, 0])


def test_one_item_makes_one_row():
    assert SO3.from_matrix(np.eye(3, dtype=int)).shape == SO3.from_rotvec([0, 0, 0]).shape == (1, 9)
    assert SE3.from_matrix(np.eye(4)).shape == (1, 12)
    assert gm.SpecialOrthogonal(2).from_angle(1.0).shape == gm.SPD(2).from_matrix(np.eye(2)).shape == (1, 4)
    close(gm.Simplex(3).from_counts([2, 0, 6]), tensor([[0.25, 0, 0.75]]))


def test_poincare_coordinates():
    space, ball = gm.Hyperbolic(2), tensor([[0, 0], [0.3, -0.4], [0, -math.tanh(10)]])
    x = space.from_poincare(ball)
    close(space.distance(x[0], x), 2 * ball.norm(dim=-1).atanh())
    close(space.to_poincare(x), ball)


def test_any_basis_gives_its_subspace():
    space = gm.Grassmann(5, 2)
    x = random(space, 6)
    mixed = space.to_matrix(x) @ tensor([[1e-8, 3e8], [2e-8, -1e8]])
    assert space.distance(x, space.from_matrix(mixed)).max() < 1e-14


@pytest.mark.parametrize("space", NEW, ids=repr)
def test_rounding_to_five_decimals_is_ordinary(space, dtype):
    x = random(space, 50)
    assert space.distance(x.to(dtype), x.round(decimals=5).to(dtype)).max() < 5e-3


def test_random_rotations_and_histograms_are_uniform():
    angles = SO3.distance(random(SO3, 4000), random(SO3, 1))
    assert scipy.stats.kstest(angles, lambda t: (t - np.sin(t)) / np.pi).pvalue > 0.01
    assert random(gm.Stiefel(4, 2), 4000).mean(0).abs().max() < 0.04
    assert scipy.stats.kstest(random(gm.Simplex(4), 4000)[:, 0], "beta", (0.5, 1.5)).pvalue > 0.01


@pytest.mark.parametrize(
    ("space", "row", "cause"),
    [
        (SO3, np.diag([1, 1, -1]), "reflection"),
        (SO3, 2 * np.eye(3), "orthonormal"),
        (SO3, np.full(9, np.nan), "not finite"),
        (gm.SpecialOrthogonal(2), [0, 1, 1, 0], "reflection"),
        (gm.SpecialEuclidean(2), [5, 5, 0, 1, 1, 0], "reflection"),
        (gm.SpecialEuclidean(2), [np.inf, 5, 1, 0, 0, 1], "not finite"),
        (gm.SPD(2), [1, 2, 2, 1], "not positive definite: its smallest eigenvalue is -1"),
        (gm.SPD(2), [1e-12, 0, 1e-13, 1e-12], "not symmetric"),
        (gm.LogCholeskySPD(2), [1, 1, 1, 1], "not positive definite"),
        (gm.BuresWassersteinSPD(2), [-1, 0, 0, 1], "not positive definite"),
        (gm.Hyperbolic(2), [-1, 0, 0], "not on the hyperboloid"),
        (gm.Hyperbolic(2), [1e200, 1e200, 0], "overflow"),
        (gm.Hyperbolic(2), [1, np.nan, 0], "not finite"),
        (gm.ProjectiveSpace(2), [0, 0, 0], "unit vector"),
        (gm.Stiefel(2, 2), [1, 1, 0, 0], "orthonormal"),
        (gm.Grassmann(3, 1), [1, 1, 0], "from_matrix"),
        (gm.Simplex(3), [1.1, 0, -0.1], "negative"),
        (gm.Simplex(3), [20, 30, 50], "sums to 100.*from_counts"),
    ],
)
def test_bad_points_are_named(space, row, cause):
    x = random(space, 4)
    x[2] = tensor(row).flatten()
    for call in (space.check_points, lambda x: gm.ChordalKernel(space, gm.Gaussian())(x).to_dense()):
        with pytest.raises(ValueError, match=f"Row 2 of .*{cause}"):
            call(x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: SO3.from_matrix([np.eye(3), -np.eye(3)]), "Row 1 .*reflection"),
        (lambda: SO3.from_matrix(np.eye(4)), r"shape \(..., 3, 3\)"),
        (lambda: SO3.check_points(ROTATIONS.as_quat()), "from_quaternion"),
        (lambda: SO3.from_quaternion([[1, 0, 0, 0], [0, 0, 0, 0]], scalar_first=True), "Row 1 .*length 0"),
        (lambda: gm.SpecialOrthogonal(2).from_rotvec([0, 0, 1]), "3 dimensions"),
        (lambda: SE3.from_matrix(np.eye(4) + np.eye(4, k=-3)), "Row 0 .*transpose"),
        (lambda: SE3.from_pose(np.zeros((3, 3)), random(SO3, 2)), "one of each"),
        (lambda: SE3.from_dual_quaternion([1, 0, 0, 0, 1, 0, 0, 0], scalar_first=True), "Row 0 .*orthogonal"),
        (lambda: gm.Hyperbolic(2).from_poincare([[0, 0], [1, 0]]), "Row 1 .*strictly inside"),
        (lambda: gm.Grassmann(3, 2).from_matrix(np.ones((3, 2))), "Row 0 .*dependent"),
        (lambda: gm.Simplex(2).from_counts([[1, 1], [0, 0]]), "Row 1 .*all zero"),
        (lambda: gm.Torus(2, period=(1, 2, 3)), "one period or 2"),
        (lambda: gm.Torus(2, period=(1, 0)), "positive"),
        (lambda: gm.Stiefel(2, 3), "n must be a whole number of at least 3"),
        (lambda: gm.Grassmann(3, 3), "n must be a whole number of at least 4"),
    ],
)
def test_bad_arguments_are_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("fill", [-3.4028235e38, 1e34])
def test_a_fill_value_is_no_angle(fill):
    with pytest.raises(ValueError, match=r"Row 1 of the rotation vectors .* too large"):
        gm.SpecialOrthogonal(3).from_rotvec([[0.1, 0.2, 0.3], [0.0, fill, 0.0]])
    with pytest.raises(ValueError, match=r"Row 1 of the angles .* too large"):
        gm.SpecialOrthogonal(2).from_angle([1e6, fill])
