import math

import gpytorch
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy.spatial.distance import pdist

import gpytorch_metric as gm

from ..diagnostics.problems import NOISE, SPHERE, gram, matern, model_at, points_on
from ..spaces.metric_catalogue import globe

matplotlib.use("agg")
RING = gm.Graph.from_edges([(node, (node + 1) % 12) for node in range(12)])
BALL = gm.Mesh(*globe(60))
TEXT = r"_costs $5 or $\nonsense"


@pytest.fixture(autouse=True)
def closing_figures():
    yield
    plt.close("all")


def model_on(space, dtype=torch.float64, device="cpu"):
    x = points_on(space, 15).to(device, dtype)
    return gm.MetricGP(x, x[:, 0].sin(), matern(space), noise=NOISE).eval()


def study():
    return gm.diagnostics.convergence_study(SPHERE, matern(), lambda x: x[:, 0], n=30, points=20, runs=3)


PICTURES = {
    "circle": lambda on, **o: gm.plot.circle(on(gm.Circle()), **o),
    "map": lambda on, **o: gm.plot.sphere_map(on(SPHERE), samples=True, **o),
    "globe": lambda on, **o: gm.plot.globe(on(SPHERE), "stddev", samples=True, resolution=20, **o),
    "torus": lambda on, **o: gm.plot.torus(on(gm.Torus(2)), samples=True, resolution=10, **o),
    "graph": lambda on, **o: gm.plot.graph(RING, on(RING), samples=True, **o),
    "mesh": lambda on, **o: gm.plot.mesh(BALL, on(BALL), samples=True, **o),
    "convergence": lambda on, label, **o: gm.plot.convergence({label: study()}, **o),
    "eigenvalue": lambda on, **o: gm.plot.smallest_eigenvalue(on(SPHERE).covar_module, None, [1, 2], **o),
    "calibration": lambda on, **o: gm.plot.calibration(on(SPHERE), **o),
}


@pytest.mark.parametrize(
    ("name", "projection"),
    [
        *((name, "3d" if name == "mesh" else None) for name in PICTURES),
        ("circle", "polar"),
        ("map", "mollweide"),
        ("torus", "3d"),
    ],
)
def test_axes_come_back_and_text_stays_text(name, projection, device):
    ax = plt.figure(figsize=(3, 2), dpi=40).add_subplot(projection=projection)
    assert (
        PICTURES[name](lambda space: model_on(space, torch.float32, device), ax=ax, title=TEXT, label=TEXT)
        is ax
    )
    # Read as mathematics, the text would raise here.
    ax.figure.canvas.draw()
    shown = [text for text in ax.figure.findobj(matplotlib.text.Text) if text.get_text().startswith(TEXT)]
    assert len(shown) >= 2 and len(plt.get_fignums()) == 1


def test_the_circle_spans_its_own_period():
    model = model_on(gm.Circle(24.0))
    ax = gm.plot.circle(model, level=0.5)
    hours, mean = ax.lines[0].get_data()
    posterior = model(hours)
    assert (hours[0], hours[-1]) == (0, 24)
    assert_allclose(mean, posterior.mean.detach())
    top = ax.collections[0].get_paths()[0].vertices[:, 1].max()
    assert top == pytest.approx((posterior.mean + 0.67449 * posterior.stddev).max().item(), rel=1e-5)


def test_the_map_puts_values_and_samples_in_their_places():
    lat, lon = np.array([60.0, 0, -60]), np.array([45.0, 135, 225, 315])
    sample = SPHERE.from_latlon(lat=10.0, lon=-45.0)
    mask = np.arange(12).reshape(3, 4) != 5
    ax = gm.plot.sphere_map(lambda x: x[:, 1], lat=lat, lon=lon, mask=mask, samples=sample)
    # Rows are drawn from the south.
    drawn = ax.collections[0].get_array()[::-1]
    assert (drawn.mask == ~mask).all()
    assert_allclose(drawn[mask], np.outer(np.cos(np.radians(lat)), np.sin(np.radians(lon)))[mask])
    assert_allclose(ax.lines[0].get_xydata(), [[315, 10]])


