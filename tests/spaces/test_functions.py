import math

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import ScaleKernel

import gpytorch_metric as gm


@pytest.mark.parametrize(
    ("derivative", "square"), [(0, 1), (1, 4), (2, 16), ({0: 3, 2: 0.5}, 11)], ids=["L2", "1", "2", "Sobolev"]
)
def test_norms_of_an_exponential_on_an_uneven_grid(derivative, square, device):
    grid = torch.linspace(0, 1, 4000, dtype=torch.float64, device=device) ** 1.5
    distance = gm.Functions(grid, derivative).distance((2 * grid).exp() + grid, grid)
    assert distance.item() ** 2 == pytest.approx(square * (math.e**4 - 1) / 4, rel=1e-3)


def test_curves_with_their_own_times(dtype):
    space = gm.Functions(np.linspace(0, 4, 9))
    times, values = [[0, 1, 4], [1, 1.2, 2, 3]], [torch.randn(n, dtype=dtype) for n in (3, 4)]
    found = space.from_samples(times=times, values=values)
    assert found.dtype == dtype
    expected = [np.interp(space.grid, *curve) for curve in zip(times, values, strict=True)]
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: gm.Functions([0, 2, 2]), "Row 2 of grid is 2, not above"),
        (lambda: gm.Functions([0, 1], derivative=2), "orders from 0 to 1"),
        (lambda: gm.Functions([0, 1], derivative={1: -1}), "positive"),
        (lambda: gm.Functions([0, 1]).check_points([[1, 2, 3]]), "from_samples"),
        (lambda: gm.Functions([0, 1]).from_samples(times=[[1, 0]], values=[[1, 2]]), r"Row 1 of times\[0\]"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize(("derivative", "reference"), [(0, 1.75), (1, 0.72)])
def test_tecator(data_folder, derivative, reference):
    table = pd.read_csv(data_folder / "function_tecator.csv")
    spectra, fat = table.filter(like="absorbance"), table.fat_pct
    space = gm.Functions(np.linspace(850, 1050, 100), derivative)
    model = gm.MetricGP(spectra[:129], fat[:129], ScaleKernel(gm.MetricKernel(space, gm.Matern(2.5))))
    gm.fit(model)
    error = np.sqrt(np.mean((model(spectra[129:]).mean.detach().numpy() - fat[129:]) ** 2))
    assert error <= reference
