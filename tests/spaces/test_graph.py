import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import ScaleKernel
from scipy import sparse
from scipy.sparse.csgraph import floyd_warshall

import gpytorch_metric as gm
from gpytorch_metric.spaces.discrete import distance_table, indexed

from .metric_catalogue import lattice

PATH = np.array([[0, 2.0, 0], [2, 0, 4], [0, 4, 0]])


def random_weights(size, seed):
    rng = np.random.default_rng(seed)
    upper = np.triu(rng.lognormal(size=(size, size)) * (rng.random((size, size)) < 0.07), 1)
    return upper + upper.T


@pytest.fixture(params=["whole matrix", "whole rows", "announced columns", "over budget"])
def storage(request, monkeypatch):
    if request.param != "whole matrix":
        monkeypatch.setattr(indexed, "DENSE_LIMIT", 0)
    if request.param in ("announced columns", "over budget"):
        monkeypatch.setattr(indexed, "_WHOLE_ROWS_LIMIT", 0)
    if request.param == "over budget":
        monkeypatch.setattr(distance_table, "_BUDGET", 150)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.usefixtures("storage")
def test_any_sequence_of_queries_matches_dense_formulae(seed, device):
    weights = random_weights(40, seed)
    paths = floyd_warshall(np.divide(1, weights, out=np.zeros_like(weights), where=weights > 0))
    green = np.linalg.pinv(np.diag(weights.sum(1)) - weights, rcond=1e-12)
    resistance = np.where(np.isinf(paths), np.inf, green.diagonal() + green.diagonal()[:, None] - 2 * green)
    graph, rng = gm.Graph(weights=weights), np.random.default_rng(seed)
    for _ in range(20):
        x, y = (rng.integers(40, size=rng.integers(1, 15)) for _ in range(2))
        points = torch.tensor(x, device=device)
        for space, expected in ((graph, paths), (graph.chordal, resistance**0.5)):
            np.testing.assert_allclose(space.pairwise(points, y).cpu(), expected[np.ix_(x, y)], rtol=1e-9)
            matched = space.distance(points[:, None], points.flip(0)[:, None])
            np.testing.assert_allclose(matched.cpu(), expected[x, x[::-1]], rtol=1e-9)


@pytest.mark.parametrize(
    "convert",
    [np.ndarray.tolist, pd.DataFrame, sparse.coo_matrix, torch.tensor, lambda a: torch.tensor(a).to_sparse()],
)
def test_matrix_formats_and_reciprocals(convert):
    assert gm.Graph(lengths=convert(PATH)).distance(0, 2) == 6
    assert gm.Graph(weights=convert(PATH)).distance(0, 2) == 0.75
    both = gm.Graph(weights=convert(PATH + np.eye(3)), lengths=convert(10 * PATH))
    assert both.distance(0, 2) == 60
    assert both.chordal.distance(0, 2).item() == pytest.approx(0.75**0.5)
    np.testing.assert_array_equal(both.weights.toarray(), PATH)


def test_parallel_edges_loops_and_lone_nodes():
    graph = gm.Graph.from_edges([(0, 1), (1, 0), (1, 1)], lengths=[3, 6, 1], size=3)
    assert graph.pairwise([0], [1, 2]).tolist() == [[3, np.inf]]
    assert graph.chordal.distance(0, 1).item() == pytest.approx(2**0.5)
    assert gm.Graph(weights=np.zeros((2, 2))).chordal.pairwise([0], [0, 1]).tolist() == [[0, np.inf]]


@pytest.mark.parametrize("unit", [1e-6, 1e6])
@pytest.mark.parametrize(
    "profile",
    [gm.Gaussian(), gm.Matern(1.5), gm.Matern(2.5), gm.PoweredExponential(2), gm.RationalQuadratic(2)],
    ids=repr,
)
def test_components_are_independent(profile, unit, dtype):
    graph = gm.Graph(lengths=sparse.block_diag([PATH, PATH]) * unit)
    kernel = gm.MetricKernel(graph, profile).to(dtype)
    kernel.lengthscale = 3 * unit
    gram = kernel(torch.arange(6)).to_dense()
    gram.sum().backward()
    assert gram[:3, 3:].abs().max() < 1e-36 < gram[:3, :3].min()
    assert kernel.raw_lengthscale.grad.isfinite().all()


