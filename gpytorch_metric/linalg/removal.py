"""Take a row and its column out of a factored matrix, in O(n^2).

Without row ``i``, the rows after it need a factor of ``T T' + v v'``, where ``T`` is the triangle below
the pivot and ``v`` the column beside it. That factor is ``T M`` with ``M M' = I + p p'`` and ``T p = v``,
and products with ``M`` are running sums (method C1 of Gill, Golub, Murray and Saunders).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..compute.sizes import spans, tile_entries
from .cholesky import CholeskyFactor, Panel

_LEAST_ROWS = 8


class Removal(NamedTuple):
    """The change of basis that the removal of ``row`` makes in the whitened rows after it."""

    row: int
    #: ``p``, the diagonal of ``M``, and the ``b`` of its lower part ``p b'``; each ``(..., 1, rows after)``.
    direction: Tensor
    diagonal: Tensor
    weights: Tensor

    @classmethod
    def of(cls, factor: CholeskyFactor, row: int) -> "Removal":
        unit = factor.panels[0].corner.new_zeros(factor.size, 1)
        unit[row] = 1
        solved = factor.solve(unit, known=unit[:row]).mT
        direction = solved[..., row + 1 :] / -solved[..., row : row + 1]
        totals = torch.nn.functional.pad(direction.square(), (1, 0), value=1).cumsum(-1).sqrt()
        before, after = totals[..., :-1], totals[..., 1:]
        return cls(row, direction, after / before, direction / (before * after))

    def apply_in_place(self, whitened: Tensor) -> int:
        """Turn leading rows of the old ``L^-1 A`` into those of the new, and say how many these are."""
        count = whitened.shape[-2] - self.row - 1
        if count < 0:
            return whitened.shape[-2]
        removed, carried = whitened[..., self.row : self.row + 1, :].clone(), whitened.new_zeros(())
        for rows in spans(
            0, count, max(tile_entries(whitened.device) // max(removed.numel(), 1), _LEAST_ROWS)
        ):
            direction, diagonal, weights = (vector[..., rows].mT for vector in self[1:])
            first, length = self.row + rows.start, rows.stop - rows.start
            block = whitened.narrow(-2, first + 1, length).addcmul(direction, removed)
            sums = (block * direction).cumsum_(-2).add_(carried)
            torch.addcmul(
                block.mul_(diagonal), sums, weights, value=-1, out=whitened.narrow(-2, first, length)
            )
            carried = sums[..., -1:, :]
        return self.row + count

    def _times_m(self, rows: Tensor, first: int, carried: Tensor, out: Tensor) -> Tensor:
        """Write some columns of ``T M`` from column ``first`` on, and return what the next ones carry."""
        if rows.shape[-1] == 0:
            return carried
        direction, diagonal, weights = (vector.narrow(-1, first, rows.shape[-1]) for vector in self[1:])
        torch.mul(rows, -direction, out=out)
        out[..., :1] += carried
        carried = out.cumsum_(-1)[..., -1:].clone()
        out.mul_(weights).addcmul_(rows, diagonal)
        return carried

    def _updated(self, panel: Panel) -> Panel:
        row, left = self.row, panel.left
        new_left = left.new_empty(*left.shape[:-1], panel.start - 1)
        new_corner = panel.corner.new_empty(panel.corner.shape)
        new_left[..., :row] = left[..., :row]
        carried = self._times_m(left[..., row + 1 :], 0, left[..., row : row + 1], new_left[..., row:])
        self._times_m(panel.corner, panel.start - row - 1, carried, new_corner)
        return Panel(panel.start - 1, panel.stop - 1, new_left, new_corner.tril_())

    def from_factor(self, factor: CholeskyFactor) -> CholeskyFactor:
        """The factor without the row. It shares the panels before that row."""
        result = factor.leading(self.row)
        for panel in factor.panels:
            if panel.stop > self.row + 1:
                result = result.with_panel(self._updated(panel.rows_from(self.row + 1)))
        return result
