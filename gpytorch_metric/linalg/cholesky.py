"""A Cholesky factor that grows by rows and shares what it has with every factor grown from it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import torch
from linear_operator.utils.errors import NotPSDError
from torch import Tensor

from ..compute.batches import as_columns, concatenate
from ..compute.sizes import column_streams, memory_streams, panel_rows, require_memory, spans
from .symmetric import SymmetricMatrix, tiles_above

# A pivot within this many roundings of zero has about two correct digits left.
PIVOT_ROUNDINGS = 256
# Copying a panel this small costs less than visiting one more panel in each solve.
_CHEAP_COPY_ENTRIES = 2**14


class FactorizationError(NotPSDError):
    """A covariance matrix is singular or indefinite at the precision in use."""


class Root(Protocol):
    """Solves with some ``L`` of a matrix ``L @ L.mT``, as ``CholeskyFactor`` documents them."""

    batch_shape: torch.Size
    size: int

    def solve(self, columns: Tensor, known: Tensor | None = None) -> Tensor: ...

    def solve_transposed(self, columns: Tensor) -> Tensor: ...

    def inverse_diagonal(self) -> Tensor: ...


class Panel(NamedTuple):
    """Consecutive rows of a lower-triangular matrix. Its tensors are never written to."""

    start: int
    stop: int
    #: The rows' entries in the columns before ``start``.
    left: Tensor
    #: The rows' triangle on the diagonal.
    corner: Tensor

    def rows_from(self, row: int) -> Panel:
        """The part of the panel at and after ``row``."""
        cut = row - self.start
        if cut <= 0:
            return self
        left = torch.cat((self.left[..., cut:, :], self.corner[..., cut:, :cut]), -1)
        return Panel(row, self.stop, left, self.corner[..., cut:, cut:])


def require_factor_memory(size: int, batch_shape: torch.Size, like: Tensor, triangles: float = 1) -> None:
    """Refuse a matrix when ``triangles`` triangles of its size do not fit in memory."""
    require_memory(
        batch_shape.numel() * size * (triangles * size / 2 + 4 * min(size, panel_rows(like.device, size))),
        like,
        f"An exact GP on {size:,} points",
        "Use fewer points, or an inducing-point or variational model.",
        batch_shape.numel() * size * min(size, panel_rows(like.device, size)),
    )


def factor_corner(complement: Tensor, diagonal: Tensor) -> tuple[Tensor, Tensor]:
    """Factor a Schur complement, and say for each row whether its pivot stands clear of rounding.

    :param diagonal: The matrix's diagonal before elimination, which sets the size of the rounding.
    """
    rounding = diagonal * (PIVOT_ROUNDINGS * torch.finfo(complement.dtype).eps)
    if complement.shape[-1] == 1:
        return torch.linalg.cholesky_ex(complement).L, complement[..., 0] > rounding
    # For one matrix of a panel's size, MKL's threads take up to twice as long over the lower form.
    upper = complement.dim() == 2
    corner, failed_at = torch.linalg.cholesky_ex(complement.mT if upper else complement, upper=upper)
    corner = corner.mT if upper else corner
    sound = corner.diagonal(dim1=-2, dim2=-1).square() > rounding
    # The factorisation leaves a negative pivot in place and reports its row, counting from one.
    rows = torch.arange(1, corner.shape[-1] + 1, device=corner.device)
    return corner, sound & (failed_at.unsqueeze(-1) != rows)


def require_sound(sound: Tensor, first_row: int, dtype: torch.dtype) -> None:
    """Raise for the first row that ``factor_corner`` did not find sound."""
    if sound.all():
        return
    row = first_row + int((~sound).nonzero()[:, -1].min())
    wider = "" if dtype == torch.float64 else " solve in torch.float64,"
    raise FactorizationError(
        f"The covariance matrix is not positive definite in {dtype}: it breaks down at row {row}. "
        "Either the earlier points determine that one (a duplicate, or a long lengthscale, with next to "
        f"no noise), or the kernel is not valid on this space. Use a larger noise variance,{wider} or "
        "choose a valid kernel."
    )


def _less_product(base: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return torch.addmm(base, left, right, alpha=-1) if base.dim() == 2 else base - left @ right


def _add_product(target: Tensor, left: Tensor, right: Tensor, sign: int) -> None:
    if target.dim() != 2:
        target.add_(left @ right, alpha=sign)
        return
    if right.shape[1] == 1 and (parts := column_streams(left)) > 1:
        # MKL is fast at this only with the vector on the left.
        target, left = (rows.unflatten(0, (parts, -1)).mT for rows in (target, left))
        target.baddbmm_(right.mT.expand(parts, -1, -1), left, alpha=sign)
        return
    if left.shape[0] == 1 and (parts := memory_streams(right)) > 1:
        shared = len(right) // parts * parts
        products = left[:, :shared].reshape(parts, 1, -1) @ right[:shared].unflatten(0, (parts, -1))
        target.add_(products.sum(0), alpha=sign)
        left, right = left[:, shared:], right[shared:]
    target.addmm_(left, right, alpha=sign)


def _merge(upper: Panel, lower: Panel) -> Panel:
    rows = lower.stop - lower.start
    left = torch.cat((upper.left, lower.left[..., : upper.start]), -2)
    top = torch.nn.functional.pad(upper.corner, (0, rows))
    bottom = torch.cat((lower.left[..., upper.start :], lower.corner), -1)
    return Panel(upper.start, lower.stop, left, torch.cat((top, bottom), -2))


class CholeskyFactor:
    """The lower-triangular ``L`` of ``L @ L.mT``, immutable and free of autograd graphs.

    It is kept in panels of rows: a triangular solve on a slice of one growing buffer would copy the
    slice, and a buffer could not be shared between fantasy models. Right-hand sides are worked on
    column by column in memory, which triangular solves take twice as fast.
    """

    def __init__(self, batch_shape: torch.Size, panels: tuple[Panel, ...] = ()) -> None:
        self.batch_shape = batch_shape
        self.panels = panels
        self.size = panels[-1].stop if panels else 0

    def tensors(self) -> list[Tensor]:
        """The panels' tensors, as ``from_tensors`` takes them."""
        return [tensor for panel in self.panels for tensor in (panel.left, panel.corner)]

    @classmethod
    def from_tensors(cls, batch_shape: torch.Size, tensors: Sequence[Tensor]) -> CholeskyFactor:
        """Put together what ``tensors`` took apart."""
        pairs = zip(tensors[::2], tensors[1::2], strict=True)
        panels = (Panel(left.shape[-1], sum(left.shape[-2:]), left, corner) for left, corner in pairs)
        return cls(batch_shape, tuple(panels))

    def extended(self, matrix: SymmetricMatrix) -> CholeskyFactor:
        """The factor of ``matrix``, whose leading block this one factors. A new row costs O(n^2).

        Call it with gradients switched off.
        """
        if matrix.size == self.size:
            return self
        limit = panel_rows(matrix.like.device, matrix.size)
        if matrix.size - self.size > limit:
            missing = 1 - (self.size / matrix.size) ** 2
            require_factor_memory(matrix.size, self.batch_shape, matrix.like, missing)
        factor, verdicts = self, []
        for rows in spans(self.size, matrix.size, limit):
            whole = matrix.last_rows(rows.start) if rows.stop == matrix.size else None
            panel, sound = factor._next_panel(matrix, rows, whole)
            factor = factor.with_panel(panel)
            verdicts.append(sound)
        # One read of the verdicts at the end keeps a GPU from waiting at every panel.
        require_sound(
            verdicts[0] if len(verdicts) == 1 else torch.cat(verdicts, -1), self.size, matrix.like.dtype
        )
        return factor

    def _next_panel(self, matrix: SymmetricMatrix, rows: slice, whole: Tensor | None) -> tuple[Panel, Tensor]:
        """:param whole: The matrix's entries in these rows, if they came in one piece."""
        if whole is None:
            count = rows.stop - rows.start
            block = matrix.corner(rows).expand(*self.batch_shape, count, count)
            left = block.new_empty(*self.batch_shape, count, rows.start)
            for tile in tiles_above(matrix, rows):
                left[..., tile] = matrix.block(rows, tile)
        else:
            left, block = whole.split_with_sizes((rows.start, rows.stop - rows.start), -1)
        above = self._substitute_forward(left.mT)
        complement = _less_product(block, left, above) if rows.start else block
        corner, sound = factor_corner(complement, block.diagonal(dim1=-2, dim2=-1))
        return Panel(rows.start, rows.stop, left, corner), sound

    def with_panel(self, panel: Panel) -> CholeskyFactor:
        """Append a panel. Merging like a binary counter keeps panels few and copies each row rarely."""
        panels, limit = self.panels, panel_rows(panel.corner.device, panel.stop)
        while panels:
            rows = panel.stop - panels[-1].start
            alike = rows <= 2 * (panel.stop - panel.start)
            if rows > limit or not (alike or rows * panel.stop <= _CHEAP_COPY_ENTRIES):
                break
            panels, panel = panels[:-1], _merge(panels[-1], panel)
        return CholeskyFactor(self.batch_shape, (*panels, panel))

    def leading(self, size: int) -> CholeskyFactor:
        """The factor of the matrix's first ``size`` rows and columns."""
        panels = [panel for panel in self.panels if panel.start < size]
        if panels and panels[-1].stop > size:
            start, _, left, corner = panels.pop()
            kept = size - start
            panels.append(Panel(start, size, left[..., :kept, :].clone(), corner[..., :kept, :kept].clone()))
        return CholeskyFactor(self.batch_shape, tuple(panels))

    def substitute_rows(self, columns: Tensor, known_rows: int) -> None:
        """Turn ``columns`` into ``L^-1 columns`` in place, where the first ``known_rows`` are done."""
        later = tuple(panel.rows_from(known_rows) for panel in self.panels if panel.stop > known_rows)
        CholeskyFactor(self.batch_shape, later)._substitute_forward(columns)

    def _substitute_forward(self, columns: Tensor, known_rows: int = 0) -> Tensor:
        """Overwrite ``columns`` with ``L^-1 columns``, skipping the panels within ``known_rows``."""
        for start, stop, left, corner in self.panels:
            if stop > known_rows:
                rows = columns.narrow(-2, start, stop - start)
                if start:
                    _add_product(rows, left, columns.narrow(-2, 0, start), -1)
                torch.linalg.solve_triangular(corner, rows, upper=False, out=rows)
        return columns

    def _substitute_backward(self, columns: Tensor) -> Tensor:
        """Overwrite ``columns`` with ``L^-T columns``, for the leading block of ``L`` of their height."""
        for start, stop, left, corner in reversed(self.panels):
            if stop <= columns.shape[-2]:
                rows = columns.narrow(-2, start, stop - start)
                torch.linalg.solve_triangular(corner.mT, rows, upper=True, out=rows)
                if start:
                    _add_product(columns.narrow(-2, 0, start), left.mT, rows, -1)
        return columns

    def solve(self, columns: Tensor, known: Tensor | None = None) -> Tensor:
        """``L^-1 columns``, without a graph.

        :param known: The leading rows of the result, where a smaller factor has given them.
        """
        if known is None:
            return self._on_copy(self._substitute_forward, columns)
        rows = max((panel.stop for panel in self.panels if panel.stop <= known.shape[-2]), default=0)
        parts = (known.narrow(-2, 0, rows), columns.detach().narrow(-2, rows, self.size - rows))
        substitute = partial(self._substitute_forward, known_rows=rows)
        if known.shape[:-2] == columns.shape[:-2] == self.batch_shape:
            return substitute(torch.cat(parts, -2))
        return self._on_copy(substitute, concatenate(parts, -2, 2))

    def solve_transposed(self, columns: Tensor) -> Tensor:
        """``L^-T columns``, without a graph."""
        return self._on_copy(self._substitute_backward, columns)

    def _on_copy(self, substitute: Callable[[Tensor], Tensor], columns: Tensor) -> Tensor:
        return as_columns(
            lambda folded: substitute(folded.mT.clone(memory_format=torch.contiguous_format).mT),
            columns.detach(),
            self.batch_shape,
        )

    def log_determinant(self) -> Tensor:
        """The logarithm of the determinant of ``L @ L.mT``."""
        pivots = [panel.corner.diagonal(dim1=-2, dim2=-1) for panel in self.panels]
        return 2 * torch.cat(pivots, -1).log().sum(-1)

    def _inverse_transposed(self) -> Iterator[Tensor]:
        """For each panel, its columns of the upper-triangular ``L^-T``, down to the diagonal."""
        for start, stop, _, corner in self.panels:
            unit = corner.new_zeros(*self.batch_shape, stop - start, stop).mT
            unit.diagonal(-start, -2, -1).fill_(1)
            yield self._substitute_backward(unit)

    def inverse_diagonal(self) -> Tensor:
        """The diagonal of ``(L @ L.mT)^-1``."""
        diagonal = self.panels[0].corner.new_zeros(*self.batch_shape, self.size)
        for columns in self._inverse_transposed():
            diagonal[..., : columns.shape[-2]] += columns.square().sum(-1)
        return diagonal

    def inverse_columns(self) -> Iterator[tuple[slice, Tensor]]:
        """The upper triangle of ``(L @ L.mT)^-1``, as pairs of ``columns`` and ``[:columns.stop, columns]``.

        This holds one more triangle, ``L^-T``, and releases it as the columns are handed out.
        """
        if len(self.panels) == 1:
            yield slice(0, self.size), torch.cholesky_inverse(self.panels[0].corner)
            return
        transposed = list(self._inverse_transposed())
        for start, stop, _, _ in self.panels:
            first = transposed.pop(0)
            block = first @ first[..., start:stop, :].mT
            for later in transposed:
                _add_product(block, later[..., :stop, :], later[..., start:stop, :].mT, 1)
            yield slice(start, stop), block
