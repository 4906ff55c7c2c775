"""The prior of the radius, as a table of ``RecursiveGP``'s features over the body's directions.

A step then costs the same for every kernel, symmetry and template, and needs no derivative of them.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from gpytorch.kernels import Kernel, ScaleKernel
from numpy.typing import ArrayLike
from torch import Tensor

from ...inference.binding import bound_at, is_pointwise
from ...inputs import as_floats, require_finite, require_rows
from ...inputs.columns import at_columns
from ...kernels import ChordalKernel, InvariantKernel
from ...profiles import Matern
from ...solvers.basis import WhitenedBasis
from ...spaces import Circle, Sphere
from .geometry import BodyAxes

#: A radius, or a function from unit vectors ``(n, dim)`` to radii ``(n,)``.
Template = float | Callable[[Tensor], Tensor]
SYMMETRIES = {None: (), "mirror": ("mirror",), "point": ("point",), "both": ("mirror", "point")}


def default_kernel(dim: int, deviation: float) -> Kernel:
    """Rough enough for corners, with a standard deviation of ``deviation`` times the object's size."""
    base = ChordalKernel(Circle() if dim == 2 else Sphere(2), Matern(1.5)).double()
    base.lengthscale = 0.7 if dim == 2 else 0.5
    kernel = ScaleKernel(base).double()
    kernel.outputscale = kernel.raw_outputscale.new_tensor(deviation**2)
    return kernel


def circle_period(kernel: Kernel, dim: int) -> float | None:
    """The period if the kernel takes angles, and ``None`` if it takes unit vectors."""
    if not isinstance(kernel, Kernel) or kernel.batch_shape or not is_pointwise(kernel):
        raise TypeError(f"A tracker takes one pointwise GPyTorch kernel without batches, not {kernel!r}.")
    periods = set()
    for part in kernel.modules():
        if (space := getattr(part, "space", None)) is not None:
            space = getattr(space, "manifold", space)
            if not (isinstance(space, Circle) and dim == 2) and getattr(space, "width", dim) != dim:
                wanted = "Circle() or Sphere(1)" if dim == 2 else "Sphere(2)"
                raise ValueError(f"The kernel is on {space!r}. In {dim}-D it must be on {wanted}.")
            periods.add(space.period if isinstance(space, Circle) else None)
    if len(periods) > 1:
        raise ValueError("The kernel's parts take different kinds of points. Build them on one space.")
    return periods.pop() if periods else None


def _image(symmetry: str, period: float | None, x: Tensor) -> Tensor:
    if symmetry == "point":
        return -x if period is None else x + period / 2
    return torch.cat((x[..., :1], -x[..., 1:2], x[..., 2:]), -1) if period is None else -x


def _actions(symmetry: str | None, period: float | None) -> list[Callable[[Tensor], Tensor]]:
    """Every symmetry but the identity."""
    actions: list[Callable[[Tensor], Tensor]] = [
        partial(_image, name, period) for name in SYMMETRIES[symmetry]
    ]
    if len(actions) == 2:
        actions.append(lambda x: _image("mirror", period, _image("point", period, x)))
    return actions


def _as_points(directions: Tensor, period: float | None) -> Tensor:
    if period is None:
        return directions
    return torch.atan2(directions[:, 1:], directions[:, :1]) * (period / (2 * math.pi))


def kernel_values(axes: BodyAxes, kernel: Kernel, like: Tensor) -> Tensor:
    """The covariance in a few directions, which tells kernels apart."""
    return kernel(_as_points(axes.spread(16, like), circle_period(kernel, axes.dim))).to_dense()


