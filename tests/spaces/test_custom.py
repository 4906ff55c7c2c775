import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import ScaleKernel
from scipy.spatial import distance_matrix

import gpytorch_metric as gm
from gpytorch_metric import Validity

from ..processes import ROOT, run_script
from .metric_catalogue import differing_letters, manhattan

TRIANGLE = np.array([[0, 1, 2], [1, 0, 2], [2, 2, 0.0]])


@pytest.mark.parametrize("unit", [1e-12, 1, 1e12])
@pytest.mark.parametrize(
    ("p", "validity"), [(2, Validity.HILBERTIAN), (1.5, Validity.NEGATIVE_TYPE), (np.inf, Validity.NEITHER)]
)
def test_matrices_are_classified_in_any_units(p, validity, unit, dtype):
    points = np.random.default_rng(0).normal(size=(300, 4))[np.r_[:300, :5]]
    matrix = torch.tensor(distance_matrix(points, points, p) * unit, dtype=dtype)
    assert gm.MetricSpace.from_matrix(matrix).validity == validity


def test_a_faint_fault_is_found():
    bent = np.array([[0, 1, 2 + 1e-10], [1, 0, 1], [2 + 1e-10, 1, 0]])
    assert gm.MetricSpace.from_matrix(bent).validity == Validity.NEGATIVE_TYPE


@pytest.mark.parametrize("far", [1e12, np.inf])
def test_a_far_point_hides_no_fault(far):
    sides = np.array([0, 0, 0, 1, 1])
    bipartite = np.where(sides[:, None] == sides, 2.0, 1.0) * (1 - np.eye(5))
    matrix = np.pad(bipartite, (1, 0), constant_values=far)
    matrix[0, 0] = 0
    assert gm.MetricSpace.from_matrix(matrix).validity == Validity.NEITHER


def test_a_matrix_is_copied():
    matrix = torch.tensor(TRIANGLE)
    space = gm.MetricSpace.from_matrix(matrix)
    matrix.zero_()
    np.testing.assert_array_equal(space.pairwise(pd.Series(range(3)), range(3)), TRIANGLE)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({(1, 2): 3}, r"Row 1 .* not symmetric: entry \(1, 2\) is 3"),
        ({(2, 0): -1}, "Row 2 .* negative"),
        ({(1, 0): np.nan}, "Row 1 .* NaN"),
        ({(2, 2): 1}, "Row 2 .* diagonal"),
        ({(1, 2): np.inf, (2, 1): np.inf}, "Row 1 .* infinite in column 2"),
    ],
)
def test_bad_matrices(entries, message):
    matrix = TRIANGLE.copy()
    for place, value in entries.items():
        matrix[place] = value
    with pytest.raises(ValueError, match=message):
        gm.MetricSpace.from_matrix(matrix)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, y: (x - y).abs().sum(), "Reduce only the last dimension"),
        (lambda x, y: (x - y).sum(-1), "never negative"),
        (lambda x, y: manhattan(x, y) / manhattan(x, y), "Row 0 .* nan"),
    ],
)
def test_bad_functions(function, message):
    kernel = gm.MetricKernel(gm.MetricSpace(function, Validity.NEGATIVE_TYPE), gm.Exponential())
    with pytest.raises(ValueError, match=message):
        kernel(torch.randn(4, 2)).to_dense()


class Stretched(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.logarithms = torch.nn.Parameter(torch.zeros(2))

    def forward(self, x, y):
        return (x - y).abs() @ self.logarithms.exp()


@pytest.mark.parametrize("build", [gm.MetricKernel, gm.ChordalKernel])
def test_a_module_is_trained_with_the_kernel(build, dtype, device):
    metric, x = Stretched(), torch.rand(40, 2, dtype=dtype, device=device)
    kernel = build(gm.MetricSpace(metric, Validity.NEGATIVE_TYPE), gm.Exponential())
    gm.fit(gm.MetricGP(x, (6 * x[:, 0]).sin(), ScaleKernel(kernel), noise=1e-3))
    assert metric.logarithms[0] > metric.logarithms[1] + 2


def test_objects_join_later_and_a_fit_measures_each_pair_once():
    calls, rng = [], np.random.default_rng(0)
    words = sorted({"".join(rng.choice(list("abcdef"), 5)) for _ in range(40)})
    space = gm.MetricSpace.from_objects(
        words, lambda a, b: calls.append(1) or differing_letters(a, b), Validity.NEGATIVE_TYPE
    )
    kernel = ScaleKernel(gm.MetricKernel(space, gm.Exponential()))
    model = gm.MetricGP(space.indices(words), [float("a" in word) for word in words], kernel)
    gm.fit(model)
    assert len(calls) == len(words) * (len(words) - 1) / 2
    np.testing.assert_allclose(model(space.indices(["fade", "feed"])).mean.detach(), [1, 0], atol=0.05)


def test_bad_objects():
    with pytest.raises(ValueError, match=r"Row 1 of the objects, 'c', is not among"):
        gm.MetricSpace.from_objects("ab", differing_letters).indices(["a", "c"])
    with pytest.raises(ValueError, match="rows 0 and 1 of the objects is -1"):
        gm.MetricSpace.from_objects("ab", lambda a, b: -1)
    with pytest.raises(ValueError, match="Declare validity="):
        gm.MetricSpace.from_objects(range(10_000), max)


def test_the_gaussian_of_the_root_is_the_exponential(dtype):
    x = gm.Sphere().random(20, dtype=dtype)
    root = gm.MetricKernel(gm.SquareRoot(gm.Sphere()), gm.Gaussian()).to(dtype)
    root.lengthscale = 0.5
    torch.testing.assert_close(root(x).to_dense(), (-2 * gm.Sphere().pairwise(x, x)).exp())
    with pytest.raises(gm.InvalidKernelError, match="negative type"):
        gm.SquareRoot(gm.MetricSpace(manhattan))


@pytest.mark.parametrize(
    ("name", "printed"), [("distributions.py", "CramerVonMises"), ("custom_metric.py", "Refuted")]
)
def test_examples(name, printed, tmp_path):
    assert printed in run_script(ROOT / "examples" / name, cwd=tmp_path)


def gap_of_sums(a, b):
    return abs(float(sum(a) - sum(b)))


@pytest.mark.parametrize("make", [list, set, dict.fromkeys, np.array, torch.tensor])
def test_arrays_and_containers_are_found_by_value(make):
    space = gm.MetricSpace.from_objects([make([1, 2]), make([1, 5]), make([4, 5])], gap_of_sums)
    for twin in (space, pickle.loads(pickle.dumps(space))):
        assert twin.indices([make([4, 5]), make([1, 2])]).tolist() == [[2], [0]]
