"""Differentiable solves with a Cholesky factor that holds no graph.

For ``B = L L'``, a change ``dB`` changes ``L^-1 A`` by ``-L^-1 dB B^-1 A / 2``, up to a rotation.
Inner products of whitened columns do not see the rotation, so their gradients are exact, and cost
O(n^2) per column where differentiating the factorisation would cost O(n^3).
"""

from collections.abc import Callable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ..compute.batches import broadcast, fold_into_columns
from ..compute.recompute import needing_gradients
from ..compute.sizes import panel_rows, require_memory, spans
from ..compute.transforms import is_vectorised, outside_transforms
from .cholesky import Root
from .symmetric import SymmetricMatrix, backpropagate

_INVERSES: WeakKeyDictionary[Root, Tensor] = WeakKeyDictionary()


class MatrixChange(torch.autograd.Function):
    """Zeros, with the derivative of ``-matrix @ columns() / 2`` in the matrix.

    It is a node of its own so that autograd skips its pass over the matrix when only the gradients of
    other inputs are asked for.
    """

    @staticmethod
    def forward(
        ctx: Any, matrix: SymmetricMatrix, columns: Callable[[], Tensor], shape: torch.Size, *sources: Tensor
    ) -> Tensor:
        ctx.matrix, ctx.columns, ctx.sources = matrix, columns, sources
        return matrix.like.new_zeros(()).expand(shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "A prediction can be differentiated only once in the hyperparameters and training points. "
                "Pass create_graph=True only for gradients in the test points, and freeze the model with "
                "requires_grad_(False) if that is what you did."
            )
        matrix = ctx.matrix
        sides = [fold_into_columns(side, matrix.batch_shape) for side in (gradient / -2, ctx.columns())]
        left, right = torch.cat(sides, -1), torch.cat(sides[::-1], -1)

        def weights() -> Iterator[tuple[slice, Tensor]]:
            for columns in spans(0, matrix.size, panel_rows(left.device, matrix.size)):
                # A vectorised backward pass has no rule for a slice that takes all rows.
                some = right.narrow(-2, columns.start, columns.stop - columns.start)
                yield columns, left.narrow(-2, 0, columns.stop) @ some.mT

        return None, None, None, *backpropagate(matrix, weights(), ctx.sources)


class TriangularSolve(torch.autograd.Function):
    """``L^-1 columns`` or ``L^-T columns``, with the value handed in and ``L`` held fixed."""

    @staticmethod
    def forward(ctx: Any, whitener: "Whitener", transposed: bool, value: Tensor, columns: Tensor) -> Tensor:
        ctx.whitener, ctx.transposed = whitener, transposed
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if is_vectorised(gradient):
            # The factor's solves work in place, which a batch of gradients does not allow.
            inverse = ctx.whitener.inverse_root()
            return None, None, None, (inverse if ctx.transposed else inverse.mT) @ gradient
        adjoint = ctx.whitener.whiten if ctx.transposed else ctx.whitener.unwhiten
        return None, None, None, adjoint(gradient)


class Whitener:
    """Solves with the ``factor`` of ``matrix``, differentiable in their argument and in the matrix."""

    def __init__(self, factor: Root, matrix: SymmetricMatrix) -> None:
        self.factor = factor
        self.matrix = matrix

    def whiten(self, columns: Tensor, value: Tensor | None = None) -> Tensor:
        """``L^-1 columns``.

        :param value: The result, where it is known and only its graph is missing.
        """
        return self._with_graph(self.factor.solve(columns) if value is None else value, columns, False)

    def unwhiten(self, columns: Tensor, value: Tensor | None = None) -> Tensor:
        """``L^-T columns``, so that ``unwhiten(whiten(columns))`` solves with the matrix."""
        result = self.factor.solve_transposed(columns) if value is None else value
        return self._with_graph(result, columns, True)

    def inverse_root(self) -> Tensor:
        """``L^-1``, whose values are kept for as long as the factor lives."""
        size, like = self.matrix.size, self.matrix.like
        if (value := _INVERSES.get(self.factor)) is None:
            purpose = f"Transforming or freezing an exact GP on {size:,} points"
            remedy = "Use fewer points or a RecursiveGP, or differentiate the model with torch.autograd.grad."
            require_memory(2 * self.factor.batch_shape.numel() * size**2, like, purpose, remedy)
            with outside_transforms(), torch.inference_mode(False):
                identity = torch.eye(size, dtype=like.dtype, device=like.device)
                value = _INVERSES[self.factor] = self.factor.solve(identity)
        return self.whiten(like.new_zeros(()).expand_as(value), value)

    def _with_graph(self, result: Tensor, columns: Tensor, transposed: bool) -> Tensor:
        sources = needing_gradients(self.matrix.sources)
        if not sources and not needing_gradients([columns]):
            return result
        result = result.expand(broadcast(result.shape, columns.shape))
        if sources:
            solved = (lambda: result) if transposed else (lambda: self.factor.solve_transposed(result))
            change = MatrixChange.apply(self.matrix, solved, result.shape, *sources)
            if transposed:
                change = TriangularSolve.apply(self, False, change.detach(), change)
            columns = columns + change
        return TriangularSolve.apply(self, transposed, result, columns.expand_as(result))