@pytest.mark.parametrize(
    ("matrix", "validity"),
    [
        (lattice(1, 5000), "HILBERTIAN"),
        (np.ones((6, 6)), "HILBERTIAN"),
        (lattice(9, 9), "NEGATIVE_TYPE"),
        (sparse.block_diag([np.ones((3, 3)), lattice(2, 2)]), "NEGATIVE_TYPE"),
        (lattice(51, 50), "UNKNOWN"),
        (lattice(51, 50) + sparse.diags([1.0, 1, 1, 1], [-51, -49, 49, 51], shape=(2550, 2550)), "NEITHER"),
    ],
)
def test_classification(matrix, validity):
    assert gm.Graph(lengths=matrix).validity.name == validity


def test_a_large_graph_is_searched_once_from_each_training_node(monkeypatch):
    graph, searched, search = gm.Graph(lengths=lattice(1, 200_000)), [], gm.Graph._search
    monkeypatch.setattr(gm.Graph, "_search", lambda *call: searched.extend(call[1]) or search(*call))
    x = torch.randperm(200_000)[:5040]
    tracemalloc.start()
    model = gm.MetricGP(x[:40], (x[:40] / 3e4).sin(), ScaleKernel(gm.MetricKernel(graph, gm.Matern())))
    gm.fit(model)
    assert len(searched) == 40
    torch.testing.assert_close(model(x[40:]).mean, (x[40:] / 3e4).sin(), atol=0.1, rtol=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(searched) <= 120
    assert peak < 1e8
    assert len(pickle.dumps(graph)) < 200_000 * 33


def test_many_small_queries_switch_to_the_fixed_side():
    searched = []
    table = distance_table.DistanceTable(1000, lambda s, t: searched.extend(s) or abs(s[:, None] - t))
    table.announce(np.arange(1000))
    for node in range(20, 1000):
        assert (table.lookup(np.array([[node]]), np.arange(20)) == node - np.arange(20)).all()
    assert len(searched) <= 41


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: gm.Graph(weights=PATH * [[1], [1], [-1]]), "Row 2 of weights is negative in column 1"),
        (lambda: gm.Graph(lengths=np.triu(PATH)), r"Row 0 of lengths is not symmetric: entry \(0, 1\)"),
        (lambda: gm.Graph(weights=PATH * [[1], [np.nan], [1]]), "Row 1 of weights is not finite"),
        (lambda: gm.Graph(weights=PATH, lengths=np.ones((3, 3))), "Row 0 .* edge to node 2"),
        (lambda: gm.Graph(weights=PATH[:2]), "square"),
        (lambda: gm.Graph.from_edges([(0, 1), (1, 2)], weights=[1, -1]), "Row 1 of weights is -1: negative"),
        (lambda: gm.Graph.from_edges([(0, 1), (1, 2)], size=2), "Row 1 of edges holds 2, out of range"),
        (lambda: gm.Graph(weights=PATH).check_points([0, 3]), "Row 1 .* out of range"),
        (lambda: gm.Graph(weights=PATH).chordal.check_points([-1]), "Row 0 .* out of range"),
        (lambda: gm.Graph(weights=PATH).check_points([0, 1, 1.5]), "Row 2 .* whole number"),
        (lambda: gm.Graph(weights=PATH).check_points([0, np.nan]), "Row 1 .* not finite"),
        (lambda: gm.Hypercube(2).check_points([[0, 1], [-1, 1]]), "Row 1 .* a symbol runs from 0 to 1"),
        (lambda: gm.Hypercube(2).from_strings(["ab", "ac"], alphabet="ab"), "Row 1 of the words"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("space", [gm.Hypercube(4), gm.HammingGraph(3, symbols=3)], ids=repr)
def test_hamming_graph_equals_its_listed_nodes(space):
    words = torch.cartesian_prod(*[torch.arange(space.symbols)] * space.dim)
    listed = gm.Graph(weights=(words[:, None] != words).sum(-1) == 1)
    paths = listed.pairwise(range(len(words)), range(len(words)))
    assert space.validity == listed.validity
    torch.testing.assert_close(space.pairwise(words, words), paths)
    torch.testing.assert_close(space.chordal.pairwise(words, words), paths.sqrt())


def test_roads_predict_speed_better_than_positions(data_folder):
    nodes, edges = (pd.read_csv(data_folder / f"graph_pems_{name}.csv") for name in ("nodes", "edges"))
    roads = gm.Graph.from_edges(edges[["node_a", "node_b"]], weights=edges.weight, lengths=edges.length_m)
    train, test = nodes[nodes.split == "train"], nodes[nodes.split == "test"]
    model = gm.MetricGP(train.node, train.speed_mph, ScaleKernel(gm.ChordalKernel(roads, gm.Gaussian())))
    gm.fit(model)
    error = np.sqrt(np.mean((model(test.node).mean.detach().numpy() - test.speed_mph) ** 2))
    assert error < 13
