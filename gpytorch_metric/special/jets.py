"""A function of two points with its derivatives along a direction at each, and the rules for those."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..compute.batches import broadcast
from ..compute.norms import pairwise_squares
from ..compute.recompute import hidden_sources
from ..compute.rows import run_length
from ..compute.transforms import entrywise_slope, is_transformed, may_differentiate, pushforward
from .squares import OfPairs, Radial

# With fewer pairs, looking for equal points costs more than it saves.
_FEWEST_PAIRS = 2**13


class Tangents(NamedTuple):
    """Points, each with a velocity in the same coordinates: both ``(..., N, D)``."""

    points: Tensor
    velocities: Tensor

    def columns(self, columns: slice | list[int]) -> Tangents:
        return Tangents(self.points[..., columns], self.velocities[..., columns])

    def split(self, widths: list[int]) -> list[Tangents]:
        return list(map(Tangents, self.points.split(widths, -1), self.velocities.split(widths, -1)))

    def pushed(self, function: Callable[[Tensor], Tensor]) -> Tangents:
        """The images under a function of each row, and their velocities."""
        if is_transformed():
            return Tangents(*pushforward(function, *torch.broadcast_tensors(*self)))
        tracking = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(tracking):
            points, velocities = self.points.clone(), self.velocities.clone()
            with torch.enable_grad():
                times = points.new_zeros(*points.shape[:-1], 1, requires_grad=True)
                images = function(torch.addcmul(points, times, velocities))
                tracking = tracking and bool(hidden_sources(images, [times]))
                # A backward pass is linear in its input, so that its own backward pass is a forward one.
                probe = torch.zeros_like(images, requires_grad=True)
                pulled = _derivative(images * probe, times, True)
                return Tangents(images if tracking else images.detach(), _derivative(pulled, probe, tracking))


def _derivative(values: Tensor, variable: Tensor, tracking: bool) -> Tensor:
    """The derivative of each of the ``values`` in its own entry of ``variable``."""
    if not values.requires_grad:
        return torch.zeros_like(variable)
    (found,) = torch.autograd.grad(
        values.sum(), variable, retain_graph=True, create_graph=tracking, allow_unused=True
    )
    return torch.zeros_like(variable) if found is None else found


class _Once:
    """A tensor that is computed when it is first asked for."""

    def __init__(self, source: Tensor | Callable[[], Tensor]) -> None:
        self._source = source

    def __call__(self) -> Tensor:
        if not isinstance(self._source, Tensor):
            self._source = self._source()
        return self._source


class Jet:
    """For all pairs, ``(..., N, M)``: a value, its derivative as either point moves, and as both do.

    Most blocks of a Gram matrix need only one of the four, so each may be a function that computes it.
    """

    def __init__(self, *parts: Tensor | Callable[[], Tensor]) -> None:
        self._parts = [_Once(part) for part in parts]

    value = property(lambda self: self._parts[0]())
    left = property(lambda self: self._parts[1]())
    right = property(lambda self: self._parts[2]())
    both = property(lambda self: self._parts[3]())

    def __add__(self, other: Jet) -> Jet:
        def added(ours: _Once, others: _Once) -> Tensor:
            return ours() + others()

        return Jet(*(partial(added, *pair) for pair in zip(self._parts, other._parts, strict=True)))

    def times(self, factor: Tensor | float) -> Jet:
        """Its multiple. The compiler would take ``*`` with a tensor for an operation of torch's."""
        return self.mapped(lambda part: part * factor)

    def __mul__(self, other: Jet | Tensor | float) -> Jet:
        if not isinstance(other, Jet):
            return self.times(other)

        def both() -> Tensor:
            one_moves = torch.addcmul(self.both * other.value, self.value, other.both)
            return one_moves.addcmul(self.left, other.right).addcmul(self.right, other.left)

        return Jet(
            lambda: self.value * other.value,
            lambda: torch.addcmul(self.left * other.value, self.value, other.left),
            lambda: torch.addcmul(self.right * other.value, self.value, other.right),
            both,
        )

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Jet:
        """This jet with a linear ``function`` applied to each part."""
        return Jet(*(partial(lambda part: function(part()), part) for part in self._parts))

    def then(self, radial: Radial) -> Jet:
        """The chain rule, for the jet of a squared distance."""
        squares, roots = self.value, self.value.detach().sqrt()
        slope = _Once(lambda: radial.derivative(squares, roots))

        def both() -> Tensor:
            bend = radial.derivative.derivative(squares, roots)
            return torch.addcmul(slope() * self.both, bend * self.left, self.right)

        return Jet(
            lambda: radial(squares, roots), lambda: slope() * self.left, lambda: slope() * self.right, both
        )


