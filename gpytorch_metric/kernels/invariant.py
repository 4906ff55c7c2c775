"""Kernels whose functions have a mirror, rotation or other finite symmetry."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from gpytorch import kernels
from torch import Tensor

from ..compute.host import float64_device
from ..compute.transforms import is_readable
from ..inference.binding import active_columns, bind
from ..inference.covariances import Covariance, Factors, Features, ForeignCovariance, picked
from ..inputs import as_floats
from ..special.jets import Jet, Tangents
from .base import CovarianceKernel

Action = Callable[[Tensor], Tensor]

_LARGEST_GROUP = 120
# Far above the rounding of a matrix that was written in float32, and far below any real difference.
_SAME_MATRIX = 1e-3
_CHECKED_POINTS = 4


def _generated_group(generators: Tensor) -> Tensor:
    """Every product of the matrices, with the identity first."""
    elements = [torch.eye(generators.shape[-1], dtype=generators.dtype, device=generators.device)]
    if not (torch.linalg.det(generators).abs() - 1).abs().max() < _SAME_MATRIX:
        raise ValueError("A matrix of a finite group has determinant 1 or -1. Pass reflections or rotations.")
    for element in elements:
        for product in generators @ element:
            if (torch.stack(elements) - product).abs().amax((1, 2)).min() > _SAME_MATRIX:
                elements.append(product)
        if len(elements) > _LARGEST_GROUP:
            raise ValueError(
                f"The matrices generate more than {_LARGEST_GROUP} symmetries. Rotate by an exact fraction "
                "of a turn; for a continuous symmetry, give ExtrinsicKernel an embedding that has it."
            )
    return torch.stack(elements)


def _multiply(matrix: Tensor, x: Tensor) -> Tensor:
    if x.shape[-1] != len(matrix):
        raise ValueError(
            f"The symmetries are {len(matrix)} x {len(matrix)} matrices, but a point has {x.shape[-1]} "
            "coordinates. Pass matrices of that size, or pick columns with active_dims."
        )
    return x @ matrix.to(x).mT


class InvariantCovariance(Covariance):
    """The mean of another covariance over the images of both points. A prepared point holds them all."""

    def __init__(self, base: Covariance, columns: list[int] | None, kernel: "InvariantKernel") -> None:
        self.base, self.columns = base, columns
        self.actions, self.isometric = kernel.actions, kernel.isometric
        self.needs_check = kernel.isometric or kernel.matrices is None
        self.order = len(self.actions) + 1
        self.parameters, self.batch_shape = base.parameters, base.batch_shape
        self.definition = ("invariant", self.actions, self.isometric, columns, base.definition)
        self.opaque = base.opaque

    def _orbit(self, points: Tensor) -> Tensor:
        images = [points, *(action(points) for action in self.actions)]
        return torch.cat(
            [self.base.prepare(x if self.columns is None else x[..., self.columns]) for x in images], -1
        )

    def prepare(self, points: Tensor) -> Tensor:
        orbit = self._orbit(points)
        if self.needs_check and is_readable(points) and points.shape[-2] > 1:
            self._require_invariance(points[..., :_CHECKED_POINTS, :], orbit[..., :_CHECKED_POINTS, :])
        return orbit

    @torch.no_grad()
    def _require_invariance(self, points: Tensor, orbit: Tensor) -> None:
        moved = torch.cat([orbit, *(self._orbit(action(points)) for action in self.actions)], -2)
        values = self.between(moved, orbit).unflatten(-2, (self.order, -1))
        if (values - values[..., :1, :, :]).abs().max() > _SAME_MATRIX * values.abs().max():
            raise ValueError(
                "The averaged kernel is not invariant. Functions must list every element of the group but "
                "the identity, once"
                + (
                    ", and isometric=True needs symmetries that keep the kernel's values." * self.isometric
                    or "."
                )
            )

    def between(self, x: Tensor, y: Tensor) -> Tensor:
        xs, ys = x.chunk(self.order, -1)[: 1 if self.isometric else None], y.chunk(self.order, -1)
        values = (self.base.between(left, right) for left in xs for right in ys)
        return sum(values, next(values)) / (len(xs) * len(ys))

    def jet(self, x: Tangents, y: Tangents) -> Jet:
        widths = [x.points.shape[-1] // self.order] * self.order
        xs, ys = x.split(widths)[: 1 if self.isometric else None], y.split(widths)
        jets = (self.base.jet(left, right) for left in xs for right in ys)
        return sum(jets, next(jets)) * (1 / (len(xs) * len(ys)))

    def factors(self, columns: list[int]) -> Factors:
        return self.base.factors(picked(columns, self.columns))

    def variance(self, x: Tensor) -> Tensor:
        return self.along(x, x)

    def random_features(
        self, count: int, generator: torch.Generator | None, prepared_like: Tensor
    ) -> Features:
        """The mean of the base's features over a point's images."""
        base = self.base.random_features(count, generator, prepared_like.chunk(self.order, -1)[0])
        return lambda x: torch.stack([base(image) for image in x.chunk(self.order, -1)]).mean(0)


class InvariantKernel(CovarianceKernel):
    r"""The mean of a kernel over a finite group :math:`G`, so that functions have :math:`f(g x) = f(x)`.

    .. math:: k(x, y) = \frac{1}{|G|^2} \sum_{g, h \in G} k_\text{base}(g x, h y)

    It is a sum of warped kernels (section 4.2 of `Rasmussen and Williams (2006)
    <https://gaussianprocess.org/gpml/>`__), and valid wherever ``base_kernel`` is. Its variance is the base's
    at points that the group fixes, and lower elsewhere.

    >>> mirror = torch.diag(torch.tensor([1.0, 1.0, -1.0]))
    >>> kernel = gm.InvariantKernel(gm.ChordalKernel(gm.Sphere(2), gm.Matern(1.5)), mirror)
    >>> x = gm.Sphere(2).random(5)
    >>> torch.allclose(kernel(x, x @ mirror).to_dense(), kernel(x).to_dense())
    True

    :param base_kernel: Any pointwise kernel.
    :param symmetries: Matrices ``(D, D)`` or ``(G, D, D)`` that generate the group; or functions of
        points ``(..., D)``, one for each element but the identity.
    :param isometric: Whether ``base_kernel(g x, g y) == base_kernel(x, y)`` at all hyperparameters, so that
        the mean over ``h`` is enough.
    :param active_dims: The columns that make a point, by number or by name.
    :raises TypeError: If ``base_kernel`` is not a kernel, or for an unknown argument.
    :raises ValueError: If the matrices are not square, or generate more than 120 symmetries.
    """

    def __init__(
        self,
        base_kernel: kernels.Kernel,
        symmetries: Any,
        *,
        isometric: bool = False,
        active_dims: Sequence[int | str] | None = None,
    ) -> None:
        if not isinstance(base_kernel, kernels.Kernel):
            raise TypeError(f"Expected a kernel to make invariant, but got {base_kernel!r}.")
        super().__init__(active_dims=active_dims)
        self.base_kernel, self.isometric = base_kernel, isometric
        #: The elements of a group of matrices, with the identity first.
        self.matrices: Tensor | None = None
        symmetries = [symmetries] if callable(symmetries) else symmetries
        if isinstance(symmetries, (list, tuple)) and symmetries and all(map(callable, symmetries)):
            self.actions: tuple[Action, ...] = tuple(symmetries)
            return
        generators = as_floats(symmetries, "symmetries").detach()
        generators = generators.to(float64_device(generators.device)).double()
        if generators.dim() not in (2, 3) or generators.shape[-1] != generators.shape[-2]:
            raise ValueError(
                f"symmetries must be square matrices or functions, but has shape {tuple(generators.shape)}."
            )
        self.matrices = _generated_group(generators.reshape(-1, *generators.shape[-2:]))
        self.actions = tuple(partial(_multiply, matrix) for matrix in self.matrices[1:])

    def covariance(self, dtype: torch.dtype) -> Covariance:
        base = self.base_kernel
        # Binding a sum or a product takes the width of the points, which is not known yet.
        if any(isinstance(part, (kernels.AdditiveKernel, kernels.ProductKernel)) for part in base.modules()):
            bound: Covariance = ForeignCovariance(base, dtype)
        else:
            bound = bind(base, self._any_parameter().new_empty(0, 0, dtype=dtype))
        return InvariantCovariance(bound, active_columns(base), self)
