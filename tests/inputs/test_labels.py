"""Rows are paired by their labels, and a grid is one set of points."""

import copy
import io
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


def test_converters_pair_their_arguments():
    points = SPHERE.from_latlon(lat=TABLE.lat, lon=SHUFFLED.lon)
    assert points.equal(SPHERE.from_latlon(lat=TABLE.lat.to_numpy(), lon=TABLE.lon.to_numpy()))
    assert b"pandas" not in pickle.dumps(points) and b"gpytorch_metric" not in pickle.dumps(points)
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
    days = pd.date_range("2024-01-01", periods=4)
    for x, y in (
        (TABLE[:3], TABLE.lat[1:]),
        (TABLE.iloc[[0, 0, 1]], TABLE.lat.iloc[[0, 1, 0]]),
        (TABLE, SHUFFLED.lat.rename(str.upper)),
        (TABLE.set_axis(days), TABLE.lat.set_axis(days.tz_localize("Asia/Tokyo"))),
    ):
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


IDS, DAYS = pd.Index([100, 101, 102, 103]), pd.date_range("2024-01-01", periods=4)
PAIRS = pd.MultiIndex.from_product([["a", "b"], [7, 8]], names=["site", "day"])


@pytest.mark.parametrize(
    ("index", "rewritten"),
    [
        (IDS, IDS.map(str)),
        (IDS.map("{:05}".format), IDS),
        (IDS, pd.CategoricalIndex(IDS.map(str))),
        (IDS / 7, (IDS / 7).astype("f4")),
        (DAYS, DAYS.strftime("%Y-%m-%d")),
        (DAYS, pd.Index(DAYS.date)),
        (DAYS.tz_localize("UTC"), DAYS.tz_localize("UTC").tz_convert("Asia/Tokyo")),
        (PAIRS, PAIRS.swaplevel()),
        (PAIRS, PAIRS.set_levels(["7", "8"], level="day").swaplevel()),
    ],
)
def test_labels_match_however_they_are_written(index, rewritten):
    assert list(paired(TABLE.set_axis(index), TABLE.lon.set_axis(rewritten).sort_values())[1]) == [5, 1, 7, 3]


@pytest.mark.parametrize("named", [True, False])
def test_coordinates_match_through_rounding_and_winding(named):
    lat, lon = np.arange(40.05, 42, 0.5), np.array([-20.05, -10.05, 10.05])
    truth = xr.DataArray(lat[:, None] + 100 * lon, coords={"lat": lat, "lon": lon})
    grid = (
        SPHERE.from_latlon(lat=truth.lat, lon=truth.lon)
        if named
        else SPHERE.from_latlon(lat=lat[:, None], lon=lon)
    )
    field = truth.assign_coords(lat=lat.astype("f4"), lon=(lon % 360).astype("f4")).sortby("lon")[::-1]
    for given in (field, field.T, field.to_pandas().rename(columns=str)):
        assert paired(grid, given)[1].tolist() == list(truth.values.flat)
    with pytest.raises(ValueError, match="index of y"):
        paired(grid, field.assign_coords(lat=field.lat + 0.5))


@pytest.mark.parametrize(
    "key",
    [
        slice(1, None),
        [3, 0, 1],
        np.array([True, False, True, True]),
        torch.tensor([2, -1, 0]),
        (slice(None, None, 2), ...),
        (..., slice(None)),
    ],
)
def test_labels_survive_casts_moves_and_slices(key, device):
    x = SPHERE.from_latlon(lat=TABLE.lat, lon=TABLE.lon).float().to(device).detach()[key].double().cpu()
    lat = SPHERE.to_latlon(x)[0].round()
    assert list(paired(x, SHUFFLED.lat[SHUFFLED.lat.isin(lat.tolist())])[1]) == lat.tolist()


def test_a_part_of_a_grid_is_a_grid_and_a_clone_is_a_batch():
    for grid in grids():
        for part, field in ((grid[1:, [0, 2]], FIELD[1:, [0, 2]]), (grid.split(3, 1)[0], FIELD[:, :3])):
            x, y, _ = paired(part, field[::-1].T)
            lat, lon = SPHERE.to_latlon(x)
            assert x.dim() == 2 and torch.allclose(y, lat + 100 * lon)
        assert list(paired(grid[2], FIELD[2, ::-1])[1]) == list(FIELD[2])
        assert paired(grid.clone(), torch.zeros(4, 4))[0].shape == (4, 4, 3)


def test_points_that_were_written_to_are_not_reordered():
    x = SPHERE.from_latlon(lat=TABLE.lat, lon=TABLE.lon)
    x[:] = x[[2, 0, 3, 1]]
    with pytest.raises(ValueError, match="changed in place"):
        paired(x.float(), SHUFFLED.lat)


