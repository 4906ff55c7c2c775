"""Whatever a model or a prediction reads later is paired with its rows and outputs by label, or refused."""

import io
import pickle

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import MultitaskKernel
from gpytorch.likelihoods import GaussianLikelihood, MultitaskGaussianLikelihood

import gpytorch_metric as gm

from ..oracle import SPHERE, assert_close

xr = pytest.importorskip("xarray")
RNG = np.random.default_rng(0)
POINTS = RNG.normal(size=(8, 3))
X = pd.DataFrame(POINTS / np.linalg.norm(POINTS, axis=1)[:, None], list("abcdefgh"), list("xyz"))
Y = 2 * X.x
TASKS = pd.DataFrame({"u": X.x, "v": 3 * X.y})
VECTORS = pd.DataFrame(np.cross(X, [0.0, 0.6, 0.8]), X.index, X.columns)
LAT, LON = np.linspace(50, 20, 4), np.linspace(0, 45, 4)
FIELD = xr.DataArray(RNG.normal(size=(4, 4)), coords={"lat": LAT, "lon": LON})
GRID = SPHERE.from_latlon(lat=FIELD.lat, lon=FIELD.lon)


def kernel(**options):
    return gm.ChordalKernel(SPHERE, gm.Matern(1.5), **options)


def build(x, y, covariance=None, noise=0.1, family=gm.MetricGP):
    return family(x, y, covariance or kernel(), noise=noise).eval()


def plain(values):
    return torch.tensor(values.to_numpy().copy())


def reversed_table(table):
    return table.iloc[::-1, ::-1]


def as_xarray(table):
    return xr.DataArray(reversed_table(table), dims=("site", "output")).T


@pytest.mark.parametrize(
    "arrange",
    [
        lambda field: field.T[::-1],
        lambda field: field.expand_dims(time=[3]).assign_coords(lat=LAT.astype("float32")),
        lambda field: field.T.to_series(),
        lambda field: field.stack(cell=["lon", "lat"]),
    ],
)
def test_a_model_of_a_grid_reads_later_fields_by_their_coordinates(arrange):
    model, flat = pickle.loads(pickle.dumps(build(GRID, 0 * FIELD))), plain(FIELD).flatten()
    model.set_train_data(targets=arrange(FIELD))
    assert_close(model.train_targets, flat)
    assert_close(model.leave_one_out(arrange(FIELD > 0)).mean, model.leave_one_out(flat > 0).mean)
    assert_close(model.forget(arrange(FIELD > 0)).train_targets, flat[flat <= 0])
    model.set_train_data(targets=arrange(2 * FIELD))
    assert_close(model.train_targets, 2 * flat[flat <= 0])


def test_a_field_on_another_grid_is_refused_and_plain_values_go_by_position():
    model = build(GRID, FIELD)
    for other in (FIELD.assign_coords(lat=LAT + 1), FIELD[:3], FIELD.expand_dims(time=[1, 2])):
        with pytest.raises(ValueError, match=r"index|grid|rows"):
            model.set_train_data(targets=other)
    for values in (np.arange(16.0), pd.Series(np.arange(16.0)), xr.DataArray(np.arange(16.0))):
        model.set_train_data(targets=values)
        assert model.train_targets.tolist() == list(range(16))
    assert len(model.observe(X[:2].to_numpy(), Y[:2]).observe(GRID, FIELD).train_targets) == 34


def test_a_grid_of_several_outputs_reads_later_fields_by_their_coordinates():
    fields = xr.concat([FIELD, 2 * FIELD], pd.Index(["u", "v"], name="output")).transpose(..., "output")
    model = build(GRID, 0 * fields.transpose("output", ...), MultitaskKernel(kernel(), 2))
    model.set_train_data(targets=fields.T[::-1, ::-1])
    assert_close(model.train_targets, plain(fields).flatten(0, 1))
    assert_close(model(GRID).log_prob(fields.T[::-1, ::-1]), model(GRID).log_prob(plain(fields)))


def test_kept_targets_and_noise_follow_new_points():
    for targets in (None, Y):
        model = build(X, Y, noise=Y**2)
        model(X)
        model.set_train_data(X[::-1], targets)
        assert_close(model.train_targets, plain(Y[::-1]))
        assert_close(model(X).mean, build(X, Y, noise=Y**2)(X).mean)


