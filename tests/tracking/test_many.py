"""Objects that come and go, against the simulated truth."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch

from gpytorch_metric.tracking import ContourTracker, MultiTracker

from . import roads, scenes
from .roads import street
from .test_recovery import CAR, clutter, scan_of


def street_scans(count):
    rng = np.random.default_rng(0)
    sensors, bodies = street.traffic(0.1 * np.arange(count), rng)
    return [(street.scan(s, b, rng, bearings=600)[0], s) for s, b in zip(sensors, bodies, strict=True)]


def fed(tracker, scans):
    for points, sensor in scans:
        tracker.step(points, 0.1, sensor=sensor)
    return tracker


def test_a_street():
    scores = roads.street_scores(MultiTracker.on_road(street.NOISE), scans=45)
    assert scores["recall"] > 0.92 and scores["switches"] <= 1 and scores["false_movers"] < 0.7
    assert scores["iou"] > 0.75 and scores["velocity_rmse"] < 0.7


def test_unknown_shapes_come_and_go_amid_clutter():
    rng, tracker, seen = np.random.default_rng(0), MultiTracker(0.05**2), []
    for k in range(40):
        truths = [CAR + np.array([k, 0])] * (k < 20) + [scenes.SHAPES["triangle"] + [30 - k, 12]] * (k >= 10)
        tracker.step(np.concatenate([*(scan_of(c, rng, 50) for c in truths), 5 * clutter(0, rng, 5)]))
        seen.append(list(tracker.tracks))
    assert len(seen[5]) == 1 and seen[18] == seen[5] + seen[39] and len(seen[39]) == 1
    (estimate,) = tracker.tracks.values()
    assert scenes.area_iou(estimate.outline(), truths[0]) > 0.88
    assert estimate.existence > 0.99 and estimate.time == tracker.time == 40
    assert tracker.labels[:50].tolist() == seen[39] * 50
    assert len(tracker._progress.state.mean) <= 2


def test_surfaces_in_space():
    tracker = MultiTracker(scenes.NOISE, dim=3, basis=60)
    for frame in scenes.tumble(150, scans=10):
        tracker.step(np.r_[frame.points, frame.points + 15], 0.1)
    centres = sorted(estimate.centroid.tolist() for estimate in tracker.tracks.values())
    np.testing.assert_allclose(centres, [frame.position, frame.position + 15], atol=0.15)


@pytest.mark.parametrize("hidden", [True, False])
def test_a_hidden_object_lasts_and_a_missing_one_ends(hidden):
    rng, tracker, sensor = (
        np.random.default_rng(0),
        MultiTracker.on_road(street.NOISE),
        np.array([0, 0, 1.75]),
    )
    walker = street.drive("pedestrian", 20 - 2j, np.pi / 2, 1.4, 0, 0.1 * np.arange(28), rng)
    screen = street.drive("wall", 10 if hidden else 30, np.pi / 2, 0, 0, np.zeros(1), rng)
    seen = []
    for k, body in enumerate(walker):
        points = street.scan(sensor, screen if 10 <= k < 22 else [body], rng, reach=60)[0]
        seen.append(list(tracker.step(points, 0.1, sensor=sensor).tracks))
    assert len(seen[9]) == len(seen[-1]) == 1
    assert (seen[20] == seen[-1] == seen[9]) if hidden else (seen[20] == [] and seen[-1] != seen[9])


def test_a_scan_just_after_another_may_miss_an_object():
    rng, tracker = np.random.default_rng(0), MultiTracker(0.05**2)
    for k in range(12):
        standing = [scan_of(CAR + np.array([0, 20]), rng, 50) for _ in range(2)]
        tracker.step(np.r_[scan_of(CAR + np.array([k / 3, 0]), rng, 50), standing[0]], 0.099)
        if k > 1:
            tracker.step(standing[1], 0.001)
    velocities = [estimate.velocity.tolist() for estimate in tracker.tracks.values()]
    np.testing.assert_allclose(velocities, [[10 / 3, 0], [0, 0]], atol=0.6)


def test_radar_points_make_one_track():
    rng, tracker, path = (
        np.random.default_rng(0),
        MultiTracker.on_road(0.3**2, min_points=2, gap=3),
        roads.radar_path(50),
    )
    for moment in path:
        tracker.step(dt=0.05, **roads.radar_scan(*moment, rng))
    (estimate,) = tracker.tracks.values()
    np.testing.assert_allclose(estimate.velocity, path[-1][1], atol=0.8)


def test_empty_scans_end_all_tracks_and_free_their_memory():
    tracker = fed(MultiTracker.on_road(street.NOISE).step([]), street_scans(4))
    first = set(tracker.tracks)
    for _ in range(6):
        tracker.step(np.zeros((0, 3)), 0.1, sensor=[0, 0, 1.75])
    assert first and tracker.tracks == {} and tracker.checkpoint()["track"]["state"] is None
    assert min(fed(pickle.loads(pickle.dumps(tracker)), street_scans(4)).tracks) > max(first)


def through_file(tracker):
    file = io.BytesIO()
    torch.save(tracker.checkpoint(), file)
    return MultiTracker(1.0).load_checkpoint(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


@pytest.mark.parametrize("how", [through_file, copy.deepcopy, copy.copy])
@pytest.mark.parametrize("stop", [0, 4])
def test_a_copy_resumes_exactly(how, stop):
    scans = street_scans(6)
    tracker = fed(MultiTracker.on_road(street.NOISE), scans[:stop])
    twin = fed(how(tracker), scans[stop:])
    assert list(fed(tracker, scans[stop:]).tracks) == list(twin.tracks) != []
    for ours, theirs in zip(tracker.tracks.values(), twin.tracks.values(), strict=True):
        torch.testing.assert_close(pickle.loads(pickle.dumps(theirs)).band(), ours.band())


def test_bad_scans_and_checkpoints_change_nothing():
    scans = street_scans(3)
    tracker = fed(MultiTracker.on_road(street.NOISE), scans)
    before, damaged = tracker.checkpoint()["checksums"], tracker.checkpoint()
    damaged["register"]["existence"][0] -= 0.01
    for call, message in (
        (lambda: tracker.step(np.r_[scans[0][0], [[0, 0, np.nan]]], 0.1), "not finite"),
        (lambda: tracker.step(np.ones((5, 4)), 0.1), "shape"),
        (lambda: tracker.step(scans[0][0], -1), "dt must be"),
        (lambda: tracker.step(scans[0][0], 0.1, doppler=[1.0], sensor=[0, 0]), "doppler has shape"),
        (lambda: tracker.load_checkpoint(damaged), "damaged"),
        (lambda: tracker.load_checkpoint(ContourTracker(1.0).checkpoint()), "kind"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    assert tracker.checkpoint()["checksums"] == before
    with pytest.raises(TypeError, match="objects="):
        MultiTracker(1.0, objects=3)


@pytest.mark.parametrize("dim", [2, 3])
def test_results_and_checkpoints_on_a_device(dim, device, dtype):
    scans = [(torch.tensor(points, dtype=dtype, device=device), sensor) for points, sensor in street_scans(4)]
    tracker = fed(MultiTracker.on_road(street.NOISE, dim=dim), scans[:3])
    moved = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.to(device), tracker.checkpoint())
    twin = fed(MultiTracker(1.0, dim=dim).load_checkpoint(moved).to(device), scans[3:])
    ours, theirs = (
        torch.stack([e.centroid for e in t.tracks.values()]) for t in (fed(tracker, scans[3:]), twin)
    )
    torch.testing.assert_close(theirs, ours)
    assert (ours.dtype, ours.device, tracker.labels.device) == (dtype, device, device)


@pytest.mark.parametrize("radar", [False, True])
def test_heights_from_radar_or_one_tilted_layer_do_not_stop_births(radar):
    rng, tracker = np.random.default_rng(0), MultiTracker.on_road(0.1**2)
    for _ in range(5):
        points = np.concatenate([scan_of(CAR + np.array([x, 8]), rng, 150) for x in (10, 30)])
        heights = 0.5 + (0.6 * (points[:, 0] > 20) * points[:, 0] / 30 if radar else 0.02 * points[:, 0])
        points = np.c_[points, heights + rng.normal(0, 0.01, len(points))]
        tracker.step(points, 0.1, sensor=[0, 0], doppler=np.zeros(len(points)) if radar else None)
    np.testing.assert_allclose(
        sorted(e.centroid[0].item() for e in tracker.tracks.values()), [10, 30], atol=1
    )


def test_a_remnant_of_the_ground_starts_no_track():
    patch = np.random.default_rng(0).uniform([6, -6, 0], [7, -5, 0.1], (100, 3))
    scans = [(np.r_[patch, points], sensor) for points, sensor in street_scans(1)]
    labels = fed(MultiTracker.on_road(street.NOISE), scans).labels
    assert (labels[:100] == -1).all() and (labels[100:] >= 0).any()


@pytest.mark.parametrize(
    ("start", "speed", "own_speed"),
    [(5 - 3.5j, 12, 12), (-3 + 3j, 7, 5), (5 - 3.5j, 3, 5), (11 + 3j, 9, 8), (14 - 3.5j, 26, 25)],
    ids=["abreast", "overtaking", "slow", "grazed", "grazed on a motorway"],
)
def test_a_long_vehicle_in_the_next_lane(start, speed, own_speed):
    rng, tracker, errors = np.random.default_rng(0), MultiTracker.on_road(street.NOISE), []
    times = roads.TIMES[:25]
    for time, bus in zip(times, street.drive("bus", start, 0, speed, 0, times, rng), strict=True):
        sensor = np.array([own_speed * time, 0, street.SENSOR_HEIGHT])
        tracker.step(street.scan(sensor, [bus], rng)[0], 0.1, sensor=sensor)
        if time > 0.95:
            (track,) = tracker.tracks.values()
            errors.append(np.linalg.norm(track.velocity.numpy() - [speed, 0]))
    assert np.sqrt(np.mean(np.square(errors))) < 0.3
    assert scenes.area_iou(track.outline(90), bus.corners) > 0.75
