"""Graphs and meshes with the labels, copies and strays that files have."""

import pickle

import networkx as nx
import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import ScaleKernel
from scipy import sparse
from scipy.spatial import Delaunay

import gpytorch_metric as gm
from gpytorch_metric.spaces.discrete.delaunay import delaunay_laplacian

from .metric_catalogue import globe

EDGES, WEIGHTS = np.array([(0, 1), (1, 2), (2, 3), (3, 0), (3, 4)]), [1.0, 2, 3, 4, 5]


def gram(space, points, **options):
    return gm.IntrinsicMaternKernel(space, 1.5, **options).double()(points).to_dense().detach()


def everything(space, points):
    return gram(space, points), space.pairwise(points, points), space.chordal.pairwise(points, points)


@pytest.mark.parametrize(
    "labels",
    [
        [9_000_000_001, 12, 5000, 77, 2**40],
        [2**63 - 1, 2**63 - 2, 2**53 + 1, 2**53, 3],
        [2**70, 2**70 + 1, 0, 1, 2],
        ["Ulm", "Aalen", "7", 7, (1, 2)],
    ],
    ids=["ids", "64 bits", "any size", "labels"],
)
def test_nodes_of_any_name(labels):
    expected = everything(gm.Graph.from_edges(EDGES, weights=WEIGHTS), np.arange(5))
    edges, network = [(labels[a], labels[b]) for a, b in EDGES], nx.MultiDiGraph()
    network.add_weighted_edges_from(
        (*edge[::step], w) for edge, w in zip(edges, WEIGHTS, strict=True) for step in (1, -1)
    )
    for graph in (
        gm.Graph.from_edges(edges, weights=WEIGHTS),
        gm.Graph.from_edges(pd.DataFrame(edges), weights=WEIGHTS, nodes=pd.Series(labels[::-1])),
        gm.Graph(network),
        gm.Graph(weights=network),
        pickle.loads(pickle.dumps(gm.as_space(network))),
    ):
        torch.testing.assert_close(everything(graph, graph.points(labels)), expected)
        assert graph.points(graph.nodes).equal(graph.all_points())


@pytest.mark.parametrize("kind", [nx.DiGraph, nx.MultiDiGraph])
@pytest.mark.parametrize("order", [[1, 2, 3], [3, 2, 1]])
def test_opposite_edges_are_one_street(kind, order):
    streets = kind()
    streets.add_nodes_from(order)
    streets.add_weighted_edges_from([(1, 2, 100.0), (2, 1, 900.0), (3, 2, 50.0)], "length")
    town = gm.Graph(streets)
    assert town.edge_lengths.tolist() == [100, 50] and town.edge_weights.tolist() == [0.01, 0.02]


def test_whole_numbers_are_points_themselves():
    network = nx.relabel_nodes(nx.cycle_graph(40), lambda node: 10**10 - 7 * node)
    ids, y = np.array(network), np.sin(np.arange(40) * np.pi / 20)
    model = gm.MetricGP(ids[::2], y[::2], ScaleKernel(gm.IntrinsicMaternKernel(network, 2)), noise=1e-4)
    gm.fit(model)
    np.testing.assert_allclose(model(ids).mean.detach(), y, atol=0.03)
    figure = pytest.importorskip("matplotlib.figure").Figure()
    image = gm.plot.graph(gm.Graph(network), model, samples=True, ax=figure.add_subplot()).collections[1]
    np.testing.assert_allclose(image.get_array(), y[::-1], atol=0.03)


def test_attributes_of_a_network():
    network = nx.Graph([("a", "b", {"length": 3, "lanes": 4}), ("b", "c", {"length": 5, "lanes": 1})])
    network.add_node("alone")
    graph = gm.Graph(network, weights="lanes")
    assert graph.pairwise(graph.points(["a"]), graph.all_points()).tolist() == [[0, 3, 8, np.inf]]
    assert graph.weights[0, 1] == 4


