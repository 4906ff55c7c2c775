"""Intrinsic kernels on graphs and meshes: their errors, their coverage, and their time at any size.

Run each part in a process of its own, for the peak memory to be that part's.
"""

import importlib.util
import logging
import math
import resource
import sys
import time

import numpy as np
import pandas as pd
import torch
from gpytorch.kernels import ScaleKernel
from harness import Table, arguments
from scipy import fft, sparse, spatial

import gpytorch_metric as gm

SMOOTHNESSES = (0.5, 1, 1.5, 2.5, 10, math.inf)


class Stopwatch:
    """Wall-clock seconds between calls, and the processor's in all."""

    def __init__(self):
        self.laps, self.last, self.start = [], time.perf_counter(), time.process_time()

    def lap(self):
        self.laps.append(time.perf_counter() - self.last)
        self.last = time.perf_counter()

    def cells(self):
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return *self.laps, sum(self.laps), time.process_time() - self.start, peak / 1e9


TIMES = "fit, s", "predict, s", "all, s", "processor, s", "peak, GB"


def potato(count):
    """A lumpy closed surface with uneven triangles."""
    heights, turns = 1 - (2 * np.arange(count) + 1) / count, np.arange(count) * np.pi * (3 - 5**0.5)
    radii = np.sqrt(1 - heights**2)
    unit = np.stack((radii * np.cos(turns), radii * np.sin(turns), heights), 1)
    unit += np.random.default_rng(0).normal(size=unit.shape) * 0.4 / count**0.5
    unit /= np.linalg.norm(unit, axis=1, keepdims=True)
    lumps = 1 + 0.2 * np.sin(3 * unit[:, :1]) * np.cos(4 * unit[:, 1:2])
    return unit * lumps * [1.3, 1, 0.8], spatial.ConvexHull(unit).simplices


def kernel_at(space, nu, lengthscale, device, **options):
    kernel = gm.IntrinsicMaternKernel(space, nu, **options).to(device, torch.float64)
    kernel.lengthscale = lengthscale
    return kernel


def log_weights(eigenvalues, nu, lengthscale, dimension):
    time = lengthscale**2 / 2
    return (
        -time * eigenvalues if nu == math.inf else -(nu + dimension / 2) * np.log1p(time * eigenvalues / nu)
    )


def dense_reference(stiffness, masses, dimension):
    """A function that gives the kernel among some nodes, from all the eigenvectors."""
    values, vectors = torch.linalg.eigh(torch.tensor(stiffness.toarray() / np.sqrt(np.outer(masses, masses))))
    values, vectors = values.numpy().clip(0), vectors.numpy() * np.sqrt(masses.sum() / masses)[:, None]

    def kernel(nodes, nu, lengthscale):
        weights = np.exp(log_weights(values, nu, lengthscale, dimension))
        return (vectors[nodes] * (weights / weights.sum())) @ vectors[nodes].T

    return kernel


@torch.no_grad()
def entries(options):
    vertices, faces = potato(5000)
    mesh, rng = gm.Mesh(vertices, faces), np.random.default_rng(0)
    places = rng.random((5000, 2))
    pairs = spatial.KDTree(places).query_pairs(0.02, output_type="ndarray")
    graph = gm.Graph.from_edges(pairs, weights=rng.lognormal(size=len(pairs)))
    nodes, table = rng.permutation(5000)[:600], Table("largest error, 5,000 nodes", *SMOOTHNESSES)
    for space, problem, lengthscales in (
        (mesh, (*mesh.laplacian()[:2], 2), np.geomspace(0.05, 4, 5)),
        (graph, (sparse.csgraph.laplacian(graph.weights), np.ones(5000), 0), np.geomspace(1, 100, 5)),
    ):
        reference, points = dense_reference(*problem), torch.tensor(nodes, device=options.device)

        def error(nu, lengthscale, space=space, reference=reference, points=points):
            found = kernel_at(space, nu, lengthscale, options.device)(points).to_dense()
            return float(abs(found.cpu().numpy() - reference(nodes, nu, lengthscale)).max())

        table.row(space, *(max(error(nu, each) for each in lengthscales) for nu in SMOOTHNESSES))


