"""The ground, structures, and what stands or moves on a street, against the simulated truth."""

import numpy as np
import pytest

from gpytorch_metric.tracking import ContourTracker, MultiTracker, Sensor, box, score
from gpytorch_metric.tracking.road import ground

from . import roads, scenes
from .roads import street, xy
from .test_saving import ellipse

ROOF = np.array([0, 0, street.SENSOR_HEIGHT])


def driven(plans, scans, own_speed=0.0, tracker=None, **options):
    """The tracks after each scan, and the bodies then."""
    rng, times = np.random.default_rng(0), roads.TIMES[:scans]
    tracker = tracker or MultiTracker.on_road(street.NOISE)
    frames, bodies = [], list(zip(*(street.drive(*plan, times, rng) for plan in plans), strict=True))
    for time, now in zip(times, bodies, strict=True):
        place = ROOF + np.array([own_speed * time, 0, 0])
        frames.append(
            tracker.step(street.scan(place, now, rng, **options)[0], time=time, sensor=place).tracks
        )
    return frames, bodies


def on(body, tracks):
    return {k: each for k, each in tracks.items() if each.contains(xy(body.centre))}


@pytest.mark.parametrize(("grade", "beams"), [(0, 16), (0.12, 48)])
def test_the_ground_is_found_and_a_scan_without_it_has_none(grade, beams):
    rng, hill = np.random.default_rng(0), street.Hill(15, grade)
    points, sources = street.scan(ROOF, street.traffic(np.zeros(1), rng)[1][0], rng, 50, 900, beams, hill)
    truth = points[:, 2] - hill.height(points[:, 0])
    noisy = np.r_[points, points[sources < 0][::1500] - [0, 0, 2]]
    heights = (noisy[:, 2] - ground.ground_below(noisy[:, :2], noisy[:, 2]))[: len(points)]
    assert (heights[sources < 0] < 0.25).mean() > 0.999 and (heights[truth > 0.5] > 0.25).mean() > 0.98
    assert ground.ground_below(points[truth > 0.25, :2], points[truth > 0.25, 2]) is None


def test_raw_sweeps_of_a_hill_give_the_road_users_and_nothing_else():
    plans = [("car", 28 - 3j, 0, 6, 0), ("lorry", 30 + 5j, np.pi, 8, 0), ("pedestrian", 6 - 6j, 0, 1.4, 0)]
    frames, bodies = driven(plans, 9, hill=street.Hill(10, 0.08), beams=32, reach=50)
    assert len(frames[-1]) == 3
    for body, name in zip(bodies[-1], ("car", "articulated lorry", "pedestrian"), strict=True):
        (estimate,) = on(body, frames[-1]).values()
        np.testing.assert_allclose(estimate.velocity, xy(body.velocity), atol=0.6)
        assert estimate.category.name == name
        assert sum(estimate.category.probabilities.values()) == pytest.approx(1)


def test_branches_over_a_parked_car_are_left_out():
    rng, tracker = np.random.default_rng(0), MultiTracker.on_road(street.NOISE)
    (car,) = street.drive("car", 12 + 4j, 0, 0, 0, np.zeros(1), rng)
    for _ in range(4):
        crown = rng.uniform([10, 3, 2.5], [15, 8, 4], (1500, 3))
        tracker.step(np.r_[street.scan(ROOF, [car], rng)[0], crown], 0.1, sensor=ROOF)
    (estimate,) = tracker.tracks.values()
    assert scenes.area_iou(estimate.outline(), car.corners) > 0.7


@pytest.mark.parametrize("length", [12, 20, 200])
def test_a_wall_is_no_bus(length, monkeypatch):
    monkeypatch.setitem(street.SIZES, "wall", (length, 0.2, 2.0))
    frames, _ = driven([("wall", 8 + 7j, 0, 0, 0)], 12, own_speed=8, reach=20)
    assert not any(frames)


