import numpy as np
import pandas as pd
import pytest
import torch

import gpytorch_metric as gm
from gpytorch_metric.tracking import ContourTracker, SurfaceTracker, box, polygon

from .scenes import NOISE, manoeuvre, tumble


@pytest.fixture(params=[2, 3])
def dim(request):
    return request.param


def scans_of(dim, scans):
    return [frame.points for frame in (manoeuvre(scans=scans) if dim == 2 else tumble(60, scans=scans))]


def fed(dim, scans, noise=NOISE):
    tracker = ContourTracker(noise) if dim == 2 else SurfaceTracker(noise, basis=40)
    for scan in scans:
        tracker.step(scan)
    return tracker


def test_empty_scan_just_predicts(dim):
    scans = scans_of(dim, 4)
    expected = fed(dim, scans).predict(1.0)
    for empty in ([], np.zeros((0, dim)), torch.empty(0)):
        found = fed(dim, [empty, *scans, empty])
        assert found.outline().equal(expected.outline()) and found.covariance.equal(expected.covariance)
        assert found.weights.shape == (0,)
    with pytest.raises(RuntimeError, match="not started"):
        fed(dim, [[]]).outline()


def test_one_point_duplicates_and_a_point_at_the_centre(dim):
    scans = scans_of(dim, 12)
    assert fed(dim, [scans[0][0]]).contains(scans[0][0])
    assert fed(dim, [np.ones((9, dim))] * 3).contains(np.ones(dim))
    tracker = fed(dim, [scans[0][:1], *scans[1:]])
    np.testing.assert_allclose(tracker.centroid, fed(dim, scans).centroid, atol=0.1)
    before = tracker.outline()
    torch.testing.assert_close(tracker.update(tracker.position).outline(), before, atol=0.01, rtol=0)


def test_one_point_in_every_scan():
    rng = np.random.default_rng(0)
    tracker = ContourTracker(NOISE, acceleration=1e-3, angular_acceleration=1e-4, velocity=[0, 0])
    for angle in rng.uniform(0, 2 * np.pi, 300):
        tracker.step(2 * np.array([np.cos(angle), np.sin(angle)]) + rng.normal(0, 0.1, 2))
    np.testing.assert_allclose(tracker.outline().norm(dim=1), 2, atol=0.3)


@pytest.mark.parametrize("index", [0, 1, 2, 6, 19])
def test_outlier_moves_the_outline_by_under_5_cm(dim, index):
    scans = scans_of(dim, index + 1)
    outlier = scans[-1].mean(0) + np.eye(dim)[1] * 20
    spoilt = fed(dim, [*scans[:-1], np.vstack((scans[-1], outlier))])
    assert (spoilt.outline() - fed(dim, scans).outline()).norm(dim=1).max() < 0.05
    assert spoilt.weights[-1] < 0.01


def test_scan_of_one_outlier_is_ignored(dim):
    scans = scans_of(dim, 20)
    spoilt = fed(dim, [*scans, scans[-1][:1] + 20])
    assert (spoilt.outline() - fed(dim, [*scans, []]).outline()).norm(dim=1).max() < 0.05


def test_a_call_that_raises_changes_nothing(dim):
    scans = scans_of(dim, 3)
    tracker, broken = fed(dim, scans[:2]), scans[2].copy()
    broken[7, 1] = np.nan
    for call, message in (
        (lambda: tracker.step(broken), "Row 7 of the points is not finite"),
        (lambda: tracker.step(scans[2], -0.1), "dt must be"),
        (lambda: tracker.predict(float("nan")), "dt must be"),
        (lambda: tracker.step(scans[2].T), rf"shape \(M, {dim}\)"),
        (lambda: tracker.step(scans[2], sensor=[np.inf] * dim), "sensor"),
        (lambda: tracker.update(scans[2][:2], [0, 1]), "Row 1 of labels"),
        (lambda: tracker.step(np.r_[scans[2], np.full((1, dim), 3.4e38)]), "too large"),
        (lambda: tracker.predict(1e200), "time since the last"),
        (lambda: tracker.mesh(2), "at least"),
        (lambda: tracker.band(level=95), "probability"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    assert tracker.step(pd.DataFrame(scans[2])).outline().equal(fed(dim, scans).outline())


def test_nearly_exact_points():
    angles = np.linspace(0, 2 * np.pi, 50, endpoint=False)
    tracker = fed(2, [np.c_[np.cos(angles), np.sin(angles)]] * 30, noise=1e-16)
    np.testing.assert_allclose(tracker.outline().norm(dim=1), 1, atol=1e-3)


def test_float32_map_coordinates_warn():
    with pytest.warns(UserWarning, match="float64"):
        fed(2, [(scans_of(2, 1)[0] + 5e6).astype(np.float32)])


def test_changed_hyperparameters_never_go_unnoticed():
    tracker = ContourTracker(NOISE, position=[0, 0], size=1)
    narrow = tracker.band()[1].norm(dim=1).mean()
    tracker.kernel.outputscale = 1.0
    assert tracker.band()[1].norm(dim=1).mean() > narrow + 0.5
    tracker.step(scans_of(2, 1)[0]).kernel.outputscale = 0.2
    with pytest.raises(RuntimeError, match="reset"):
        tracker.predict(1)
    assert tracker.reset().predict(1).started


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": 0}, "noise must be"),
        ({"noise": np.eye(2)}, "noise must be one"),
        ({"kernel": gm.ChordalKernel(gm.Sphere(2), gm.Gaussian())}, "Circle"),
        ({"motion": "bicycle"}, "one of"),
        ({"symmetry": "left"}, "one of"),
        ({"interior": 2}, "share"),
        ({"objects": 0}, "at least 1"),
        ({"position": [1, 2, 3]}, "position must have shape"),
        ({"size": -1}, "size"),
        ({"covariance": -np.eye(6)}, "positive definite"),
        ({"template": box(1, 2, 3)}, "3 sides"),
        ({"template": [1, 2, 3]}, "A template is"),
        ({"template": polygon([(1, 1), (2, 1), (1, 2)])}, "surrounds the origin"),
        ({"template": polygon([(3, 0), (-1, 1), (-1, -1)]), "symmetry": "point"}, "lacks the symmetry"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        ContourTracker(**{"noise": NOISE, **options})


def test_batch_takes_an_empty_scan_and_any_iterable():
    scan = scans_of(2, 1)[0]
    tracker = ContourTracker(NOISE, objects=2).step(iter([scan.astype(np.float32), scan])).step([])
    assert tracker.outline()[1].allclose(fed(2, [scan, []]).outline())


def test_score_takes_sensors_as_a_data_frame():
    scans, sensors, tracker = scans_of(2, 2), np.array([[0, 9], [20, -9]]), ContourTracker(NOISE)
    assert tracker.score(scans, sensors=pd.DataFrame(sensors)) == tracker.score(scans, sensors=sensors)


def test_batch_needs_points_for_each_object():
    with pytest.raises(ValueError, match="has 2 objects"):
        ContourTracker(NOISE, objects=2).step(np.ones((2, 2)))
    with pytest.raises(ValueError, match=r"Row 1 of the points \(batch \[1\]\)"):
        ContourTracker(NOISE, objects=2).step([[], [[0, 0], [np.nan, 0]]])


@pytest.mark.parametrize("sides", [(1.0,), (4.0, -2.0), (4.0, np.nan), (1, 2, 3, 4)])
def test_a_box_needs_two_or_three_positive_sides(sides):
    with pytest.raises(ValueError, match="two or three sides above zero"):
        box(*sides)
