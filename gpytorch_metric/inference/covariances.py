"""Covariance functions with their hyperparameters fixed at the values of one moment.

A GPyTorch kernel looks up its hyperparameters, and checks its points, at every call. Inference calls it
once per tile, in another precision, and sometimes after the user has changed it.
"""

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property, reduce
from typing import Any, Protocol

import gpytorch
import torch
from linear_operator import to_dense
from torch import Tensor

from ..compute.batches import along_rows, broadcast, concatenate
from ..compute.mirrored import mirrored_pairs
from ..compute.random import weighted_indices
from ..compute.recompute import hidden_sources, needing_gradients, tiled_pairs
from ..compute.sizes import tile_entries
from ..compute.transforms import is_traced, is_transformed
from ..inputs.columns import at_columns
from ..linalg.kronecker import KroneckerGram
from ..linalg.sparse.precision import SparsePrecision
from ..special.jets import Jet, Tangents
from ..special.tangent_frames import Frame
from .envelopes import Envelope
from .module_copies import snapshot
from .stock_derivatives import StockJets, with_smooth_distances

#: Up to this many rows, no structure is worth giving up a factor that grows.
STRUCTURED_ROWS = 256
_SAMPLE_ROWS, SAMPLE_COLUMNS = 4, 256
# Choosing among products of features adds an error of its own, which this many times more make up for.
_PRODUCT_FEATURES = 4
# Up to this size, keeping a light graph is cheaper than evaluating it again.
_KEPT_TILES = 6

#: A fixed function from prepared points ``(..., N, D)`` to features ``(..., N, F)``.
Features = Callable[[Tensor], Tensor]


class TangentSpace(Protocol):
    """What derivatives need of a space."""

    @property
    def is_flat(self) -> bool: ...

    def tangent_frame(self, x: Tensor) -> Frame: ...


#: The spaces that a covariance takes points from, each with its columns.
Factors = list[tuple[list[int], TangentSpace]]


