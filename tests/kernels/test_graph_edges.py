"""Hodge Matern kernels of flows on a graph's edges."""

import networkx as nx
import numpy as np
import pytest
import torch
from gpytorch.kernels import ScaleKernel
from scipy import linalg

import gpytorch_metric as gm
from gpytorch_metric.spaces.spectra import finite

from .test_intrinsic import intrinsic

NETWORK = nx.relabel_nodes(nx.triangular_lattice_graph(6, 8), lambda node: 1000 + 37 * node[0] + node[1])
NETWORK.remove_nodes_from([1076, 1077])
EDGES = [edge[:: (-1) ** row] for row, edge in enumerate(NETWORK.edges)]


def incidence():
    """From networkx's nodes and cycles, with the edges in any direction."""
    divergence = np.array([[(head == node) - (tail == node) for tail, head in EDGES] for node in NETWORK])
    cycles = [list(zip(cycle, np.roll(cycle, -1), strict=True)) for cycle in nx.simple_cycles(NETWORK, 3)]
    return divergence, np.array([[(edge in own) - (edge[::-1] in own) for edge in EDGES] for own in cycles])


@pytest.mark.parametrize(
    ("part", "large"),
    [(None, False), (None, True), ("gradient", False), ("curl", False), ("harmonic", False)],
)
def test_against_matrix_functions(part, large, monkeypatch, device):
    if large:
        monkeypatch.setattr(finite, "DENSE_NODES", 0)
    divergence, curl = incidence()
    identity = np.eye(len(EDGES))
    projectors = {name: np.linalg.pinv(own) @ own for name, own in (("gradient", divergence), ("curl", curl))}
    projectors |= {"harmonic": identity - sum(projectors.values()), None: identity}
    matrix = identity + 2.0**2 / 3 * (divergence.T @ divergence + curl.T @ curl)
    expected = linalg.fractional_matrix_power(matrix, -1.5).real @ projectors[part]
    kernel = intrinsic(gm.GraphEdges(NETWORK, part=part), 1.5, 2.0).to(device)
    found = kernel(torch.tensor(EDGES, device=device)).to_dense().detach().cpu()
    np.testing.assert_allclose(found, expected / expected.diagonal().mean(), atol=1e-7)


def test_a_fit_finds_that_a_flow_has_no_sources():
    (divergence, curl), rng = incidence(), np.random.default_rng(0)
    flow, edges = curl.T @ rng.normal(size=len(curl)), np.array(EDGES)
    seen, unseen = np.split(rng.permutation(len(edges)), [60])
    parts = [
        ScaleKernel(gm.IntrinsicMaternKernel(gm.GraphEdges(NETWORK, part=part), 2))
        for part in ("gradient", "curl")
    ]
    model = gm.MetricGP(edges[seen], flow[seen], parts[0] + parts[1], noise=1e-4)
    gm.fit(model)
    assert parts[0].outputscale < 1e-3 * parts[1].outputscale
    np.testing.assert_allclose(-model(edges[unseen, ::-1]).mean.detach(), flow[unseen], atol=0.1)
    assert abs(divergence @ model.sample_paths(3)(edges).numpy().T).max() < 0.1


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: gm.GraphEdges(NETWORK).check_points([EDGES[0], (1000, 1005)]), "Row 1 .* no edge joins"),
        (lambda: gm.GraphEdges(NETWORK, [(1000, 1001, 1002)]), "Row 0 of triangles lacks an edge"),
        (lambda: gm.GraphEdges(NETWORK, part="div"), "part must be"),
        (
            lambda: intrinsic(gm.GraphEdges(NETWORK, [], part="curl"), 1, 1.0)(EDGES).to_dense(),
            "no curl flows",
        ),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_fitted_flow_changes_its_sign_with_the_direction():
    edges = np.array(EDGES)
    kernel = ScaleKernel(gm.IntrinsicMaternKernel(gm.GraphEdges(NETWORK), 2))
    model = gm.MetricGP(edges[::2], 3 + np.sin(edges[::2, 0]), kernel, noise=0.1)
    gm.fit(model)
    torch.testing.assert_close(model(edges).mean, -model(edges[:, ::-1]).mean)
