"""Outputs on manifolds: against dense algebra, their own samples, symmetries and the models' contracts."""

import copy
import io
import math
import pickle

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import ScaleKernel
from scipy.spatial.transform import Rotation

import gpytorch_metric as gm

ROTATIONS, POSES = gm.SpecialOrthogonal(3), gm.SpecialEuclidean(3, rotation_weight=2.0)
SPACES = [
    gm.Euclidean(2),
    gm.Circle(360.0),
    gm.Torus(2, period=(360.0, 24.0)),
    gm.Sphere(2, radius=3.0),
    gm.ProjectiveSpace(2),
    gm.SpecialOrthogonal(2),
    ROTATIONS,
    gm.SpecialOrthogonal(4),
    POSES,
    gm.SPD(3),
    gm.LogEuclideanSPD(2),
    gm.LogCholeskySPD(2),
    gm.BuresWassersteinSPD(2),
]
QUERIES = torch.tensor([[0.7], [2.2], [4.9]], dtype=torch.float64)


def close(found, expected, tolerance=1e-8):
    found, expected = torch.broadcast_tensors(found, torch.as_tensor(expected).to(found))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def kernel(space=None, **options):
    return ScaleKernel(gm.ChordalKernel(space or gm.Euclidean(1), gm.Matern(2.5), **options))


def scattered(space, points, deviation):
    frame = space.tangent_frame(points)
    return space.exp(points, frame.vectors(deviation * torch.randn_like(frame.axes[..., 0])))


def curve(space, count=40, noise=0.02):
    """Times, and noisy points of a smooth curve."""
    time = torch.linspace(0, 5, count, dtype=torch.float64)[:, None]
    start, *others = space.random(3, dtype=torch.float64)
    first, second = (space.log(start, other) for other in others)
    return time, scattered(space, space.exp(start, (time.sin() * first + time / 5 * second) / 3), noise)


def fitted(x, y, space, **options):
    model = gm.ManifoldValuedGP(x, y, kernel(), space, **options)
    gm.fit(model, progress=False)
    return model


def test_against_dense_kriging_of_the_entries():
    x, y = curve(ROTATIONS)
    model = gm.ManifoldValuedGP(x, y, covariance := kernel(), ROTATIONS, noise=0.01)
    gram = covariance(torch.cat((x, QUERIES))).to_dense().detach().numpy()
    system = np.block([[gram[:40, :40] + 0.01 * np.eye(40), np.ones((40, 1))], [np.ones((1, 40)), 0]])
    sides = np.vstack((gram[:40, 40:], np.ones((1, 3))))
    weights = np.linalg.solve(system, sides)
    left, sizes, right = np.linalg.svd((weights[:40].T @ y.numpy()).reshape(3, 3, 3))
    variance = (gram.diagonal()[40:] - (weights * sides).sum(0)) / sizes.mean(-1) ** 2
    close(model(QUERIES).mean, (left @ right).reshape(3, 9))
    close(model(QUERIES).stddev, np.sqrt(3 * variance))
    close(model.response(QUERIES).stddev, np.sqrt(3 * (variance + 0.01 / sizes.mean(-1) ** 2)))


@pytest.mark.parametrize("space", SPACES, ids=repr)
def test_samples_have_the_covariance_and_fill_the_regions(space):
    prediction = fitted(*curve(space), space)(QUERIES)
    draws = prediction.sample((1500,))
    logs = space.log(prediction.mean, draws).transpose(0, 1)
    errors = torch.linalg.matrix_norm(logs.mT @ logs / 1500 - prediction.covariance)
    assert (errors < 0.15 * torch.linalg.matrix_norm(prediction.covariance)).all()
    close(space.distance(prediction.mean, draws).square().mean(0).sqrt() / prediction.stddev, 1, 0.05)
    close(prediction.contains(draws, 0.8).double().mean(), 0.8, 0.02)


@pytest.mark.parametrize("space", [gm.Circle(), gm.Sphere(2), ROTATIONS, POSES], ids=repr)
def test_noise_is_a_variance_along_each_direction(space):
    result = gm.fit(gm.ManifoldValuedGP(*curve(space, 150, 0.05), kernel(), space), progress=False)
    noises = [estimate for name, estimate in result.estimates.items() if name.startswith("noise")]
    assert len(noises) == 1 + (space is POSES)
    assert all(abs(value - 0.05**2) < 3 * error < 0.001 for value, error in noises)