@torch.no_grad()
def coverage(options, side=100, draws=10):
    """On a grid, whose eigenvectors are cosines, so that the draws owe nothing to the library."""
    path = sparse.diags_array([1.0, 1.0], offsets=[-1, 1], shape=(side, side))
    grid, rng = gm.Graph(weights=sparse.kronsum(path, path).tocsr()), np.random.default_rng(0)
    values, noises = 2 - 2 * np.cos(np.pi * np.arange(side) / side), (0.3, 0.01, 1e-4)
    seen, unseen = (
        torch.tensor(own, device=options.device) for own in np.split(rng.permutation(side**2)[:1600], [1000])
    )
    table = Table("coverage of 95% intervals", *(f"noise sd {noise:g}" for noise in noises))
    for nu, lengthscale in ((0.5, 10), (2, 8), (2.5, 30), (math.inf, 3)):
        weights = np.exp(log_weights(np.add.outer(values, values), nu, lengthscale, 0))
        modes = np.sqrt(weights / weights.mean()) * rng.normal(size=(draws, side, side))
        truth = torch.tensor(fft.idctn(modes, axes=(1, 2), norm="ortho"), device=options.device).flatten(1)
        shares = []
        for noise in noises:
            y = truth[:, seen] + noise * torch.randn_like(truth[:, seen])
            model = gm.MetricGP(seen, y, kernel_at(grid, nu, lengthscale, options.device), 0.0, noise**2)
            posterior = model.eval()(unseen)
            shares.append(
                ((posterior.mean - truth[:, unseen]).abs() < 1.96 * posterior.stddev).double().mean().item()
            )
        table.row(f"nu = {nu:g}, lengthscale {lengthscale}", *shares)


def fitted(space, seen, y, asked, watch, device, nu, known=None, **options):
    kernel = ScaleKernel(gm.IntrinsicMaternKernel(space, nu, **options))
    seen, y, asked = (torch.tensor(np.asarray(own, float), device=device) for own in (seen, y, asked))
    model = gm.MetricGP(seen, y, kernel)
    if known is None:
        evaluations = gm.fit(model, progress=False).evaluations
    else:
        kernel.base_kernel.lengthscale, kernel.outputscale, model.likelihood.noise = known
        model, evaluations = model.eval(), 0
    watch.lap()
    with torch.no_grad():
        return model, evaluations, model(asked)


def mesh(options):
    table = Table("vertices", "observed", "nu", *TIMES, "evaluations", "RMSE", "coverage")
    for size in options.sizes:
        (vertices, faces), rng = potato(size), np.random.default_rng(1)
        # Waves of all lengths, with about the spectrum of a Matern field.
        waves = rng.normal(size=(3, 100)) * 4 / np.sqrt(rng.gamma(options.nu, 1 / options.nu, 100))
        field = sum(np.cos(vertices @ wave + rng.uniform(0, 2 * np.pi)) for wave in waves.T) / 50**0.5
        seen, watch = rng.permutation(size)[: options.observed], Stopwatch()
        y = field[seen] + 0.1 * rng.normal(size=len(seen))
        model, evaluations, posterior = fitted(
            gm.Mesh(vertices, faces),
            seen,
            y,
            range(size),
            watch,
            options.device,
            options.nu,
            (0.25, 1.0, 0.01) if options.no_fit else None,
        )
        some = np.arange(size)[: options.deviations]
        with torch.no_grad():
            deviations = (posterior if len(some) == size else model(some)).stddev.cpu().numpy()
        watch.lap()
        errors = posterior.mean.cpu().numpy() - field
        scores = np.sqrt(np.mean(errors**2)), np.mean(abs(errors[some]) < 1.96 * deviations)
        table.row(size, len(seen), options.nu, *watch.cells(), evaluations, *scores)


def read(options, name, *parts):
    return [pd.read_csv(next(options.data.glob(f"{name}_{part}.csv*"))) for part in parts]


def geometric_kernels_fit(vertices, faces, seen, y, asked, watch):
    """The predictions of GeometricKernels at its defaults, by maximum likelihood, and the fitted kernel."""
    import geometric_kernels.torch  # noqa: F401
    from geometric_kernels.kernels import MaternGeometricKernel
    from geometric_kernels.spaces import Mesh

    logging.disable(logging.INFO)
    peer = MaternGeometricKernel(Mesh(vertices, faces))
    seen, asked, y = torch.tensor(seen)[:, None], torch.tensor(asked)[:, None], torch.tensor(y)
    logs = (
        torch.tensor([20.0, y.var(), y.var() / 10, y.mean().exp()], dtype=torch.float64)
        .log()
        .requires_grad_()
    )

    def kernel(x, z):
        return peer.K({"nu": logs.new_tensor([1.5]), "lengthscale": logs[:1].exp()}, x, z)

    def noisy():
        return logs[1].exp() * kernel(seen, seen) + logs[2].exp() * torch.eye(len(y))

    def loss():
        optimizer.zero_grad()
        value = -torch.distributions.MultivariateNormal(logs[3].expand_as(y), noisy()).log_prob(y) / len(y)
        value.backward()
        return value

    optimizer = torch.optim.LBFGS([logs], max_iter=50, tolerance_grad=1e-5, line_search_fn="strong_wolfe")
    optimizer.step(loss)
    watch.lap()
    logs = logs.detach()
    mean = logs[3] + logs[1].exp() * kernel(asked, seen) @ torch.linalg.solve(noisy(), y - logs[3])
    watch.lap()
    return mean.numpy(), kernel(seen, seen).numpy(), logs[0].exp().item()