def the_one(tracks):
    (estimate,) = tracks.values()
    return estimate


@pytest.mark.parametrize(("place", "heading"), [(7j, 0), (20, np.pi / 2)])
def test_a_standing_bus_that_shows_one_side_is_no_wall(place, heading):
    frames, _ = driven([("bus", place, heading, 0, 0)], 5)
    assert the_one(frames[-1]).category.name == "bus"


def test_a_standing_bus_stays_one_while_the_sensor_passes_it():
    frames, _ = driven([("bus", 12 + 5j, 0, 0, 0)], 20, own_speed=8)
    assert {the_one(tracks).category.name for tracks in frames[2:]} == {"bus"}


@pytest.mark.parametrize(
    ("length", "plan", "own_speed"), [(34, (26 + 4j, 0, 10, 0), 0), (50, (29 + 4j, 0, 5, 0), 20)]
)
def test_a_road_train_gets_one_track(length, plan, own_speed, monkeypatch):
    monkeypatch.setitem(street.SIZES, "train", (length, 2.5, 3.8))
    frames, bodies = driven([("train", *plan)], 10, own_speed, reach=70, bearings=1800)
    assert len(set().union(*frames)) == 1
    assert the_one(frames[-1]).box().size[0] == pytest.approx(bodies[-1][0].size[0], rel=0.1)
    assert the_one(frames[-1]).velocity[0] == pytest.approx(plan[2], abs=1)


@pytest.mark.parametrize(
    ("plan", "own_speed"), [(("bus", 35 + 3.5j, np.pi, 9, 0), 0), (("lorry", 28 + 3.5j, 0, 10, 0), 10)]
)
def test_a_grazed_side_belongs_to_its_vehicle(plan, own_speed):
    frames, bodies = driven([plan], 14, own_speed)
    assert len(set().union(*frames)) == 1
    np.testing.assert_allclose(the_one(frames[-1]).velocity, xy(bodies[-1][0].velocity), atol=0.5)


@pytest.mark.parametrize(("distance", "speed"), [(0.4, 1.4), (0.6, 0)])
def test_a_person_before_a_wall_gets_a_track(distance, speed):
    frames, _ = driven([("pedestrian", 5 + (7 - distance) * 1j, 0, speed, 0), ("wall", 7.15j, 0, 0, 0)], 12)
    assert len(set().union(*frames)) == 1 and the_one(frames[-1]).category.name == "pedestrian"
    np.testing.assert_allclose(the_one(frames[-1]).velocity, [speed, 0], atol=0.3)


def test_a_parked_bus_is_not_lost_while_its_side_is_grazed():
    frames, _ = driven([("bus", 30 - 3.5j, 0, 0, 0)], 12, own_speed=8)
    assert all(len(tracks) == 1 for tracks in frames[2:])


def test_two_people_abreast_get_a_track_each():
    frames, bodies = driven([("pedestrian", 10 + side, 0, 1.4, 0) for side in (0, 0.85j)], 6)
    assert len(frames[-1]) == 2 and all(len(on(body, frames[-1])) == 1 for body in bodies[-1])


@pytest.mark.parametrize(("kind", "speed"), [("car", 0.3), ("bus", 0.5)])
def test_a_creeping_vehicle_is_not_standing(kind, speed):
    frames, _ = driven([(kind, 8j, 0, speed, 0)], 30)
    assert np.mean([the_one(tracks).velocity[0] for tracks in frames[-5:]]) == pytest.approx(speed, abs=0.1)


def test_a_second_lidar_does_not_report_a_track_before_its_motion_shows():
    rng, tracker, counts = np.random.default_rng(0), MultiTracker.on_road(street.NOISE), []
    for k, car in enumerate(street.drive("car", 12 + 4j, 0, 1.2, 0, roads.TIMES[:3], rng)):
        for lag, name in enumerate(("roof", "forward")):
            tracker.step(
                street.scan(ROOF, [car], rng)[0], time=k / 10 + lag / 200, sensor=Sensor(ROOF, name=name)
            )
        counts.append(len(tracker.tracks))
    assert counts == [0, 0, 1]