def test_follows_many_whole_turns_whatever_the_signs_of_the_quaternions():
    time = np.linspace(0, 20, 201)
    truth = Rotation.from_euler("zyx", np.stack((time, np.sin(time), time / 2), -1)).as_quat()
    signs = np.random.default_rng(0).choice([-1, 1], (201, 1))
    plain, flipped = (ROTATIONS.from_quaternion(q, scalar_first=False) for q in (truth, truth * signs))
    means = [fitted(time[::2], y[::2], ROTATIONS)(time[1::2]).mean for y in (plain, flipped)]
    assert means[0].equal(means[1])
    assert ROTATIONS.distance(means[0], plain[1::2]).max() < math.radians(0.5)


def symmetries():
    left, right = ROTATIONS.to_matrix(ROTATIONS.random(2, dtype=torch.float64))
    yield gm.Sphere(2), left, 0
    yield gm.Torus(2), torch.eye(2).double(), torch.tensor([3.0, -20.0])
    yield ROTATIONS, torch.kron(left, right), 0
    yield POSES, torch.block_diag(left, torch.kron(left, right)), 100 * (torch.arange(12) < 3)
    yield gm.SPD(3), torch.kron(left, left), 0


def test_turning_the_outputs_turns_the_predictions():
    for space, turn, shift in symmetries():
        x, y = curve(space)
        before, after = (fitted(x, points, space)(QUERIES) for points in (y, y @ turn.T + shift))
        close(space.distance(before.mean @ turn.T + shift, after.mean), 0, 1e-5)
        close(turn @ before.covariance @ turn.T * 1e4, after.covariance * 1e4, 1e-3)


def test_few_observations_do_not_make_a_region_thin_by_chance():
    time = torch.linspace(0, 5, 20, dtype=torch.float64)
    model = fitted(time, torch.randn(20, 6, dtype=torch.float64), gm.Euclidean(6))
    assert torch.linalg.cond(model(QUERIES).covariance).max() < 2


def test_error_bars_and_a_learned_nugget():
    x, y = curve(ROTATIONS, noise=0.05)
    model = fitted(x, y, ROTATIONS, noise=gm.KnownNoise(torch.full((40,), 0.03**2)))
    close(model.response(x, noise=torch.full((40,), 0.03**2)).stddev.median(), 0.05 * math.sqrt(3), 0.02)


def test_a_region_is_thin_where_the_outputs_never_moved():
    time = torch.linspace(0, 20, 100, dtype=torch.float64)
    yaw = time.sin() + 0.05 * torch.randn(100)
    model = fitted(time, ROTATIONS.from_rotvec(yaw[:, None] * torch.tensor([0, 0, 1.0])), ROTATIONS)
    *_, tilt, turn = torch.linalg.eigvalsh(model(QUERIES).covariance).unbind(-1)
    assert (turn > 10 * tilt).all()


@pytest.mark.parametrize("space", [gm.Circle(), gm.Sphere(2), gm.ProjectiveSpace(2), ROTATIONS], ids=repr)
def test_far_from_outputs_that_fill_the_space_a_region_holds_them(space):
    model = fitted(torch.arange(60.0).double(), space.random(60, dtype=torch.float64), space)
    assert model([1000.0]).contains(space.random(300, dtype=torch.float64)[:, None]).double().mean() > 0.9


@pytest.mark.parametrize("space", [gm.SPD(3), gm.LogCholeskySPD(3), gm.BuresWassersteinSPD(3)], ids=repr)
def test_thin_tensors_stay_positive_definite(space, dtype):
    axes = ROTATIONS.to_matrix(ROTATIONS.random(30, dtype=torch.float64))
    tensors = axes * 10 ** (-3 - 5 * torch.rand(30, 1, 3).double()) @ axes.mT
    model = fitted(torch.rand(30).to(dtype), space.from_matrix(tensors.to(dtype)), space)
    prediction = model.response(torch.linspace(-5, 5, 20, dtype=dtype))
    points = torch.cat((prediction.mean[None], prediction.sample((200,))))
    assert points.dtype == dtype
    space.check_points(points)
    assert torch.linalg.eigvalsh(points.double().unflatten(-1, (3, 3))).min() > 0


