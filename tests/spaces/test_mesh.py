import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import ScaleKernel
from scipy.spatial import Delaunay, distance_matrix

import gpytorch_metric as gm

from .metric_catalogue import globe


@pytest.fixture(params=[False, True], ids=["default", "exact"])
def exact(request):
    if request.param:
        pytest.importorskip("igl")
    return request.param


def folded_sheet():
    """A square folded along its middle, with faces in any orientation, and its flat coordinates."""
    rng = np.random.default_rng(0)
    flat = np.mgrid[-6:7, -6:7].reshape(2, -1).T.astype(float)
    flat += rng.uniform(-0.2, 0.2, flat.shape) * ((abs(flat) < 6) & (flat != 0))
    folded = np.stack((flat[:, 0].clip(None, 0), flat[:, 1], flat[:, 0].clip(0)), 1)
    return folded, rng.permuted(Delaunay(flat).simplices, axis=1), flat


@pytest.mark.parametrize("unit", [1e-7, 1, 1e7])
def test_a_folded_sheet_has_the_distances_of_the_plane(exact, unit):
    vertices, faces, flat = folded_sheet()
    mesh, nodes = gm.Mesh(vertices * unit, faces, exact=exact), np.arange(len(flat))
    excess = mesh.pairwise(nodes, nodes).numpy() / unit - distance_matrix(flat, flat)
    assert (excess > -1e-9).all()
    assert (excess <= (1e-9 if exact else 0.01) * distance_matrix(flat, flat)).all()
    np.testing.assert_allclose(
        mesh.chordal.pairwise(nodes, nodes) / unit, distance_matrix(vertices, vertices)
    )


def test_paths_go_round_a_corner(exact):
    corners = [(0, 0), (2, 0), (2, 1), (1, 1), (1, 2), (0, 2)]
    mesh = gm.Mesh(corners, [(0, 1, 3), (1, 2, 3), (0, 3, 5), (3, 4, 5)], exact=exact)
    np.testing.assert_allclose(mesh.pairwise([2], [4, 0, 5])[0], [2, 5**0.5, 1 + 2**0.5])


def test_a_globe_has_nearly_great_circles(exact):
    vertices, faces = globe(2600)
    found = gm.Mesh(vertices, faces, exact=exact).pairwise([0, 1000], range(2600))
    torch.testing.assert_close(found, gm.Sphere().pairwise(vertices[[0, 1000]], vertices), rtol=0.01, atol=0)


def test_separate_pieces_and_unused_vertices(exact):
    vertices = [(0, 0), (3, 0), (0, 4), (9, 9), (5, 5), (6, 5), (5, 6)]
    mesh = gm.Mesh(vertices, [(0, 1, 2), (4, 5, 6)], exact=exact)
    np.testing.assert_allclose(mesh.pairwise([1, 3], [2, 3, 4]), [[5, np.inf, np.inf], [np.inf, 0, np.inf]])


def test_a_pinch_is_crossed_by_default_and_refused_for_exact_paths():
    bow_tie = [(0, 0), (3, 4), (3, -4), (-3, 4), (-3, -4)], [(0, 1, 2), (0, 3, 4)]
    assert gm.Mesh(*bow_tie).distance(1, 3) == 10
    with pytest.raises(ValueError, match="Row 0 of vertices is a pinch"):
        gm.Mesh(*bow_tie, exact=True)


def test_flat_triangles_and_shared_edges_work_by_default():
    vertices = [(0, 0, 0), (2, 0, 0), (1, 1, 0), (1, -1, 0), (1, 0, 1), (2, 0, 0), (3, 0, 0)]
    book, slivers = [(0, 1, 2), (0, 1, 3), (0, 1, 4)], [(1, 5, 2), (1, 5, 6)]
    mesh = gm.Mesh(vertices, book + slivers)
    np.testing.assert_allclose(mesh.pairwise([2, 3], [4])[:, 0], [2, 2])
    np.testing.assert_allclose(mesh.pairwise([0], [5, 6])[0], [2, 3])
    with pytest.raises(ValueError, match="Row 3 of faces has next to no area"):
        gm.Mesh(vertices, book + slivers, exact=True)
    with pytest.raises(ValueError, match="more than two faces"):
        gm.Mesh(vertices, book, exact=True)


@pytest.mark.parametrize(
    ("faces", "message"),
    [
        ([(0, 1, 2), (1, 2, 3)], "Row 1 of faces holds 3, out of range"),
        ([(0, 1, 1.5)], "Row 0 .* whole number"),
        ([(0, 1, 0)], "Row 0 of faces names a vertex twice"),
        ([(0, 1, 2, 0)], "triangles"),
    ],
)
def test_bad_faces(faces, message):
    with pytest.raises(ValueError, match=message):
        gm.Mesh(np.eye(3), faces)


def test_cortex(data_folder):
    table, faces = (
        pd.read_csv(data_folder / f"mesh_fsaverage5_{name}.csv") for name in ("vertices", "faces")
    )
    cortex, thickness = gm.Mesh(table.iloc[:, :3], faces), torch.tensor(table.thickness_mm.to_numpy())
    assert cortex.validity == gm.Validity.NEITHER
    train, errors = torch.arange(0, 10_242, 30), []
    for kernel in (
        gm.GeodesicKernel(cortex, gm.Exponential(), allow_indefinite=True),
        gm.ChordalKernel(cortex, gm.Exponential()),
    ):
        model = gm.MetricGP(train, thickness[train], ScaleKernel(kernel))
        gm.fit(model)
        errors.append((model(torch.arange(10_242)).mean - thickness).square().mean().sqrt())
    assert max(errors) < 0.6 * thickness.std()
