import math

import mpmath
import numpy as np
import pytest
import torch

import gpytorch_metric as gm

from ..oracle import assert_close

EARTH = gm.Sphere(2, radius=6_371_000.0)
SPACES = [gm.Euclidean(3), gm.Circle(24), gm.Circle().chordal, EARTH, EARTH.chordal, gm.Sphere(40)]


def exact_angle(x, y):
    with mpmath.workdps(60):
        x, y = (mpmath.matrix(point.tolist()) for point in (x, y))
        return float(mpmath.acos(mpmath.fdot(x, y) / mpmath.norm(x) / mpmath.norm(y)).real)


@pytest.mark.parametrize("space", SPACES, ids=repr)
def test_zero_at_equal_points_with_finite_gradients(space, dtype, device):
    x = space.random(400, dtype=dtype, device=device).requires_grad_()
    matrix = space.pairwise(x, x.T.contiguous().T)
    assert matrix.dtype == dtype and not matrix.diagonal().any() and not space.distance(x, x).any()
    assert torch.autograd.grad(matrix.sum() + space.distance(x, x).sum(), x)[0].isfinite().all()


@pytest.mark.parametrize("space", SPACES, ids=repr)
def test_gradients_match_finite_differences(space):
    x, y = (space.random(n, dtype=torch.float64).requires_grad_() for n in (3, 2))
    scale = space.pairwise(x, y).max().item()
    assert torch.autograd.gradcheck(lambda a, b: space.pairwise(a, b) / scale, (x, y))


def test_one_metre_on_earth(device):
    lat, lon = np.linspace(-89, 89, 50), np.linspace(-180, 360, 50)
    x, y = (
        EARTH.from_latlon(lat=lat + shift, lon=lon).to(device)
        for shift in (0, math.degrees(1 / EARTH.radius))
    )
    for space in (EARTH, EARTH.chordal):
        assert_close(space.distance(x, y), x.new_ones(()), 1e-7)
        assert_close(space.pairwise(x, y).diagonal(), x.new_ones(()), 1e-7)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("gap", [0, 1e-9, 1e-4, 0.5])
def test_near_and_antipodal_points(sign, gap, dtype):
    sphere = gm.Sphere(2)
    x = sphere.random(20, dtype=dtype)
    y = torch.nn.functional.normalize(sign * x + gap * torch.randn_like(x), dim=-1).requires_grad_()
    expected = torch.tensor([exact_angle(*pair) for pair in zip(x, y, strict=True)], dtype=torch.float64)
    found = sphere.pairwise(x, y).diagonal()
    assert_close(found, expected, 2 * torch.finfo(dtype).eps)
    assert torch.autograd.grad(found.sum(), y)[0].isfinite().all()


def test_flat_distances_far_from_the_origin():
    x = torch.tensor([[5e6, 5e6], [5e6 + 3, 5e6 + 4]]).repeat(30, 1)
    assert gm.Euclidean(2).pairwise(x, x)[0, :2].tolist() == [0, 5]


def test_circle_takes_any_winding(dtype):
    hours = torch.tensor([23, 1, 49, -11, 24e4 + 1], dtype=dtype)
    assert gm.Circle(24).pairwise(hours[:1], hours).tolist() == [[0, 2, 2, 10, 2]]
    chords = gm.Circle(24).chordal.pairwise(hours[:1], hours)
    assert_close(
        chords, 24 / math.pi * torch.sin(torch.tensor([0, 2, 2, 10, 2.0]).double() * math.pi / 24), 1e-6
    )


def test_latitude_and_longitude():
    x = EARTH.from_latlon(lat=[0, 0, 90, 90, 10, 10], lon=[0, 90, 12, 200, 190, -170])
    assert_close(x[:3], torch.eye(3), 1e-15)
    assert x[2].equal(x[3]) and x[4].equal(x[5])
    lat, lon = EARTH.to_latlon(x[4:])
    assert_close(torch.stack([lat[0], lon[0]]), torch.tensor([10, -170]))
    assert EARTH.from_latlon(lat=np.zeros((4, 1), "f4"), lon=np.zeros(5, "f4")).shape == (4, 5, 3)
    assert EARTH.from_latlon(lat=torch.zeros(2), lon=3.0).dtype == torch.float32


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: EARTH.from_latlon(lat=[0, 120], lon=[0, 40]), "Row 1 of lat is 120.*swapped"),
        (lambda: EARTH.from_latlon(lat=[0, 1], lon=[0, math.nan]), "Row 1 of lon is not finite"),
        (lambda: EARTH.from_latlon(lat=[0, 1], lon=[0, 1, 2]), "one of each"),
        (lambda: EARTH.check_points([[48.1, 11.5]]), "from_latlon"),
        (lambda: EARTH.distance([[1, 0, 0], [0, 0, 0]], [1, 0, 0]), "Row 1 .* has length 0"),
        (lambda: gm.Sphere(3).from_latlon(lat=0, lon=0), "describe Sphere"),
        (lambda: gm.Sphere(6371.0), "whole number"),
        (lambda: gm.Circle(0), "positive"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_lone_point_is_named_as_a_row():
    with pytest.raises(ValueError, match="Row 0 of the points has length 2"):
        gm.Sphere(2).to_latlon([2.0, 0.0, 0.0])
