"""Lengthscales carry over from GeometricKernels: the kernels agree where its series have converged."""

import math

import numpy as np
import pytest
import torch

import gpytorch_metric as gm

from .test_intrinsic import intrinsic

spaces = pytest.importorskip("geometric_kernels.spaces")
kernels = pytest.importorskip("geometric_kernels.kernels")

WEIGHTS = np.triu(np.random.default_rng(0).random((9, 9)), 1)
WEIGHTS += WEIGHTS.T
PAIRS = {
    "circle": (gm.Circle(), spaces.Circle, {}),
    "S2": (gm.Sphere(2), lambda: spaces.Hypersphere(2), {}),
    "S3": (gm.Sphere(3), lambda: spaces.Hypersphere(3), {}),
    "SO3": (gm.SpecialOrthogonal(3), lambda: spaces.SpecialOrthogonal(3), {}),
    "SO4": (gm.SpecialOrthogonal(4), lambda: spaces.SpecialOrthogonal(4), {}),
    "SU2": (gm.SpecialUnitary(2), lambda: spaces.SpecialUnitary(2), {}),
    "SU3": (gm.SpecialUnitary(3), lambda: spaces.SpecialUnitary(3), {}),
    "graph": (gm.Graph(weights=WEIGHTS), lambda: spaces.Graph(WEIGHTS), {}),
    "normalised": (gm.Graph(weights=WEIGHTS), lambda: spaces.Graph(WEIGHTS, True), {"normalized": True}),
    "hypercube": (gm.Hypercube(6), lambda: spaces.HypercubeGraph(6), {}),
    "hamming": (gm.HammingGraph(4, 3), lambda: spaces.HammingGraph(4, 3), {}),
}
# Each level on these takes it a third of a second. Few suffice for smooth kernels with long lengthscales.
GROUPS = ("SO4", "SU2", "SU3")
FORMS = {
    **{name: lambda x, name=name: PAIRS[name][0].to_matrix(x).numpy() for name in ("SO3", *GROUPS)},
    "hypercube": lambda x: x.astype(bool),
    **dict.fromkeys(("graph", "normalised", "hamming"), lambda x: x.astype(int)),
}


@pytest.mark.parametrize("name", PAIRS)
def test_the_numpy_back_end_agrees(name):
    ours, theirs, options = PAIRS[name]
    levels = {"num": 8} if name in GROUPS else {}
    x = ours.random(8, dtype=torch.float64)
    points, peer = FORMS.get(name, np.asarray)(x.numpy()), kernels.MaternGeometricKernel(theirs(), **levels)
    for nu, lengthscale in (
        ((30.5, 2.7), (math.inf, 2.3)) if name in GROUPS else ((4.5, 2.0), (math.inf, 0.6))
    ):
        expected = peer.K({"nu": np.array([nu]), "lengthscale": np.array([lengthscale])}, points, points)
        found = intrinsic(ours, nu, lengthscale, **options)(x).to_dense().detach()
        np.testing.assert_allclose(found, expected, atol=1e-7, rtol=0)
