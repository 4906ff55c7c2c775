"""Intrinsic kernels on graphs and meshes."""

import itertools
import math
import pickle
from functools import reduce

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import ScaleKernel
from scipy import linalg, sparse, spatial

import gpytorch_metric as gm
from gpytorch_metric.linalg.eigenpairs import lowest_eigenpairs
from gpytorch_metric.spaces.discrete.delaunay import delaunay_laplacian

from ..processes import ROOT, run_script
from . import series
from .test_intrinsic import intrinsic


def gram(kernel, size):
    return kernel(torch.arange(size, dtype=torch.float64)).to_dense().detach().numpy()


def by_matrix_function(laplacian, lengthscale, nu, dimension=0):
    if nu == math.inf:
        matrix = linalg.expm(-(lengthscale**2) / 2 * laplacian)
    else:
        shifted = np.eye(len(laplacian)) + laplacian * lengthscale**2 / (2 * nu)
        matrix = linalg.fractional_matrix_power(shifted, -nu - dimension / 2).real
    return matrix / matrix.diagonal().mean()


def periodic_grid(side):
    ring = sparse.diags([1.0, 1.0, 1.0, 1.0], [1, -1, side - 1, 1 - side], (side, side))
    own = 2 - 2 * np.cos(2 * np.pi * np.arange(side) / side)
    return sparse.csr_array(sparse.kronsum(ring, ring)), np.sort(np.add.outer(own, own), axis=None)


def globe(count):
    heights, turns = 1 - (2 * np.arange(count) + 1) / count, np.arange(count) * np.pi * (3 - 5**0.5)
    vertices = np.stack((np.cos(turns), np.sin(turns)), 1) * np.sqrt(1 - heights**2)[:, None]
    vertices = np.column_stack((vertices, heights))
    return vertices, spatial.ConvexHull(vertices).simplices


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("nu", [0.2, 2, math.inf])
def test_graphs_against_matrix_functions(nu, normalized, dtype, device):
    weights = np.triu(np.random.default_rng(0).random((12, 12)), 1)
    weights[:7, 7:] = weights[:, 11] = 0
    weights += weights.T
    degrees = weights.sum(1)
    laplacian = np.diag(degrees) - weights
    if normalized:
        laplacian /= np.sqrt(np.outer(degrees, degrees)).clip(1e-30)
    kernel = intrinsic(gm.Graph(weights=weights), nu, 0.8, normalized=normalized).to(device, dtype)
    found = kernel(torch.arange(12, dtype=dtype, device=device)).to_dense()
    torch.testing.assert_close(found, torch.as_tensor(by_matrix_function(laplacian, 0.8, nu)).to(found))
    assert not found[:7, 7:].any() and kernel.dropped_variance == 0


@pytest.mark.parametrize("normalized", [False, True])
@pytest.mark.parametrize("space", [gm.Hypercube(5), gm.HammingGraph(3, 4)], ids=repr)
def test_hamming_graphs_against_their_listed_nodes(space, normalized):
    words = torch.tensor(list(itertools.product(range(space.symbols), repeat=space.dim)), dtype=torch.float64)
    adjacent = ((words.unsqueeze(1) != words).sum(-1) == 1).double().numpy()
    degree = adjacent[0].sum()
    laplacian = (degree * np.eye(len(words)) - adjacent) / (degree if normalized else 1)
    for nu, lengthscale in itertools.product((0.1, 1.5, 50, math.inf), (0.01, 1.0, 30.0)):
        found = intrinsic(space, nu, lengthscale, normalized=normalized)(words).to_dense().detach()
        np.testing.assert_allclose(
            found, by_matrix_function(laplacian, lengthscale, nu, space.dim), atol=1e-9
        )


