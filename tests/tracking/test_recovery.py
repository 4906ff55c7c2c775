"""Scenes in which a gate alone loses the object, against the simulated truth."""

import numpy as np
import pytest
import torch

from gpytorch_metric.tracking import ContourTracker, SurfaceTracker

from .scenes import NOISE, area_iou, on_contour, tumble, turned, volume_iou

CAR = np.array([(2.25, -0.9), (2.25, 0.9), (-2.25, 0.9), (-2.25, -0.9)])
_ANGLES = np.linspace(0, 2 * np.pi, 40, endpoint=False)
WALKER = np.c_[0.25 * np.cos(_ANGLES), 0.15 * np.sin(_ANGLES)]


def scan_of(corners, rng, count=30, deviation=0.05):
    return on_contour(corners, count, rng) + rng.normal(0, deviation, (count, 2))


def clutter(centre, rng, count):
    return centre + rng.uniform(-7, 7, (count, 2))


def straight(k):
    return CAR + np.array([k, 0])


def corner(k):
    return CAR @ turned(np.pi / 2 * (k > 24)).T + [min(k, 24), max(k - 24, 0)]


#: The true corners at scan k, and what the sensor makes of their points.
CARS = {
    "brakes hard": (lambda k: straight(100 * np.sin(k / 8)), lambda k, z, rng: z),
    "brakes amid clutter": (
        lambda k: straight(100 * np.sin(k / 8)),
        lambda k, z, rng: np.r_[z, clutter(z.mean(0), rng, 6)],
    ),
    "turns a corner while hidden": (corner, lambda k, z, rng: z[:0] if 15 < k < 32 else z),
    "passes behind a wall": (lambda k: straight(k / 2), lambda k, z, rng: z[np.abs(z[:, 0] - 13) > 3]),
    "comes into view": (lambda k: straight(k / 2), lambda k, z, rng: z[z[:, 0] > 2.3]),
    "is hidden amid clutter": (
        straight,
        lambda k, z, rng: np.r_[z[:0] if 15 < k < 30 else z, clutter(z.mean(0), rng, 8)],
    ),
    "meets a burst of clutter": (
        straight,
        lambda k, z, rng: np.r_[z, clutter(z.mean(0), rng, 60 * (k > 25))],
    ),
    "is passed by another": (straight, lambda k, z, rng: np.r_[z, z[: 20 * (k > 25)] + np.array([0, 2.5])]),
}


@pytest.mark.parametrize("scene", CARS)
@pytest.mark.parametrize("seed", [0, 1])
def test_a_car_that(scene, seed):
    (truth, seen), rng, tracker = CARS[scene], np.random.default_rng(seed), ContourTracker(0.05**2)
    for k in range(45):
        tracker.step(seen(k, scan_of(truth(k), rng), rng))
    assert area_iou(tracker.outline(), truth(44)) > 0.88


def test_an_object_that_comes_back_with_few_points_is_found():
    rng, tracker = np.random.default_rng(0), ContourTracker(0.05**2)
    for k in range(40):
        tracker.step(scan_of(straight(k), rng, 60 if k < 15 else 0 if k < 22 else 4))
    assert area_iou(tracker.outline(), straight(39)) > 0.8


@pytest.mark.parametrize(("gap", "motion"), [(50, "free"), (1e4, "nose"), (1e9, "free")])
def test_a_track_resumes_after_a_gap_of_any_length(gap, motion):
    rng, tracker = np.random.default_rng(0), ContourTracker(0.05**2, motion=motion)
    for k in range(18):
        tracker.step(scan_of(straight(k), rng), gap if k == 12 else 1)
    assert area_iou(tracker.outline(), straight(17)) > 0.88
    np.testing.assert_allclose(tracker.velocity, [1, 0], atol=0.2)


def test_the_smoother_keeps_a_sudden_reversal():
    rng, tracker = np.random.default_rng(0), ContourTracker(0.05**2, history=True)
    truths = [straight(3 * min(k, 30 - k)) for k in range(25)]
    for corners in truths:
        tracker.step(scan_of(corners, rng))
    smoothed = ContourTracker(1.0).load_checkpoint(tracker.checkpoint()).smooth()
    assert min(area_iou(e.outline(), c) for e, c in zip(smoothed, truths, strict=True)) > 0.88


