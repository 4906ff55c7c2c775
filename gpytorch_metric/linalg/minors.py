"""Minors of very many small matrices, elementwise. The matrices' own indices come first."""

from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


def pivots(matrices: Tensor) -> Tensor:
    """The ratios ``(n, ...)`` of successive leading minors of matrices ``(n, n, ...)``."""
    found = []
    while len(matrices):
        found.append(matrices[0, 0])
        matrices = torch.addcmul(matrices[1:, 1:], matrices[1:, :1], matrices[:1, 1:] / found[-1], value=-1)
    return torch.stack(found)


def _distinct(sets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows of ``(..., k)``, and the place of each row among them."""
    codes = sets @ (sets.max() + 1) ** np.arange(sets.shape[-1])
    _, first, places = np.unique(codes, return_index=True, return_inverse=True)
    return sets.reshape(-1, sets.shape[-1])[first], places.reshape(codes.shape)


class Minors(NamedTuple):
    """How to expand the minors of some sets of rows along their last column."""

    #: The rows ``(k, sets)``.
    rows: Tensor
    #: The minors that are left without one of the rows, and the place ``(k, sets)`` of each among those.
    smaller: "tuple[Minors, Tensor] | None"

    @staticmethod
    def of(sets: np.ndarray, device: torch.device) -> "Minors":
        rows, size = torch.as_tensor(sets.T.copy(), device=device), sets.shape[1]
        if size == 1:
            return Minors(rows, None)
        smaller, places = _distinct(np.stack([np.delete(sets, gone, 1) for gone in range(size)]))
        return Minors(rows, (Minors.of(smaller, device), torch.as_tensor(places, device=device)))

    def values(self, matrices: Tensor) -> Tensor:
        """The minors ``(sets, P)`` of matrices ``(rows, k, P)``."""
        last = matrices[:, -1]
        if self.smaller is None:
            return last.index_select(0, self.rows[0])
        smaller, total = self.smaller[0].values(matrices[:, :-1]), None
        for rows, places in zip(self.rows, self.smaller[1], strict=True):
            term = last.index_select(0, rows) * smaller.index_select(0, places)
            total = term if total is None else term - total
        assert total is not None
        return total


class SumOfMinors(NamedTuple):
    """A weighted sum of minors as a bilinear form in those of their left and right halves, after Laplace."""

    left: Minors
    right: Minors
    #: For each right and left half, which minor they make up, and the sign; zero if they make up none.
    places: Tensor
    signs: Tensor

    @staticmethod
    def of(sets: np.ndarray, device: torch.device) -> "SumOfMinors":
        size = sets.shape[1]
        halves = np.array(list(combinations(range(size), size // 2)))
        others = np.array([np.setdiff1d(range(size), half) for half in halves])
        (left, columns), (right, rows) = _distinct(sets[:, halves]), _distinct(sets[:, others])
        places, signs = np.zeros((len(right), len(left)), int), np.zeros((len(right), len(left)))
        places[rows, columns] = np.arange(len(sets))[:, None]
        signs[rows, columns] = (-1.0) ** (halves - halves[0]).sum(1)
        tables = (torch.as_tensor(table, device=device) for table in (places, signs))
        return SumOfMinors(Minors.of(left, device), Minors.of(right, device), *tables)

    def form(self, weights: Tensor) -> Tensor:
        """The bilinear form ``(..., right, left)`` for weights ``(..., sets)``."""
        return weights.index_select(-1, self.places.flatten()).unflatten(-1, self.places.shape) * self.signs

    def real_values(self, form: Tensor, matrices: Tensor) -> Tensor:
        """The real part ``(..., P)`` of the sum, for matrices ``(rows, k, ..., P)``."""
        half = len(self.left.rows)
        left, right = self.left.values(matrices[:, :half]), self.right.values(matrices[:, half:])
        if not matrices.is_complex():
            return (form @ left.movedim(0, -2) * right.movedim(0, -2)).sum(-2)
        left, right = (torch.view_as_real(side).flatten(-2).movedim(0, -2) for side in (left, right))
        products = (form @ left * right).sum(-2)
        return products[..., ::2] - products[..., 1::2]
