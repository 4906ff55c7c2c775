"""Whole tracks against the simulated truth."""

import numpy as np
import pytest
import torch

from gpytorch_metric.tracking import ContourTracker, SurfaceTracker, box, polygon

from ..devices import strict_devices
from . import scenes
from .scenes import NOISE, SHAPES, area_iou, manoeuvre, mean_iou, tumble


def fed(tracker, frames, dt=1.0):
    for frame in frames:
        tracker.step(frame.points, dt)
    return tracker


@pytest.mark.parametrize(("shape", "peer"), [("rectangle", 0.927), ("cross", 0.878), ("triangle", 0.922)])
def test_outline_with_and_without_clutter(shape, peer):
    clean, cluttered = (
        np.mean(
            [
                mean_iou(ContourTracker(NOISE), manoeuvre(shape, seed=seed, clutter=clutter))
                for seed in range(5)
            ]
        )
        for clutter in (0.0, 0.2)
    )
    assert clean >= peer
    assert cluttered >= clean - 0.03


def test_drifting_object():
    assert mean_iou(ContourTracker(NOISE), manoeuvre(drift=np.pi / 3)) >= 0.88


def test_interior_points():
    assert mean_iou(ContourTracker(NOISE, interior=1), manoeuvre(count=200, filled=True)) >= 0.88


def test_tumbling_box():
    tracker, frames = SurfaceTracker(NOISE, history=True), tumble()
    assert mean_iou(tracker, frames, 0.1) >= 0.9
    torch.testing.assert_close(tracker.rotation @ tracker.rotation.T, torch.eye(3).double())
    first = tracker.smooth()[0]
    assert scenes.volume_iou(first.contains, frames[0].position, frames[0].rotation) > 0.85
    vertices, faces = tracker.mesh()
    assert torch.linalg.det(vertices[faces]).sum().item() / 6 == pytest.approx(scenes.BOX.prod(), rel=0.08)
    np.testing.assert_allclose(tracker.centroid, frames[-1].position, atol=0.05)


def test_band_covers_and_velocity_is_not_overconfident():
    runs = [manoeuvre(shape, seed=seed, scans=35) for shape in SHAPES for seed in range(5)]
    nees, coverage = scenes.calibration(ContourTracker(NOISE, objects=len(runs)), runs)
    assert 0.7 < nees < 2
    assert 0.9 <= coverage < 0.99


def test_a_faster_sensor_gives_no_worse_a_velocity():
    assert scenes.velocity_error(20) < 0.5 and scenes.velocity_error(20, 0.2) < scenes.velocity_error(1, 0.2)


def test_accelerations_adapt_to_a_small_unit_of_time():
    assert mean_iou(ContourTracker(NOISE), manoeuvre(), dt=1e-3) > 0.92


@pytest.mark.parametrize("lags", [[0, 1e-3], [0, 1e-6, 2e-3]])
def test_sensors_that_fire_almost_together(lags):
    rng, times = np.random.default_rng(0), (0.1 * np.arange(20)[:, None] + lags).ravel()
    tracker = ContourTracker(NOISE)
    for time, dt in zip(times, np.diff(times, prepend=0), strict=True):
        tracker.step(
            scenes.on_contour(SHAPES["rectangle"], 40, rng) + rng.normal([3 * time, 0], 0.1, (40, 2)), dt
        )
    np.testing.assert_allclose(tracker.velocity, [3, 0], atol=0.3)


def test_smoothing_gives_one_estimate_for_each_scan():
    tracker, frames = ContourTracker(NOISE, history=True).step([], 0.5), manoeuvre(scans=4)
    tracker.step(frames[0].points).predict(0.25).predict(0.75).update(frames[1].points).update(
        frames[1].points
    )
    estimates = tracker.step([]).step(frames[3].points).predict(1).smooth()
    assert [estimate.time for estimate in estimates] == [0.5, 1.5, 2.5, 2.5, 3.5, 4.5]
    assert estimates[0].centroid.isnan().all() and estimates[0].existence == 0
    np.testing.assert_allclose([e.centroid[0] for e in estimates[1:]], [0, 1, 1, 2, 3], atol=0.25)