def shape_table(
    axes: BodyAxes,
    kernel: Kernel,
    symmetry: str | None,
    basis: int,
    template: Tensor,
    projection: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Columns of features, then the template and the variance that the features miss; and the projection."""
    period = circle_period(kernel, axes.dim)

    if symmetry is not None:
        kernel = InvariantKernel(kernel, _actions(symmetry, period))
    covariance, points, columns = bound_at(
        kernel, _as_points(axes.spread(basis, template), period), torch.float64
    )
    whitened = WhitenedBasis(covariance, covariance.prepare(points), projection)
    grid = _as_points(axes.grid(template), period)
    grid = covariance.prepare(at_columns(grid, columns))
    features = whitened.features(grid)
    table = torch.cat((features, template[:, None], whitened.rest(grid, features)[:, None]), -1)
    return table, whitened.projection


def template_radii(axes: BodyAxes, template: Template, symmetry: str | None, like: Tensor) -> Tensor:
    """A template's radii on the grid."""
    grid = axes.grid(like)

    def radii_at(directions: Tensor) -> Tensor:
        radii = as_floats(template(directions) if callable(template) else template, "template").to(like)
        if radii.dim() and not (callable(template) and radii.shape == grid.shape[:1]):
            raise ValueError(
                "A template is a radius, box(...), polygon(...) or a function from unit vectors "
                f"(n, {axes.dim}) to radii (n,). This one gives shape {tuple(radii.shape)}."
            )
        return radii.detach().expand(len(grid))

    radii = radii_at(grid)
    require_rows(
        (radii > 0) & radii.isfinite(),
        "the template's radii",
        lambda i: f"is {radii[i]:g}, towards {grid[i].tolist()}. Give a shape that surrounds the origin.",
    )
    if any(
        not torch.allclose(radii_at(action(grid)), radii, rtol=1e-3, atol=0)
        for action in _actions(symmetry, None)
    ):
        raise ValueError(f"The template lacks the symmetry {symmetry!r}. Centre it, with its nose along x.")
    return radii.clone()


def _box_radii(sides: Tensor, directions: Tensor) -> Tensor:
    if len(sides) != directions.shape[-1]:
        raise ValueError(
            f"The box has {len(sides)} sides, but the tracker has {directions.shape[-1]} dimensions."
        )
    return (sides.to(directions) / 2 / directions.abs()).amin(-1)


def box(*sides: float) -> Callable[[Tensor], Tensor]:
    """A template: the centred box with this length (along x), width and, in 3-D, height.

    :param sides: The lengths of the sides.
    :return: A function from unit vectors ``(n, dim)`` to radii ``(n,)``.
    :raises ValueError: If there are not two or three sides, or one is not above zero.
    """
    lengths = as_floats(sides, "the sides")
    if lengths.shape not in ((2,), (3,)) or not (lengths.isfinite() & (lengths > 0)).all():
        raise ValueError(f"A box takes two or three sides above zero, as in box(4.2, 1.8), not {sides}.")
    return partial(_box_radii, lengths)


def _polygon_radii(vertices: Tensor, directions: Tensor) -> Tensor:
    if directions.shape[-1] != 2:
        raise ValueError("A polygon is a template in 2-D only. Use box, or a function of unit vectors.")
    (x, y), (u, v) = vertices.to(directions).T, directions[:, None].unbind(-1)
    dx, dy = x.roll(-1) - x, y.roll(-1) - y
    along_ray, along_edge = (x * dy - y * dx) / (u * dy - v * dx), (x * v - y * u) / (u * dy - v * dx)
    return torch.where((along_edge - 0.5).abs() <= 0.5 + 1e-9, along_ray, 0).amax(-1)


def polygon(vertices: ArrayLike) -> Callable[[Tensor], Tensor]:
    """A template: a polygon.

    :param vertices: The corners ``(K, 2)``, in order round the body's origin.
    :return: A function from unit vectors ``(n, 2)`` to radii ``(n,)``.
    :raises ValueError: If there are fewer than three corners, or one is not finite.
    """
    corners = as_floats(vertices, "vertices")
    if corners.dim() != 2 or corners.shape[1] != 2 or len(corners) < 3:
        raise ValueError(f"A polygon has shape (K, 2) with K of at least 3, not {tuple(corners.shape)}.")
    require_finite(corners, "vertices", row_dims=1)
    return partial(_polygon_radii, corners.clone())
