"""Second derivatives of a function of a distance, at and near equal points.

The distance has no derivative where it is zero, but its square is smooth. So a backward pass that will be
differentiated again goes through the square; values and plain gradients keep their faster way.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from linear_operator.utils.errors import NanError
from torch import Tensor

from ..compute.norms import masked_power
from ..compute.recompute import accumulate_gradients, hidden_sources, needing_gradients
from ..compute.transforms import derivative_order, entrywise_slope, has_tangent, is_readable, is_transformed

#: A function of the pairs of points in two sets, or of their matching rows.
OfPairs = Callable[[Tensor, Tensor], Tensor]

# Two passes through the same operations differ by no more than this many roundings.
_ROUNDINGS = 1000
# Gauss's rule on these nodes gives the first four derivatives exactly.
_GAUSS_NODES = (0.5 - 12**-0.5, 0.5 + 12**-0.5)


class NoDerivativeError(ValueError, NanError):
    """A kernel is too rough for a derivative. As a ``NanError``, it keeps ``fit``'s nu above 1."""


class Radial:
    """``function(r)``, as a function of ``r^2``.

    :param derivative: Makes the derivative in ``r^2``, if that is finite at zero.
    :param tables: What else the function and its derivative are differentiable in.
    :param is_spline: Whether the function is a spline, whose own derivatives are noise near zero.
    """

    def __init__(
        self,
        function: Callable[[Tensor], Tensor],
        derivative: Callable[[], Radial] | None = None,
        tables: Sequence[Tensor] = (),
        is_spline: bool = False,
    ) -> None:
        self.function, self._derivative, self.tables = function, derivative, tables
        self.is_smooth, self.is_spline = derivative is not None, is_spline

    @cached_property
    def derivative(self) -> Radial:
        """The derivative in ``r^2``. Where that is infinite, at zero, it is taken as zero."""
        return self._derivative() if self._derivative else Radial(partial(slope_in_square, self.function))

    def through_root(self, squares: Tensor) -> Tensor:
        return self.function(masked_power(squares, 0.5))

    def _linear_at_zero(self, squares: Tensor) -> Tensor:
        """Torch's own operations, with the tangent at zero where the root's derivatives would cancel."""
        clear = squares.clamp_min(torch.finfo(squares.dtype).eps)
        slope = self.derivative.function(squares.new_zeros((1,) * squares.dim()))
        return torch.addcmul(self.function(clear.sqrt()), squares - clear, slope)

    def _by_quadrature(self, squares: Tensor) -> Tensor:
        """Torch's own operations: the value, plus the derivative's integral over a step of length zero."""
        start = squares.detach()
        step = squares - start
        first, second = (self.derivative.through_root(start + step * node) for node in _GAUSS_NODES)
        return torch.addcmul(self.function(start.sqrt()), step, first + second, value=0.5)

    def __call__(self, squares: Tensor, roots: Tensor | None = None) -> Tensor:
        """The values. Pass the ``roots`` of the squares, without a graph, if they are at hand."""
        if self.is_smooth and is_transformed():
            return self._by_quadrature(squares) if self.is_spline else self._linear_at_zero(squares)
        tracked = needing_gradients([squares])
        if tracked and not self.is_smooth:
            return self.through_root(squares)
        roots = squares.detach().sqrt() if roots is None else roots
        if tracked:
            return OfSquare.apply(self, squares, roots, *needing_gradients(self.tables))
        return self.function(roots)


def slope_in_square(function: Callable[[Tensor], Tensor], r: Tensor) -> Tensor:
    """``function'(r) / (2 r)`` by autograd, and zero at zero."""
    if is_transformed():
        slopes = entrywise_slope(function)(r)
    else:
        tracking = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.enable_grad():
            roots = r.clone().requires_grad_()
            values = function(roots)
            tracking = tracking and (r.requires_grad or bool(hidden_sources(values, [roots])))
            (slopes,) = torch.autograd.grad(values.sum(), roots, create_graph=tracking)
    return slopes / (2 * r).masked_fill(r == 0, torch.inf)