def test_labelled_points_leave_no_trace_in_what_is_made_of_them():
    x = SPHERE.from_latlon(lat=TABLE.lat, lon=TABLE.lon)
    model = gm.MetricGP(x, TABLE.lat, matern()).eval()
    torch.save(x, file := io.BytesIO())
    made = x + 0, x.clone(), x[0], x[:, 0], x[None], x[:, None], copy.copy(x), copy.deepcopy(x)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True), model.checkpoint()["inputs"][0]
    results = model(x).mean, model.train_inputs[0], matern()(x).to_dense(), matern()(x).x1
    assert {type(tensor) for tensor in (*made, *saved, *results)} == {torch.Tensor}
    assert repr(x) == repr(x.clone())


def test_labelled_points_can_be_trained_and_differentiated():
    x = SPHERE.from_latlon(lat=TABLE.lat, lon=TABLE.lon)
    model = gm.MetricGP(x, TABLE.lat, matern()).eval()
    plain, leaf, parameter = x.clone().requires_grad_(), x.detach().requires_grad_(), torch.nn.Parameter(x)
    for points in (plain, leaf, parameter):
        model(points[1:]).mean.sum().backward()
    assert leaf.grad.equal(plain.grad) and parameter.grad.equal(plain.grad) and plain.grad.any()
    assert type(pickle.loads(pickle.dumps(parameter))) is type(copy.deepcopy(parameter)) is torch.nn.Parameter


def converted():
    def column(rows):
        return pd.Series(list(rows), TABLE.index)

    turns = gm.SpecialOrthogonal(2)
    matrices = turns.to_matrix(turns.from_angle(TABLE.lon.to_numpy())).numpy()
    yield turns.from_matrix(xr.DataArray(matrices, {"site": list("abcd")}, ("site", "i", "j")))
    yield gm.SPD(2).from_matrix(column(np.eye(2) * lat for lat in TABLE.lat))
    yield gm.Graph.from_edges([("p", "q"), ("r", "s")]).points(column("sqpr"))
    yield gm.HammingGraph(2, 2).from_strings(column(["xx", "xy", "yx", "yy"]), alphabet="xy")
    yield gm.JensenShannon(3).from_samples(TABLE, edges=pd.Series([0, 5, 25, 50], list("wxyz")))
    yield gm.Functions([0.0, 1.0]).from_samples(times=column([[0, 1]] * 4), values=SHUFFLED)


def test_every_kind_of_converter_keeps_its_index():
    for x in converted():
        assert list(paired(x, SHUFFLED.lat)[1]) == list(TABLE.lat)


def test_vectors_follow_the_labels_of_their_points():
    grid = next(grids())
    wind = SPHERE.from_east_north(grid, east=FIELD, north=0 * FIELD)
    named = xr.DataArray(wind.numpy(), FIELD.coords, ("lat", "lon", "axis"))
    for vectors in (wind[[3, 1, 2, 0]], named[::-1].transpose("axis", "lon", "lat")):
        assert np.allclose(SPHERE.to_east_north(grid, vectors)[0], FIELD)


def test_the_values_of_edges_follow_their_index():
    edges = pd.DataFrame({"from": [0, 1, 2, 3], "to": [1, 2, 3, 4]}, TABLE.index)
    assert gm.Graph.from_edges(edges, lengths=SHUFFLED.lon).edge_lengths.tolist() == list(TABLE.lon)


def test_a_diagnostic_pairs_values_with_their_points():
    x = SPHERE.from_latlon(lat=TABLE.lat, lon=TABLE.lon)
    found, expected = (gm.diagnostics.rkhs_norm(matern(), x, y) for y in (SHUFFLED.lon, TABLE.lon.to_numpy()))
    assert found.lower_bound == expected.lower_bound


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="needs TorchScript")
@pytest.mark.filterwarnings("ignore")
def test_labelled_points_are_an_example_for_a_trace():
    x = SPHERE.from_latlon(lat=TABLE.lat, lon=TABLE.lon)
    model = gm.MetricGP(x, TABLE.lat, matern()).eval()
    assert torch.allclose(torch.jit.trace(model.freeze(), (x,))(x[1:])[0], model(x[1:]).mean)


def test_the_noise_of_a_scan_follows_its_index():
    scan = pd.DataFrame({"x": [2.0, 0, -2, 0], "y": [0.0, 1, 0, -1]}, TABLE.index)

    def outline(noise, objects=None):
        tracker = gm.tracking.ContourTracker(noise=0.01, objects=objects)
        return tracker.step([scan] if objects else scan, noise=[noise] if objects else noise).outline()

    for objects in (None, 1):
        assert outline(SHUFFLED.lon / 50, objects).equal(outline(TABLE.lon.to_numpy() / 50, objects))
    assert not outline(SHUFFLED.lon / 50).equal(outline(SHUFFLED.lon.to_numpy() / 50))