def test_a_hypercube_too_large_to_list():
    import mpmath

    dim, lengthscale, nu = 200, 1.5, 1.5
    with mpmath.workdps(80):
        weights = [
            (2 * nu / mpmath.mpf(lengthscale) ** 2 + mpmath.mpf(2 * j) / dim) ** -(nu + dim / 2)
            for j in range(dim + 1)
        ]
        sums = [
            sum(
                w * sum((-1) ** i * math.comb(h, i) * math.comb(dim - h, j - i) for i in range(min(h, j) + 1))
                for j, w in enumerate(weights)
            )
            for h in range(8)
        ]
    words = torch.ones(8, dim).tril(-1).double()
    found = intrinsic(gm.Hypercube(dim), nu, lengthscale)(words).to_dense()[0]
    assert found.tolist() == pytest.approx([float(value / sums[0]) for value in sums], abs=1e-9)


def test_sliced_eigenpairs_miss_no_copy_of_a_repeated_eigenvalue():
    weights, exact = periodic_grid(66)
    laplacian = sparse.csr_array(4 * sparse.identity(66**2) - weights)
    values, vectors = lowest_eigenpairs(laplacian, 250)
    assert 240 < len(values) <= 250 and exact[len(values)] > values[-1] + 1e-6
    np.testing.assert_allclose(values, exact[: len(values)], atol=1e-10)
    np.testing.assert_allclose(vectors.T @ vectors, np.eye(len(values)), atol=1e-8)
    np.testing.assert_allclose(laplacian @ vectors, vectors * values, atol=1e-8)


def test_an_eigenspace_too_large_to_keep_is_dropped_whole():
    star = gm.Graph.from_edges([(0, leaf) for leaf in range(1, 1000)])
    variances = series.weight(np.array([0, *[1] * 998, 1000]), 10.0, 2.5, 0)
    dropped = intrinsic(star, 2.5, 10.0, eigenpairs=20).dropped_variance.item()
    assert dropped == pytest.approx(1 - 1 / variances.sum(), rel=0.01)


def test_a_graph_whose_factor_would_be_dense_is_refused():
    graph = gm.Graph.from_edges(np.random.default_rng(0).integers(30_000, size=(150_000, 2)))
    with pytest.raises(ValueError, match="too widely connected"):
        gram(intrinsic(graph, 1.5, 1.0, eigenpairs=20), 3)


def test_a_truncated_graph_says_what_it_dropped_and_refuses_what_it_cannot_resolve():
    weights, exact = periodic_grid(36)
    graph = gm.Graph(weights=weights)
    for nu, lengthscale in ((1.5, 10.0), (2.5, 3.0), (math.inf, 3.0)):
        variances = series.weight(exact, lengthscale, nu, 0)
        kernel = intrinsic(graph, nu, lengthscale, eigenpairs=61)
        assert kernel.dropped_variance.item() == pytest.approx(
            variances[61:].sum() / variances.sum(), rel=0.2
        )

    kernel = intrinsic(graph, 2.5, 3.0, eigenpairs=61)
    with pytest.raises(gm.UnresolvedLengthscaleError, match=r"hold \d+.\d% .* at least ([\d.]+)") as refusal:
        gram(kernel, 5)
    kernel.lengthscale = 1.01 * float(str(refusal.value).split("at least ")[1].split(",")[0])
    assert 0.04 < kernel.dropped_variance <= 0.05
    assert gram(kernel, 5).diagonal() == pytest.approx(1)
    assert gram(
        intrinsic(graph, 2.5, 3.0, eigenpairs=61, max_dropped_variance=1), 5
    ).diagonal() == pytest.approx(1)