@pytest.mark.parametrize("projection", [None, "mollweide"])
@pytest.mark.parametrize(
    "lon",
    [np.r_[120:260:10], np.r_[120:180:10, -180:-100:10], np.r_[-180:-100:10, 120:180:10], np.r_[0:360:10]],
)
def test_a_grid_in_any_order_covers_its_own_cells_only(lon, projection):
    ax, lat = plt.figure().add_subplot(projection=projection), np.array([70, 90, 80, 0, 10])
    values = 1000.0 * lat[:, None] + lon % 360
    mesh = gm.plot.sphere_map(values, lat=lat, lon=lon, ax=ax, colorbar=False).collections[0]
    corners, drawn = mesh.get_coordinates().data * (180 / np.pi if projection else 1), mesh.get_array()
    low, high, shown = corners[:-1, :-1], corners[1:, 1:], ~np.ma.getmaskarray(drawn)
    east, north = (((low + high) / 2 / 10).round() * 10)[shown].T
    assert_allclose(drawn[shown], 1000 * north + east % 360)
    # The row at the pole has half the height.
    assert (high - low).prod(-1)[shown].sum() == pytest.approx(45 * 10 * len(lon))


def test_periods_come_from_the_kernel_or_are_asked_for():
    day, year = (
        gm.ChordalKernel(gm.Circle(p), gm.Gaussian(), active_dims=[i]) for i, p in enumerate((24, 365))
    )
    x = torch.rand(5, 2).double()
    ax = gm.plot.torus(gm.MetricGP(x, x[:, 0], year * day).eval(), resolution=4)
    assert list(ax.images[0].get_extent()) == [0, 24, 0, 365]
    model = gm.MetricGP(x[:, 0], x[:, 0], gpytorch.kernels.PeriodicKernel()).eval()
    with pytest.raises(ValueError, match="space="):
        gm.plot.circle(model)
    assert gm.plot.circle(model, space=gm.Circle(7.0)).get_xlim() == (0, 7)


def test_text_stays_text_under_tex_and_an_earlier_legend_keeps_its_mathematics():
    ax = plt.figure().add_subplot()
    ax.plot([0, 1], label="$x$")
    ax.legend()
    with matplotlib.rc_context({"text.usetex": True}):
        gm.plot.calibration(model_on(SPHERE), ax=ax, title=TEXT, label=TEXT)
    earlier, new = ax.get_legend().get_texts()
    assert earlier.get_parse_math() and not (
        new.get_parse_math() or new.get_usetex() or ax.title.get_usetex()
    )


def test_a_missing_target_is_not_marked():
    x = points_on(SPHERE, 6)
    with gpytorch.settings.observation_nan_policy("mask"):
        model = model_at(x, torch.tensor([1, math.nan, 1, 1, math.nan, 1]).double())
        assert len(gm.plot.sphere_map(model, samples=np.True_, lat=[0, 1]).lines[0].get_xdata()) == 4


def test_the_globe_has_north_up_and_east_right():
    east, north = (
        gm.plot.globe(function, lat=0, lon=90, resolution=11).images[0].get_array()
        for function in (lambda x: -x[:, 0], lambda x: x[:, 2])
    )
    assert_allclose(east[5], np.linspace(-10, 10, 11) / 11, atol=1e-12)
    assert_allclose(north[:, 5], east[5], atol=1e-12)
    hidden = gm.plot.globe(lambda x: x[:, 0], lat=0, samples=[[-1.0, 0, 0]], resolution=4).lines[-1]
    assert np.isnan(hidden.get_xydata()).all()


def test_the_torus_has_its_first_coordinate_across():
    image = gm.plot.torus(lambda x: x[:, 0], space=gm.Torus(2, period=(8.0, 24.0)), resolution=4).images[0]
    assert list(image.get_extent()) == [0, 8, 0, 24]
    assert_allclose(image.get_array(), [[1, 3, 5, 7]] * 4)


def test_the_layout_of_a_graph():
    nodes = gm.plot.graph(RING, np.arange(12)).collections[1]
    places = nodes.get_offsets().data
    radii = np.linalg.norm(places - places.mean(0), axis=1)
    assert_allclose(radii, radii[0])
    assert_allclose(nodes.get_array(), np.arange(12))
    pieces = gm.Graph.from_edges([(0, 1), (1, 2), (3, 4)], size=7)
    places = gm.plot.graph(pieces, np.arange(7)).collections[1].get_offsets().data
    assert np.isfinite(places).all() and len(np.unique(places.round(3), axis=0)) == 7