def test_a_car_that_turns_slowly_nearby_is_not_standing():
    frames, bodies = driven([("car", 10 - 3j, np.pi / 2, 2, 0.3)], 25)
    for tracks, (body,) in zip(frames[6:], bodies[6:], strict=True):
        (estimate,) = tracks.values()
        np.testing.assert_allclose(estimate.velocity, xy(body.velocity), atol=0.6)


def test_a_car_keeps_its_speed_and_identity_behind_a_van():
    frames, _ = driven([("car", -12 + 16j, 0, 8, 0), ("van", 8j, 0, 0, 0)], 31)
    far = [{k: each for k, each in tracks.items() if each.position[1] > 12} for tracks in frames[4:]]
    assert len(set().union(*far)) == 1 and far[-1]
    np.testing.assert_allclose([each.velocity[0] for tracks in far for each in tracks.values()], 8, atol=1)


def test_a_parked_car_that_pulls_away_is_seen_to_move():
    speeds = np.interp(roads.TIMES[:25], [1, 3], [0, 4])
    frames, _ = driven([("car", 8 + 5j, 0, speeds, 0)], 25)
    found = [each.velocity[0] for tracks in frames[2:] for each in tracks.values()]
    # The first motion takes some scans to show.
    np.testing.assert_allclose(found, speeds[2:], atol=1.3)
    np.testing.assert_allclose(found[-7:], speeds[-7:], atol=0.4)


@pytest.mark.parametrize("speed", [36, 55])
def test_a_fast_oncoming_car_gets_a_track(speed):
    frames, _ = driven([("car", 45 + 3.5j, np.pi, speed, 0)], 6, reach=60, bearings=1800, beams=48)
    assert [each.velocity[0].item() for each in frames[-1].values()] == pytest.approx([-speed], abs=4)


def test_a_second_lidar_that_is_out_of_line_moves_nothing():
    rng, tracker = np.random.default_rng(0), MultiTracker.on_road(street.NOISE)
    cars = [
        street.drive("car", *plan, 0, roads.TIMES[:12], rng) for plan in ((14 + 4j, 0, 0), (12 - 3j, 0, 6))
    ]
    for time, now in zip(roads.TIMES, zip(*cars, strict=True), strict=False):
        tracker.step(street.scan(ROOF, now, rng)[0], time=time, sensor=Sensor(ROOF, name="roof"))
        points = street.scan(ROOF, now, rng, field_of_view=0.7)[0] + [0.15, 0.05, 0]
        tracker.step(points, time=time + 0.005, sensor=Sensor(ROOF, 0, 0.7, name="forward"))
    found = sorted(each.velocity.tolist() for each in tracker.tracks.values())
    np.testing.assert_allclose(found, [[0, 0], [6, 0]], atol=0.6)


def test_a_slow_sensor_beside_a_fast_one_starts_tracks():
    rng, tracker = np.random.default_rng(0), MultiTracker.on_road(street.NOISE)
    for k, car in enumerate(street.drive("car", 15 + 4j, 0, 8, 0, roads.TIMES[:21], rng)):
        tracker.step([], time=k / 10, sensor=Sensor(ROOF, np.pi, 1.0))
        if k % 5 == 0:
            tracker.step(street.scan(ROOF, [car], rng)[0], time=k / 10, sensor=Sensor(ROOF, 0.0, 1.0))
    assert [each.velocity[0].item() for each in tracker.tracks.values()] == pytest.approx([8], abs=1)


def test_a_wall_that_is_glimpsed_through_a_gap_does_not_move():
    plans = [("wall", -20.6 + 6j, 0, 0, 0), ("wall", 20.6 + 6j, 0, 0, 0), ("wall", 14j, 0, 0, 0)]
    frames, _ = driven(plans, 20, own_speed=2)
    assert any(frames) and all(each.velocity.norm() < 1 for tracks in frames for each in tracks.values())


