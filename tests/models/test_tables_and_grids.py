"""Labels and grids keep their meaning after a model has read them, and copies keep their data."""

import copy
import gc
import pickle

import gpytorch
import numpy as np
import pytest
import torch
from gpytorch.kernels import MultitaskKernel, ScaleKernel
from torch.testing import assert_close

import gpytorch_metric as gm

pd, xr = pytest.importorskip("pandas"), pytest.importorskip("xarray")

SPHERE = gm.Sphere(2)
LAT, LON = np.linspace(20, 50, 4), np.linspace(0, 60, 4)
FIELD = xr.DataArray(np.sin(LAT[:, None] / 9) + np.cos(LON / 15), coords={"lat": LAT, "lon": LON})
GRID = SPHERE.from_latlon(lat=FIELD.lat, lon=FIELD.lon)
POINTS, VALUES = GRID.reshape(-1, 3), torch.tensor(FIELD.values).flatten()
TABLE = pd.DataFrame(POINTS.numpy(), columns=list("xyz"), index=[f"s{row}" for row in range(16)]).assign(
    value=VALUES.numpy(), block=np.arange(16) // 4
)
SITES, SHUFFLED = TABLE[list("xyz")], TABLE.sample(frac=1, random_state=0)


def kernel():
    return ScaleKernel(gm.ChordalKernel(SPHERE, gm.Matern(1.5)))


class Own(gm.ExactGP):
    def __init__(self, x, y, mean=None):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean_module, self.covar_module = mean or gpytorch.means.ZeroMean(), kernel()
        self.double()

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(
            self.mean_module(x), self.covar_module(x).mul(self.covar_module(x))
        )


ON_GRID = {
    "exact": lambda: gm.MetricGP(POINTS[:5], VALUES[:5], kernel(), gm.Trend()),
    "whole matrix": lambda: Own(POINTS[:5], VALUES[:5]),
    "batch of one": lambda: gm.MetricGP(POINTS[:5], VALUES[None, :5], kernel()),
    "recursive": lambda: gm.RecursiveGP(kernel(), POINTS).observe(POINTS[:5], VALUES[:5]),
    "tasks": lambda: gm.MetricGP(POINTS[:5], POINTS[:5, :2], MultitaskKernel(kernel(), 2)),
    "vectors": lambda: gm.MetricGP(POINTS[:5], 0 * POINTS[:5], gm.VectorFieldKernel(SPHERE, 2.5)),
}


@pytest.mark.parametrize("kind", ON_GRID)
def test_a_prediction_on_a_grid_is_that_of_its_flat_points(kind):
    model = ON_GRID[kind]().eval()
    found, flat = (model.likelihood(model(x)) for x in (GRID, POINTS))
    size = flat.mean.numel()
    assert_close(found.covariance_matrix.view(size, size), flat.covariance_matrix.view(size, size))
    draws = []
    for prediction in (found, flat):
        torch.manual_seed(0)
        draws.append(prediction.sample(torch.Size([3])))
    assert draws[0].shape == (3, *found.mean.shape)
    assert_close(draws[0].flatten(), draws[1].flatten())
    assert_close(found.log_prob(draws[0]), flat.log_prob(draws[1]).flatten())
    assert_close(
        *(p.rsample(base_samples=own).flatten() for p, own in zip((found, flat), draws, strict=True))
    )


def test_the_density_of_a_field_is_the_joint_one():
    model = gm.MetricGP(POINTS[:5], VALUES[:5], kernel(), mean=0.0, noise=0.1).eval()
    prior = model.covar_module(POINTS).to_dense()
    gain = torch.linalg.solve(prior[:5, :5] + 0.1 * torch.eye(5).double(), prior[:5]).T
    noise = FIELD**2 + 0.1
    covariance = prior - gain @ prior[:5] + torch.diag(VALUES**2 + 0.1)
    expected = torch.distributions.MultivariateNormal(gain @ VALUES[:5], covariance).log_prob(VALUES)
    assert_close(model.likelihood(model(GRID), noise=noise.T).log_prob(FIELD.T), expected)
    assert_close(
        model.likelihood(model(SITES), noise=SHUFFLED.value**2 + 0.1).log_prob(SHUFFLED.value), expected
    )


@pytest.mark.parametrize("times", [3, 4])
def test_the_rows_of_a_grid_are_not_paired_with_a_batch_of_fields(times):
    model = gm.MetricGP(GRID, FIELD.expand_dims(time=times), kernel()).eval()
    for ask in (model, model.watch, model.sample_paths(2, features=16)):
        with pytest.raises(ValueError, match="reshape"):
            ask(GRID)
    assert model(POINTS).mean.shape == (times, 16)


@pytest.mark.parametrize("family", [gm.MetricGP, gm.LocalGP])
def test_fields_as_files_hold_them(family):
    for field in (FIELD.expand_dims(["time", "depth"]), FIELD.values[None], FIELD.T.rename(lat="y", lon="x")):
        assert_close(family(GRID, field, kernel()).train_targets, VALUES)


