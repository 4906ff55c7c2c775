"""Weights that sum to zero with a positive quadratic form, which refute the next class up."""

import itertools
import math

import numpy as np
import pytest
import torch

import gpytorch_metric as gm
from gpytorch_metric import Validity

ALTERNATING = [1, -1, 1, -1]


def edit_distance(a, b):
    if not (a and b):
        return len(a + b)
    return min(
        edit_distance(a[1:], b[1:]) + (a[0] != b[0]), edit_distance(a[1:], b) + 1, edit_distance(a, b[1:]) + 1
    )


def form(space, points, c, power):
    c = torch.tensor(c, dtype=torch.float64)
    assert c.sum() == 0
    return float(c @ space.pairwise(points, points).double() ** power @ c)


def assert_witness(space, points, c, value, validity):
    assert space.validity == validity
    assert form(space, points, c, 2 if validity == Validity.NEGATIVE_TYPE else 1) == pytest.approx(
        value, rel=5e-4
    )


def test_cycle():
    cycle = gm.Graph.from_edges([(0, 1), (1, 2), (2, 3), (3, 0)], lengths=math.pi / 2)
    assert_witness(cycle, range(4), ALTERNATING, 2 * math.pi**2, Validity.NEGATIVE_TYPE)


def test_corners_of_a_square():
    words = gm.Hypercube(2).from_strings(["00", "01", "11", "10"], alphabet="01")
    assert_witness(gm.Hypercube(2), words, ALTERNATING, 8, Validity.NEGATIVE_TYPE)
    assert_witness(gm.HammingGraph(2, 3), words, ALTERNATING, 8, Validity.NEGATIVE_TYPE)


def test_wasserstein_1():
    space = gm.Wasserstein1D(2, p=1)
    laws = space.from_samples([(0, 2), (1, 2), (1, 3), (0, 3)])
    assert_witness(space, laws, ALTERNATING, 2, Validity.NEGATIVE_TYPE)


def test_star():
    star = gm.Graph.from_edges([(0, 3), (1, 3), (2, 3)])
    assert_witness(star, range(4), [1, 1, 1, -3], 6, Validity.NEGATIVE_TYPE)
    resistance = gm.MetricSpace.from_matrix(star.chordal.pairwise(range(4), range(4)) ** 2)
    assert_witness(resistance, range(4), [1, 1, 1, -3], 6, Validity.NEGATIVE_TYPE)


def test_total_variation():
    laws = torch.tensor([(1, 0, 0), (0, 1, 0), (0.5, 0.5, 0), (0, 0, 1)])
    variation = gm.MetricSpace.from_matrix(torch.cdist(laws, laws, p=1) / 2)
    assert_witness(variation, range(4), [5, 5, -9, -1], 3, Validity.NEGATIVE_TYPE)
    assert form(gm.JensenShannon(3), laws, [5, 5, -9, -1], 2) < 0


def test_gaussians():
    turns = [
        np.array([[np.cos(t), -np.sin(t)], [np.sin(t), np.cos(t)]]) for t in np.radians([0, 45, 90, 135])
    ]
    covariances = np.array([turn @ np.diag([size, 0.01]) @ turn.T for size in (4, 25) for turn in turns])
    space = gm.GaussianWasserstein(2)
    laws = space.from_moments(mean=np.zeros(2), covariance=covariances)
    assert_witness(space, laws, ALTERNATING * 2, 0.1178, Validity.NEITHER)


@pytest.mark.parametrize(
    ("p", "laws", "c", "value"),
    [
        (2, "1331 0123 1032 0220 0131 1013 2023 0232", [1] * 4 + [-1] * 4, 0.5398),
        (1, "1120 1032 2231 1131 2022", [-1, -1, -1, 1, 2], 0.4721),
    ],
)
def test_transport_in_the_plane(p, laws, c, value):
    def transport(a, b):
        costs = (np.mean(np.linalg.norm(a - order, axis=1) ** p) for order in itertools.permutations(b))
        return min(costs) ** (1 / p)

    laws = [np.array(list(law), float).reshape(2, 2) for law in laws.split()]
    space = gm.MetricSpace.from_objects(laws, transport)
    assert_witness(space, space.indices(laws), c, value, Validity.NEITHER)
    sliced = gm.SlicedWasserstein(2)
    assert form(sliced, sliced.from_samples(laws), c, 2) < 0


def test_complete_bipartite_graph():
    graph = gm.Graph.from_edges(list(itertools.product(range(3), (3, 4))))
    assert_witness(graph, range(5), [2, 2, 2, -3, -3], 12, Validity.NEITHER)


def test_edit_distance():
    space = gm.MetricSpace.from_objects(["a", "b", "aba", "ab", "ba"], edit_distance)
    assert_witness(space, range(5), [2, 2, 2, -3, -3], 4, Validity.NEITHER)
