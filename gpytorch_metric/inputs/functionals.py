"""What may stand in place of points: the gradient at them, or the average over them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .checks import require_finite, require_rows
from .columns import column_names
from .containers import as_floats, as_tensor
from .pairs import flat_average

# Weights whose sum is a smaller share of their sizes than this have cancelled.
_CANCELLED = 1e-6


@dataclass(frozen=True, eq=False)
class Gradient:
    r"""The function's gradient at some points, as an observation or a query of an exact model.

    Its values ``(n, D)`` are tangent vectors in the points' own coordinates, whose length is the steepest
    slope per unit of distance. Forces are minus the gradient of an energy.

    The covariances are derivatives of the kernel (section 9.4 of `Rasmussen and Williams (2006)
    <https://gaussianprocess.org/gpml/>`__), so that must be smooth:

    .. math:: \operatorname{cov}(\nabla f(x), f(y)) = \nabla_x k(x, y), \qquad
        \operatorname{cov}(\nabla f(x), \nabla f(y)) = \nabla_x \nabla_y^\top k(x, y).

    >>> torus = gm.Torus(2)
    >>> x = torus.random(20)
    >>> model = gm.MetricGP(x, x.sin().sum(-1), gm.ChordalKernel(torus, gm.Matern(2.5)), noise=1e-4)
    >>> model = model.observe(gm.Gradient(x), x.cos())
    >>> model(gm.Gradient(torus.random(5))).mean.shape
    torch.Size([5, 2])

    :param x: Points ``(..., n, D)``, in any container that the model takes.
    :raises ValueError: When a model takes it, for a vector that is not tangent, or a kernel that is too
        rough.
    """

    x: Any


@dataclass(frozen=True, eq=False)
class Average:
    r"""The weighted mean :math:`\sum_i w_i f(x_i) / \sum_i w_i`, as one observation or one query.

    It is a linear functional of the GP, so it is jointly Gaussian with the values: see section 9.8 of
    `Rasmussen and Williams (2006) <https://gaussianprocess.org/gpml/>`__.

    >>> sphere = gm.Sphere(2)
    >>> x, pixel = sphere.random(30).split([20, 10])
    >>> model = gm.MetricGP(x, x[:, 2], gm.ChordalKernel(sphere, gm.Matern(1.5)), noise=0.01)
    >>> model = model.observe(gm.Average(pixel), 0.2)
    >>> model(gm.Average(sphere.random(500))).mean.shape  # the mean over the sphere
    torch.Size([1])

    :param x: The points ``(m, D)`` of one average, or ``(..., k, m, D)`` for ``k`` of them. A grid, as
        from ``from_latlon``, is one set of points; its weights then end in the grid's shape.
    :param weights: ``(m,)`` or ``(..., k, m)``, in any units; equal by default. A point of weight zero is
        left out, so that averages may differ in size.
    :raises ValueError: If there is not one finite weight for each point, or they sum to zero.
    """

    x: Any
    weights: Any = None

    def __post_init__(self) -> None:
        x, weights = flat_average(self.x, self.weights)
        shape = tuple(x.shape if column_names(x) else as_tensor(x, "x").shape)
        rows = shape[:-1] or shape or (1,)
        if not rows[-1]:
            raise ValueError("An Average needs at least one point, but x has none.")
        object.__setattr__(self, "x", x)
        object.__setattr__(self, "weights", None if weights is None else _checked(weights, rows))

    def read(self, read_points: Callable[[Any], Tensor]) -> tuple[Tensor, Tensor]:
        """The points ``(..., k, m, D)``, and weights ``(..., k, m)`` in float64 that sum to one.

        :param read_points: Turns ``x`` into a model's checked points.
        :meta private:
        """
        points = read_points(self.x)
        weights = points.new_ones(points.shape[-2]) if self.weights is None else self.weights
        weights = torch.atleast_2d(_checked(weights, points.shape[:-1]).to(points.device, torch.float64))
        shape = torch.broadcast_shapes(points.shape[:-1], weights.shape)
        return points.expand(*shape, -1), (weights / weights.sum(-1, keepdim=True)).expand(shape)


def _checked(given: Any, rows: tuple[int, ...]) -> Tensor:
    weights = torch.atleast_1d(as_floats(given, "weights"))
    sizes = zip(weights.shape[-2::-1], rows[-2::-1], strict=False)
    if weights.shape[-1] != rows[-1] or any(1 not in pair and pair[0] != pair[1] for pair in sizes):
        raise ValueError(
            f"The weights have shape {tuple(weights.shape)}, but the points of the average have shape "
            f"{tuple(rows)} without their coordinates. Give one weight for each point: shape ({rows[-1]},), "
            "or a row of that length for each average."
        )
    require_finite(weights, "weights")
    require_rows(
        weights.sum(-1).abs() > _CANCELLED * weights.abs().sum(-1),
        "weights",
        lambda _: "sums to zero, so there is no weighted mean. Give some point a positive weight.",
    )
    return weights
