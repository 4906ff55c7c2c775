"""Functions of a distance as cubic splines on a geometric grid, which resolves every scale equally well."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..compute.transforms import is_transformed

# The spacing of knots in log(offset + distance). The error falls with its fourth power, and is about 1e-10.
STEP = 0.005
# Row p holds the coefficients of fraction^p in the four B-splines that overlap a cell.
_POWERS_OF_B_SPLINES = np.array([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]]) / 6
_END_ORDER = 6


class Grid(NamedTuple):
    """``cells + 1`` knots from zero to ``end``, evenly spaced in ``log(offset + distance)``."""

    offset: float
    end: float

    @property
    def cells(self) -> int:
        return math.ceil(math.log1p(self.end / self.offset) / STEP)

    @property
    def density(self) -> float:
        """Cells per unit of ``log(offset + distance)``."""
        return self.cells / math.log1p(self.end / self.offset)

    def knots(self) -> np.ndarray:
        return np.minimum(self.offset * np.expm1(np.arange(self.cells + 1) / self.density), self.end)


def b_spline_weights(values: np.ndarray) -> np.ndarray:
    """The weights ``(..., cells + 3)`` of the spline through values at the knots, linear in those."""
    from scipy.linalg import solve_banded

    size, reach = values.shape[-1] + 2, _END_ORDER
    bands = np.zeros((2 * reach + 1, size))
    bands[reach - 1 : reach + 2] = _POWERS_OF_B_SPLINES[0, :3, None]
    # At each end a high difference vanishes, which assumes nothing about the slope there.
    for order in range(reach + 1):
        bands[reach - order, order] = bands[reach + order, -1 - order] = (-1) ** order * math.comb(
            reach, order
        )
    return solve_banded((reach, reach), bands, np.pad(np.atleast_2d(values).T, ((1, 1), (0, 0)))).T.reshape(
        *values.shape[:-1], size
    )


def polynomial_table(weights: Tensor) -> Tensor:
    """Each cell's polynomial, ``(..., 4, cells)``, from the weights of the B-splines."""
    powers = torch.as_tensor(_POWERS_OF_B_SPLINES, dtype=weights.dtype, device=weights.device)
    return powers @ weights.unfold(-1, weights.shape[-1] - 3, 1)


def correlation_table(weights: Tensor) -> Tensor:
    """Each cell's polynomial, scaled to be exactly one at distance zero."""
    table = polynomial_table(weights)
    return table / table[..., :1, :1]


def _locate(distances: Tensor, table: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """Each distance's column in the table, with all batches side by side, and its fraction of that cell."""
    cells = table.shape[-1]
    scaled = torch.add(distances.new_ones(()), distances.clamp_max(grid.end), alpha=1 / grid.offset)
    position = scaled.log() * grid.density
    cell = position.detach().floor().clamp_max(cells - 1)
    column, fraction = cell.long(), position - cell
    if table.dim() > 2:
        starts = torch.arange(0, table.numel() // 4, cells, device=table.device)
        column = column + starts.view(*table.shape[:-2], 1, 1)
    return column, fraction


def _gather(table: Tensor, column: Tensor) -> Tensor:
    flat = table.movedim(-2, 0).reshape(4, -1)
    return flat.gather(1, column.reshape(1, -1).expand(4, -1)).view(4, *column.shape)


class SplineLookup(torch.autograd.Function):
    """Autograd through the four gathers and Horner's rule would take twice as long."""

    @staticmethod
    def forward(ctx: Any, distances: Tensor, table: Tensor, grid: Grid) -> Tensor:
        column, fraction = _locate(distances, table, grid)
        ctx.grid = grid
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(distances, table, column, fraction)
        constant, linear, square, cube = _gather(table, column)
        return constant.addcmul(linear.addcmul_(square.addcmul_(cube, fraction), fraction), fraction)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, Tensor | None, None]:
        if gradient is None:
            return None, None, None
        distances, table, column, fraction = ctx.saved_tensors
        grid, in_distances, in_table = ctx.grid, None, None
        if torch.is_grad_enabled():
            column, fraction = _locate(distances, table, grid)
        if ctx.needs_input_grad[0]:
            _, linear, square, cube = _gather(table, column)
            slope = linear.addcmul(square.addcmul(cube, fraction, value=1.5), fraction, value=2)
            in_distances = gradient * slope * (grid.density / (distances + grid.offset))
        if ctx.needs_input_grad[1]:
            columns, sums = column.flatten(), []
            for power in range(4):
                gradient = gradient * fraction if power else gradient
                sums.append(table.new_zeros(table.numel() // 4).scatter_add(0, columns, gradient.reshape(-1)))
            in_table = torch.stack(sums).view(4, *table.shape[:-2], -1).movedim(0, -2)
        return in_distances, in_table, None


def look_up(distances: Tensor, table: Tensor, grid: Grid) -> Tensor:
    """A tabulated function at distances of at least zero; past the grid's end, its value there.

    :param table: ``(*batch, 4, cells)``. If it has batches, they broadcast with those of ``(..., N, M)``.
    """
    if not is_transformed():
        return SplineLookup.apply(distances, table, grid)
    column, fraction = _locate(distances, table, grid)
    constant, linear, square, cube = _gather(table, column)
    return constant.addcmul(linear.addcmul(square.addcmul(cube, fraction), fraction), fraction)