class Covariance(ABC):
    """A pointwise covariance function."""

    #: Fresh tensors that the values depend on.
    parameters: Sequence[Tensor] = ()
    #: The rest of what the values depend on, compared with ``==``.
    definition: Any = None
    #: Whether the values may depend on more than ``parameters`` and ``definition``.
    opaque = False
    #: Whether the values are cut from a whole matrix.
    stored = False
    #: How many columns ``root`` has, where there is one.
    rank: int | None = None
    #: Whether each random feature is a draw of the process, over the root of their number.
    features_are_draws = False
    #: Whether the graph of ``between`` holds only a few numbers for each pair.
    is_light = False
    batch_shape = torch.Size()

    def prepare(self, points: Tensor) -> Tensor:
        """Check points and put them in the form that the other methods take. It uses no parameter."""
        return points

    @abstractmethod
    def between(self, x: Tensor, y: Tensor) -> Tensor:
        """The covariances of all pairs, for as many points as make one tile."""

    @abstractmethod
    def variance(self, x: Tensor) -> Tensor:
        """The variance at each point, in a shape that broadcasts to ``(..., N)``."""

    def along(self, x: Tensor, y: Tensor) -> Tensor:
        """The covariances of matching rows, ``(..., N)``."""
        return along_rows(self.between, x, y, len(self.batch_shape))

    def jet(self, x: Tangents, y: Tangents) -> Jet:
        """:meth:`between`, with its derivatives along the velocities of the prepared points."""
        raise TypeError("This kernel has no derivatives in its points, so it takes no Gradient.")

    def factors(self, columns: list[int]) -> Factors:
        """The spaces of the points, which are these ``columns`` of a larger row. Any others are flat."""
        return []

    @property
    def sources(self) -> Sequence[Tensor]:
        """All that the values are differentiable in. None is computed from another."""
        return self.parameters

    def matrix(self, x: Tensor, y: Tensor) -> Tensor:
        """The covariances of all pairs, for any number of points."""
        if is_traced() or self._keeps_graph(x, y):
            return self.between(x, y)
        if y is x and not self.opaque:
            return mirrored_pairs(self.between, x, None, self.batch_shape, self.sources)
        return tiled_pairs(
            self.between, x, y, self.batch_shape, sources=None if self.opaque else self.sources
        )

    def _keeps_graph(self, x: Tensor, y: Tensor) -> bool:
        if not (self.is_light and needing_gradients((x, y, *self.sources))):
            return False
        batch = broadcast(x.shape[:-2], y.shape[:-2], self.batch_shape).numel()
        return batch * x.shape[-2] * y.shape[-2] <= _KEPT_TILES * tile_entries(x.device)

    def random_features(
        self, count: int, generator: torch.Generator | None, prepared_like: Tensor
    ) -> Features:
        """About ``count`` features whose inner products estimate ``between`` without bias."""
        raise NotImplementedError(
            "Function samples need features of the kernel, which only this library's kernels and their "
            "multiples, sums and products have. Use ChordalKernel(Euclidean(dim), profile) in place of a "
            "stock kernel, or sample at fixed points with model(x).rsample()."
        )

    def root(self, x: Tensor) -> Tensor:
        """Features ``(..., N, rank)`` whose inner products are ``between`` exactly."""
        raise NotImplementedError

    def sparse_precision(self, observations: int | None) -> SparsePrecision | None:
        """The precision of the nodes that prepared points are weighted sums of, where that is sparse.

        :param observations: To have it only if the density of so many is faster with it.
        """
        return None

    def multiplier(self, x: Tensor, y: Tensor, count: int) -> Callable[[Tensor], Tensor] | None:
        """What multiplies ``matrix(x, y)`` with ``count`` columns, if that is faster than its entries are."""
        return None

    def kronecker(self, matrix: "NoisyGram") -> Callable[[], KroneckerGram] | None:
        """What gives its noisy Gram matrix in two factors, if it has that form and is solved faster so."""
        return None

    def markov_order(self) -> int | None:
        """``nu + 1/2``, if this is a half-integer Matern of one number, with unit variance."""
        return None

    def inverse_range(self) -> Tensor:
        """One over the lengthscale, where there is a ``markov_order``."""
        raise NotImplementedError

    def envelope(self) -> Envelope | None:
        """How the covariance falls with distance, if that is known. Without it, neighbours take a scan."""
        return None

    def sample(self, x: Tensor) -> Tensor:
        """Values that show whether an opaque covariance has changed, and what it is differentiable in."""
        return self.between(x[..., :_SAMPLE_ROWS, :], x[..., :SAMPLE_COLUMNS, :])


def picked(columns: list[int], active: list[int] | None) -> list[int]:
    """The ``columns`` that a kernel's ``active_dims`` select."""
    return columns if active is None else [columns[place] for place in active]


class ScaledCovariance(Covariance):
    """Another covariance times a scale."""

    def __init__(self, base: Covariance, scale: Tensor) -> None:
        self.base, self.scale = base, scale
        self.parameters = (*base.parameters, scale)
        self.definition = ("scaled", base.definition)
        self.opaque, self.rank, self.features_are_draws = base.opaque, base.rank, base.features_are_draws
        self.batch_shape, self.is_light = broadcast(base.batch_shape, scale.shape), base.is_light

    def prepare(self, points: Tensor) -> Tensor:
        return self.base.prepare(points)

    def between(self, x: Tensor, y: Tensor) -> Tensor:
        return self.base.between(x, y) * (self.scale[..., None, None] if self.scale.dim() else self.scale)

    def variance(self, x: Tensor) -> Tensor:
        return self.base.variance(x) * self.scale.unsqueeze(-1)

    def root(self, x: Tensor) -> Tensor:
        return self.base.root(x) * self.scale.sqrt()[..., None, None]

    def jet(self, x: Tangents, y: Tangents) -> Jet:
        return self.base.jet(x, y).times(self.scale[..., None, None])

    def factors(self, columns: list[int]) -> Factors:
        return self.base.factors(columns)

    def sparse_precision(self, observations: int | None) -> SparsePrecision | None:
        precision = None if self.scale.dim() else self.base.sparse_precision(observations)
        return precision and precision.scaled(self.scale)

    def multiplier(self, x: Tensor, y: Tensor, count: int) -> Callable[[Tensor], Tensor] | None:
        base = self.base.multiplier(x, y, count)
        return None if base is None else lambda columns: base(columns) * self.scale[..., None, None]

    def random_features(
        self, count: int, generator: torch.Generator | None, prepared_like: Tensor
    ) -> Features:
        base, root = (
            self.base.random_features(count, generator, prepared_like),
            self.scale.sqrt()[..., None, None],
        )
        return lambda x: base(x) * root