@pytest.mark.parametrize("family", [gm.MetricGP, gm.LocalGP, Own])
def test_groups_and_masks_are_read_by_the_index(family):
    model = family(SITES[:10], TABLE.value[:10], *([] if family is Own else [kernel()]))
    model = pickle.loads(pickle.dumps(model.observe(SITES[10:], TABLE.value[10:])))
    blocks = TABLE.block.to_numpy()
    assert_close(model.leave_one_out(SHUFFLED.block).mean, model.leave_one_out(blocks).mean)
    assert_close(model.forget(SHUFFLED.block == 0).train_targets, VALUES[4:])
    assert_close(model.leave_one_out(SHUFFLED.block).mean, model.leave_one_out(blocks[4:]).mean)


def test_new_targets_are_read_by_the_index_until_the_points_are_replaced():
    model = gm.MetricGP(SITES, TABLE.value, kernel())
    model.set_train_data(targets=2 * SHUFFLED.value)
    assert_close(model.train_targets, 2 * VALUES)
    model.set_train_data(POINTS, VALUES)
    model.set_train_data(targets=SHUFFLED.value)
    assert model.train_targets.tolist() == SHUFFLED.value.tolist()


@pytest.mark.parametrize("family", [gm.MetricGP, gm.LocalGP])
def test_a_model_outlives_the_trend_that_it_was_given(family):
    model = family(POINTS, VALUES, kernel(), gm.Trend([0])).eval()
    empty = family(None, None, kernel(), gm.Trend([0]))
    gc.collect()
    for twin in (
        pickle.loads(pickle.dumps(model)),
        copy.deepcopy(model),
        empty.load_checkpoint(model.checkpoint()),
    ):
        assert_close(twin(POINTS).mean, model(POINTS).mean)


def test_a_trend_that_nothing_solves_for_is_refused():
    model = Own(POINTS, 100 * POINTS[:, 0], gm.Trend([0])).eval()
    assert_close(model(-POINTS).mean, -100 * POINTS[:, 0])
    stock = gpytorch.models.ExactGP(POINTS, VALUES, model.likelihood)
    stock.mean_module = gm.Trend([0])
    with pytest.raises(TypeError, match="mean of zero"):
        stock.mean_module(POINTS)


@pytest.mark.parametrize("family", [gm.MetricGP, gm.LocalGP])
def test_a_shallow_copy_has_its_own_data(family):
    model = family(POINTS[:9], VALUES[:9], kernel(), noise=np.full(9, 0.1)).eval()
    before, twin = model(POINTS).mean, copy.copy(model)
    twin.observe(POINTS[9], VALUES[9], 0.2)
    assert_close(model(POINTS).mean, before)
    assert twin.covar_module.raw_outputscale is model.covar_module.raw_outputscale


def test_a_scaled_or_pickled_prediction_on_a_grid_stays_joint():
    model = ON_GRID["exact"]().eval()
    with torch.no_grad():
        found = pickle.loads(pickle.dumps(model.likelihood(model(GRID))))
        expected = 9 * model.likelihood(model(POINTS)).covariance_matrix
    assert_close((found * 3 + 280.0).covariance_matrix, expected)


def test_single_rows_bring_their_labels():
    model = gm.MetricGP(SITES[:15], TABLE.value[:15], kernel()).observe(SITES.iloc[15], TABLE.value.iloc[15])
    assert_close(model.leave_one_out(SHUFFLED.block).mean, model.leave_one_out(TABLE.block.to_numpy()).mean)


@pytest.mark.parametrize("family", [gm.MetricGP, gm.LocalGP])
def test_the_targets_of_several_tasks_are_read_by_name(family):
    first = family(SITES[:9], TABLE[["value", "z"]][:9], MultitaskKernel(kernel(), 2))
    model = family(None, None, MultitaskKernel(kernel(), 2)).load_checkpoint(first.checkpoint())
    model.observe(SITES[9:15], TABLE[["z", "value"]][9:15]).observe(SITES.iloc[15], TABLE.iloc[15])
    assert_close(model.train_targets, torch.stack([VALUES, POINTS[:, 2]], -1))


def test_a_cast_does_not_merge_dates_beside_a_wide_column():
    table = pd.DataFrame(
        {"depth": np.arange(40.0), "time": pd.date_range("2024-05-01", periods=40, freq="min")}
    )
    model = gm.MetricGP(table, np.arange(40.0), gm.ChordalKernel(gm.Euclidean(2), gm.Matern(1.5)))
    with pytest.raises(ValueError, match="float32 would round"):
        model.float()
    assert len(model.train_inputs[0][:, 1].unique()) == 40


AREAS = np.cos(np.radians(FIELD.lat))


@pytest.mark.parametrize("kind", [gm.MetricGP, gm.VecchiaGP])
@pytest.mark.parametrize("weights", [None, AREAS[::-1], AREAS.values[:, None], (AREAS + 0 * FIELD).T])
def test_an_average_over_a_grid_is_of_all_its_cells(kind, weights):
    model = kind(GRID, FIELD, kernel(), noise=0.1).eval()
    shares = torch.tensor(np.repeat(np.ones(4) if weights is None else AREAS.values, 4))
    shares, cells, found = shares / shares.sum(), model(POINTS), model(gm.Average(GRID, weights))
    assert_close(found.mean, (shares @ cells.mean)[None])
    assert_close(found.variance, (shares @ cells.covariance_matrix @ shares)[None])


def test_weights_along_an_unnamed_dimension_of_a_grid_are_refused():
    with pytest.raises(ValueError, match=r"grid of shape \(4, 4\), but the weights have shape \(4,\)"):
        gm.Average(GRID, AREAS.values)
