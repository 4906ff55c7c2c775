"""What every solver offers: the density of some columns, and a posterior."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from ..inference.covariances import STRUCTURED_ROWS, NoisyGram
from ..inference.protocols import Cache, Observations, StoredPosterior


class Whitened(NamedTuple):
    """What a Gaussian likelihood with covariance ``K`` needs to know of some columns ``C``."""

    #: ``C' K^-1 C``.
    products: Tensor
    log_determinant: Tensor
    #: From coefficients ``c`` and a factor ``s``, a number with the gradient of the log-density of ``C c``
    #: under ``s K``. With several ranks, this rank's part of it.
    link: Callable[[Tensor, float], Tensor]

    @staticmethod
    def under_autograd(products: Tensor, log_determinant: Tensor) -> Whitened:
        """The result for two terms that carry their own graph."""

        def link(coefficients: Tensor, scale: float) -> Tensor:
            coefficients = coefficients.to(products.dtype)
            return -(coefficients @ products @ coefficients / scale + log_determinant) / 2

        return Whitened(products.detach(), log_determinant.detach(), link)


def linked(tensors: Sequence[Tensor], gradients: Sequence[Tensor | None], like: Tensor) -> Tensor:
    """A number that has these gradients in these tensors."""
    pairs = zip(tensors, gradients, strict=True)
    return sum(((tensor * slope).sum() for tensor, slope in pairs if slope is not None), like.new_zeros(()))


class Solver(ABC):
    """The noisy covariance of some sites, with a way to factor it. ``choose_solver`` makes one."""

    #: What ``FitResult.solver`` calls it.
    name: ClassVar[str]
    is_exact: ClassVar[bool] = True
    #: With fewer rows, a dense posterior is worth its factor: it answers single queries and grows faster.
    fewest_rows: ClassVar[int] = 0

    def __init__(self, matrix: NoisyGram, previous: Cache | None = None) -> None:
        self.matrix, self.previous = matrix, previous

    @classmethod
    def of(cls, matrix: NoisyGram, previous: Cache | None, for_density: bool) -> Self | None:
        """This solver, if the matrix has its structure and is solved faster with it than densely.

        It is asked at every prediction, so it rules a covariance out before it reads ``matrix.points``.

        :param previous: What an earlier posterior left, of any solver and under any hyperparameters.
        :param for_density: Whether the density and its gradient are wanted, or else a posterior.
        """
        raise NotImplementedError

    @property
    def is_affordable(self) -> bool:
        """Whether a model for large data should take it in place of its approximation."""
        return True

    @property
    def is_quick(self) -> bool:
        """Whether ``whiten`` takes a few milliseconds at most, so that ``fit`` can search widely on it."""
        return self.matrix.size <= STRUCTURED_ROWS

    @abstractmethod
    def whiten(self, columns: Tensor) -> Whitened:
        """Whiten ``columns`` ``(n, k)``, for a matrix without batches. ``fit`` rests on this.

        :raises FactorizationError: If the matrix is singular.
        """

    def log_density(self, residual: Tensor, features: Tensor | None = None) -> Tensor:
        """The log-density of a zero-mean normal at ``residual`` ``(..., n)``, with its graph.

        As it stands here, it takes no batches and has first derivatives only.

        :param features: Columns ``(..., n, p)``. The mean is then their likeliest combination.
        """
        columns = residual.unsqueeze(-1) if features is None else torch.column_stack((features, residual))
        products, log_determinant, link = self.whiten(columns)
        trend = torch.linalg.solve(products[:-1, :-1], products[:-1, -1])
        weights = torch.cat((-trend, trend.new_ones(1)))
        value = -(weights @ products @ weights + log_determinant + len(residual) * math.log(2 * math.pi)) / 2
        return value + ((slope := link(weights, 1.0)) - slope.detach()) if torch.is_grad_enabled() else value

    @abstractmethod
    def condition(self, observations: Observations) -> StoredPosterior:
        """The posterior, which gives moments at new sites and leaves rows out.

        It takes from ``previous`` whatever still holds, and so takes new rows without starting again.

        :param observations: The matrix's own sites and noise, with their residuals.
        """