class CombinedCovariance(Covariance):
    """A sum or a product of covariances, each of its own columns of the points.

    :param parts: Each covariance with its columns, or with ``None`` for all of them.
    :param no_points: Zero rows of the points, which tell how wide each part's prepared points are.
    """

    def __init__(
        self,
        combine: Callable[[Any, Any], Any],
        parts: Sequence[tuple[Covariance, list[int] | None]],
        no_points: Tensor,
    ) -> None:
        self.combine = combine
        self.parts, self.columns = zip(*parts, strict=True)
        self.parameters = [parameter for part in self.parts for parameter in part.parameters]
        self.definition = (combine, [part.definition for part in self.parts], self.columns)
        self.opaque = any(part.opaque for part in self.parts)
        self.batch_shape = broadcast(*(part.batch_shape for part in self.parts))
        self.widths = [prepared.shape[-1] for prepared in self._prepare_each(no_points)]
        if combine is SUM and all(part.rank for part in self.parts):
            self.rank = sum(part.rank for part in self.parts)

    def root(self, x: Tensor) -> Tensor:
        sides = zip(self.parts, x.split(self.widths, -1), strict=True)
        return concatenate([part.root(points) for part, points in sides], -1, 2)

    def _prepare_each(self, points: Tensor) -> list[Tensor]:
        return [
            part.prepare(at_columns(points, columns))
            for part, columns in zip(self.parts, self.columns, strict=True)
        ]

    def prepare(self, points: Tensor) -> Tensor:
        return torch.cat(self._prepare_each(points), -1)

    def between(self, x: Tensor, y: Tensor) -> Tensor:
        xs = x.split(self.widths, -1)
        sides = zip(self.parts, xs, xs if y is x else y.split(self.widths, -1), strict=True)
        return reduce(self.combine, (part.between(rows, columns) for part, rows, columns in sides))

    def variance(self, x: Tensor) -> Tensor:
        sides = zip(self.parts, x.split(self.widths, -1), strict=True)
        return reduce(self.combine, (part.variance(rows) for part, rows in sides))

    def jet(self, x: Tangents, y: Tangents) -> Jet:
        sides = zip(self.parts, x.split(self.widths), y.split(self.widths), strict=True)
        return reduce(self.combine, (part.jet(rows, columns) for part, rows, columns in sides))

    def factors(self, columns: list[int]) -> Factors:
        parts = zip(self.parts, self.columns, strict=True)
        return [factor for part, active in parts for factor in part.factors(picked(columns, active))]

    def random_features(
        self, count: int, generator: torch.Generator | None, prepared_like: Tensor
    ) -> Features:
        examples = prepared_like.split(self.widths, -1)
        maps = [
            part.random_features(count, generator, x) for part, x in zip(self.parts, examples, strict=True)
        ]

        def each(x: Tensor) -> list[Tensor]:
            return [features(points) for features, points in zip(maps, x.split(self.widths, -1), strict=True)]

        if self.combine is SUM:
            return lambda x: concatenate(each(x), -1, 2)
        # The product has a feature for each choice of one from every part. Large ones are chosen more often.
        size, choices, weights = _PRODUCT_FEATURES * count, [], prepared_like.new_ones(())
        for features in each(prepared_like[..., :SAMPLE_COLUMNS, :]):
            energy = features.detach().square().flatten(0, -2).sum(0) + torch.finfo(features.dtype).tiny
            chances = (energy / energy.sum() + 1 / len(energy)) / 2
            choices.append(weighted_indices(chances, size, generator))
            weights = weights / chances[choices[-1]]
        weights = (weights / size).sqrt()
        return lambda x: reduce(
            PRODUCT,
            (features[..., chosen] for features, chosen in zip(each(x), choices, strict=True)),
            weights,
        )