def test_smoothing_improves_the_start():
    tracker, frames = ContourTracker(NOISE, history=True), manoeuvre(scans=30)
    filtered = [tracker.step(frame.points).estimate for frame in frames]
    smoothed = tracker.smooth()
    assert len(smoothed) == len(frames)
    torch.testing.assert_close(smoothed[-1].outline(), tracker.outline())
    before, after = (
        [area_iou(e.outline(), f.corners) for e, f in zip(run, frames, strict=True)]
        for run in (filtered, smoothed)
    )
    assert np.mean(after[:8]) > np.mean(before[:8]) + 0.05


@pytest.mark.parametrize("orientation", [None, 2.0])
def test_motion_along_the_nose_follows_a_turn_through_a_gap(orientation):
    turn, errors = scenes.turned(2.0), {}
    frames = manoeuvre(count=100, scans=30)
    for kind in ("free", "nose"):
        tracker = ContourTracker(NOISE, motion=kind, orientation=orientation, symmetry="mirror", history=True)
        for frame in frames[:24]:
            tracker.step(frame.points @ turn.T)
        errors[kind] = np.linalg.norm(tracker.predict(6.0).centroid.numpy() - turn @ frames[29].position)
    assert errors["nose"] < errors["free"] / 2
    np.testing.assert_allclose(tracker.rotation, turn @ frames[29].rotation, atol=0.15)
    assert all(estimate.covariance.isfinite().all() for estimate in tracker.smooth())


def test_motion_along_the_nose_in_space():
    frames = tumble(moving=False, scans=20)
    tracker = SurfaceTracker(NOISE, motion="nose", basis=60, acceleration=0.3, angular_acceleration=0.1)
    for index, frame in enumerate(frames):
        tracker.step(frame.points + np.array([0.3 * index, 0, 0]), 0.1)
    np.testing.assert_allclose(tracker.velocity, [3, 0, 0], atol=0.4)
    np.testing.assert_allclose(tracker.rotation[:, 0], [1, 0, 0], atol=0.15)


def test_irregular_steps_and_a_long_gap():
    frames, times = manoeuvre(count=50), [0, 1, 3, 4, 7, 8, 9, 11, 12, 15, 17, 18, 20, 21, 34, 35]
    tracker = ContourTracker(NOISE)
    for time, dt in zip(times, np.diff(times, prepend=0), strict=True):
        tracker.step(frames[time].points, dt)
    assert area_iou(tracker.outline(), frames[35].corners) > 0.9


def test_forgetting_follows_a_growing_shape():
    frames, scores = manoeuvre(count=100, scans=40), []
    for forgetting in (0.0, 0.01):
        tracker = ContourTracker(NOISE, forgetting=forgetting)
        for index, frame in enumerate(frames):
            tracker.step(frame.position + (frame.points - frame.position) * (1 + index / 100))
        scores.append(area_iou(tracker.outline(), frame.position + (frame.corners - frame.position) * 1.39))
    assert scores[1] > 0.92 > scores[0]


@pytest.mark.parametrize(("symmetry", "signs"), [("mirror", [1, -1, 1]), ("point", [-1, -1, -1])])
@pytest.mark.parametrize("dim", [2, 3])
def test_symmetry_holds(dim, symmetry, signs):
    kind, frames = (
        (ContourTracker, manoeuvre("triangle", 50, scans=4))
        if dim == 2
        else (SurfaceTracker, tumble(scans=2))
    )
    tracker = fed(kind(NOISE, symmetry=symmetry, basis=30), frames)
    images = (
        (tracker.outline(50) - tracker.position)
        @ tracker.rotation
        * torch.tensor(signs[:dim])
        @ tracker.rotation.T
    )
    assert tracker.contains(tracker.position + 0.9999 * images).all()
    assert not tracker.contains(tracker.position + 1.0001 * images).any()


@pytest.mark.parametrize("shape", SHAPES)
def test_template_is_the_first_outline(shape):
    tracker = ContourTracker(
        NOISE, template=polygon(SHAPES[shape]), position=[3, 4], orientation=1, velocity=[1, 0]
    )
    corners = SHAPES[shape] @ scenes.turned(1).T + [3, 4]
    assert area_iou(tracker.outline(720), corners) > 0.995
    assert area_iou(tracker.predict(2).outline(720), corners + np.array([2, 0])) > 0.995


def test_sensor_and_template_complete_a_one_sided_view():
    sensor, scores = np.array([-30.0, -30.0]), []
    frames = [
        f._replace(points=f.points[((f.points - f.position) / [2.5, 1]).sum(1) < 0])
        for f in manoeuvre(count=80, scans=14)
    ]
    for options in ({}, {"sensor": sensor}):
        scores.append(
            mean_iou(ContourTracker(NOISE, template=box(5, 2), orientation=0), frames, skip=0, **options)
        )
    assert scores[1] > max(scores[0], 0.88)


