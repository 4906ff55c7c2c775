"""Smooth functions of the point, for the logarithms of hyperparameters that vary."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from ..compute.norms import pairwise_squares
from ..compute.transforms import is_traced, is_transformed
from ..inputs import as_floats, require_finite
from ..inputs.columns import at_columns
from ..inputs.covariates import chosen_columns, covariates_at, place_of
from ..inputs.schema import Schema
from ..spaces import Space
from ..spaces.euclidean import EmbeddedSpace
from .extrinsic import Embedding
from .theorems import parts_with_columns

Covariates = Callable[[Tensor], Any] | Sequence[str | int] | None

# The centres are chosen among this many points for each.
_CANDIDATES_PER_CENTRE = 12
_LLOYD_ROUNDS = 4
# A bump's deviation is this share of the distance from its centre to the third closest one.
_WIDTH_SHARE = 0.55
# The squared distance, in widths, that stands for an infinite one, as between two parts of a graph.
_FARTHEST = 1e30
# Points whose bumps are held at once.
_ROWS_AT_ONCE = 4096


class _Factor(NamedTuple):
    """A space on some columns of the points. Plain coordinates have ``None`` for it."""

    space: Space | None
    columns: list[int] | None

    def coordinates(self, x: Tensor) -> Tensor | None:
        """Coordinates whose Euclidean distance is the factor's, if it has any."""
        points = at_columns(x, self.columns)
        if self.space is None:
            return points
        return self.space.prepare(points) if isinstance(self.space, EmbeddedSpace) else None


def _factors(kernel: Kernel) -> Iterator[tuple[_Factor, Kernel]]:
    """Each distinct space of a kernel, with the first part that has a lengthscale on it."""
    seen: list[_Factor] = []
    for part, columns in parts_with_columns(kernel):
        if not part.has_lengthscale:
            continue
        space = getattr(part, "space", None)
        # A learned embedding would move the bumps while it is trained.
        space = space.domain if isinstance(space, Embedding) else space
        if space is not None:
            # Chords are smooth everywhere, and faster than geodesics.
            with suppress(NotImplementedError):
                space = space.chordal if isinstance(space.chordal, EmbeddedSpace) else space
        if (factor := _Factor(space, columns)) not in seen:
            seen.append(factor)
            yield factor, part


def _spread_medoids(squares: Tensor, count: int) -> Tensor:
    """Up to ``count`` distinct points that are central to their cells, from the squared distances of all."""
    chosen = [squares.sum(-1).argmin()]
    gaps = squares[chosen[0]]
    while len(chosen) < count and gaps.max() > 0:
        chosen.append(gaps.argmax())
        gaps = gaps.minimum(squares[chosen[-1]])
    centres = torch.stack(chosen)
    for _ in range(_LLOYD_ROUNDS):
        cells = squares[centres].argmin(0)
        costs = squares.where(cells == cells.unsqueeze(-1), 0).sum(-1)
        members = cells == torch.arange(len(centres), device=cells.device).unsqueeze(-1)
        centres = costs.where(members, torch.inf).argmin(-1)
    return centres


