"""One instance of every space that is not a manifold, and of every size that takes its own path."""

import numpy as np
import torch
from scipy import sparse
from scipy.spatial import ConvexHull, distance_matrix

import gpytorch_metric as gm


def manhattan(x, y):
    return (x - y).abs().sum(-1)


def differing_letters(a, b):
    return len(set(a) ^ set(b))


def lattice(rows, columns):
    """The adjacency matrix of a grid, whose shortest paths are the l1 distance."""
    down, across = (sparse.diags([1.0, 1.0], [-1, 1], shape=(n, n)) for n in (rows, columns))
    return sparse.csr_array(sparse.kronsum(across, down))


def globe(count):
    """Vertices spread evenly over the unit sphere, and their triangles."""
    heights, turns = 1 - (2 * np.arange(count) + 1) / count, np.arange(count) * np.pi * (3 - 5**0.5)
    radii = np.sqrt(1 - heights**2)
    vertices = np.stack((radii * np.cos(turns), radii * np.sin(turns), heights), 1)
    return vertices, ConvexHull(vertices).simplices


_PLANE = np.random.default_rng(0).normal(size=(60, 2))
_WORDS = ["geodesic", "chord", "metric", "kernel", "sphere", "torus", "graph", "mesh", "simplex", "cone"]

METRICS = [
    gm.Graph(weights=lattice(5, 6)),
    gm.Graph(lengths=sparse.block_diag([lattice(3, 3), 2 * lattice(1, 5), [[0]]])),
    gm.Graph(weights=lattice(51, 50)),
    gm.Graph.from_edges([(50, 70), (70, 90), (90, 11), (11, 50), (11, 500)], lengths=[1, 0, 2, 1, 3]),
    gm.GraphEdges(gm.Graph(weights=lattice(4, 3) + np.eye(12, k=2) + np.eye(12, k=-2))),
    gm.Mesh(*globe(50)),
    gm.Mesh(*globe(50)).surface,
    gm.OperatorSpace(4 * np.eye(30) - lattice(5, 6)),
    gm.EigenSpace(*np.linalg.eigh(4 * np.eye(30) - lattice(5, 6))),
    gm.Mesh(*globe(2600)),
    gm.Hypercube(12),
    gm.Tanimoto(12),
    gm.HammingGraph(5, symbols=4),
    gm.Functions(torch.linspace(1, 2, 12) ** 2),
    gm.Functions(torch.linspace(1, 2, 12) ** 2, derivative={0: 1.0, 2: 0.1}),
    gm.Wasserstein1D(7),
    gm.Wasserstein1D(7, p=1),
    gm.SlicedWasserstein(3, directions=6, quantiles=8),
    gm.GaussianWasserstein(1),
    gm.GaussianWasserstein(3),
    gm.DiagonalGaussianWasserstein(3),
    gm.MMD(2, size=5, bandwidth=1.0),
    gm.MMD(1, size=5, bandwidth=1.0, profile=gm.Matern(1.5)),
    gm.EnergyDistance(2, size=5),
    gm.CramerVonMises(2, size=5, max_width=0.7),
    gm.JensenShannon(4),
    gm.MetricSpace(manhattan, gm.Validity.NEGATIVE_TYPE, width=3),
    gm.MetricSpace.from_matrix(distance_matrix(_PLANE, _PLANE, p=1)),
    gm.MetricSpace.from_objects(_WORDS, differing_letters),
    gm.MetricSpace.from_objects(_WORDS, differing_letters, gm.Validity.NEGATIVE_TYPE),
    gm.SquareRoot(gm.Sphere(2)),
    gm.SquareRoot(gm.Graph(lengths=sparse.block_diag([lattice(3, 3), lattice(1, 5)]))),
]


def points_of(space, count):
    """Random points, also for a space that is only a function."""
    try:
        return space.random(count, dtype=torch.float64)
    except NotImplementedError:
        return torch.randn(count, space.width, dtype=torch.float64)
