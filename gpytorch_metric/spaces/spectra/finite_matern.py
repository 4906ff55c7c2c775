"""Matern kernels of a sparse Laplacian: through its eigenvectors, or as a sum of its resolvents or powers.

A prepared point is a weighted sum of ``S`` nodes: their numbers, and then their weights. Nodes past the
Laplacian's are independent of all others, with unit variance.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...compute.batches import concatenate
from ...compute.recompute import in_pieces
from ...compute.sizes import chunk_entries, require_host_memory
from ...compute.transforms import host_values, is_traced
from ...linalg.host_autograd import from_host, linear_on_host
from ...linalg.sparse.precision import SparsePrecision, at_nodes, stencils, values_at
from ..pairing import MATCHING, Pairing
from .base import Features, Matern, MaternWeights, UnresolvedLengthscaleError, on_device
from .given import weighted_products

if TYPE_CHECKING:
    from ...linalg.sparse.entries import Entries
    from ...linalg.sparse.expansions import Function
    from ...linalg.sparse.operator import SparseOperator

# A higher power of the Laplacian is neither sparse nor well conditioned.
_HIGHEST_POWER = 3
_STEEP_NU = 5
# So many solves take little longer than one, and their entries are kept.
_FEW_SOLVES = 8


class Basis(NamedTuple):
    eigenvalues: Tensor
    #: Orthonormal columns, with a row for each node.
    vectors: Tensor
    #: Values that stand for the eigenvalues that are left out, and how many each stands for.
    dropped: Tensor
    dropped_counts: Tensor
    #: Each node's share of their variance.
    dropped_at: Tensor

    def shares(self, weights: MaternWeights, dimension: float) -> tuple[Tensor, Tensor]:
        """The variance of each eigenvector ``(*batch, K)``, and of all that are left out ``(*batch, 1)``."""
        dropped = weights.log(self.dropped, dimension) + self.dropped_counts.log()
        shares = torch.cat((weights.log(self.eigenvalues, dimension), dropped), -1).softmax(-1)
        return shares[..., : len(self.eigenvalues)], shares[..., len(self.eigenvalues) :].sum(
            -1, keepdim=True
        )


def _inside(x: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The nodes and the weights of the part of each point that the Laplacian covers."""
    nodes, weights = stencils(x)
    return nodes * (nodes < size), weights * (nodes < size)


def _rows(vectors: Tensor, x: Tensor) -> Tensor:
    nodes, weights = _inside(x, len(vectors))
    terms = vectors[nodes].to(x.dtype) * weights.unsqueeze(-1)
    return terms.squeeze(-2) if nodes.shape[-1] == 1 else terms.sum(-2)


def _independent(x: Tensor, y: Tensor, pairing: Pairing, counted: Tensor) -> Tensor:
    """The covariance where each node is independent, with the variances ``counted`` at those of ``x``."""
    width = x.shape[-1] // 2
    x, y = pairing.align(torch.cat((x[..., :width], x[..., width:] * counted), -1), y)
    same = x[..., :width, None] == y[..., None, :width]
    return (same * x[..., width:, None] * y[..., None, width:]).sum((-2, -1))