SUM, PRODUCT = operator.add, operator.mul


class ForeignCovariance(Covariance):
    """Any pointwise GPyTorch kernel, through its ``forward``."""

    opaque = True

    def __init__(self, kernel: gpytorch.kernels.Kernel, dtype: torch.dtype) -> None:
        self.kernel, self.parameters = snapshot(kernel, dtype)
        self.definition = type(kernel)
        self.batch_shape, self.dtype = kernel.batch_shape, dtype

    @cached_property
    def _transformable(self) -> gpytorch.kernels.Kernel:
        # GPyTorch's distances compare their arguments, which vmap cannot, and have no forward mode.
        return with_smooth_distances(self.kernel, torch.finfo(self.dtype).eps ** (2 / 3))

    def _forward(self, x: Tensor, y: Tensor, diag: bool) -> Tensor:
        if is_transformed():
            with gpytorch.settings.lazily_evaluate_kernels(False), gpytorch.settings.trace_mode(True):
                return to_dense(self._transformable.forward(x, y, diag=diag)).to(x.dtype)
        with gpytorch.settings.lazily_evaluate_kernels(False):
            return to_dense(self.kernel.forward(x, y, diag=diag)).to(x.dtype)

    def between(self, x: Tensor, y: Tensor) -> Tensor:
        if x.shape[:-2] != y.shape[:-2]:
            # GPyTorch's own models always pass equal batch shapes, and some kernels count on it.
            batch = broadcast(x.shape[:-2], y.shape[:-2])
            x, y = x.expand(*batch, -1, -1), y.expand(*batch, -1, -1)
        return self._forward(x, y, diag=False)

    def variance(self, x: Tensor) -> Tensor:
        values = self._forward(x, x, diag=True)
        ignored_diag = values.dim() == max(x.dim(), len(self.batch_shape) + 2)
        return values.diagonal(dim1=-2, dim2=-1) if ignored_diag else values

    @cached_property
    def _jets(self) -> StockJets:
        return StockJets(self.kernel)

    def jet(self, x: Tangents, y: Tangents) -> Jet:
        return self._jets(x, y)


class LineMaternCovariance(ForeignCovariance):
    """GPyTorch's ``MaternKernel`` on points of one column."""

    def __init__(self, kernel: gpytorch.kernels.MaternKernel, dtype: torch.dtype) -> None:
        super().__init__(kernel, dtype)
        self.definition = type(kernel), kernel.nu

    def markov_order(self) -> int:
        return round(self.kernel.nu + 0.5)

    def inverse_range(self) -> Tensor:
        return self.kernel.lengthscale.reciprocal().reshape(())


class LinearCovariance(ForeignCovariance):
    """GPyTorch's ``LinearKernel`` on points of this ``width``."""

    def __init__(self, kernel: gpytorch.kernels.LinearKernel, dtype: torch.dtype, width: int) -> None:
        super().__init__(kernel, dtype)
        self.rank = width

    def root(self, x: Tensor) -> Tensor:
        return x * self.kernel.variance.sqrt()

    def between(self, x: Tensor, y: Tensor) -> Tensor:
        return self.root(x) @ self.root(y).mT

    def variance(self, x: Tensor) -> Tensor:
        return self.root(x).square().sum(-1)