class SmoothFields(nn.Module):
    """Some functions of the point: weighted bumps that sum to one, plus linear terms in covariates.

    They are zero until ``fit`` has placed the bumps and found the weights. Those are buffers, so that an
    optimiser of the other hyperparameters leaves them alone. Far from the data the fields level off.

    :param names: What each function is the logarithm of.
    """

    centres: Tensor
    widths: Tensor
    #: The factor on each coordinate, or on the distance of each space that has no coordinates.
    stretches: Tensor
    #: For each covariate that is a column: its place, and the level that it indicates or else infinity.
    terms: Tensor
    #: The least and the greatest value of each covariate in the data, its mean and its deviation.
    covariate_scales: Tensor
    #: A row for each bump and then each covariate, and a column for each field.
    weights: Tensor

    def __init__(self, names: Sequence[str], covariates: Covariates) -> None:
        super().__init__()
        self.names = tuple(names)
        self.function = covariates if callable(covariates) else None
        self.chosen = [] if covariates is None or self.function else chosen_columns(covariates, "covariates")
        #: The points' columns, which a model passes on.
        self.columns = Schema()
        #: The spaces of the bumps, from the time that there are weights.
        self.factors: tuple[_Factor, ...] | None = None
        for name in ("centres", "widths", "stretches", "terms", "covariate_scales", "weights"):
            self.register_buffer(name, torch.zeros(0))

    def on(self, kernel: Kernel) -> SmoothFields:
        """These fields. If their weights have just been loaded, they take the spaces of this kernel."""
        if self.factors is None and not self.is_constant:
            self.factors = tuple(factor for factor, _ in _factors(kernel))
        return self

    def with_columns(self, columns: Schema) -> None:
        """Read points by these columns.

        :raises ValueError: If the fields have been fitted to a table with others.
        """
        if not self.is_constant and columns.names and self.columns.names not in ((), columns.names):
            raise ValueError(
                f"The fields were fitted to the columns {list(self.columns)}, and these points have "
                f"{list(columns)}. Put them in that order, or build a new kernel and noise."
            )
        self.columns = columns if columns.names or columns.levels else self.columns

    @property
    def is_constant(self) -> bool:
        """Whether there are no weights, so that all fields are zero."""
        return not len(self.weights)

    def clear(self) -> None:
        """Make all fields zero."""
        self.factors = None
        for name, buffer in self.named_buffers(recurse=False):
            setattr(self, name, buffer.new_zeros(0))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any, **options: Any) -> None:
        # The number of bumps follows the data.
        for name, buffer in self.named_buffers(recurse=False):
            if prefix + name in state_dict:
                setattr(self, name, buffer.new_zeros(state_dict[prefix + name].shape))
        super()._load_from_state_dict(state_dict, prefix, *arguments, **options)

    def read(self, x: Any, device: torch.device) -> Tensor:
        """A user's points as floats ``(..., m, D)``, with a data frame read by name."""
        points = as_floats(self.columns.read(x), "x", device)
        if points.dim() < 2:
            width = 1 if self.is_constant else self.centres.shape[-1]
            points = points.reshape(-1, width if points.numel() == width else 1)
        require_finite(points, "x", row_dims=1)
        return points

    def chosen_places(self, width: int) -> list[int]:
        """Where the covariates are in points of this width."""
        return [place_of(column, self.columns, width, "field") % width for column in self.chosen]

    def _terms_in(self, x: Tensor) -> Tensor:
        """A term for each chosen column of numbers, and for each level that the data has in the others."""
        levels = self.columns.levels
        terms = [
            (place, number)
            for place in self.chosen_places(x.shape[-1])
            for number in (x[:, place].unique().tolist() if levels and levels[place] else [math.inf])
        ]
        return x.new_tensor(terms).reshape(-1, 2)

    def _covariates(self, x: Tensor) -> Tensor:
        """Their values at points ``(..., n, D)``, as ``(..., n, p)``."""
        if self.function is not None:
            return covariates_at(self.function, x, "field").to(x.dtype)
        places, numbers = self.terms.unbind(-1)
        values = x[..., places.long()]
        return values.where(numbers.isinf(), values == numbers)

    def centre_distances(self) -> Tensor:
        """The distances among the centres of the bumps, in float64."""
        return self._squares(self.centres.double(), self.centres.double()).sqrt()

    def _squares(self, x: Tensor, centres: Tensor) -> Tensor:
        """The squared distances from points to centres, summed over the factors."""
        total, start = x.new_zeros(*x.shape[:-1], len(centres)), 0
        for factor in self.factors or ():
            coordinates = factor.coordinates(x)
            stretch = self.stretches[start:][: 1 if coordinates is None else coordinates.shape[-1]].to(
                x.dtype
            )
            if coordinates is None:
                sides = at_columns(x, factor.columns), at_columns(centres, factor.columns)
                total = total + (factor.space.pairwise(*sides) * stretch).square()  # type: ignore[union-attr]
            else:
                # Scaling rounds, which far from the origin would swamp the differences between points.
                fixed = factor.coordinates(centres)
                assert fixed is not None
                total = total + pairwise_squares(
                    (coordinates - fixed[0]) * stretch, (fixed - fixed[0]) * stretch
                )
            start += len(stretch)
        return total.clamp_max(_FARTHEST)

    @torch.no_grad()
    def place(self, x: Tensor, kernel: Kernel, count: int) -> None:
        """Spread up to ``count`` bumps over the points ``x`` ``(n, D)``, with weights of zero.

        :param x: In a scattered order.
        :param kernel: Its lengthscales weigh the columns and the spaces against each other.
        """
        dtype, x, stretches = self.weights.dtype, x.double(), [x.new_zeros(0)]
        self.factors = tuple(factor for factor, _ in _factors(kernel))
        for factor, part in _factors(kernel):
            coordinates, lengths = factor.coordinates(x[:1]), part.lengthscale.flatten().double()
            width = 1 if coordinates is None else coordinates.shape[-1]
            stretches.append(
                (lengths if len(lengths) == width else lengths.mean().expand(width)).reciprocal()
            )
        self.stretches = torch.cat(stretches).to(dtype)
        sample = x[: _CANDIDATES_PER_CENTRE * count]
        squares = self._squares(sample, sample)
        rows = _spread_medoids(squares, count)
        gaps = squares[rows][:, rows].sort().values[:, min(3, len(rows) - 1)].sqrt()
        self.centres = sample[rows].to(dtype)
        self.widths = (_WIDTH_SHARE * gaps).where(gaps > 0, 1).to(dtype)
        self.terms = self._terms_in(x).to(dtype)
        values = self._covariates(x)
        mean = values.mean(0)
        deviation = (values - mean).square().mean(0).sqrt()
        varies = values.amax(0) > values.amin(0)
        scales = values.amin(0), values.amax(0), mean, deviation.where(varies, torch.inf)
        self.covariate_scales = torch.stack(scales).to(dtype)
        self.weights = self.centres.new_zeros(len(rows) + values.shape[-1], len(self.names))

    def basis(self, x: Tensor) -> Tensor:
        """The bumps and then the standardised covariates at points ``(..., n, D)``."""
        if x.shape[-1] != self.centres.shape[-1]:
            raise ValueError(
                f"Every row of x has {x.shape[-1]} numbers, but the fields were fitted to points of "
                f"{self.centres.shape[-1]}. Pass all the columns of the training points."
            )
        rates = -0.5 / self.widths.to(x.dtype).square()
        bumps = (self._squares(x, self.centres.to(x.dtype)) * rates).softmax(-1)
        least, greatest, mean, deviation = self.covariate_scales.to(x.dtype)
        if not len(mean):
            return bumps
        # An exponential of a linear term is not to be extrapolated.
        return torch.cat((bumps, (self._covariates(x).clamp(least, greatest) - mean) / deviation), -1)

    def forward(self, x: Tensor) -> Tensor:
        """The fields at points ``(..., n, D)``, as ``(..., n, fields)``."""
        if self.is_constant or not x.numel():
            return x.new_zeros(*x.shape[:-1], len(self.names))
        weights = self.weights.to(x.dtype)
        # A trace would keep the number of parts.
        parts = [x] if is_traced() else x.split(_ROWS_AT_ONCE, -2)
        return torch.cat([self.basis(part) @ weights for part in parts], -2)

    def greatest(self) -> Tensor:
        """A bound on each field at any point."""
        bumps, slopes = self.weights[: len(self.centres)], self.weights[len(self.centres) :]
        least, greatest, mean, deviation = self.covariate_scales.unsqueeze(-1)
        ends = (slopes * (end - mean) / deviation for end in (least, greatest))
        return bumps.amax(0) + torch.maximum(*ends).sum(0)

    def definition(self) -> Any:
        """All that the values depend on, for a comparison with ``==``."""
        numbers = torch.cat([buffer.flatten() for buffer in self.buffers(recurse=False)]).tolist()
        if self.function is not None and not is_transformed():
            # A function may read any tensor, so only its values show that it has changed.
            numbers += self._covariates(self.centres).flatten().tolist()
        return numbers, self.factors, self.function