def test_range_rates_tell_a_car_from_the_rail_beside_it():
    rng, tracker = np.random.default_rng(0), MultiTracker.on_road(0.3**2)
    for k in range(10):
        points = np.r_[
            rng.uniform([10 + k, -2.8], [14 + k, -1], (12, 2)), rng.uniform([0, -4], [60, -3.9], (300, 2))
        ]
        rates = 10 * (np.arange(312) < 12) * points[:, 0] / np.hypot(*points.T) + rng.normal(0, 0.1, 312)
        tracker.step(points, 0.1, sensor=[0, 0], doppler=rates)
    assert [each.velocity[0].item() for each in tracker.tracks.values()] == pytest.approx([10], abs=1)


@pytest.mark.parametrize("option", [{"template": box(4, 2)}, {"size": 1.5}])
def test_a_template_or_a_size_serves_all_tracks(option):
    tracker = MultiTracker(0.05**2, gap=2, basis=12, **option)
    for k in range(5):
        tracker.step(np.r_[ellipse(k), ellipse(k) + 20])
    np.testing.assert_allclose([e.centroid for e in tracker.tracks.values()], [[4, 0], [24, 20]], atol=0.4)
    assert tracker.tracks[0].category is None


def test_the_categories_of_a_batch_and_of_a_given_size():
    scans = [roads.lidar_run(name)[0] for name in ("pedestrian", "crossing car")]
    batch = ContourTracker.on_road(street.NOISE, objects=2).step([scan[0] for scan in scans], sensor=ROOF)
    assert batch.category.name == ["pedestrian", "car"] and batch.last_seen == [1, 1]
    assert (
        ContourTracker.on_road(street.NOISE, (12, 2.5)).step(scans[1][0]).category.probabilities["bus"] == 1
    )


def test_smoothing_beats_filtering_and_the_score_is_that_of_polygons():
    tracker = MultiTracker.on_road(street.NOISE, history=True)
    speeds = np.interp(roads.TIMES[:16], [0.5, 1.5], [10, 4])
    frames, bodies = driven([("car", 8 + 5j, 0, speeds, 0), ("van", -10 - 5j, 0, 0, 0)], 16, tracker=tracker)
    names = ("frame", "id", "x", "y", "vx", "vy", "length", "width", "heading")
    rows = [
        (k, body.kind, *xy(body.centre), *xy(body.velocity), *body.size[:2], body.heading)
        for k, now in enumerate(bodies)
        for body in now
    ]
    truth = dict(zip(names, zip(*rows, strict=True), strict=True))
    filtered, smoothed = score(frames, truth), score(tracker.smooth(), truth)
    assert (smoothed.recall, smoothed.switches, smoothed.false_tracks) == (1, 0, 0)
    assert smoothed.velocity_rmse < filtered.velocity_rmse and smoothed.gospa < filtered.gospa
    pairs = [
        (e, b)
        for tracks, now in zip(frames, bodies, strict=True)
        for b in now
        for e in on(b, tracks).values()
    ]
    assert filtered.recall == len(pairs) / 32
    assert filtered.iou == pytest.approx(
        np.mean([scenes.area_iou(e.outline(), b.corners) for e, b in pairs]), abs=5e-3
    )
    squares = sum(np.square(e.centroid.numpy() - xy(b.centre)).sum() for e, b in pairs)
    assert filtered.gospa == pytest.approx(((squares + 2 * (32 - len(pairs))) / 16) ** 0.5)
    swapped = [{k + 9 * (frame >= 8): e for k, e in tracks.items()} for frame, tracks in enumerate(frames)]
    assert score(swapped, truth).switches == 2
    with pytest.raises(ValueError, match="frame 15"):
        score(frames[:-1], truth)