class StoredCovariance(Covariance):
    """A whole covariance matrix. Its points are its row numbers."""

    opaque = stored = True

    def __init__(self, matrix: Tensor) -> None:
        self.values = matrix.view_as(matrix)
        self.parameters = (self.values,)
        self.batch_shape = matrix.shape[:-2]

    def all_points(self) -> Tensor:
        """Every row number, as points."""
        values = self.values
        return torch.arange(values.shape[-1], dtype=values.dtype, device=values.device).unsqueeze(-1)

    def between(self, x: Tensor, y: Tensor) -> Tensor:
        return self.values[..., x.long(), y.long().mT]

    def variance(self, x: Tensor) -> Tensor:
        return self.values.diagonal(dim1=-2, dim2=-1)[..., x.long().squeeze(-1)]

    def matrix(self, x: Tensor, y: Tensor) -> Tensor:
        return self.between(x, y)

    def sample(self, x: Tensor) -> Tensor:
        return self.between(x, x)


class NoisyGram:
    """``covariance(points, points) + diag(noise)``, as a ``SymmetricMatrix``.

    :param points: Prepared points, ``(..., n, D)``.
    :param noise: Variances, ``(..., n)``.
    """

    def __init__(self, covariance: Covariance, points: Tensor, noise: Tensor) -> None:
        self.points = points
        self._describe(covariance, points, noise)
        # Which tensors an opaque covariance depends on shows only while autograd is as it is now.
        self.sources  # noqa: B018

    @classmethod
    def at_sites(cls, covariance: Covariance, sites: Tensor, noise: Tensor) -> "NoisyGram":
        """The matrix at sites that are prepared only if a solver reads ``points``."""
        matrix = object.__new__(cls)
        matrix._describe(covariance, sites, noise)
        return matrix

    def _describe(self, covariance: Covariance, like: Tensor, noise: Tensor) -> None:
        self.covariance, self.like, self.noise, self.stored = covariance, like, noise, covariance.stored
        self.size = like.shape[-2]
        self.batch_shape = broadcast(covariance.batch_shape, like.shape[:-2], noise.shape[:-1])

    @cached_property
    def points(self) -> Tensor:
        return self.covariance.prepare(self.like)

    def points_at(self, rows: slice) -> Tensor:
        """Some rows of ``points``, without preparing the others."""
        if "points" in vars(self):
            return self.points[..., rows, :]
        return self.covariance.prepare(self.like[..., rows, :])

    @cached_property
    def sources(self) -> Sequence[Tensor]:
        covariance = self.covariance
        known = (*covariance.sources, self.points, self.noise)
        if covariance.opaque and not covariance.stored and self.size and torch.is_grad_enabled():
            return (*known, *hidden_sources(covariance.sample(self.points), known))
        return known

    def among(self, rows: Tensor | None) -> "NoisyGram":
        """The matrix of some rows, or of all for ``None``."""
        if rows is None:
            return self
        return NoisyGram(self.covariance, self.points[..., rows, :], self.noise[..., rows])

    def block(self, rows: slice, columns: slice) -> Tensor:
        return self.covariance.between(self.points[..., rows, :], self.points[..., columns, :])

    def corner(self, rows: slice) -> Tensor:
        points = self.points[..., rows, :]
        return self.covariance.between(points, points) + torch.diag_embed(self.noise[..., rows])

    def last_rows(self, start: int) -> Tensor | None:
        entries = self.batch_shape.numel() * (self.size - start) * self.size
        # GPyTorch's kernels are exact on the diagonal only when both arguments are the same.
        if self.covariance.opaque or entries > tile_entries(self.like.device):
            return None
        rows = self.covariance.between(self.points[..., start:, :], self.points)
        if rows.shape[:-2] != self.batch_shape:
            rows = rows.expand(*self.batch_shape, -1, -1).contiguous()
        rows.diagonal(start, -2, -1).add_(self.noise[..., start:])
        return rows