def test_a_longer_series_must_name_the_rows_beyond_doubt():
    groups, model = pd.Series(list("ppqqrrss"), X.index), build(X[1:6], Y[1:6])
    assert_close(model.leave_one_out(groups[::-1]).mean, model.leave_one_out(list("pqqrr")).mean)
    with pytest.raises(ValueError, match="lacks the label 'd'"):
        model.leave_one_out(groups.drop("d"))
    with pytest.raises(ValueError, match="repeated"):
        model.leave_one_out(pd.concat([groups, groups]))

    counted = groups.reset_index(drop=True)
    model = build(X[3:].reset_index(drop=True), Y[3:].to_numpy())
    with pytest.warns(UserWarning, match="If that was reset"):
        model.leave_one_out(counted)
    with pytest.raises(ValueError, match="repeated"):
        model.observe(X[:2].reset_index(drop=True), Y[:2].to_numpy()).leave_one_out(counted)


@pytest.mark.parametrize("arrange", [reversed_table, as_xarray])
@pytest.mark.parametrize("are_vectors", [False, True])
def test_several_outputs_are_scored_by_label(are_vectors, arrange):
    y = VECTORS if are_vectors else TASKS
    model = build(X, y, gm.VectorFieldKernel(SPHERE) if are_vectors else MultitaskKernel(kernel(), 2))
    noisy = model.likelihood(model(X))
    scores = [model(X).log_prob, noisy.log_prob, model.response(X).crps]
    for score in scores + ([noisy.variance_along, noisy.marginals().log_prob] if are_vectors else []):
        assert_close(score(arrange(y)), score(plain(y)))
    with pytest.raises(ValueError, match="a column for each output"):
        noisy.log_prob(plain(y).T)
    model.set_train_data(targets=arrange(2 * y))
    assert_close(model.train_targets, 2 * plain(y))


def test_the_noise_of_several_outputs_is_read_by_label():
    variances = TASKS**2
    model = build(X, TASKS, MultitaskKernel(kernel(), 2), variances)
    added = model.response(X, noise=reversed_table(variances)).variance - model(X).variance
    assert_close(added, plain(variances))
    model.set_train_data(noise=reversed_table(2 * variances))
    assert_close(model.likelihood.noise, 2 * plain(variances).flatten())


def test_labels_pass_through_stock_likelihoods_and_arithmetic():
    one, two = build(X, Y), build(X, TASKS, MultitaskKernel(kernel(), 2))
    for prediction, y, given in (
        (GaussianLikelihood().double()(one(X)), Y, Y[::-1]),
        (one(X) * 2 + 1, Y, Y[::-1]),
        (one(gm.Gradient(X)), VECTORS, reversed_table(VECTORS)),
        (MultitaskGaussianLikelihood(2).double()(two(X)), TASKS, reversed_table(TASKS)),
        (MultitaskGaussianLikelihood(2, rank=1).double()(two(X)), TASKS, reversed_table(TASKS)),
    ):
        assert_close(prediction.log_prob(given), prediction.log_prob(plain(y)))


@pytest.mark.parametrize("family", [gm.MetricGP, gm.LocalGP, gm.VecchiaGP])
def test_a_target_assigned_as_missing_stays_skipped(family):
    model = build(X, Y, family=family)
    model(X)
    with gpytorch.settings.observation_nan_policy("mask"):
        model.train_targets = plain(Y.where(Y.index != "d"))
    assert_close(model(X).mean, build(X.drop("d"), Y.drop("d"))(X).mean)
    with pytest.raises(TypeError, match="takes a tensor"):
        model.train_targets = Y


def reloaded(model, fresh):
    torch.save(model.checkpoint(), file := io.BytesIO())
    return fresh.load_checkpoint(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


DAYS = pd.date_range("2021-03-24", periods=8)
INDEXES = {
    "text": X.index,
    "numbers": pd.Index(np.arange(8) ** 2 + 3),
    "times": DAYS,
    "summer time": DAYS.tz_localize("Europe/Paris"),
    "dates": pd.Index(DAYS.date),
    "levels": pd.MultiIndex.from_arrays([list("ppqqrrss"), DAYS, np.arange(8)]),
}


@pytest.mark.parametrize("index", INDEXES.values(), ids=INDEXES)
def test_a_checkpoint_keeps_the_index(index):
    x, y = X.set_axis(index), Y.set_axis(index)
    model = reloaded(build(x[:6], y[:6]), build(POINTS[:0], [])).observe(x[6:], y[6:])
    model.set_train_data(targets=2 * y[::-1])
    assert_close(model.train_targets, plain(2 * Y))


def test_a_checkpoint_keeps_a_grid_and_refuses_what_it_could_not_keep():
    model = reloaded(build(GRID, FIELD), build(POINTS[:0], []))
    model.set_train_data(targets=2 * FIELD.T[::-1])
    assert_close(model.train_targets, plain(2 * FIELD).flatten())
    y = Y.set_axis(pd.interval_range(0, 8))
    model = reloaded(build(X.to_numpy(), y), build(POINTS[:0], []))
    with pytest.raises(ValueError, match="to_numpy"):
        model.set_train_data(targets=y[::-1])
