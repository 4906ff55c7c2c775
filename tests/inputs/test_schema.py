"""A model reads later tables as it read its first: by name, with the same kind of dates and levels."""

import io
import pickle

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel
from torch.testing import assert_close

import gpytorch_metric as gm

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(RNG.random((30, 2)), columns=["lat", "lon"]).assign(soil=["clay", "loam", "sand"] * 10)
PLACES, NAMES = TABLE[["lat", "lon"]], ["lat", "lon"]
Y = np.sin(3 * TABLE.lat.to_numpy()) + np.array([0, 3, -1] * 10) + RNG.normal(0, 0.1, 30)
DUMMIES = np.c_[PLACES, TABLE.soil == "loam", TABLE.soil == "sand"]
TIMES = pd.date_range("2024-06-01", periods=30, freq="6h")


def kernel(columns=None, width=2):
    return ScaleKernel(gm.ChordalKernel(gm.Euclidean(width), gm.Matern(1.5), active_dims=columns))


class Own(gm.ExactGP):
    def __init__(self, x, y, covariance, mean=None):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean_module, self.covar_module = mean or gpytorch.means.ZeroMean(), covariance
        self.double()

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def streamed(x, y, covariance, mean=None):
    return gm.MetricGP(None, None, covariance, mean).observe(x[:9], y[:9]).observe(x[9:], y[9:])


def latent(x, y, covariance, mean=None):
    return gm.LatentGP(x, np.round(np.abs(y) + 2), covariance, gm.LogPoisson(), mean, progress=False)


def recursive(x, y, covariance):
    return gm.RecursiveGP(covariance).observe(x, y)


WITH_TRENDS = [gm.MetricGP, gm.LocalGP, gm.VecchiaGP, Own, streamed, latent]
FAMILIES = [*WITH_TRENDS, recursive]