def test_a_mesh_of_the_sphere_approaches_the_sphere_in_any_units():
    errors = []
    for count, unit, eigenpairs in ((225, 1.0, None), (900, 1e-3, None), (900, 1e3, 40)):
        vertices, faces = globe(count)
        expected = intrinsic(gm.Sphere(2), 2.5, 0.7)(vertices[:200]).to_dense().detach().numpy()
        kernel = intrinsic(gm.Mesh(vertices * unit, faces), 2.5, 0.7 * unit, eigenpairs=eigenpairs)
        errors.append(abs(gram(kernel, 200) - expected).max())
    # Linear elements converge with the area of a triangle.
    assert errors[1] < errors[0] / 3 < 0.02 and errors[2] < errors[1] + kernel.dropped_variance
    saved = pickle.dumps(kernel)
    assert len(saved) < 100_000
    np.testing.assert_allclose(gram(pickle.loads(saved), 200), gram(kernel, 200), atol=1e-12)


def test_flat_meshes_with_separate_pieces_and_unused_vertices():
    square = np.array([[0.0, 0], [1, 0], [0, 1], [1, 1]])
    mesh = gm.Mesh(
        np.concatenate((square, [[9, 9]], square)), [[0, 1, 2], [1, 3, 2], [5, 6, 7], [6, 8, 7]], weld=False
    )
    found = gram(intrinsic(mesh, 1.5, 1.0), 9)
    np.testing.assert_allclose(found[:4, :4], found[5:, 5:], atol=1e-12)
    assert (found[:4, :4] > 0).all() and not found[:4, 4:].any() and found[4, 4] == 1


def test_fit_starts_from_a_refused_lengthscale():
    vertices, faces = globe(900)
    kernel = gm.IntrinsicMaternKernel(gm.Mesh(100 * vertices, faces), 2.5, eigenpairs=40)
    seen, y = np.arange(0, 900, 9), np.sin(2 * vertices[:, 0]) + vertices[:, 1]
    model = gm.MetricGP(
        seen, y[seen] + 0.05 * np.random.default_rng(0).standard_normal(100), ScaleKernel(kernel)
    )
    assert kernel.dropped_variance > 0.5
    assert gm.fit(model).converged
    assert abs(model(torch.arange(900)).mean.detach().numpy() - y).max() < 0.15


def test_road_speeds(data_folder):
    nodes, edges = (pd.read_csv(data_folder / f"graph_pems_{name}.csv") for name in ("nodes", "edges"))
    graph = gm.Graph.from_edges(edges[["node_a", "node_b"]], weights=edges.weight)
    train, test = (nodes[nodes.split == split] for split in ("train", "test"))
    model = gm.MetricGP(train.node, train.speed_mph, ScaleKernel(gm.IntrinsicMaternKernel(graph, 1.5)))
    gm.fit(model)
    errors = model(test.node).mean.detach().numpy() - test.speed_mph
    assert np.sqrt(np.mean(errors**2)) <= 11.0


def test_the_mesh_example(tmp_path):
    printed = run_script(ROOT / "examples" / "folded_sheet.py", cwd=tmp_path)
    along, through = (float(line.split()[-1]) for line in printed.splitlines() if "RMSE" in line)
    assert 3 * along < through and (tmp_path / "folded_sheet.png").stat().st_size > 10_000


def test_every_copy_of_an_eigenvalue_is_found_on_a_lattice_in_four_dimensions():
    ring = sparse.diags_array([1.0] * 4, offsets=[-1, 1, 4, -4], shape=(5, 5))
    laplacian = sparse.csr_array(8 * sparse.eye_array(625) - reduce(sparse.kronsum, [ring] * 4))
    values, _ = lowest_eigenpairs(laplacian, 31)
    np.testing.assert_allclose(values, np.linalg.eigvalsh(laplacian.toarray())[:9], atol=1e-10)


