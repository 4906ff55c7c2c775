"""Road users before a lidar or a radar, against the simulated truth and KITTI's labels."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch.autograd.functional import jacobian

from gpytorch_metric.tracking import ContourTracker, SurfaceTracker
from gpytorch_metric.tracking.filter import measurement, silhouette

from ..devices import strict_devices
from . import kitti, roads, scenes
from .roads import street, xy

NOISE = street.NOISE
REAR = np.c_[np.full(40, 10.0), np.linspace(-0.9, 0.9, 40)]
SIDE = np.c_[np.linspace(10, 14.6, 60), np.full(60, 0.9)]


def fed(tracker, run):
    for points, sensor, _ in run:
        tracker.step(points, 0.1, sensor=sensor)
    return tracker


@pytest.mark.parametrize(
    "name", ["parked car", "car that brakes hard", "turning van", "overtaken bus", "pedestrian"]
)
def test_class_heading_and_motion_are_found_without_priors(name):
    scores = roads.lidar_scores(ContourTracker.on_road(NOISE), roads.lidar_run(name)[:45])
    assert scores["iou"] > (0.7 if name == "pedestrian" else 0.8)
    assert scores["velocity_rmse"] < {"parked car": 0.05, "car that brakes hard": 0.65}.get(name, 0.35)
    assert scores["coverage"] > 0.9 and scores["centre_nees"] < 4


@pytest.mark.parametrize("kind", [ContourTracker, SurfaceTracker])
def test_jacobians_of_a_stretched_body_are_autograds(kind):
    model, state = fed(kind.on_road(NOISE), roads.lidar_run("turning van")[:5])._now()[:2]
    state, dim = state._make(field.clone() for field in state), model.axes.dim
    model, rays = model.with_interval(1.0), torch.randn(1, 9, dim).double()
    radii = measurement.residuals(model, state, state.mean, rays).radius
    points = state.mean[:, None, :dim] + torch.nn.functional.normalize(rays, dim=-1) * radii[..., None]

    def found(mean):
        return measurement.residuals(model, state, mean, points - mean[:, None, :dim])

    expected = -jacobian(lambda mean: found(mean).error[0], state.mean)[:, 0]
    torch.testing.assert_close(found(state.mean).design[0], expected, atol=1e-8, rtol=0)
    expected = jacobian(lambda mean: silhouette.extents(model, state, mean, 1e-7)[0][0], state.mean)[:, 0]
    stretch = silhouette.extents(model, state, state.mean, 1e-7)[1][0]
    torch.testing.assert_close(stretch, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("on_road", [False, True])
def test_centroid_covariance_is_that_of_sampled_states(on_road):
    tracker = ContourTracker.on_road(NOISE) if on_road else ContourTracker(NOISE, interior=0.5)
    now = fed(tracker, [(p[:, :2], s[:2], b) for p, s, b in roads.lidar_run("crossing car")[:6]])._now()
    many = now.state.of(torch.zeros(2000, dtype=torch.long))
    # Small steps, on which the centroid is linear in the state.
    mean = many.mean + 0.05 * torch.randn_like(many.mean) @ now.state.root[0].T
    draws = type(tracker.estimate)(now._replace(state=many._replace(mean=mean)), None)
    sampled = torch.cat((draws.centroid, mean[:, 3:5]), 1).T.cov() / 0.05**2
    further = now.model.body.centre_variance(now.model, now.state)[0]
    assert (further > 0.1**2).all() if on_road else not further.any()
    sampled[:2, :2] += tracker.rotation @ further.diag() @ tracker.rotation.T
    scale = sampled.diag().sqrt()
    assert ((tracker.centroid_covariance - sampled) / scale / scale[:, None]).abs().max() < 0.12


def test_an_unseen_end_stays_uncertain_and_can_grow():
    tracker = ContourTracker.on_road(NOISE, (4.2, 1.8), 0.0)
    for _ in range(50):
        tracker.step(REAR, 0.1, sensor=[0, 0])
    nose, rear = (torch.sub(*tracker.band(2)).norm(dim=1) / 2).tolist()
    assert rear < 0.3 and nose > 0.6
    for _ in range(10):
        tracker.step(np.r_[REAR, SIDE + SIDE[:, :1] * [0.15, 0] - [1.5, 0]], 0.1, sensor=[0, 5])
    assert tracker.box().size[0] == pytest.approx(5.29, abs=0.3)
    assert tracker.velocity.norm() < 0.1


def test_many_points_with_a_common_error_are_no_surer():
    deviations = []
    for copies in (1, 30):
        tracker = ContourTracker.on_road(NOISE, (4.2, 1.8), 0.0)
        for _ in range(5):
            tracker.step(np.tile(np.r_[REAR, SIDE], (copies, 1)), 0.1, sensor=[0, 5])
        deviations.append(tracker.centroid_covariance.diag().sqrt())
    assert (deviations[1] > 0.8 * deviations[0]).all()


@pytest.mark.parametrize("thin", [[[11, 0.2]] * 4, [[30, 30]], []], ids=["roof", "outlier", "empty"])
def test_a_parked_car_stays_put(thin):
    tracker = ContourTracker.on_road(NOISE)
    for _ in range(10):
        tracker.step(np.r_[REAR, SIDE], 0.1, sensor=[0, 5])
    before = tracker.centroid
    for _ in range(5):
        assert tracker.step(thin, 0.1, sensor=[0, 5]).velocity.norm() < 0.3
    assert (tracker.predict(5).centroid - before).norm() < 0.4


@pytest.mark.parametrize("gap", [3, 1e4])
def test_a_road_user_is_found_after_a_gap(gap):
    run = roads.lidar_run("turning van")
    tracker = fed(fed(ContourTracker.on_road(NOISE), run[:15]).predict(gap), run[45:])
    assert scenes.area_iou(tracker.outline(), run[-1][2].corners) > 0.75
    np.testing.assert_allclose(tracker.velocity, xy(run[-1][2].velocity), atol=0.6)


def test_a_surface_stays_upright_and_its_box_is_the_truth():
    run = roads.lidar_run("turning van")[:35]
    tracker, body = fed(SurfaceTracker.on_road(NOISE, history=True), run), run[-1][2]
    assert all(estimate.rotation[2, 2] > 1 - 1e-6 for estimate in tracker.smooth())
    box = tracker.box()
    np.testing.assert_allclose(box.size, body.size, rtol=0.12)
    np.testing.assert_allclose(box.corners[:4, :2], body.corners, atol=0.45)
    assert box.heading == pytest.approx(body.heading, abs=0.06)


def test_a_batch_of_road_users_equals_separate_trackers():
    runs, sizes = (
        [roads.lidar_run(name)[:8] for name in ("cyclist", "crossing car")],
        [(1.8, 0.6), (4.2, 1.8)],
    )
    runs[1][0] = ([], *runs[1][0][1:])
    batch = ContourTracker.on_road(NOISE, sizes, objects=2)
    for scans in zip(*runs, strict=True):
        batch.step([scan[0] for scan in scans], 0.1, sensor=np.array([scan[1] for scan in scans]))
    alone = [fed(ContourTracker.on_road(NOISE, size), run) for size, run in zip(sizes, runs, strict=True)]
    torch.testing.assert_close(batch.outline(), torch.stack([t.outline() for t in alone]), atol=1e-6, rtol=0)


def test_a_road_tracker_can_be_fitted_and_ignores_the_origin():
    run = roads.lidar_run("cyclist")[:4]
    tracker = fed(ContourTracker.on_road(NOISE), run)
    tracker.score([scan[0] for scan in run], 0.1, sensors=[scan[1] for scan in run]).backward()
    assert all(parameter.grad.isfinite().all() for parameter in tracker.parameters())
    far = fed(ContourTracker.on_road(NOISE), [(p + 5e6, s + 5e6, b) for p, s, b in run])
    torch.testing.assert_close(far.outline() - 5e6, tracker.outline(), atol=1e-4, rtol=0)


def test_radar_gives_a_calibrated_velocity():
    path = roads.radar_path(120)
    scores = [roads.radar_scores(ContourTracker.on_road(0.3**2), path, 0, rates) for rates in (True, False)]
    assert scores[0]["velocity_rmse"] < min(0.5, scores[1]["velocity_rmse"])
    assert 1 < scores[0]["velocity_nees"] < 4


@pytest.mark.parametrize("dim", [2, 3])
def test_range_rates_give_the_rigid_motion_from_one_scan(dim):
    velocity, spin, own = np.array([[3, -2, 1], [0, 0, 0.04], [1, 1, 0]])
    points = 2 * np.linalg.qr(np.random.default_rng(0).normal(size=(60, dim, dim)))[0][:, -1]
    tracker = (ContourTracker if dim == 2 else SurfaceTracker)(1e-6, position=[0] * dim, size=2, basis=12)
    for sensor in 5 * np.eye(dim):
        rays = (points - sensor) / np.linalg.norm(points - sensor, axis=1, keepdims=True)
        moving = velocity + np.cross(spin, np.pad(points, ((0, 0), (0, 3 - dim)))) - own
        rates = np.r_[np.nan, 50, (moving[:, :dim] * rays).sum(1)[2:]]
        tracker.update(points, sensor=sensor, doppler=rates, sensor_velocity=own[:dim], doppler_noise=1e-4)
    np.testing.assert_allclose(tracker.velocity, velocity[:dim], atol=0.05)
    assert tracker.angular_velocity.flatten()[-1] == pytest.approx(0.04, abs=0.02)


def test_noise_of_a_scan_in_every_form():
    first, points = (frame.points for frame in scenes.manoeuvre(count=200, scans=2))
    forms = [0.04, np.full(200, 0.04), 0.04 * np.eye(2), np.tile(0.04 * np.eye(2), (200, 1, 1))]
    outlines = [ContourTracker(0.01).step(first).step(points, noise=form).outline() for form in forms]
    for outline in outlines[1:]:
        torch.testing.assert_close(outline, outlines[0])
    plain, loose_x = (
        ContourTracker(0.01).step(first).step(points, noise=noise).velocity_covariance.diag()
        for noise in (None, np.diag([4, 0.01]))
    )
    assert loose_x[0] / plain[0] > 1.5 * loose_x[1] / plain[1]


def test_values_of_points_follow_their_labels():
    scans = [roads.radar_scan(*roads.radar_path(2)[0], np.random.default_rng(k), count=5 + k) for k in (0, 1)]
    each = {name: [scan[name] for scan in scans] for name in ("points", "noise", "doppler")}
    apart = ContourTracker.on_road(0.1, objects=2).update(**each, sensor=[0, 0])
    merged = {name: np.concatenate(values[::-1]) for name, values in each.items()}
    together = ContourTracker.on_road(0.1, objects=2).update(
        **merged, labels=[1] * 6 + [0] * 5, sensor=[0, 0]
    )
    torch.testing.assert_close(together.centroid_covariance, apart.centroid_covariance)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": -1.0}, "variance above 0"),
        ({"noise": np.ones(3)}, "40 points"),
        ({"noise": np.ones((40, 2))}, "covariance matrix"),
        ({"noise": [[1, 2], [2, 1]]}, "positive definite"),
        ({"doppler": np.zeros(40)}, "Give sensor="),
        ({"doppler": np.zeros(39), "sensor": [0, 0]}, "40 points"),
        ({"doppler": np.full(40, np.inf), "sensor": [0, 0]}, "infinite"),
        ({"doppler": np.zeros(40), "sensor": [0, 0], "doppler_noise": 0}, "variance above 0"),
        ({"sensor": [0, 0], "sensor_velocity": [np.nan, 0]}, "sensor_velocity"),
    ],
)
def test_bad_sensing_changes_nothing(options, message):
    tracker = ContourTracker.on_road(NOISE).step(REAR)
    before = tracker.checkpoint()["checksums"]
    with pytest.raises(ValueError, match=message):
        tracker.step(REAR, 0.1, **options)
    assert tracker.checkpoint()["checksums"] == before


@pytest.mark.parametrize("options", [{"size": 4.2}, {"size": (4, -1)}, {"heading": (0, 1)}])
def test_bad_priors(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ContourTracker.on_road(NOISE, **options)


@pytest.mark.parametrize("names", ["xy", "XY", ["east", "north"]])
def test_columns_are_read_by_name(names):
    named, plain, names = ContourTracker.on_road(NOISE), ContourTracker.on_road(NOISE), list(names)
    for order in (names, names[::-1]):
        frame = pd.DataFrame(REAR, columns=names)[order]
        named.step(frame, 0.1, sensor=pd.Series([0.0, 5.0], names)[order])
        plain.step(REAR, 0.1, sensor=[0, 5])
    assert named.outline().equal(plain.outline())
    assert named.contains(frame).equal(plain.contains(REAR))


@pytest.mark.parametrize("kind", [ContourTracker, SurfaceTracker])
def test_results_have_the_points_type_and_device(kind, device, dtype):
    tracker, run = kind.on_road(NOISE, history=True), roads.lidar_run("oncoming car")[:5]
    scans = [[torch.tensor(values, dtype=dtype, device=device) for values in scan[:2]] for scan in run]
    tracker.step(scans[0][0])
    with strict_devices():
        for points, sensor in scans:
            ones = torch.ones_like(points[:, 0])
            tracker.step(
                points, 0.1, sensor=sensor, noise=NOISE * ones, doppler=-11 * ones, doppler_noise=ones
            )
        results = [tracker.box().corners, tracker.centroid_covariance, tracker.existence, tracker.velocity]
        results.append(tracker.smooth()[0].centroid)
    assert {(result.dtype, result.device) for result in results} == {(dtype, device)}


@pytest.mark.parametrize("name", ["parked_car", "car7", "car9"])
def test_real_lidar(data_folder, name):
    scores = kitti.object_scores(data_folder, name, "no priors")
    assert scores["iou"] > 0.78 and scores["velocity_rmse"] < 0.2 and scores["coverage"] > 0.9


@pytest.mark.parametrize(("kind", "speed"), [("bus", 2.0), ("car", 1.4)])
def test_a_slow_vehicle_seen_from_the_side_is_not_taken_to_stand(kind, speed):
    rng, tracker, sensor = np.random.default_rng(0), ContourTracker.on_road(0.05**2), np.array([0, 0, 1.75])
    for body in roads.street.drive(kind, -3 + 12j, 0, speed, 0, roads.TIMES[:30], rng):
        tracker.step(roads.street.scan(sensor, [body], rng)[0], 0.1, sensor=sensor)
    np.testing.assert_allclose(tracker.velocity, [speed, 0], atol=0.4)


@pytest.mark.parametrize("each_scan", [None, 1.0, np.eye(2)])
def test_a_precise_sensor_does_not_make_a_vehicle_smooth(each_scan):
    trackers = {noise: ContourTracker.on_road(noise) for noise in (0.01**2, 0.05**2)}
    for points, sensor, _ in roads.lidar_run("car ahead")[:6]:
        for noise, tracker in trackers.items():
            tracker.step(points, 0.1, sensor=sensor, noise=None if each_scan is None else noise * each_scan)
    torch.testing.assert_close(*(tracker.velocity_covariance for tracker in trackers.values()))


def test_radar_follows_a_distant_van_without_swerving(data_folder):
    scores = roads.radar_scores(ContourTracker.on_road(0.3**2), kitti.radar_path(data_folder))
    assert scores["velocity_rmse"] < 0.7 and 1 < scores["velocity_nees"] < 4


def test_whole_scans_of_a_precise_lidar(data_folder):
    scores, _ = kitti.scene_scores(data_folder, noise=0.03**2)
    assert scores["recall"] > 0.9 and scores["switches"] <= 4 and scores["false_movers"] < 0.5
    assert scores["iou"] > 0.68 and scores["velocity_rmse"] < 0.5