@pytest.mark.parametrize(
    "edges",
    [
        [(node, (node - 1) // 2) for node in range(1, 31)],
        [(0, node) for node in range(1, 80)],
        [(a, b) for a in (0, 1) for b in range(2, 8)],
    ],
    ids=["tree", "star", "bipartite"],
)
def test_no_node_hides_another(edges):
    graph = gm.Graph.from_edges(edges)
    places = gm.plot.graph(graph, np.arange(graph.size)).collections[1].get_offsets().data
    assert pdist(places).min() > 0.03 * pdist(places).max()


def test_a_mesh_in_space_and_flat():
    heights = BALL.vertices[:, 2].numpy()
    solid = gm.plot.mesh(BALL, heights, vmin=-3).collections[0]
    assert_allclose(solid.get_array(), heights[BALL.faces].mean(1))
    assert solid.get_clim() == (-3, solid.get_array().max())
    assert_allclose(
        gm.plot.mesh(BALL, heights, positions=BALL.vertices[:, :2]).collections[0].get_array(), heights
    )


def test_convergence_shows_means_and_rates():
    found = study()
    ax = gm.plot.convergence({"first": found}, "l2_error")
    gm.plot.convergence(found, "coverage", ax=ax)
    assert_allclose(ax.lines[0].get_ydata(), found.l2_error.mean(0))
    names = [text.get_text() for text in ax.get_legend().get_texts()]
    assert names == [f"first, slope {found.rates()['l2_error']:.2f}", "coverage"]


def test_eigenvalues_are_numpys_and_faults_are_marked():
    kernel, x = gm.GeodesicKernel(SPHERE, gm.Gaussian(), allow_indefinite=True), points_on(SPHERE, 40)
    before, angles = kernel.lengthscale.item(), SPHERE.pairwise(x, x).numpy()
    curve, faults = gm.plot.smallest_eigenvalue(kernel, x, [0.1, 2.0]).lines[:2]
    expected = [np.linalg.eigvalsh(np.exp(-((angles / length) ** 2) / 2))[0] for length in (0.1, 2.0)]
    assert_allclose(curve.get_ydata(), expected, rtol=1e-6)
    assert_allclose(faults.get_xdata(), [2.0])
    assert kernel.lengthscale.item() == before
    assert not len(gm.plot.smallest_eigenvalue(gm.ChordalKernel(SPHERE, gm.Gaussian())).lines[1].get_xdata())


def test_calibration_tells_a_right_model_from_an_overconfident_one():
    x = points_on(SPHERE, 900)
    y = torch.linalg.cholesky(gram(x, x) + NOISE * torch.eye(900)) @ torch.randn(900).double()
    for arguments in ((model_at(x, y),), (model_at(x[:300], y[:300]), x[300:], y[300:])):
        stated, observed = gm.plot.calibration(*arguments).lines[-1].get_data()
        assert np.abs(stated - observed).max() < 0.07
    stated, observed = gm.plot.calibration(model_at(x, y, noise=NOISE / 100)).lines[-1].get_data()
    assert (stated - observed).max() > 0.3


def test_refusals_leave_no_figure():
    model = model_on(SPHERE)
    for match, call in {
        "space like Circle": lambda: gm.plot.circle(model),
        "quantity must": lambda: gm.plot.globe(model, "median"),
        "one value for each": lambda: gm.plot.graph(RING, np.zeros(5)),
        "nothing to draw": lambda: gm.plot.mesh(BALL, np.full(60, math.nan)),
        "positions must": lambda: gm.plot.graph(RING, np.zeros(12), positions=np.zeros((12, 3))),
        "out of range": lambda: gm.plot.graph(RING, np.zeros(12), samples=[12]),
        "mask must": lambda: gm.plot.sphere_map(model, mask=[True]),
        "at least one study": lambda: gm.plot.convergence({}),
        "positive numbers": lambda: gm.plot.smallest_eigenvalue(matern(), None, [0.0]),
        "on 60 points": lambda: gm.plot.graph(RING, model_on(BALL)),
        "unit vector": lambda: gm.plot.globe(model, samples=[[6371.0, 0, 0]], resolution=4),
        "negative": lambda: gm.plot.calibration(model, points_on(SPHERE, 3), [0, 0, 0], noise=-1.0),
        "projection among": lambda: gm.plot.sphere_map(model, ax=Figure().add_subplot(projection="polar")),
        "both held-out": lambda: gm.plot.calibration(model, points_on(SPHERE, 3)),
    }.items():
        with pytest.raises(ValueError, match=match):
            call()
    with pytest.raises(TypeError, match="GP model"):
        gm.plot.circle(torch.sin)
    assert not plt.get_fignums()