class Runs(NamedTuple):
    """How many rows in turn share a point on each side. What depends on the points alone is computed once.

    The place within a run becomes a batch dimension in front of all others, which the points lack.
    """

    rows: int = 1
    columns: int = 1
    #: The number of dimensions of the pairs' values.
    rank: int = 2

    @staticmethod
    def of(x: Tensor, y: Tensor, batch_dims: int) -> Runs:
        """For a function of the points ``x`` and ``y`` that has ``batch_dims`` of its own."""
        # Equal points may have gradients of their own, and a GPU would wait for its host in every tile.
        if may_differentiate(x) or y.requires_grad or not x.is_cpu:
            return Runs()
        if min(x.shape[-2], y.shape[-2]) < 2 or x.shape[:-1].numel() * y.shape[-2] < _FEWEST_PAIRS:
            return Runs()
        return Runs(run_length(x), run_length(y), max(x.dim(), y.dim(), batch_dims + 2))

    def apart(self, x: Tangents, y: Tangents) -> tuple[Tangents, Tangents]:
        """Both sides with one row for each run."""
        if self.rows == self.columns == 1:
            return x, y

        def side(tangents: Tangents, length: int, dim: int) -> Tangents:
            velocities = tangents.velocities[(None,) * (self.rank - tangents.velocities.dim())]
            velocities = velocities.unflatten(-2, (-1, length)).movedim(-2, 0).unsqueeze(dim)
            return Tangents(tangents.points[..., ::length, :], velocities)

        return side(x, self.rows, 1), side(y, self.columns, 0)

    def joined(self, values: Tensor) -> Tensor:
        """From values for the sides of ``apart`` to those for all rows."""
        if self.rows == self.columns == 1:
            return values
        values = values[(None,) * (self.rank + 2 - values.dim())]
        if values.requires_grad:
            # In the layout of the result, the gradient would make every later step several times as slow.
            values.register_hook(lambda gradient: None if gradient is None else gradient.contiguous())
        values = values.expand(self.rows, self.columns, *values.shape[2:]).movedim(0, -2)
        return values.movedim(0, -1).flatten(-4, -3).flatten(-2)


def squared_chord_jet(x: Tangents, y: Tangents) -> Jet:
    """The jet of ``|x - y|^2``."""
    # Far from the origin, the products would cancel.
    origin = x.points[..., :1, :].detach() if x.points.shape[-2] else 0

    def along_steps(moving: Tangents, fixed: Tensor) -> tuple[Tensor, Tensor]:
        """Two sets of rows whose products are ``2 velocity . (point - fixed)``."""
        offsets = ((moving.points - origin) * moving.velocities).sum(-1, keepdim=True)
        velocities = moving.velocities.expand(*offsets.shape[:-1], -1)
        return 2 * torch.cat((velocities, offsets), -1), torch.nn.functional.pad(
            origin - fixed, (0, 1), value=1.0
        )

    return Jet(
        lambda: pairwise_squares(x.points, y.points),
        lambda: _products(*along_steps(x, y.points)),
        lambda: _products(*along_steps(y, x.points)[::-1]),
        lambda: _products(-2 * x.velocities, y.velocities),
    )


def _products(rows: Tensor, columns: Tensor) -> Tensor:
    return rows @ columns.mT


def product_jet(x: Tangents, y: Tangents) -> Jet:
    """The jet of ``x . y``."""
    return Jet(*(partial(_products, rows, columns) for columns in y for rows in x))


def autograd_jet(matching: OfPairs, x: Tangents, y: Tangents, batch_shape: tuple[int, ...] = ()) -> Jet:
    """The jet of any twice differentiable function of matching rows, ``(..., P, D) -> (..., P)``.

    :param batch_shape: The batch shape that the function adds to those of the points.
    """
    tracking = torch.is_grad_enabled()
    pairs = x.points.shape[-2], y.points.shape[-2]
    shape = (*broadcast(x.points.shape[:-2], y.points.shape[:-2], batch_shape), *pairs)

    # Each pair has two times of its own, so that one backward pass serves all pairs.
    def after(*times: Tensor) -> Tensor:
        moved = (
            torch.addcmul(side.points.unsqueeze(dim), time.unsqueeze(-1), side.velocities.unsqueeze(dim))
            for time, side, dim in zip(times, (x, y), (-2, -3), strict=True)
        )
        return matching(*(points.flatten(-3, -2) for points in moved)).unflatten(-1, pairs)

    if is_transformed():
        start = x.points.new_zeros(shape)
        left_at, right_at = (entrywise_slope(after, place) for place in range(2))
        return Jet(
            *(partial(part, start, start) for part in (after, left_at, right_at, entrywise_slope(left_at, 1)))
        )
    with torch.inference_mode(False), torch.set_grad_enabled(tracking):
        x, y = (Tangents(*map(torch.clone, side)) for side in (x, y))
        with torch.enable_grad():
            times = [x.points.new_zeros(shape, requires_grad=True) for _ in range(2)]
            value = after(*times)
            tracking = tracking and bool(hidden_sources(value, times))
            left = _derivative(value, times[0], True)
            parts = value, left, _derivative(value, times[1], tracking), _derivative(left, times[1], tracking)
    return Jet(*(part if tracking else part.detach() for part in parts))