def test_edges_of_length_zero_join_their_ends():
    lengths = np.array([1, 0, 2, 1, 0.0])
    nearly = gm.Graph.from_edges(EDGES, lengths=lengths + 1e-8)
    listed = gm.Graph.from_edges(EDGES, lengths=lengths)
    for graph in (listed, gm.Graph(lengths=listed.lengths)):
        torch.testing.assert_close(
            everything(graph, range(5)), everything(nearly, range(5)), atol=2e-4, rtol=0
        )
    # Zeros that only pad dense blocks are no edges.
    padded = gm.Graph(lengths=sparse.block_diag([nearly.lengths.toarray()]))
    assert padded.edges.equal(nearly.edges)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: gm.Graph.from_edges(["ab", "bc"]).points(["a", "x"]), "Row 1 of the nodes holds 'x'"),
        (lambda: gm.Graph.from_edges(["ab", "bc"], nodes="ab"), "Row 1 of edges holds 'c'"),
        (lambda: gm.Graph.from_edges(pd.DataFrame([("a", "b"), ("b", None)])), "Row 1 of edges lacks a node"),
        (lambda: gm.Graph.from_edges(["ab"]).check_points([5]), r"graph\.points"),
        (lambda: gm.Graph.from_edges([(50, 60)]).check_points([50, 55]), "Row 1 of the points holds 55"),
        (
            lambda: gm.Graph.from_edges([(2**30, 5)]).check_points(torch.tensor([2.0**30])),
            "too large to be exact",
        ),
        (lambda: gm.Graph.from_edges(np.array([[1.0, 2.0**60]])), "too large to be exact"),
        (lambda: gm.Graph.from_edges(EDGES, lengths=[1, 1, -1, 1, 1]), "Row 2 of lengths is -1"),
        (lambda: gm.Graph(nx.Graph([(0, 1), (1, 2, {"weight": -2})])), "Row 1 of weights is -2"),
        (lambda: gm.Graph(nx.path_graph(3), lengths="km"), "Row 0 of the edges.* has no 'km'"),
        (lambda: gm.Mesh(*globe(9)).surface.points([0, 99], np.eye(3)[:2]), "Row 1 .* out of range"),
        (lambda: gm.Mesh(*globe(9)).surface.points([0], [[0.5, 0.6, 0]]), "Row 0 .* add up to 1"),
        (lambda: gm.Mesh(np.eye(4, 3), [(0, 1, 2)]).surface.at_vertices([1, 3]), "Row 1 .* in no face"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_graph_too_large_for_memory_is_refused():
    with pytest.raises(MemoryError, match="100,000,000,000 nodes"):
        gm.Graph.from_edges(EDGES, size=10**11)


def test_an_untidy_mesh_equals_the_tidy_one():
    vertices, faces = globe(60)
    rng = np.random.default_rng(0)
    copies = np.r_[faces, faces[:9, ::-1], [[3, 3, 4]]].ravel()
    # Half of the copies are a rounding away, as on a seam.
    places = vertices[copies] * (1 + 1e-9 * rng.integers(2, size=(len(copies), 1)))
    mesh = gm.Mesh(np.r_[places, rng.normal(size=(200, 3))], np.arange(len(copies)).reshape(-1, 3))
    some = rng.permutation(len(copies) - 3)[:40]
    torch.testing.assert_close(everything(mesh, some), everything(gm.Mesh(vertices, faces), copies[some]))
    torch.testing.assert_close(gram(mesh, [0, mesh.size - 2, mesh.size - 1])[1:], torch.eye(3).double()[1:])


def test_the_laplacian_of_a_flat_mesh_is_that_of_its_delaunay_triangles():
    rng = np.random.default_rng(0)
    grid = np.mgrid[:12, :12].reshape(2, -1).T.astype(float)
    flat = grid + rng.uniform(-0.2, 0.2, grid.shape) * (grid % 11 > 0).all(1, keepdims=True)
    faces, expected, areas = Delaunay(flat).simplices, np.zeros((144, 144)), np.zeros(144)
    for corner, a, b in (np.roll(face, turn) for face in faces for turn in range(3)):
        legs = flat[[a, b]] - flat[corner]
        area = abs(np.linalg.det(legs)) / 2
        expected[np.ix_([a, b], [a, b])] += legs[0] @ legs[1] / (4 * area) * np.array([[1, -1], [-1, 1]])
        areas[corner] += area / 3
    skewed = rng.permuted(Delaunay(flat * [1, 8]).simplices, axis=1).astype(int)
    stiffness, masses = delaunay_laplacian(np.pad(flat, ((0, 0), (0, 1))), skewed)
    np.testing.assert_allclose(stiffness.toarray(), expected, atol=1e-10)
    np.testing.assert_allclose(masses, areas)


def test_functions_are_linear_in_each_face():
    mesh = gm.Mesh(*globe(40))
    points = mesh.surface.random(20, dtype=torch.float64)
    mix = torch.zeros(20, 40).double().scatter(1, mesh.faces[points[:, 0].long()], points[:, 1:])
    torch.testing.assert_close(mesh.surface.embed(points), mix @ mesh.vertices)
    for options in ({}, {"eigenpairs": 9, "max_dropped_variance": 1}):
        whole = gram(mesh, range(40), **options)
        torch.testing.assert_close(gram(mesh.surface, points, **options), mix @ whole @ mix.T)
        torch.testing.assert_close(gram(mesh.surface, mesh.surface.at_vertices(range(40)), **options), whole)
