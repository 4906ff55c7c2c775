"""Rows are paired by their labels, and a grid is one set of points."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch

import gpytorch_metric as gm
from gpytorch_metric.inputs import as_tensor, paired

xr = pytest.importorskip("xarray")
SPHERE = gm.Sphere(2)
TABLE = pd.DataFrame({"lat": [10.0, 20, 30, 40], "lon": [5.0, 1, 7, 3]}, index=list("abcd"))
SHUFFLED = TABLE.iloc[[2, 0, 3, 1]]
LAT, LON = np.linspace(40, 44, 4), np.linspace(0, 9, 4)
FIELD = xr.DataArray(LAT[:, None] + 100 * LON, coords={"lat": LAT, "lon": LON}, dims=("lat", "lon"))


def test_targets_and_noise_follow_the_index_of_the_points():
    for x in (TABLE, TABLE.lat, SPHERE.from_latlon(lat=TABLE.lat, lon=SHUFFLED.lon)):
        same, y, noise = paired(x, SHUFFLED.lat, SHUFFLED.lon.to_xarray())
        assert same is x and list(y) == list(TABLE.lat) and list(noise.values) == list(TABLE.lon)
    assert [list(y) for y in paired(TABLE, [SHUFFLED.lat, TABLE.lat])[1]] == [list(TABLE.lat)] * 2
    assert list(paired(TABLE.to_numpy(), TABLE.lat, SHUFFLED.lon)[2]) == list(TABLE.lon)


def test_converters_pair_their_arguments_and_give_plain_tensors():
    points = SPHERE.from_latlon(lat=TABLE.lat, lon=SHUFFLED.lon)
    assert points.equal(SPHERE.from_latlon(lat=TABLE.lat.to_numpy(), lon=TABLE.lon.to_numpy()))
    assert type(points) is torch.Tensor and b"pandas" not in pickle.dumps(points)
    poses = gm.SpecialEuclidean(2)
    x = poses.from_pose(SHUFFLED, poses.rotations.from_angle(TABLE.lon))
    assert x.equal(poses.from_pose(SHUFFLED.to_numpy(), poses.rotations.from_angle(SHUFFLED.lon.to_numpy())))
    assert list(paired(x, TABLE.lat)[1]) == list(SHUFFLED.lat)


def test_an_index_that_may_have_been_reset_is_followed_with_a_warning():
    table = TABLE.reset_index(drop=True)
    with pytest.warns(UserWarning, match="paired by index"):
        assert list(paired(table.sort_values("lon"), table.lon)[1]) == [1, 3, 5, 7]


def test_unrelated_indexes_pair_by_position():
    fresh, repeated = pd.Series([1.0, 2.0]), TABLE.iloc[[0, 0]]
    for x, y in ((TABLE[:2], fresh), (fresh.set_axis([1, 5]), fresh), (repeated, repeated.lat)):
        assert paired(x, y)[1] is y


def test_indexes_that_do_not_match_one_to_one_are_refused():
    for x, y in ((TABLE[:3], TABLE.lat[1:]), (TABLE.iloc[[0, 0, 1]], TABLE.lat.iloc[[0, 1, 0]])):
        with pytest.raises(ValueError, match=r"index of y .*to_numpy"):
            paired(x, y)


def grids():
    north, east = np.meshgrid(LAT, LON, indexing="ij")
    yield SPHERE.from_latlon(lat=FIELD.lat, lon=FIELD.lon)
    yield SPHERE.from_latlon(lat=FIELD.lat, lon=FIELD.lon.broadcast_like(FIELD).transpose("lat", "lon"))
    yield SPHERE.from_latlon(lat=LAT[:, None], lon=LON[None, :])
    yield SPHERE.from_latlon(lat=torch.tensor(north), lon=torch.tensor(east))


@pytest.mark.parametrize(
    "field",
    [FIELD, FIELD.T, FIELD[::-1], FIELD.to_pandas()[::-1].T, FIELD.values, torch.tensor(FIELD.values)],
)
def test_a_field_on_a_grid_is_one_function(field):
    for grid in grids():
        assert grid.shape == (4, 4, 3)
        x, y, noise = paired(grid, field, field)
        lat, lon = SPHERE.to_latlon(x)
        assert x.shape == (16, 3) and torch.allclose(y, lat + 100 * lon) and noise.equal(y)


def test_grids_of_plain_coordinates():
    mesh = np.stack(np.meshgrid(LAT, LON, indexing="ij"), -1)
    named = xr.concat(xr.broadcast(FIELD.lat, FIELD.lon), pd.Index(["north", "east"], name="axis"))
    for grid, field in ((mesh, FIELD.values), (mesh, FIELD.T), (named, FIELD.T), (torch.tensor(mesh), FIELD)):
        x, y, noise = paired(grid, field, 0.1)
        assert torch.allclose(as_tensor(x, "x") @ torch.tensor([1.0, 100]).double(), y) and noise == 0.1


def test_several_outputs_on_a_grid():
    both = xr.concat([FIELD, 2 * FIELD], "output").transpose("lon", "output", "lat")
    _, y, _ = paired(next(grids()), both, batch_shape=(2,))
    assert y.tolist() == [list(FIELD.values.flat), list(2 * FIELD.values.ravel())]


def test_batches_stay_batches():
    x, y = torch.randn(4, 5, 2), torch.randn(4, 5)
    assert paired(x, y)[0] is x
    fantasies = SPHERE.from_latlon(lat=LAT[:, None], lon=LON[:, None])
    assert paired(fantasies, y[:, :1])[0] is fantasies
    assert paired(next(grids()), FIELD.values, batch_shape=(4,))[0].shape == (4, 4, 3)
    with pytest.warns(UserWarning, match="batch.*flatten"):
        assert paired(x.numpy(), y.numpy())[0].shape == (4, 5, 2)


def test_a_field_of_another_shape_is_refused():
    grid = SPHERE.from_latlon(lat=LAT[:3, None], lon=LON)
    with pytest.raises(ValueError, match="transposed"):
        paired(grid, FIELD.values[:3].T)
    with pytest.raises(ValueError, match="noise has shape"):
        paired(grid, FIELD.values[:3], np.ones(4))


def test_a_grid_on_a_device(device):
    lat, lon = (torch.tensor(degrees, device=device) for degrees in (LAT, LON))
    x, y, _ = paired(SPHERE.from_latlon(lat=lat[:, None], lon=lon), FIELD.T)
    assert x.device == y.device == device and y.tolist() == list(FIELD.values.flat)


def matern():
    kernel = gm.ChordalKernel(SPHERE, gm.Matern(2.5))
    kernel.lengthscale = 0.3
    return kernel


FAMILIES = {
    "exact": lambda x, y: gm.MetricGP(x, y, matern(), noise=1e-4),
    "observed": lambda x, y: gm.MetricGP(None, None, matern(), noise=1e-4).observe(x, y),
    "local": lambda x, y: gm.LocalGP(x, y, matern(), noise=1e-4),
    "recursive": lambda x, y: gm.RecursiveGP(matern(), x.reshape(-1, 3), noise=1e-4).observe(x, y),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_models_pair_rows_and_flatten_grids(family):
    sites, grid = SPHERE.from_latlon(lat=TABLE.lat, lon=TABLE.lon), next(grids())
    for x, y, plain in ((sites, SHUFFLED.lon, TABLE.lon.to_numpy()), (grid, FIELD.T, FIELD.values.ravel())):
        found, expected = FAMILIES[family](x, y).eval(), FAMILIES[family](x.reshape(-1, 3), plain).eval()
        assert torch.allclose(found(x).mean.flatten(), expected(x.reshape(-1, 3)).mean)


@pytest.mark.parametrize("family", ["exact", "recursive"])
def test_a_sample_over_a_grid_is_one_field(family):
    model, grid = FAMILIES[family](SPHERE.random(3).double(), torch.zeros(3)).eval(), next(grids())
    latent, whole = model(grid), model(grid.reshape(-1, 3)).covariance_matrix.detach()
    model.observe(grid, FIELD)
    for found in (latent, model.likelihood(latent)):
        draws = found.sample(torch.Size([4000]))
        assert draws.shape == (4000, 4, 4) and torch.allclose(draws.flatten(1).T.cov(), whole, atol=0.1)