def solved_reference(surface, nodes, lengthscale):
    """Correlations of the Matern 3/2 kernel, as ``A^-2`` times Balakrishnan's integral for ``A^(-1/2)``."""
    stiffness, masses = surface.laplacian()[:2]
    scaling = sparse.diags_array(masses**-0.5)
    identity = sparse.eye_array(len(masses))
    matrix = identity + lengthscale**2 / 3 * scaling @ stiffness @ scaling
    half = sparse.linalg.splu(matrix.tocsc()).solve(identity.tocsc()[:, nodes].toarray())
    roots = np.exp(np.arange(-20, 24, 0.55))
    return correlations(
        sum(
            root * half.T @ sparse.linalg.splu((matrix + root**2 * identity).tocsc()).solve(half)
            for root in roots
        )
    )


def correlations(matrix):
    return matrix / np.sqrt(np.outer(matrix.diagonal(), matrix.diagonal()))


def cortex(options):
    table, faces = read(options, "mesh_fsaverage5", "vertices", "faces")
    vertices, thickness = table[["x_mm", "y_mm", "z_mm"]].to_numpy(copy=True), table.thickness_mm.to_numpy()
    seen, asked = np.split(np.random.default_rng(0).permutation(np.flatnonzero(thickness > 0)), [500])
    watch = Stopwatch()
    surface = gm.Mesh(vertices, faces)
    model, _, posterior = fitted(surface, seen, thickness[seen], asked, watch, options.device, 1.5)
    watch.lap()
    kernel = model.covar_module.base_kernel
    gram = kernel(model.train_inputs[0]).to_dense().detach().cpu().numpy()
    rows = [("ours", watch.cells(), posterior.mean.cpu().numpy(), gram, kernel.lengthscale.item())]
    if importlib.util.find_spec("geometric_kernels"):
        watch = Stopwatch()
        found = geometric_kernels_fit(
            vertices, faces.to_numpy(copy=True), seen, thickness[seen], asked, watch
        )
        rows.append(("GeometricKernels", watch.cells(), *found))
    watch = Stopwatch()
    plain = gm.MetricGP(
        model.train_inputs[0], model.train_targets, ScaleKernel(gm.ChordalKernel(surface, gm.Matern(1.5)))
    )
    gm.fit(plain, progress=False)
    watch.lap()
    errors = plain(asked).mean.detach().cpu().numpy() - thickness[asked]
    watch.lap()
    table = Table("cortex", *TIMES[:-1], "RMSE, mm", "error of correlations")
    for name, times, mean, gram, lengthscale in rows:
        error = abs(correlations(gram[:30, :30]) - solved_reference(surface, seen[:30], lengthscale)).max()
        table.row(name, *times[:-1], f"{np.sqrt(np.mean((mean - thickness[asked]) ** 2)):.4f}", error)
    table.row("Matern 3/2 of position", *watch.cells()[:3], "", f"{np.sqrt(np.mean(errors**2)):.4f}", "")


def pubmed(options):
    nodes, edges = read(options, "graph_pubmed", "nodes", "edges")
    train, test = (nodes[nodes.split == split] for split in ("train", "test"))
    topics, table = np.unique(train.topic), Table("PubMed", *TIMES, "lengthscale", "accuracy")
    for nu, normalized in ((2, False), (2, True), (math.inf, True)):
        watch, y = Stopwatch(), topics[:, None] == train.topic.to_numpy()
        graph = gm.Graph.from_edges(edges)
        model, _, posterior = fitted(
            graph, train.node, y, test.node, watch, options.device, nu, normalized=normalized
        )
        accuracy = np.mean(topics[posterior.mean.argmax(0).cpu()] == test.topic)
        watch.lap()
        table.row(
            f"{nu=}, {normalized=}",
            *watch.cells(),
            model.covar_module.base_kernel.lengthscale.item(),
            accuracy,
        )


def more_arguments(parser):
    parser.add_argument("--nu", type=float, default=1.0, help="for the part mesh")
    parser.add_argument("--no-fit", action="store_true", help="for the part mesh: set the hyperparameters")
    parser.add_argument("--deviations", type=int, help="for the part mesh: at so many vertices, not all")
    parser.add_argument("--observed", type=int, default=5000, help="for the part mesh")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (mesh, entries, coverage, cortex, pubmed)}
    options = arguments(__doc__, sizes=[100_000], data=True, parts=list(parts), more=more_arguments)
    torch.manual_seed(0)
    for name in options.parts:
        parts[name](options)
        print()