def test_a_body_that_swerves_in_space():
    tracker = SurfaceTracker(NOISE, basis=60)
    for k, frame in enumerate(tumble(100, scans=16)):
        shift = np.array([0, 2.0, 1.0]) * max(k - 10, 0)
        tracker.step(frame.points + shift, 0.1)
    assert volume_iou(tracker.contains, frame.position + shift, frame.rotation) > 0.8


def test_recovery_in_a_batch_is_that_of_separate_trackers_and_differentiable():
    rng, scenes = np.random.default_rng(0), [CARS[name] for name in ("comes into view", "brakes hard")]
    scans = [[seen(k, scan_of(truth(k), rng, 60), rng) for truth, seen in scenes] for k in range(9)]
    scans = [[*parts, scan_of(straight(k), rng, 150)] for k, parts in enumerate(scans)]
    batch, alone = ContourTracker(0.05**2, objects=3), [ContourTracker(0.05**2) for _ in range(3)]
    for parts in scans:
        batch.step(parts)
        for tracker, points in zip(alone, parts, strict=True):
            tracker.step(points)
    torch.testing.assert_close(batch.outline(), torch.stack([t.outline() for t in alone]), atol=1e-5, rtol=0)
    batch.score(scans).backward()
    assert all(parameter.grad.isfinite().all() for parameter in batch.parameters())


def assigned(shape, paths, deviation, count, seed, hidden=lambda k: False, stray=0):
    """The lowest IoU after 45 scans that are shared out by `assign`."""
    rng, tracker = np.random.default_rng(seed), ContourTracker(deviation**2, objects=len(paths))
    for k in range(45):
        truths = [shape + np.array(path(k)) for path in paths]
        parts = [scan_of(corners, rng, count, deviation) for corners in truths]
        if k == 0:
            tracker.step(parts)
            continue
        points = np.concatenate([*parts[hidden(k) :], clutter(truths[0].mean(0), rng, stray)])
        tracker.update(points, tracker.predict(1).assign(points))
    return min(map(area_iou, tracker.outline(), truths))


@pytest.mark.parametrize("seed", [0, 1])
def test_cars_that_start_abreast_keep_their_own_points(seed):
    assert assigned(CAR, [lambda k, y=y: (k, y) for y in (0, 2.5, -2.5)], 0.05, 30, seed) > 0.9


@pytest.mark.parametrize("seed", [0, 1])
def test_a_car_hidden_by_oncoming_traffic_ignores_clutter(seed):
    paths = [lambda k: (22 - k, 2.5), lambda k: (k - 22, 0)]
    assert assigned(CAR, paths, 0.05, 30, seed, hidden=lambda k: 16 < k < 30, stray=10) > 0.9


def test_walkers_that_turn_out_of_their_gates_get_their_points():
    paths = [lambda k: (0.4 * min(k, 25), 2 + 0.4 * max(k - 25, 0)), lambda k: (0.4 * min(k, 50 - k), -2)]
    assert assigned(WALKER, paths, 0.03, 12, 0) > 0.8


@pytest.mark.parametrize("intruder", ["pole", "pole after a missed scan", "denser car"])
def test_a_good_track_does_not_jump_to_a_neighbour(intruder):
    rng, tracker = np.random.default_rng(0), ContourTracker(0.05**2, objects=2)
    for k in range(26):
        own, other = scan_of(straight(k), rng), scan_of(straight(k) - [0, 4], rng)
        if k < 10:
            tracker.step([own, other], 1.0)
            continue
        if intruder == "denser car":
            extra = scan_of(straight(k) + np.array([0, 5]), rng, 60 if k in (20, 21) else 0)
        else:
            extra = rng.normal([20, 4], 0.05, (40 if intruder == "pole" else 8, 2))
        points = np.r_[own[:0] if k == 20 and "missed" in intruder else own, other, extra]
        tracker.update(points, tracker.predict(1.0).assign(points))
        assert np.linalg.norm(tracker.centroid[0].numpy() - [k, 0]) < 0.3