class OfSquare(torch.autograd.Function):
    """A :class:`Radial`, whose derivative never divides by the distance."""

    @staticmethod
    def forward(ctx: Any, radial: Radial, squares: Tensor, roots: Tensor, *tables: Tensor) -> Tensor:
        ctx.radial, ctx.tables = radial, tables
        ctx.save_for_backward(squares, roots)
        return radial.function(roots)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        radial, (squares, roots) = ctx.radial, ctx.saved_tensors
        pieces = [(partial(radial.through_root, squares), gradient)] if ctx.tables else []
        in_squares = gradient * radial.derivative(squares, roots)
        return None, in_squares, None, *accumulate_gradients(pieces, ctx.tables)


class TwiceDifferentiable(torch.autograd.Function):
    """The values as they are. It does work only in a backward pass that is differentiated again."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, smooth: OfPairs, x: Tensor, y: Tensor, *others: Tensor) -> Tensor:
        ctx.smooth, ctx.others = smooth, others
        ctx.save_for_backward(x, y)
        return values.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return gradient, *[None] * (3 + len(ctx.others))
        # The values get no gradient, not even zeros: their own second derivatives need not be finite.
        # The two sides may be one tensor, whose gradient must not be counted twice.
        sides = [side.view_as(side) for side in ctx.saved_tensors]
        sources = [*needing_gradients(sides), *ctx.others]
        found = iter(accumulate_gradients([(partial(ctx.smooth, *sides), gradient)], sources))
        return None, None, *(next(found) if side.requires_grad else None for side in sides), *found


def twice_differentiable(
    values: Tensor, smooth: OfPairs, x: Tensor, y: Tensor, sources: Sequence[Tensor]
) -> Tensor:
    """``values``, with the higher derivatives of ``smooth(x, y)``, which computes the same another way.

    :param sources: All that ``smooth`` is differentiable in besides the points.
    """
    return TwiceDifferentiable.apply(values, smooth, x, y, *needing_gradients(sources))


class Refusal(torch.autograd.Function):
    """Zeros to add to the gradients of both sides. They raise if equal points are moved apart."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, equal: Tensor, l2: OfPairs, message: str) -> Any:
        ctx.equal, ctx.l2, ctx.message = equal, l2, message
        return torch.zeros_like(x), torch.zeros_like(y)

    @staticmethod
    def backward(ctx: Any, x_step: Tensor, y_step: Tensor) -> tuple[None, ...]:
        rounding = _ROUNDINGS * torch.finfo(x_step.dtype).eps * x_step.abs().max()
        if (ctx.equal & (ctx.l2(x_step, y_step) > rounding)).any():
            raise NoDerivativeError(ctx.message)
        return None, None, None, None, None


class OnceDifferentiable(torch.autograd.Function):
    """The values as they are, with a :class:`Refusal` in a backward pass that is differentiated again."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, distances: Tensor, x: Tensor, y: Tensor, l2: OfPairs, message: str
    ) -> Tensor:
        ctx.save_for_backward(distances, x, y)
        ctx.l2, ctx.message = l2, message
        return values.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        zeros = None, None
        if torch.is_grad_enabled():
            distances, x, y = ctx.saved_tensors
            equal = (distances == 0) & (gradient != 0)
            zeros = Refusal.apply(x, y, equal, ctx.l2, ctx.message) if equal.any() else zeros
        return gradient, None, *zeros, None, None


def once_differentiable(
    values: Tensor, distances: Tensor, x: Tensor, y: Tensor, l2: OfPairs, reason: str
) -> Tensor:
    """``values``, whose second derivative raises where the ``distances`` are zero.

    :param l2: The Euclidean distance within the same pairs.
    """
    message = f"A second derivative was asked for at equal points, but {reason}"
    if not is_transformed():
        return OnceDifferentiable.apply(values, distances.detach(), x, y, l2, message)
    if derivative_order() > 1 and is_readable(distances) and _are_parted(distances == 0, x, y):
        raise NoDerivativeError(message)
    return values


def _are_parted(equal: Tensor, x: Tensor, y: Tensor) -> bool:
    """Whether the innermost transform may move some ``equal`` points apart."""
    moving = [side.requires_grad or has_tangent(side) for side in (x, y)]
    if all(moving) and x.shape == y.shape and x.equal(y):
        # A point is paired with itself once, and stays equal to itself.
        return bool(equal.sum() > equal.numel() // (equal.shape[-1] if equal.dim() >= x.dim() else 1))
    return any(moving) and bool(equal.any())
