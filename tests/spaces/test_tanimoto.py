"""Jaccard's distance by each of its routes, and the theorems behind its kernels."""

import pytest
import torch
from gpytorch.kernels import ScaleKernel
from scipy.spatial.distance import cdist

import gpytorch_metric as gm


def fingerprints(count, largest):
    x = torch.randint(1, largest + 1, (count, 40)) * (torch.rand(count, 40) < 0.3)
    x[:2] = 0
    return x


def by_definition(x, y):
    shared, either = (pick(x[:, None], y).sum(-1).double() for pick in (torch.minimum, torch.maximum))
    return torch.where(either > 0, 1 - shared / either, 0)


def test_bits_against_scipy():
    x = fingerprints(30, 1).bool().numpy()
    torch.testing.assert_close(gm.Tanimoto(40).pairwise(x, x), torch.tensor(cdist(x, x, "jaccard")))


@pytest.mark.parametrize("largest", [1, 2, 5, 1000])
def test_counts_against_the_definition(largest, dtype, device):
    x, y, space = fingerprints(30, largest), fingerprints(20, largest), gm.Tanimoto(40)
    expected = by_definition(x, y).to(device, dtype)
    x, y = x.to(device, dtype), y.to(device, dtype)
    torch.testing.assert_close(space.pairwise(x, y), expected)
    torch.testing.assert_close(space.chordal.distance(x[:, None], y), expected.sqrt())
    with torch.autocast(device.type, torch.bfloat16):
        torch.testing.assert_close(space.pairwise(x, y), expected)


@pytest.mark.parametrize("largest", [1, 5, 1000])
def test_is_a_metric_of_negative_type_with_a_hilbertian_root(largest):
    x, space = fingerprints(60, largest), gm.Tanimoto(40)
    assert torch.linalg.eigvalsh(1 - space.pairwise(x, x))[0] > -1e-12
    gm.testing.check_space(space, x)
    gm.testing.check_space(space.chordal, x)


def test_a_gaussian_of_the_distance_is_indefinite_and_refused():
    space, x = gm.Tanimoto(3), torch.cartesian_prod(*[torch.arange(2.0)] * 3)
    assert torch.linalg.eigvalsh(torch.exp(-space.pairwise(x, x).square() / 10))[0] < -1e-4
    with pytest.raises(gm.InvalidKernelError):
        gm.MetricKernel(space, gm.Gaussian())


def test_frozen_model_is_right_at_other_counts():
    x, others = fingerprints(30, 1).double(), fingerprints(10, 4).double()
    model = gm.MetricGP(x, x[:, :5].sum(-1), ScaleKernel(gm.ChordalKernel(gm.Tanimoto(40), gm.Matern(2.5))))
    frozen = model.eval().freeze()
    torch.testing.assert_close(torch.export.export(frozen, (x[:10],)).module()(others)[0], model(others).mean)


@pytest.mark.parametrize(("value", "message"), [(-1, "out of range"), (0.5, "whole"), (torch.nan, "NaN|nan")])
def test_bad_counts(value, message):
    with pytest.raises(ValueError, match=f"Row 1 .*({message})"):
        gm.Tanimoto(2).check_points([[1.0, 0.0], [1.0, value]])
