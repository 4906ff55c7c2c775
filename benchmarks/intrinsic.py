"""Intrinsic kernels against GeometricKernels (if it is installed), and on a road graph."""

import importlib.util
import logging

import gpytorch
import numpy as np
import pandas as pd
import torch
from gpytorch.kernels import ScaleKernel
from harness import LENGTHSCALE, SPHERE, SubclassGP, Table, arguments, build, median_ms, seconds, sphere_data

import gpytorch_metric as gm

NU = 1.5


def value_and_gradient(gram, lengthscale, weights):
    return lambda: torch.autograd.grad(gram(), lengthscale, weights)


def against_geometric_kernels(device):
    import geometric_kernels.torch  # noqa: F401
    from geometric_kernels import spaces
    from geometric_kernels.kernels import MaternGeometricKernel

    table = Table("space", "n", "ours, ms", "GeometricKernels, ms", "speed-up", "its error")
    for ours, theirs, n, shape in (
        (SPHERE, spaces.Hypersphere(2), 1000, (3,)),
        (gm.SpecialOrthogonal(3), spaces.SpecialOrthogonal(3), 300, (3, 3)),
        (gm.Hyperbolic(2), spaces.Hyperbolic(2), 1000, (3,)),
    ):
        x = ours.random(n, dtype=torch.float64, device=device)
        weights = torch.randn(n, n).to(x)
        kernel = gm.IntrinsicMaternKernel(ours, NU).to(x)
        kernel.lengthscale = LENGTHSCALE
        fast = median_ms(
            value_and_gradient(lambda k=kernel, x=x: k(x).to_dense(), kernel.raw_lengthscale, weights), device
        )
        peer = MaternGeometricKernel(theirs, key=torch.Generator(device))
        values = {"nu": x.new_tensor([NU]), "lengthscale": x.new_tensor([LENGTHSCALE]).requires_grad_()}
        grams = []

        def peer_gram(peer=peer, values=values, points=x.view(n, *shape), grams=grams):  # noqa: B008
            grams[:] = [peer.K(values, points, points)]
            return grams[0]

        work = value_and_gradient(peer_gram, values["lengthscale"], weights)
        first = seconds(work, device)
        slow = median_ms(work, device) if first < 2 else 1e3 * min(first, seconds(work, device))
        table.row(ours, n, fast, slow, slow / fast, (grams[0] - kernel(x).to_dense()).abs().max().item())


def training_step(model):
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    return lambda: mll(model(*model.train_inputs), model.train_targets).backward()


def against_chordal(device, n=2000):
    table = Table("training step", "n", "intrinsic, ms", "chordal, ms", "ratio")
    y = sphere_data(n, device)[1]
    for space in (SPHERE, gm.Circle(), gm.SpecialOrthogonal(3), gm.Hyperbolic(2), gm.Torus(2)):
        x = space.random(n, dtype=torch.float64, device=device)
        times = [
            median_ms(training_step(build(SubclassGP, x, y, ScaleKernel(kernel))), device)
            for kernel in (gm.IntrinsicMaternKernel(space, NU), gm.ChordalKernel(space, gm.Matern(NU)))
        ]
        table.row(space, n, *times, times[0] / times[1])


def rmse(kernel, x, y, train, test, device):
    x, y = (torch.tensor(np.asarray(values, float), device=device) for values in (x, y))
    model = gm.MetricGP(x[train], y[train], ScaleKernel(kernel))
    gm.fit(model, progress=False)
    return (model(x[test]).mean - y[test]).square().mean().sqrt().item()


def road_speeds(folder, device):
    nodes, edges = (pd.read_csv(folder / f"graph_pems_{name}.csv") for name in ("nodes", "edges"))
    graph = gm.Graph.from_edges(edges[["node_a", "node_b"]], weights=edges.weight)
    rest = nodes.speed_mph, *(np.flatnonzero(nodes.split == split) for split in ("train", "test")), device
    places = SPHERE.from_latlon(lat=nodes.lat_deg, lon=nodes.lon_deg)
    table = Table("PeMS road speeds", "RMSE")
    table.row("graph Matern 3/2", f"{rmse(gm.IntrinsicMaternKernel(graph, NU), nodes.node, *rest):.2f}")
    table.row(
        "Matern 3/2 of position",
        f"{rmse(gm.ChordalKernel(SPHERE, gm.Matern(NU)), places.numpy(), *rest):.2f}",
    )


if __name__ == "__main__":
    options = arguments(__doc__, data=True)
    torch.manual_seed(0)
    if importlib.util.find_spec("geometric_kernels"):
        logging.disable(logging.INFO)
        against_geometric_kernels(options.device)
    else:
        print("GeometricKernels is not installed, so the comparison with it is skipped.")
    print()
    road_speeds(options.data, options.device)
    print()
    against_chordal(options.device)