def reopened(model, empty):
    torch.save(model.checkpoint(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    return model, pickle.loads(pickle.dumps(model)), empty.load_checkpoint(state)


@pytest.mark.parametrize("family", FAMILIES)
def test_columns_are_matched_by_name_or_refused(family):
    model = family(PLACES, Y, kernel([0], 1)).eval()
    assert_close(
        model(PLACES[["lon", "lat"]].set_axis(["Lon", " LAT"], axis=1)).mean, model(PLACES.values).mean
    )
    renamed = PLACES.set_axis(["longitude", "latitude"], axis=1)
    for ask in (model, lambda x: model(x.iloc[0]), lambda x: model.observe(x, np.ones(30))):
        with pytest.raises(ValueError, match=r"lacks the columns \['lat', 'lon'\]"):
            ask(renamed)


@pytest.mark.parametrize("family", FAMILIES)
def test_dates_of_another_kind_are_refused(family):
    zoned = TIMES.tz_localize("America/New_York")
    days = (zoned - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)
    on_numbers = family(days.to_numpy(), Y, kernel(width=1)).eval()
    with pytest.raises(ValueError, match="plain numbers"):
        on_numbers(zoned)
    for model in reopened(family(zoned, Y, kernel(width=1)).eval(), family(TIMES, Y, kernel(width=1))):
        assert_close(model(zoned.tz_convert("Asia/Tokyo")).mean, on_numbers(days.to_numpy()).mean)
        for naive in (TIMES, TIMES.values, TIMES[0], list(TIMES), [[TIMES[0]]], TIMES.to_frame()):
            with pytest.raises(ValueError, match="without a time zone"):
                model(naive)


def test_a_stream_of_rows_teaches_the_names():
    model = gm.MetricGP(None, None, kernel(["lon"], 1))
    for row in range(5):
        model.observe(PLACES.iloc[row], Y[row])
    assert_close(
        model(PLACES[["lon", "lat"]]).mean, gm.MetricGP(PLACES[:5], Y[:5], kernel([1], 1)).eval()(PLACES).mean
    )


def test_the_fit_of_a_recursive_model_learns_the_columns():
    table = PLACES.assign(time=TIMES)
    model = gm.RecursiveGP(kernel(["time"], 1))
    gm.fit(model, table, np.sin(np.arange(30) / 5) + 0.02 * Y)
    assert np.allclose(model(table.iloc[:, ::-1]).mean.detach(), np.sin(np.arange(30) / 5), atol=0.1)


def test_the_zone_of_a_column_is_seen_in_every_container():
    table = pd.DataFrame({"depth": TABLE.lat, "time": TIMES.tz_localize("Asia/Tokyo")})
    zoned, naive = (gm.MetricGP(x, Y, kernel()).eval() for x in (table, table.assign(time=TIMES)))
    pl = pytest.importorskip("polars")
    in_polars = pl.DataFrame({"depth": table.depth.to_numpy(), "time": table.time.to_list()})
    for x in (table, table.iloc[0], table.to_numpy(), table.to_numpy().tolist(), in_polars):
        assert_close(zoned(x).mean[0], zoned(table).mean[0])
        with pytest.raises(ValueError, match="'time' of x holds dates with a time zone"):
            naive(x)
    with pytest.raises(ValueError, match="mixes"):
        zoned([[0.0, TIMES[0]], [0.0, table.time[0]]])


def test_cftime_dates_are_days_of_their_calendar():
    cftime = pytest.importorskip("cftime")
    usual, model_time = (
        cftime.num2date(np.arange(30) / 4, "days since 2024-06-01", name) for name in ("standard", "360_day")
    )
    model = gm.MetricGP(usual, Y, kernel(width=1)).eval()
    assert model(TIMES).mean.equal(model(usual).mean)
    with pytest.raises(ValueError, match="360_day"):
        model(model_time)
    assert gm.MetricGP(model_time, Y, kernel(width=1)).train_inputs[0][2].item() == 54 * 360 + 5 * 30 + 0.5


def test_new_data_in_place_of_the_old_brings_its_own_kind_of_dates():
    model = gm.MetricGP(np.arange(30.0), Y, kernel(width=1)).eval()
    model.set_train_data(TIMES, Y)
    before = model(TIMES).mean
    model.set_train_data(model.train_inputs[0].clone(), Y)
    assert_close(model(TIMES).mean, before)


@pytest.mark.parametrize("family", FAMILIES)
def test_active_dims_take_names(family):
    def both(first, second):
        return ScaleKernel(kernel(first, 1) + kernel(second, 1) * RBFKernel(active_dims=[0]))

    expected = family(PLACES, Y, both([1], [0])).eval()(PLACES).mean
    empty = family(PLACES[["lon", "lat"]], Y, both("lon", ["lat"]))
    for model in reopened(family(PLACES, Y, both("lon", ["lat"])).eval(), empty):
        assert_close(model(PLACES[["lon", "lat"]]).mean, expected)


def test_one_named_kernel_serves_tables_of_two_orders():
    shared = kernel(["lon"], 1)
    first, second = (gm.MetricGP(x, Y, shared).eval() for x in (PLACES, PLACES[["lon", "lat"]]))
    second.load_state_dict(first.state_dict())
    for model in (first, second):
        assert_close(model(PLACES).mean, gm.MetricGP(PLACES.lon, Y, kernel(width=1)).eval()(PLACES.lon).mean)
    alone = kernel(["lon"], 1).base_kernel
    for x in (PLACES, PLACES[["lon", "lat"]]):
        assert_close(alone(x).to_dense(), kernel(width=1).base_kernel(PLACES.lon).to_dense())


def test_names_that_the_points_lack_are_refused():
    with pytest.raises(ValueError, match="reads the column 'depth'"):
        gm.MetricGP(PLACES, Y, kernel(["lat", "depth"]))
    with pytest.raises(ValueError, match="met no points with names"):
        gm.MetricGP(PLACES.values, Y, kernel(NAMES))
    with pytest.raises(TypeError, match="not both"):
        kernel(["lat", 1])


@pytest.mark.parametrize("family", WITH_TRENDS)
def test_each_level_has_an_effect(family):
    expected = family(DUMMIES, Y, kernel([0, 1]), gm.Trend([2, 0, 3])).eval()(DUMMIES[1::3])
    model = family(TABLE, Y, kernel(NAMES), gm.Trend(["soil", "lat"])).eval()
    for twin in reopened(
        model, family(TABLE[:8].replace("clay", "peat"), Y[:8], kernel(NAMES), gm.Trend(["soil", "lat"]))
    ):
        found = twin(TABLE[1::3].iloc[:, ::-1])
        assert_close((found.mean, found.variance), (expected.mean, expected.variance), atol=1e-5, rtol=1e-5)
        for ask in (twin, lambda x, twin=twin: twin.observe(x, np.ones(3))):
            with pytest.raises(ValueError, match="Row 2 of x has the level 'peat' in column 'soil'"):
                ask(TABLE[:3].replace("sand", "peat"))


def tables_with_levels():
    codes = [30, 10, 20] * 10
    yield TABLE.astype({"soil": object})
    yield TABLE.assign(soil=pd.Categorical(TABLE.soil, ["peat", "sand", "clay", "loam"]))
    yield TABLE.assign(soil=pd.Categorical(codes))
    yield TABLE.assign(soil=pd.cut(codes, 3))
    yield TABLE.to_numpy()
    pl = pytest.importorskip("polars")
    for kind in (pl.String, pl.Categorical, pl.Enum(["sand", "loam", "clay"])):
        yield pl.DataFrame(TABLE.to_dict("list"), schema_overrides={"soil": kind})


def test_levels_come_in_any_container(device):
    expected = gm.MetricGP(DUMMIES, Y, kernel([0, 1]), gm.Trend([2, 3])).eval()(DUMMIES).mean
    for table in tables_with_levels():
        model = gm.MetricGP(table, Y, kernel([0, 1]), gm.Trend([2])).to(device).eval()
        assert_close(model(table[1:3]).mean.cpu(), expected[1:3])


def test_levels_that_are_numbers_stand_for_themselves():
    table = TABLE.assign(soil=[3, 1, 2] * 10)
    for kind in ("category", str):
        model = gm.MetricGP(table.astype({"soil": kind}), Y, kernel(NAMES), gm.Trend(["soil"])).eval()
        assert_close(model(table.to_numpy()).mean, model(table).mean)
        with pytest.raises(ValueError, match=r"Row 1 of x has the level '2\.5'"):
            model([[0, 0, 1], [0, 0, 2.5]])


@pytest.mark.parametrize("family", [gm.MetricGP, gm.LocalGP])
def test_declared_levels_come_and_go_with_the_data(family):
    table = TABLE.astype({"soil": "category"})
    sand = (table.soil == "sand").to_numpy()

    def build(rows):
        return family(table[rows], Y[rows], kernel(NAMES), gm.Trend(["soil"])).eval()

    model = build(~sand)
    watch = model.watch(table[:2])
    assert_close(watch.mean, model(table[:2]).mean)
    with pytest.raises(ValueError, match="Row 2 of x has the level 'sand'"):
        model(table)
    assert_close(model.get_fantasy_model(table[sand], Y[sand])(table).mean, build(slice(None))(table).mean)
    assert_close(model.observe(table[sand], Y[sand])(table).mean, build(slice(None))(table).mean)
    assert_close(watch.mean, model(table[:2]).mean)
    rest = (table.soil != "clay").to_numpy()
    assert_close(
        model.forget(model.train_inputs[0][:, 2] == 0)(table[rest]).mean, build(rest)(table[rest]).mean
    )


def test_the_table_of_a_fit_names_the_levels():
    estimates = gm.fit(gm.MetricGP(TABLE, Y, kernel(NAMES), gm.Trend(["soil"]))).estimates
    assert [estimates[name][0] for name in ("soil[loam]", "soil[sand]")] == pytest.approx([3, -1], abs=0.15)


def test_text_is_never_taken_for_a_coordinate():
    with pytest.raises(TypeError, match=r"'soil' holds text.*Trend"):
        gm.MetricGP(TABLE, Y, kernel(NAMES))
    with pytest.raises(TypeError, match=r"'soil' holds text.*active_dims"):
        gm.MetricGP(TABLE, Y, RBFKernel(), gm.Trend(["soil"]))
    with pytest.raises(ValueError, match="Row 1 of x is not finite: nan in column 'soil'"):
        gm.MetricGP(
            TABLE.assign(soil=TABLE.soil.where(TABLE.index != 1)), Y, kernel(NAMES), gm.Trend(["soil"])
        )


def test_a_cubic_trend_does_not_depend_on_the_origin_of_the_map():
    cubic = gm.Trend(lambda x: torch.cat([x, x**2, x**3], -1))
    means = []
    for origin in (0, np.array([450_000, 5_400_000])):
        x, covariance = origin + 20_000 * PLACES.values, kernel()
        covariance.base_kernel.lengthscale = 4000.0
        means.append(gm.MetricGP(x, Y, covariance, cubic, 0.01).eval()(x + 500).mean)
    assert_close(*means, atol=1e-4, rtol=0)