@pytest.mark.parametrize("space", [gm.Torus(2), gm.ProjectiveSpace(2), POSES, gm.SPD(2)], ids=repr)
def test_updates_equal_a_fresh_model(space, dtype, device):
    x, y = (each.to(device, dtype) for each in curve(space))
    queries, tolerance = QUERIES.to(device, dtype), 1e-8 if dtype == torch.float64 else 1e-4
    model = gm.ManifoldValuedGP(None, None, kernel(), space, noise=0.01, window=30)
    model.observe(x[0], y[0])(queries)
    model.observe(x[1:39], y[1:39])(queries)
    found = model.observe(x[39], y[39]).forget([0, 1])(queries)
    expected = gm.ManifoldValuedGP(x[12:], y[12:], kernel(), space, noise=0.01)(queries)
    for name in ("mean", "covariance", "stddev"):
        close(getattr(found, name), getattr(expected, name), tolerance)
    assert (found.sample().dtype, found.sample().device) == (dtype, device)
    assert found.contains(found.mean).all()
    assert gm.fit(model, progress=False).converged and model(queries).contains(model(queries).mean).all()


def test_inputs_on_a_sphere_and_on_a_grid():
    earth, circle = gm.Sphere(2), gm.Circle(360.0)
    grid = earth.from_latlon(lat=np.arange(-60, 61, 20)[:, None], lon=np.arange(0, 360, 30)[None, :])
    model = gm.ManifoldValuedGP(grid, 200 * grid[..., 2:].clone(), kernel(earth), circle)
    gm.fit(model, progress=False)
    prediction = model(grid)
    assert prediction.sample((2,)).shape == (2, 7, 12, 1) and prediction.covariance.shape == (7, 12, 1, 1)
    assert circle.distance(prediction.mean, 200 * grid[..., 2:]).max() < 1
    assert prediction.contains(prediction.mean[..., 0]).shape == (7, 12)


@pytest.mark.filterwarnings("ignore:The index of")
def test_tables_are_read_by_their_labels():
    space = gm.Sphere(2)
    x, y = curve(space)
    table = pd.DataFrame(torch.cat((x, y), -1).numpy(), columns=["time", "a", "b", "c"])
    noise = pd.Series(np.linspace(0.01, 0.1, 40))
    first, rest = table[:30], table[30:]
    model = gm.ManifoldValuedGP(first[["time"]], first[["a", "b", "c"]][::-1], kernel(), space, noise[29::-1])
    model.observe(rest[["time"]], rest[["c", "a", "b"]][::-1], noise[:29:-1])
    expected = gm.ManifoldValuedGP(x, y, kernel(), space, noise.to_numpy())
    close(model(QUERIES).mean, expected(QUERIES).mean)
    assert (model.response(QUERIES, noise=[1.0, 1.0, 1.0]).stddev > 1).all()
    regions = model.response(table[["time"]], noise=noise)
    assert regions.contains(table[["c", "time", "a", "b"]][::-1]).all()
    assert not regions.contains(y.flip(0)).all()


@pytest.mark.parametrize("space", [gm.Circle(), gm.ProjectiveSpace(2), POSES, gm.SPD(2)], ids=repr)
def test_velocity_and_acceleration_of_the_mean(space):
    model, step = fitted(*curve(space), space), 1e-3
    probe, time = torch.randn(space.width).double(), QUERIES[0]

    def value(time):
        return model(time).mean[0] @ probe

    before, middle, after = (value(time + k * step).detach() for k in (-1, 0, 1))
    close(torch.autograd.functional.jacobian(value, time), (after - before) / (2 * step), 1e-4)
    close(torch.func.hessian(value)(time), (after - 2 * middle + before) / step**2, 1e-3)


