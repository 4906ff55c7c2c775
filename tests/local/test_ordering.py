import gpytorch
import pytest
import torch

import gpytorch_metric as gm
from gpytorch_metric.solvers.neighbours.ordering import max_min_order
from gpytorch_metric.solvers.neighbours.predecessors import predecessors

from ..devices import strict_devices


def even(count, width=2):
    return torch.rand(count, width, dtype=torch.float64)


DESIGNS = {
    "even": lambda: even(1500),
    "grid": lambda: torch.cartesian_prod(*[torch.arange(30.0, dtype=torch.float64)] * 2),
    "clusters": lambda: even(6).repeat(150, 1) + 1e-5 * even(900),
    "stations": lambda: even(40).repeat(60, 1),
    "wide": lambda: even(300, 30),
    "one site": lambda: even(1).repeat(1100, 1),
    "one point": lambda: even(1),
}


def pool_of(x, kernel=None):
    kernel = kernel or gm.ChordalKernel(gm.Euclidean(x.shape[-1]), gm.Matern(0.5))
    return gm.LocalGP(x, x[:, 0], kernel).pool()


@pytest.mark.parametrize("design", DESIGNS)
def test_each_point_is_about_the_farthest_from_those_before_it(design, device):
    x = DESIGNS[design]().to(device)
    order, spacings = max_min_order(pool_of(x))
    assert order.sort().values.tolist() == list(range(len(x)))
    assert (spacings[1:] <= spacings[:-1]).all()
    distances = torch.cdist(x[order], x[order], compute_mode="donot_use_mm_for_euclid_dist")
    to_earlier = distances.cummin(-1).values[:, :-1]
    assert (to_earlier.diagonal(-1) >= 0.3 * to_earlier.amax(0)).all()


@pytest.mark.parametrize(
    "kernel",
    [
        None,
        gpytorch.kernels.RBFKernel() * gpytorch.kernels.RQKernel()
        + gpytorch.kernels.PiecewisePolynomialKernel(),
    ],
)
def test_predecessors_are_the_closest_earlier_points(kernel):
    x = even(400) / 2
    pool = pool_of(x, kernel)
    with strict_devices(), torch.no_grad():
        order = max_min_order(pool)[0]
        found = predecessors(pool, order, 7)
    distances = torch.cdist(x[order], x[order])
    for place, row in enumerate(found.tolist()):
        expected = distances[place, :place].argsort()[:7].tolist()
        assert row == expected + [-1] * (7 - len(expected))
