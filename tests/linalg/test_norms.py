"""Distances between wide points, and matrices assembled from half their tiles."""

import pytest
import torch

from gpytorch_metric.compute.mirrored import mirrored_pairs
from gpytorch_metric.compute.norms import _by_coordinate, pairwise_l2

from ..devices import run_custom_backwards, strict_devices


@pytest.mark.parametrize("clusters", [2, 30, 120])
@pytest.mark.parametrize("offset", [0, 1e3])
def test_wide_points_keep_relative_accuracy(clusters, offset, device, dtype):
    centres = torch.randn(clusters, 100, dtype=torch.float64).repeat(120 // clusters, 1)
    x = (offset + centres + torch.randn_like(centres) * torch.logspace(-12, 0, 120)[:, None]).to(
        device, dtype
    )
    rows, columns = x.view(2, 1, 60, 100), torch.stack((x, x.flip(0), x))
    wanted = (rows.double().unsqueeze(-2) - columns.double().unsqueeze(-3)).norm(dim=-1)
    with strict_devices():
        found = pairwise_l2(rows, columns)
    assert found.dtype == dtype
    torch.testing.assert_close(found.double(), wanted, atol=0, rtol=2e-13 if dtype == torch.float64 else 1e-6)


@pytest.mark.parametrize("in_points", [False, True])
def test_mirrored_tiles_match_the_whole(in_points, device, monkeypatch):
    # A GPU would take these points in one tile.
    monkeypatch.setattr("gpytorch_metric.compute.mirrored.tile_entries_like", lambda points: 2**16)
    x = torch.randn(2, 250, 3, dtype=torch.float64, device=device, requires_grad=in_points)
    rates = torch.rand(3, 1, 1, 1, dtype=torch.float64, device=device, requires_grad=True)
    sources = (rates, x) if in_points else (rates,)

    def decay(distances):
        return (-rates * distances**2).exp()

    with strict_devices():
        mirrored = mirrored_pairs(pairwise_l2, x, decay, (3, 1), [rates])
        assert "MirroredBackward" in run_custom_backwards(mirrored)
    weights, results = torch.randn_like(mirrored), []
    for matrix in (mirrored, decay(pairwise_l2(x, x))):
        first = torch.autograd.grad(matrix, sources, weights, create_graph=True)
        results.append((matrix, first, torch.autograd.grad(first[0].sum(), sources)))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("width", [1, 3, 16])
def test_the_route_for_narrow_points_on_a_gpu_is_exact(width, device, dtype):
    x, y = (torch.randn(*shape, width, dtype=dtype, device=device) for shape in ((2, 1, 7), (3, 5)))
    torch.testing.assert_close(_by_coordinate(x, y), (x.unsqueeze(-2) - y.unsqueeze(-3)).norm(dim=-1))
    assert not _by_coordinate(x, x).diagonal(dim1=-2, dim2=-1).any()
