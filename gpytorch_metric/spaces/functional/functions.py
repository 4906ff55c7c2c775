"""Curves, spectra and other functions of one variable, known on a grid."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ...inputs import keeps_labels, require_finite, require_rows
from ..arguments import require_positive
from ..discrete.indexed import host_floats
from ..euclidean import EmbeddedSpace
from .ragged import as_ragged, stacked


def require_increasing(grid: Tensor, name: str) -> None:
    """Refuse anything but a flat list of finite, increasing numbers."""
    if grid.dim() != 1 or len(grid) < 2:
        raise ValueError(f"{name} must be a flat list of at least 2 numbers, not shape {tuple(grid.shape)}.")
    require_finite(grid, name)
    require_rows(
        grid.diff(prepend=grid.new_full((1,), -math.inf)) > 0,
        name,
        lambda row: f"is {grid[row].item():g}, not above the one before. Sort it and drop repeats.",
    )


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Functions(EmbeddedSpace):
    """A point is a function's values on ``grid``. The distance is that of L2, by the trapezoid rule.

    Random points are Brownian paths.

    :param grid: Increasing numbers, at any spacing.
    :param derivative: Compare this derivative instead, through divided differences. A mapping such as
        ``{0: 1.0, 1: 0.5}`` gives the weight of each derivative's squared distance in a Sobolev norm.
    :raises ValueError: If the grid does not rise, or is too short for a derivative.
    """

    grid: Tensor
    derivative: dict[int, float]

    size_class = "discretised"

    def __init__(self, grid: Any, derivative: int | Mapping[int, float] = 0) -> None:
        grid = host_floats(grid, "grid")
        require_increasing(grid, "grid")
        terms = dict(derivative) if isinstance(derivative, Mapping) else {derivative: 1.0}
        if not terms or not all(isinstance(order, Integral) and 0 <= order < len(grid) for order in terms):
            raise ValueError(
                f"A grid of {len(grid)} points has derivatives of whole orders from 0 to {len(grid) - 1}, "
                f"not {derivative!r}."
            )
        for order, weight in terms.items():
            require_positive(self, f"the weight of derivative {order}", weight)
        vars(self).update(grid=grid, derivative={int(order): float(terms[order]) for order in sorted(terms)})

    @property
    def width(self) -> int:
        return len(self.grid)

    @property
    def embedding_width(self) -> int:
        return sum(self.width - order for order in self.derivative)

    def prepare(self, x: Tensor) -> Tensor:
        self._check_width(x, "Bring curves onto the grid with from_samples. ")
        self._check_finite_rows(x)
        grid, values, parts = self.grid.to(x.device), x.double(), []
        cells = torch.cat((grid[:1], grid, grid[-1:]))
        cells = (cells[2:] - cells[:-2]) / 2
        for order in range(max(self.derivative) + 1):
            if order:
                cells = (grid[order:] - grid[:-order]) / order
                values = values.diff() / cells
            if order in self.derivative:
                parts.append(values * (cells * self.derivative[order]).sqrt())
        return torch.cat(parts, -1).to(x.dtype)

    def random(self, n: int, **options: Any) -> Tensor:
        steps = torch.randn(n, self.width, **options)
        shares = self.grid.diff() / (self.grid[-1] - self.grid[0])
        return (steps * torch.cat((shares.new_ones(1), shares)).sqrt().to(steps)).cumsum(-1)

    @keeps_labels
    def from_samples(self, *, times: Any, values: Any) -> Tensor:
        """Points from curves that each have their own increasing ``times``, by linear interpolation.

        Each curve keeps its first and last value beyond its ends.

        :param times: A list with each curve's times.
        :param values: A list with each curve's values at them.
        :return: Points ``(len(times), len(grid))``.
        :raises ValueError: Naming the curve whose times do not rise, or are not as many as its values.
        """
        times, values = as_ragged(times, "times"), as_ragged(values, "values")
        if len(times) != len(values):
            raise ValueError(f"There are times for {len(times)} curves, and values for {len(values)}.")
        rows = []
        for index, (when, curve) in enumerate(zip(times, values, strict=True)):
            require_increasing(when, f"times[{index}]")
            if curve.shape != when.shape:
                raise ValueError(
                    f"Row {index} of values has shape {tuple(curve.shape)}, but it has {len(when)} times."
                )
            when, grid = when.to(curve.device, torch.float64).contiguous(), self.grid.to(curve.device)
            after = torch.searchsorted(when, grid).clamp(1, len(when) - 1)
            share = ((grid - when[after - 1]) / (when[after] - when[after - 1])).clamp(0, 1)
            rows.append(curve[after - 1].lerp(curve[after], share.to(curve.dtype)))
        return stacked(rows, self.width)

    def __repr__(self) -> str:
        derivative = "" if self.derivative == {0: 1.0} else f", derivative={self.derivative}"
        return f"Functions(<grid of {self.width:,}>{derivative})"
