"""What each row of a model's data measures: a value, a slope or an average."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..compute.batches import concatenate, unexpand
from .functionals import SLOPE, VALUE, Terms, measured


class Functionals(NamedTuple):
    """What each of some rows measures at or around its point."""

    #: ``(..., n, D)``, and zero but for slopes.
    velocities: Tensor
    #: Whole numbers, ``(..., n)``.
    kinds: Tensor
    terms: Terms

    @staticmethod
    def values(x: Tensor) -> Functionals:
        """The values at the points ``x``."""
        count, width = x.shape[-2:]
        zeros, whole = x.new_zeros(count, width, dtype=torch.float64), x.new_zeros(count, dtype=torch.long)
        return Functionals(zeros, whole, Terms(zeros[:0], zeros[:0, 0], whole[:0]))

    @staticmethod
    def slopes(x: Tensor, velocities: Tensor) -> tuple[Tensor, Functionals]:
        """Each row's point, and the slopes along ``velocities`` ``(..., n, d, D)``, point by point."""
        rows = x.repeat_interleave(velocities.shape[-2], -2)
        blank = Functionals.values(rows)
        return rows, blank._replace(velocities=velocities.flatten(-3, -2), kinds=blank.kinds + SLOPE)

    @staticmethod
    def averages(x: Tensor, weights: Tensor) -> tuple[Tensor, Functionals]:
        """Each row's heaviest point, and the averages of ``x`` ``(..., k, m, D)`` that ``weights`` give."""
        rows = x.take_along_dim(weights.abs().argmax(-1)[..., None, None], -2).squeeze(-2)
        kinds = torch.arange(1, rows.shape[:-1].numel() + 1, device=x.device).view(rows.shape[:-1])
        used = weights != 0
        terms = Terms(x[used].double(), weights[used], kinds.unsqueeze(-1).expand_as(used)[used])
        return rows, Functionals.values(rows)._replace(kinds=unexpand(kinds, 1), terms=terms)

    def after(self, earlier: Functionals) -> Functionals:
        """These rows, with the ``earlier`` terms in front of their own."""
        shift = earlier.terms.owners[-1:].sum()
        shifted = self.terms._replace(owners=self.terms.owners + shift)
        terms = Terms(*map(torch.cat, zip(earlier.terms, shifted, strict=True)))
        return self._replace(kinds=self.kinds + shift * (self.kinds > VALUE), terms=terms)

    def followed_by(self, new: Functionals) -> Functionals:
        new = new.after(self)
        velocities = concatenate((self.velocities, new.velocities), -2, 2)
        return Functionals(velocities, concatenate((self.kinds, new.kinds), -1, 1), new.terms)

    def select(self, rows: slice | Tensor) -> Functionals | None:
        """Some of the rows, or ``None`` if those are all values."""
        kinds = self.kinds[..., rows]
        if not kinds.any():
            return None
        kept = torch.isin(self.terms.owners, kinds)
        terms = Terms(*(part[kept] for part in self.terms))
        return Functionals(self.velocities[..., rows, :], kinds, terms)

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Functionals:
        """These rows with every tensor passed through ``function``."""
        terms = Terms(*map(function, self.terms))
        return Functionals(function(self.velocities), function(self.kinds), terms)

    def on_columns(self, columns: list[int] | None) -> Functionals:
        """As a kernel with these ``active_dims`` sees them."""
        if columns is None:
            return self
        terms = self.terms._replace(points=self.terms.points[:, columns])
        return self._replace(velocities=self.velocities[..., columns], terms=terms)

    def sites(self, points: Tensor) -> Tensor:
        parts = points, self.velocities.to(points.dtype), self.kinds.unsqueeze(-1).to(points.dtype)
        return concatenate(parts, -1, 2)

    def of(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """What each row measures of a ``function`` from points ``(..., n, D)`` to numbers ``(..., n, c)``."""
        return measured(function, x, self.velocities, self.kinds, self.terms)