def test_what_is_dropped_stays_in_the_variance():
    graph = gm.Graph(weights=sparse.block_diag([periodic_grid(20)[0], sparse.csr_array((70, 70))]))
    whole, truncated = (intrinsic(graph, 2, 6.0, eigenpairs=count) for count in (None, 61))
    assert 0.002 < truncated.dropped_variance < 0.05
    np.testing.assert_allclose(gram(truncated, 470).diagonal(), gram(whole, 470).diagonal(), rtol=0.01)
    x = torch.randperm(400)
    models = [gm.MetricGP(x[:300], x[:300] * 0.0, each, noise=1e-6).eval() for each in (whole, truncated)]
    exact, found = (model(x[300:]).variance for model in models)
    assert ((found > 0.9 * exact) & (found < 4 * exact)).all()
    assert models[1].sample_paths(500)(x[300:]).var(0).div(found).mean().item() == pytest.approx(1, abs=0.1)


def first_release_checkpoint(model, covariance):
    """As version 0.1 saved a model of at most 16 observations, with this covariance at them."""
    state = {key: value for key, value in model.checkpoint().items() if key not in ("samples", "checksums")}
    sizes = torch.from_numpy(abs(covariance))
    state["witness"] |= {"variance": sizes.diagonal(), "kernel": sizes.sum(1) - sizes.diagonal() * (1 - 1e-6)}
    return state


def test_a_checkpoint_from_before_the_dropped_variance_was_kept_loads_into_its_own_model_only():
    weights, x = periodic_grid(6)[0], [0, 5, 14]

    def model(nu=2, scale=1):
        graph = gm.Graph(weights=scale * weights)
        return gm.MetricGP(x, [1.0, 2.0, 0.0], intrinsic(graph, nu, 9.0, eigenpairs=9))

    values, vectors = np.linalg.eigh(np.diag(weights.sum(1)) - weights.toarray())
    covariance = vectors[:, :9] * (4 / 81 + values[:9]) ** -2 @ vectors[:, :9].T
    state = first_release_checkpoint(model(), covariance[np.ix_(x, x)] / covariance.diagonal().mean())
    model().load_checkpoint(state)
    for other, saved in ((model(nu=3), state), (model(scale=2), state), (model(), state | {"samples": {}})):
        with pytest.raises(ValueError, match="other values"):
            other.load_checkpoint(saved)


def test_a_checkpoint_from_when_unused_vertices_took_variance_keeps_its_predictions():
    (vertices, faces), x, y = globe(40), [0, 7, 20], np.array([1.0, 2.0, 0.0])
    mesh = gm.Mesh(np.vstack((np.full((9, 3), 5.0), vertices)), faces + 9)

    def model(nu=1, wrap=ScaleKernel):
        return gm.MetricGP(np.add(x, 9), y, wrap(intrinsic(mesh, nu, 2.0)), mean=0.0, noise=0.1).eval()

    stiffness, masses, *_ = gm.Mesh(vertices, faces).laplacian()
    values, vectors = linalg.eigh(stiffness.toarray(), np.diag(masses))
    shares = (1 + 2 * values) ** -2.0
    former = vectors * shares @ vectors.T * 49 * masses.mean() / (shares.sum() + 9)
    scaled = model().covar_module.outputscale.item() * former
    state = first_release_checkpoint(model(), scaled[np.ix_(x, x)])
    found = model().load_checkpoint(state)(torch.arange(9, 49))
    gains = np.linalg.solve(scaled[np.ix_(x, x)] + 0.1 * np.eye(3), scaled[x])
    np.testing.assert_allclose(found.mean.detach(), y @ gains, atol=1e-6)
    np.testing.assert_allclose(found.variance.detach(), (scaled - scaled[:, x] @ gains).diagonal(), atol=1e-6)
    with pytest.raises(ValueError, match="other values"):
        model(nu=2).load_checkpoint(state)
    bare = model(wrap=lambda kernel: kernel)
    with pytest.warns(UserWarning, match="fit the model again"):
        bare.load_checkpoint(first_release_checkpoint(bare, former[np.ix_(x, x)]))


