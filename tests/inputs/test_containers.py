"""What containers carry beside their numbers: masks, fill values, dates, complex types and names."""

from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.sparse import csr_array

import gpytorch_metric as gm
from gpytorch_metric.inputs import as_tensor, require_finite
from gpytorch_metric.inputs.columns import column_names, in_column_order

xr = pytest.importorskip("xarray")
SPHERE = gm.Sphere(2)
MASKED = np.ma.masked_values([1.0, -999.0, 3.0], -999.0)


@pytest.mark.parametrize(
    "values",
    [
        MASKED,
        MASKED.astype(int),
        [MASKED],
        ([MASKED],),
        list(MASKED),
        [1, None, Decimal(3)],
        pd.Series([1, pd.NA, 3], dtype="Int64"),
        pd.DataFrame({"a": [1.0], "b": pd.array([pd.NA], dtype="Float64"), "c": [3]}),
        pd.Series([MASKED]),
        xr.DataArray(MASKED.data, attrs={"_FillValue": -999.0}),
    ],
    ids=lambda values: type(values).__name__,
)
def test_missing_entries_become_nan(values):
    np.testing.assert_equal(as_tensor(values, "y").flatten().numpy(), [1, np.nan, 3])
    assert MASKED.data[1] == -999


def test_a_netcdf_variable_keeps_its_mask():
    with pytest.importorskip("netCDF4").Dataset("unsaved", "w", diskless=True) as file:
        file.createDimension("site", 3)
        variable = file.createVariable("celsius", "f4", "site", fill_value=-999.0)
        variable[:] = MASKED
        np.testing.assert_equal(as_tensor(variable, "y").numpy(), [1, np.nan, 3])
        np.testing.assert_equal(as_tensor([variable, variable], "y")[1].numpy(), [1, np.nan, 3])


@pytest.mark.parametrize("fill", [9.969209968386869e36, 1e20, -1e20])
def test_fill_values_are_refused(fill, dtype, device):
    with pytest.raises(ValueError, match=r"Row 1 of y .* fill value"):
        require_finite(torch.tensor([280.0, fill, 290.0], dtype=dtype, device=device), "y")
    require_finite(torch.tensor([fill / 3, fill, 0], dtype=dtype, device=device), "y")


@pytest.mark.parametrize("fill", [-999.0, 9999.0, 1e20, 9.969209968386869e36])
def test_fill_values_are_no_degrees(fill, device):
    degrees, fine = torch.tensor([20.0, fill], device=device), torch.tensor([5.0, 6.0], device=device)
    for name, options in (("lat", {"lat": degrees, "lon": fine}), ("lon", {"lat": fine, "lon": degrees})):
        with pytest.raises(ValueError, match=f"Row 1 of {name} .*fill value"):
            SPHERE.from_latlon(**options)


def test_longitudes_may_wind_and_latitudes_may_round():
    lon = np.arange(-1500.0, 0)
    assert torch.allclose(SPHERE.from_latlon(lat=0, lon=lon), SPHERE.from_latlon(lat=0, lon=lon % 360))
    poles = SPHERE.from_latlon(lat=[np.arange(-90, 90.2, 0.2)[-1], -90.00001], lon=[30, 40])
    assert poles.tolist() == [[0, 0, 1], [0, 0, -1]]


NOON = pd.Series(pd.to_datetime(["2020-01-01 12:00"]))


@pytest.mark.parametrize(
    "values",
    [
        *(NOON.to_numpy().astype(f"M8[{unit}]") for unit in ("h", "s", "ns")),
        NOON.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
        [datetime(2020, 1, 1, 12)],
        [datetime(2020, 1, 1, 12, tzinfo=UTC)],
        [[NOON[0], 1.0]],
        [[np.datetime64("2020-01-01T12"), 1.0]],
        pd.DataFrame({"time": NOON, "depth": 1.0}),
        xr.DataArray(NOON),
    ],
    ids=lambda values: type(values).__name__,
)
def test_dates_are_days_since_1970(values):
    assert as_tensor(values, "x").flatten()[0].item() == (date(2020, 1, 1) - date(1970, 1, 1)).days + 0.5