def test_checkpoints_pickles_and_copies():
    x, y = curve(POSES)
    model, file = fitted(x, y, POSES), io.BytesIO()
    torch.save(model.checkpoint(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    loaded = gm.ManifoldValuedGP(None, None, kernel(), POSES).load_checkpoint(state)
    expected = model(QUERIES)
    for twin in (loaded, pickle.loads(pickle.dumps(model)), copy.deepcopy(model), copy.copy(model)):
        close(twin(QUERIES).covariance, expected.covariance, 1e-12)
        twin.observe(x[:3], y[-3:])
    close(model(QUERIES).mean, expected.mean, 0)
    with pytest.raises(ValueError, match="its outputs are on"):
        gm.ManifoldValuedGP(x, y, kernel(), gm.SpecialEuclidean(3)).load_checkpoint(state)
    with pytest.raises(ValueError, match="kind"):
        gm.MetricGP(None, None, kernel()).load_checkpoint(state)


@pytest.mark.parametrize("call", ["observe", "forget", "load_checkpoint", "fit"])
def test_a_failure_in_the_second_part_undoes_the_first(call, monkeypatch):
    x, y = curve(POSES)
    model, other = (gm.ManifoldValuedGP(x[:n], y[:n], kernel(), POSES) for n in (30, 10))
    before = model(QUERIES).covariance

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(model.parts[1], "leave_one_out" if call == "fit" else call, interrupt)
    arguments = {"observe": (x[30:], y[30:]), "forget": (0,), "load_checkpoint": (other.checkpoint(),)}
    with pytest.raises(KeyboardInterrupt):
        gm.fit(model, progress=False) if call == "fit" else getattr(model, call)(*arguments[call])
    close(model(QUERIES).covariance, before, 1e-12)


def test_a_fit_leaves_another_model_of_the_same_kernel_alone():
    shared = kernel()
    first, second = (gm.ManifoldValuedGP(*curve(POSES), shared, POSES) for _ in range(2))
    gm.fit(first, progress=False)
    before = first(QUERIES).covariance
    gm.fit(second, progress=False)
    close(first(QUERIES).covariance, before, 1e-12)


@pytest.mark.parametrize("count", [1, 2, 20])
def test_outputs_that_never_change(count):
    y = ROTATIONS.random(1, dtype=torch.float64)
    prediction = fitted(torch.arange(count).double(), y.expand(count, -1), ROTATIONS)(QUERIES)
    close(prediction.mean, y)
    assert prediction.covariance.isfinite().all() and prediction.sample().isfinite().all()


def test_bad_input():
    x, y = curve(ROTATIONS)
    model = gm.ManifoldValuedGP(x, y, kernel(), ROTATIONS)
    before = model(QUERIES).mean
    for points, message in (
        (1.1 * y, "y must hold points .*Row 0 .*orthonormal"),
        (-y, "reflection"),
        (y[:, :4], "from_quaternion"),
        (y.view(-1, 3, 3), "from_matrix"),
        (y.index_fill(0, torch.tensor(7), torch.nan), "Row 7"),
        (y[:5], "one row of y for each input"),
        (y[None], "no batch"),
    ):
        with pytest.raises(ValueError, match=message):
            model.observe(x, points)
    close(model(QUERIES).mean, before, 0)
    with pytest.raises(ValueError, match="level"):
        model(QUERIES).contains(before, 95)
    with pytest.raises(ValueError, match="Give it data"):
        gm.ManifoldValuedGP(None, None, kernel(), ROTATIONS)(QUERIES)
    with pytest.raises(TypeError, match="The spaces of outputs are"):
        gm.ManifoldValuedGP(None, None, kernel(), gm.Hyperbolic(2))
    with pytest.raises(TypeError, match="batch_shape"):
        gm.ManifoldValuedGP(x, y, kernel(batch_shape=[9]), ROTATIONS)
    with pytest.raises(TypeError, match="cannot be frozen"):
        model.freeze()


@pytest.mark.parametrize("space", [gm.Circle(360.0), POSES], ids=repr)
def test_missing_outputs_are_skipped_under_the_policy(space):
    x = torch.linspace(0, 5, 20, dtype=torch.float64)
    ends = space.random(22, dtype=torch.float64)
    y = space.exp(ends[0], x[:, None] / 5 * space.log(ends[0], ends[1]))
    y = space.exp(y, space.log(y, ends[2:]) / 50)
    seen, gappy = torch.arange(20) % 6 > 0, y.clone()
    gappy[~seen, 0] = torch.nan

    def build(x, y):
        return gm.ManifoldValuedGP(
            x, y, ScaleKernel(gm.ChordalKernel(gm.Euclidean(1), gm.Matern(1.5))), space
        )

    with pytest.raises(ValueError, match=r"Row 0 .*observation_nan_policy"):
        build(x, gappy)
    with gpytorch.settings.observation_nan_policy("mask"):
        model = build(x[:18], gappy[:18]).observe(x[18], gappy[18]).observe(x[19], gappy[19])
    gm.fit(model)
    complete = build(x[seen], y[seen])
    complete.load_state_dict(model.state_dict())
    close(model(QUERIES).mean, complete(QUERIES).mean)
    close(model(QUERIES).covariance, complete(QUERIES).covariance)
    gm.fit(complete)
    close(model(QUERIES).stddev / complete(QUERIES).stddev, 1, 0.02)