def test_a_checkpoint_from_when_doubled_faces_counted_loads_into_its_own_model_only():
    (vertices, faces), x = globe(40), [0, 7, 20]
    faces = np.vstack((faces, faces[:9]))

    def model(nu):
        return gm.MetricGP(x, [1.0, 2.0, 0.0], intrinsic(gm.Mesh(vertices, faces), nu, 0.5))

    stiffness, masses = delaunay_laplacian(vertices, faces)
    values, vectors = linalg.eigh(stiffness.toarray(), np.diag(masses))
    shares = (8 + values) ** -2.0
    former = vectors[x] * shares @ vectors[x].T * masses.sum() / shares.sum()
    # Another order of gluing moves the values by up to this much.
    state = first_release_checkpoint(model(1), 1.006 * former)
    model(1).load_checkpoint(state)
    with pytest.raises(ValueError, match="other values"):
        model(1.5).load_checkpoint(state)


def test_a_model_that_version_0_1_fitted_up_to_the_dropped_variance_limit_stays_within_it():
    nodes = np.arange(900).reshape(30, 30)
    edges = np.vstack([np.stack((own[:-1].ravel(), own[1:].ravel()), 1) for own in (nodes, nodes.T)])
    kernel = intrinsic(gm.Graph.from_edges(edges), 1.5, 17.06610028512405, eigenpairs=100)
    assert kernel.dropped_variance.item() == pytest.approx(0.04999996, abs=1e-8)


def test_own_operator_and_own_eigenpairs():
    weights, masses = periodic_grid(5)[0], np.linspace(1, 2, 25)
    stiffness = 4.5 * np.eye(25) - weights
    values, vectors = linalg.eigh(stiffness, np.diag(masses))
    expected = (vectors * series.weight(values, 2.0, 1.5, 3)) @ vectors.T
    for space, mean in (
        (
            gm.OperatorSpace(sparse.csr_array(stiffness), sparse.diags(masses), dimension=3),
            masses / masses.sum(),
        ),
        (gm.EigenSpace(values[::-1], vectors[:, ::-1], dimension=3), np.full(25, 1 / 25)),
    ):
        found = gram(intrinsic(space, 1.5, 2.0), 25)
        np.testing.assert_allclose(found, expected / (expected.diagonal() @ mean), atol=1e-12)


def circle_modes(x):
    angles = x * torch.arange(1, 40, device=x.device)
    return torch.cat((torch.ones_like(x), 2**0.5 * angles.cos(), 2**0.5 * angles.sin()), -1)


def test_own_eigenfunctions_give_the_circle(device):
    space = gm.EigenSpace(np.r_[0:40, 1:40] ** 2, circle_modes, dimension=1)
    x = torch.linspace(0, 6, 30, dtype=torch.float64, device=device)
    kernels = [intrinsic(each, math.inf, 0.5).to(device) for each in (space, gm.Circle())]
    torch.testing.assert_close(*(kernel(x).to_dense() for kernel in kernels))
    model = gm.MetricGP(x, x.sin(), ScaleKernel(gm.IntrinsicMaternKernel(space, 2.5)), noise=1e-4)
    gm.fit(model)
    assert (model.sample_paths(3)(x + 0.1) - (x + 0.1).sin()).abs().max() < 0.1


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: gm.OperatorSpace([[1, -1], [-0.5, 1]]), "Row 0 of operator is not symmetric"),
        (lambda: gm.OperatorSpace([[1, 0], [0, -1]]), "Row 1 of operator is negative"),
        (lambda: gm.OperatorSpace(np.eye(2), [1, 0]), "Row 1 of masses is 0"),
        (lambda: gram(intrinsic(gm.OperatorSpace([[1, 2], [2, 1]]), 1, 1.0), 2), "negative eigenvalue"),
        (lambda: gm.EigenSpace([0, -1], np.eye(2)), "Row 1 of eigenvalues is -1"),
        (lambda: gm.EigenSpace([0, 1, 2], np.ones((3, 2))), "a column for each eigenvalue"),
    ],
)
def test_bad_operators(build, message):
    with pytest.raises(ValueError, match=message):
        build()