def test_other_data_frames_keep_their_dates_gaps_and_names():
    pl = pytest.importorskip("polars")
    frame = pl.DataFrame({"time": [datetime(1970, 1, 3), None], "depth": [1, 2]})
    for table in (frame, frame.with_columns(pl.col("time").cast(pl.Datetime("ns")))):
        ordered = in_column_order(table, ["depth", "time"])
        np.testing.assert_equal(as_tensor(ordered, "x").numpy(), [[1, 2], [2, np.nan]])


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (torch.tensor([1j]), "complex"),
        ([torch.tensor([1j])], "complex"),
        (np.array([1.0, np.complex128(1j)], dtype=object), "complex"),
        ([1.0, 1j], "complex"),
        (pd.DataFrame({"lag": NOON - NOON, "depth": 1.0}), "durations"),
        ([pd.Timedelta(1, "s")], "durations"),
        (pd.Series(["1.5"]), "str"),
    ],
)
def test_what_is_no_real_number_is_refused(values, cause):
    with pytest.raises(TypeError, match=cause):
        as_tensor(values, "x")


def test_tables_are_read_by_name():
    frame = pd.DataFrame({"site": ["a", "b"], "north": [1.0, 2.0], "east": [3.0, 4.0]})
    named = xr.DataArray(frame[["north", "east"]], dims=("site", "axis"))
    assert column_names(named) == ["north", "east"]
    for table in (frame, named, named.T):
        assert as_tensor(in_column_order(table, ["east", "north"]), "x").tolist() == [[3, 1], [4, 2]]
    assert as_tensor(in_column_order(frame.iloc[1], ["east", "north"]), "x").tolist() == [4, 2]


@pytest.mark.parametrize("space", [gm.SPD, gm.LogEuclideanSPD, gm.LogCholeskySPD, gm.BuresWassersteinSPD])
@pytest.mark.parametrize("size", [2, 8, 32])
def test_singular_matrices_are_refused_whatever_their_rounding(space, size, dtype):
    for _ in range(10):
        signal = torch.randn(size, 256, dtype=dtype)
        units = 10 ** torch.linspace(-4, 4, size, dtype=dtype).unsqueeze(-1)
        with pytest.raises(ValueError, match="singular"):
            space(size).from_matrix(((signal - signal.mean(0)) * units).cov())
        space(size).from_matrix((signal * units).cov())


def test_an_asymmetric_matrix_gets_the_hint_that_fits():
    with pytest.raises(ValueError, match=r"\(A \+ A.mT\) / 2"):
        gm.SPD(2).from_matrix([[2, 0.51], [0.5, 1]])
    with pytest.raises(ValueError, match="triangles"):
        gm.SPD(2).from_matrix([[2, 0.51], [0, 1]])


@pytest.mark.parametrize("count", [3, 50])
@pytest.mark.parametrize("space", [gm.SPD(3), gm.SpecialOrthogonal(3), gm.Stiefel(3, 2)], ids=repr)
def test_a_stack_of_matrices_is_pointed_to_from_matrix(space, count):
    x, y = space.random(count, dtype=torch.float64), torch.zeros(count)
    kernel = gm.ChordalKernel(space, gm.Matern(1.5))
    model, stack = gm.MetricGP(x, y, kernel).eval(), space.to_matrix(x)
    for call in (
        lambda: gm.MetricGP(stack, y, kernel),
        lambda: model(stack),
        lambda: model.observe(stack, y),
    ):
        with pytest.raises(ValueError, match="from_matrix"):
            call()


def test_distances_from_inner_products_are_taken(dtype):
    x = 10 * torch.randn(40, 30, dtype=dtype)
    space = gm.MetricSpace.from_matrix(torch.cdist(x, x))
    assert torch.allclose(space.distances.to(dtype), gm.Euclidean(30).pairwise(x, x), atol=1e-3)


def test_dicts_and_sparse_matrices_are_refused_with_their_conversion():
    for values, remedy in (({"lat": [1.0]}, "DataFrame"), (csr_array(np.eye(2)), "toarray")):
        with pytest.raises(TypeError, match=remedy):
            as_tensor(values, "x")