class EigenMatern(Matern):
    """The variance of eigenvectors that are left out stays with each node, as noise of its own.

    :param total: The number of nodes, with those past the Laplacian's.
    """

    def __init__(
        self, basis: Basis, total: int, weights: MaternWeights, dimension: float, dtype: torch.dtype
    ) -> None:
        self.basis, self.total, self.size = basis, total, len(basis.vectors)
        self.tables = [share.unsqueeze(-2).to(dtype) for share in basis.shares(weights, dimension)]

    def values(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        (shares, dropped), basis = self.tables, self.basis
        left, right = _rows(basis.vectors, x), _rows(basis.vectors, y)
        values = weighted_products(left, right, shares, pairing)
        nodes = stencils(x)[0]
        if len(basis.dropped):
            independent = _independent(x, y, pairing, self._dropped_at(nodes).to(x.dtype))
            values = values + independent * (dropped.squeeze(-1) if pairing is MATCHING else dropped)
        return values + _independent(x, y, pairing, nodes >= self.size) if self.total > self.size else values

    def _dropped_at(self, nodes: Tensor) -> Tensor:
        return self.basis.dropped_at[nodes * (nodes < self.size)] * (nodes < self.size)

    def variance(self, x: Tensor) -> Tensor:
        # Each point gathers a row of the eigenvectors.
        x, per_point = x.view_as(x), x.shape[:-2].numel() * x.shape[-1] * len(self.basis.eigenvalues)

        def piece(rows: slice) -> Tensor:
            return self.values(x[..., rows, :], x[..., rows, :], MATCHING)

        step = chunk_entries(x.device) // max(per_point, 1)
        if is_traced() or step >= x.shape[-2]:
            return piece(slice(None))
        return in_pieces(piece, x.shape[-2], step, -1, (x, *self.tables))

    def features(self, count: int, rng: np.random.Generator) -> Features:
        """The eigenvectors; and up to ``count`` more, each shared by some nodes' own noise with any signs."""
        (shares, dropped), vectors = self.tables, self.basis.vectors
        first = 0 if len(self.basis.dropped) else self.size
        count = min(count, self.total - first)
        slots, signs = np.zeros((2, self.total))
        slots[first:], signs[first:] = (
            rng.permutation(self.total - first) % max(count, 1),
            rng.choice((-1, 1), self.total - first),
        )
        slot_of, sign_of = on_device(slots, vectors), on_device(signs, vectors)

        def features(x: Tensor) -> Tensor:
            smooth = _rows(vectors, x) * shares.sqrt().to(x.dtype)
            if not count:
                return smooth
            nodes, weights = stencils(x)
            sizes = (
                weights * sign_of[nodes] * (dropped * self._dropped_at(nodes) + (nodes >= self.size)).sqrt()
            )
            chosen = slot_of[nodes].unsqueeze(-1) == torch.arange(count, device=x.device)
            return concatenate((smooth, (sizes.unsqueeze(-1) * chosen).sum(-2).to(x.dtype)), -1, 2)

        return features


class ExpandedMatern(Matern):
    """The whole spectrum, without eigenvectors. Nothing is computed before a value is asked for.

    :param total: The number of nodes, with those past the Laplacian's.
    """

    features_are_draws = True

    def __init__(
        self, operator: SparseOperator, total: int, weights: MaternWeights, dimension: float
    ) -> None:
        self.operator, self.total, self.weights, self.dimension = operator, total, weights.viewed(), dimension
        self.tables = [table for table in self.weights if table is not None]
        self.like = weights.lengthscale

    def _weight(self, eigenvalues: Tensor, power: float = 1) -> Tensor:
        """Relative to the weight of the lowest eigenvalue, which then cannot underflow."""
        lowest = eigenvalues.new_full((1,), 0 if self.operator.null.dimension else self.operator.bounds[0])
        logs = self.weights.log(eigenvalues, self.dimension) - self.weights.log(lowest, self.dimension)
        return (power * logs).exp()

    @torch.no_grad()
    def _entries_for(self, function: Function) -> Entries:
        steep = self.weights.nu is None or bool((self.weights.nu > _STEEP_NU).any())
        if (entries := self.operator.entries_for(function, self.like, steep)) is None:
            raise UnresolvedLengthscaleError(
                f"At lengthscale {self.like.max().item():.3g}, the kernel on these {self.operator.size:,} "
                "nodes cannot be computed accurately: the Laplacian's eigenvalues span too wide a range. "
                "Use a shorter lengthscale, or on a graph normalized=True."
            )
        return entries

    @cached_property
    def _entries(self) -> Entries:
        return self._entries_for(self._weight)

    def _trace(self, coefficients: Tensor) -> Tensor:
        return coefficients @ self.like.new_tensor(self._entries.expansion.traces[:, None])

    def _coefficients(self) -> Tensor:
        """``(*batch, K)``. Each tile needs a graph of its own, so they are not kept."""
        coefficients = self._entries.expansion.coefficients(self._weight, self.like)
        return coefficients / self._trace(coefficients)

    def values(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        if pairing is MATCHING and (x is y or (x.shape == y.shape and stencils(x)[0].equal(stencils(y)[0]))):
            return self._within(x, y)
        (i, left), (j, right) = (_inside(side, self.operator.size) for side in pairing.align(x, y))
        count, trailing = self.like.numel(), 3 if pairing is MATCHING else 4
        which = np.arange(count).reshape(*self.like.shape, *[1] * trailing)
        pairs = which, host_values(i)[..., None], host_values(j)[..., None, :]
        sums = linear_on_host(
            partial(self._entries.sums, *pairs),
            partial(self._entries.adjoint, *pairs, count),
            self._coefficients().reshape(count, -1),
        )
        return self._weighted(sums, left, right, x, y, pairing)

    def _within(self, x: Tensor, y: Tensor) -> Tensor:
        """The covariance of matching points that are made of the same nodes."""
        (nodes, left), (_, right) = _inside(x, self.operator.size), _inside(y, self.operator.size)
        # A corner past the Laplacian has no weight, and borrows the number of one that has.
        corners = host_values(nodes.where(stencils(x)[0] < self.operator.size, nodes.amax(-1, keepdim=True)))
        terms = self._entries.nearby(*np.broadcast_arrays(corners[..., None], corners[..., None, :]))
        sums = (on_device(terms, x).flatten(-4, -2) @ self._coefficients().unsqueeze(-1)).squeeze(-1)
        return self._weighted(sums.unflatten(-1, terms.shape[-4:-1]), left, right, x, y, MATCHING)

    def _weighted(
        self, sums: Tensor, left: Tensor, right: Tensor, x: Tensor, y: Tensor, pairing: Pairing
    ) -> Tensor:
        values = (sums.to(x.dtype) * left.unsqueeze(-1) * right.unsqueeze(-2)).sum((-2, -1))
        if self.total > self.operator.size:
            return values + _independent(x, y, pairing, stencils(x)[0] >= self.operator.size)
        return values

    def variance(self, x: Tensor) -> Tensor:
        return self._within(x, x)

    def multiplier(self, x: Tensor, y: Tensor, count: int) -> Callable[[Tensor], Tensor] | None:
        """Entries cost a solve for each point on one side, and a product only one for each column."""
        if self.like.dim() or y.dim() > 2 or count + _FEW_SOLVES >= min(len(y), x.shape[:-1].numel()):
            return None

        def multiply(columns: Tensor) -> Tensor:
            pulls, size = at_nodes(y, columns, self.total), self.operator.size
            inside = self._entries.expansion.times(self._coefficients(), pulls[:size].flatten(1))
            return values_at(
                x, torch.cat((inside.to(pulls).view_as(pulls[:size]), pulls[size:])).movedim(0, -2)
            )

        return multiply

    @torch.no_grad()
    def features(self, count: int, rng: np.random.Generator) -> Features:
        """Independent draws from the prior, over the root of their number."""
        purpose, size = f"Drawing {count:,} functions on {self.total:,} nodes", self.operator.size
        require_host_memory(4 * self.like.numel() * self.total * count, purpose, "Ask for fewer.")
        white = rng.standard_normal((self.total, count)) / math.sqrt(count)
        draws = np.repeat(white[None], self.like.numel(), 0)
        draws[:, :size] = self._root_times(white[:size])
        table = on_device(draws, self.like).view(*self.like.shape, self.total, count)
        return lambda x: values_at(x, table).to(x.dtype)

    def _root_times(self, white: np.ndarray) -> np.ndarray:
        if (whole := self._whole_power()) is not None:
            power, time = whole
            trace = self._spectral_sums(power, time)[0].item()
            return self.operator.shifted_draws(time.item(), power, white) / math.sqrt(trace)
        root = partial(self._weight, power=0.5)
        expansion = self._entries_for(root).expansion
        traces = self._trace(self._entries.expansion.coefficients(self._weight, self.like))
        coefficients = (expansion.coefficients(root, self.like) / traces.sqrt()).reshape(-1, expansion.count)
        return expansion.sum_of(expansion.products(white), host_values(coefficients), white.shape)

    def _whole_power(self) -> tuple[int, Tensor] | None:
        """If the precision is a low, fixed power of a sparse ``I + time L``: that power, and ``time``."""
        nu = self.weights.nu
        if nu is None or nu.requires_grad or nu.dim() or self.operator.pattern is None:
            return None
        power = nu.item() + self.dimension / 2
        return (int(power), self.weights.time / nu) if power in range(1, _HIGHEST_POWER + 1) else None

    def sparse_precision(self, observations: int | None) -> SparsePrecision | None:
        if (whole := self._whole_power()) is None or self.operator.pattern is None:
            return None
        (power, time), operator, entries = whole, self.operator, self.operator.pattern.entries
        # A table of all terms at the observed nodes is faster for as long as it is the smaller.
        if observations is not None and 5 * observations**2 < power**1.5 * entries:
            return None
        if (powers := operator.powers(power, self.total)) is None:
            return None
        scale, log_determinant = self._spectral_sums(power, time)
        factors = [scale * math.comb(power, k) * time**k for k in range(power + 1)]

        def times(fields: Tensor) -> Tensor:
            inside, laplacian = fields[: operator.size], operator.matrix.dot
            for _ in range(power):
                inside = inside + time * linear_on_host(laplacian, laplacian, inside)
            return torch.cat((scale * inside, fields[operator.size :]))

        return SparsePrecision(
            powers.rows,
            powers.columns,
            torch.cat((*factors, torch.ones_like(scale))) @ on_device(powers.values, self.like),
            (operator.size * scale.log() + power * log_determinant).squeeze(),
            powers.pattern,
            times,
        )

    def _spectral_sums(self, power: int, time: Tensor) -> tuple[Tensor, Tensor]:
        """The trace of ``A^-power`` and the log-determinant of ``A = I + time L``."""

        def total(function: Function) -> Tensor:
            return self._trace(self._entries.expansion.coefficients(function, self.like))

        def trace(power: int) -> Tensor:
            return total(lambda eigenvalues: (1 + time * eigenvalues) ** -power)

        if power > 2 or self.operator.has_traces:
            return trace(power), total(lambda eigenvalues: torch.log1p(time * eigenvalues))
        # One lengthscale needs no expansion. A gradient is taken to try others, and then one pays.
        value, size = time.item(), self.operator.size
        log_determinant, *traces = self.operator.shifted_sums(value)

        def pullback(gradient: np.ndarray) -> list[np.ndarray]:
            slopes = power * (trace(power + 1) - trace(power)).item(), size - traces[0]
            return [np.array([gradient @ slopes / value])]

        sums = from_host(np.array([traces[power - 1], log_determinant]), pullback, time)
        return sums[:1], sums[1:]