@pytest.mark.parametrize("options", [{}, {"motion": "nose", "interior": 0.3, "forgetting": 0.01}])
def test_batch_equals_separate_trackers(options):
    runs = [manoeuvre(shape, count, scans=8) for shape, count in zip(SHAPES, (30, 3, 12), strict=True)]
    scans = [[frame.points for frame in run] for run in runs]
    scans[0][4] = scans[2][0] = np.zeros((0, 2))
    batch, alone = (
        ContourTracker(NOISE, objects=3, **options),
        [ContourTracker(NOISE, **options) for _ in runs],
    )
    for index, parts in enumerate(zip(*scans, strict=True)):
        batch.step(parts)
        if index == 0:
            assert batch.position.isnan().any(1).tolist() == [False, False, True]
        for tracker, points in zip(alone, parts, strict=True):
            tracker.step(points)
    for read in (lambda t: t.outline(), lambda t: t.covariance, lambda t: t.log_likelihood):
        torch.testing.assert_close(read(batch), torch.stack([read(t) for t in alone]), atol=1e-6, rtol=1e-6)


def test_large_batch_is_updated_in_parts():
    runs = [manoeuvre(count=1500, seed=seed, scans=2) for seed in range(7)]
    batch = ContourTracker(NOISE, objects=7)
    for frames in zip(*runs, strict=True):
        batch.step([frame.points for frame in frames])
    torch.testing.assert_close(batch.outline()[6], fed(ContourTracker(NOISE), runs[6]).outline())


def test_assignment_among_neighbours():
    shifts = np.array([[0, 0], [0, 5.5]])
    runs = [manoeuvre("rectangle", 40, scans=15), manoeuvre("triangle", 40, 1, scans=15)]
    tracker = ContourTracker(NOISE, objects=2, position=shifts, velocity=[1, 0], size=2)
    for index, frames in enumerate(zip(*runs, strict=True)):
        points = np.concatenate([frames[0].points, frames[1].points + shifts[1], [[50, 50]]])
        labels = tracker.predict(min(index, 1)).assign(points)
        tracker.update(points, labels)
    assert labels.tolist() == [0] * 40 + [1] * 40 + [-1]
    for outline, frame, shift in zip(tracker.outline(), frames, shifts, strict=True):
        assert area_iou(outline, frame.corners + shift) > 0.9


@pytest.mark.parametrize(("length", "time", "origin"), [(1, 1, 5e6), (1e-6, 1e3, 0), (1e3, 1, 0)])
@pytest.mark.parametrize("dim", [2, 3])
def test_units_and_origin_do_not_matter(dim, length, time, origin):
    kind, frames = (ContourTracker, manoeuvre(scans=20)) if dim == 2 else (SurfaceTracker, tumble(scans=4))
    other = fed(
        kind(NOISE * length**2, basis=40),
        [f._replace(points=f.points * length + origin) for f in frames],
        time,
    )
    plain = fed(kind(NOISE, basis=40), frames)
    torch.testing.assert_close((other.outline() - origin) / length, plain.outline(), atol=1e-4, rtol=0)
    torch.testing.assert_close(other.velocity * time / length, plain.velocity, atol=1e-4, rtol=0)


@pytest.mark.parametrize("dim", [2, 3])
def test_results_have_the_points_type_and_device(dim, device, dtype):
    kind, frames = (ContourTracker, manoeuvre(scans=5)) if dim == 2 else (SurfaceTracker, tumble(scans=5))
    tracker = kind(
        NOISE, basis=20, motion="nose", symmetry="mirror", interior=0.2, forgetting=0.01, history=True
    )
    scans = [torch.tensor(frame.points, dtype=dtype, device=device) for frame in frames]
    tracker.step(scans[0][:2])
    with strict_devices():
        for scan in scans:
            tracker.step(scan, sensor=scan[0] - 20)
        results = [
            *tracker.band(),
            tracker.centroid,
            tracker.covariance,
            tracker.weights,
            tracker.smooth()[0].position,
        ]
        tracker.update(scans[-1], tracker.assign(scans[-1]))
    assert {(result.dtype, result.device) for result in results} == {(dtype, device)}
    assert tracker.contains(torch.zeros(4, 5, dim, device=device)).shape == (4, 5)
