"""geoopt's manifolds as spaces. Importing geoopt is slow, so ``as_space`` loads this file on first use."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from numbers import Integral
from typing import Any

import geoopt
import numpy as np
import torch
from torch import Tensor, nn

from ...compute.norms import masked_power
from ...compute.recompute import needing_gradients, tiled_pairs
from ...inputs import as_matching_floats
from ...special.tangent_frames import Frame
from ...validity import Validity
from ..base import Space
from ..geodesics.base import Geodesics, ProductGeodesics
from ..geodesics.given import GivenGeodesics
from ..hyperbolic import Hyperbolic
from ..pairing import ALL_PAIRS, MATCHING, PairedSpace, Pairing
from ..spectra.base import Features, Matern, MaternWeights, Spectrum
from ..spectra.radial import RadialSpectrum
from ..sphere import Sphere
from . import factors as kinds
from .factors import Factor
from .geodesics import geodesics_of
from .manifolds import FlatManifold

Shape = tuple[int, ...] | None

# geoopt stores its numbers in float32, some through a softplus.
_STORAGE_ERROR = 4e-7


class PicklableScaled(geoopt.Scaled):
    """A ``Scaled`` with the scale of another. geoopt's own recurses without end when it is unpickled."""

    def __init__(self, base: geoopt.Manifold, scale: Tensor) -> None:
        learnable = isinstance(scale, nn.Parameter)
        super().__init__(base, learnable=learnable)
        setattr(self, "_log_scale" if learnable else "_scale", scale)

    def __reduce__(self) -> tuple[Any, ...]:
        return PicklableScaled, (self.base, _stored_scale(self))


def _stored_scale(scaled: geoopt.Scaled) -> Tensor:
    return next(scaled.parameters(recurse=False), scaled.scale)


def _picklable(manifold: Any) -> Any:
    """A manifold with these very parameters, in a form that pickles."""
    if type(manifold) is geoopt.Scaled:
        return PicklableScaled(_picklable(manifold.base), _stored_scale(manifold))
    if type(manifold) in (geoopt.ProductManifold, geoopt.StereographicProductManifold):
        return type(manifold)(*zip(map(_picklable, manifold.manifolds), manifold.shapes, strict=True))
    return manifold


def _number(value: Tensor, owner: nn.Module) -> Any:
    """A tensor if ``owner`` learns it, and else the number that the user wrote."""
    if value.numel() != 1:
        raise ValueError(f"{owner!r} has {value.numel()} curvatures or scales. Use one manifold for each.")
    tensors: list[Tensor] = list(owner.parameters(recurse=False))
    # A kernel's copy of the manifold holds plain tensors, which track no gradient in prediction.
    if any(tensor.requires_grad or not isinstance(tensor, nn.Parameter) for tensor in tensors):
        return value.reshape(()).double()
    number = value.item()
    short = float(f"{number:.4g}")
    single = all(torch.equal(tensor.float().to(tensor.dtype), tensor) for tensor in tensors or [value])
    return short if single and math.isclose(short, number, rel_tol=_STORAGE_ERROR) else number


def _is(manifold: Any, kind: type[geoopt.Manifold]) -> bool:
    """Whether ``manifold`` has the metric of ``kind``: a subclass may have changed it."""
    return isinstance(manifold, kind) and all(
        getattr(type(manifold), name) is getattr(kind, name) for name in ("dist", "dist2")
    )


def _single_factor(manifold: Any, shape: Shape, scale: Any) -> Factor | None:
    if _is(manifold, geoopt.Sphere):
        return kinds.SphereFactor(shape, scale)
    if _is(manifold, geoopt.Lorentz):
        return kinds.LorentzFactor(shape, scale, _number(manifold.k, manifold))
    if _is(manifold, geoopt.Stereographic):
        return kinds.StereographicFactor(shape, scale, _number(manifold.k, manifold))
    if _is(manifold, geoopt.Stiefel):
        return kinds.StiefelFactor(shape, scale)
    if _is(manifold, geoopt.SymmetricPositiveDefinite) and manifold.default_metric.name != "SM":
        affine = manifold.default_metric.name == "AIM"
        return (kinds.AffineInvariantFactor if affine else kinds.LogEuclideanFactor)(shape, scale)
    return None


def _factors(manifold: Any, shape: Shape, scale: Any = 1.0) -> list[Factor | None]:
    """The factors of a manifold in the order of their columns, with ``None`` for any that is not known."""
    if type(manifold) in (geoopt.Scaled, PicklableScaled):
        return _factors(manifold.base, shape, scale * _number(manifold.scale, manifold))
    if _is(manifold, geoopt.Euclidean):
        return [kinds.EuclideanFactor(shape, scale)]
    if not isinstance(manifold, geoopt.Manifold):
        return [None]
    # Leading dimensions of a shape hold further copies of the manifold.
    copies = math.prod(shape[: -manifold.ndim]) if shape and manifold.ndim else 1
    if _is(manifold, geoopt.ProductManifold):
        parts = zip(manifold.manifolds, manifold.shapes, strict=True)
        return [
            factor for part, part_shape in parts for factor in _factors(part, tuple(part_shape), scale)
        ] * copies
    return [_single_factor(manifold, shape and shape[-manifold.ndim :], scale)] * copies


@dataclass(frozen=True, repr=False)
class GeooptSpace(PairedSpace):
    """A geoopt manifold, or the l2 product of several, with accurate distances."""

    factors: tuple[Factor, ...]
    name: str = field(compare=False)
    is_chordal: bool = False

    @property
    def validity(self) -> Validity:  # type: ignore[override]
        classes = [factor.validity for factor in self.factors]
        if self.is_chordal or min(classes) == Validity.HILBERTIAN:
            return Validity.HILBERTIAN
        return classes[0] if len(classes) == 1 else Validity.NEITHER

    @property
    def width(self) -> int | None:
        return sum(factor.width or 0 for factor in self.factors) or None

    @property
    def chordal(self) -> GeooptSpace:
        return replace(self, is_chordal=True)

    def prepare_each(self, x: Tensor) -> list[Tensor]:
        """The prepared points of each factor."""
        self._check_width(x)
        parts = x.split([factor.width or x.shape[-1] for factor in self.factors], -1)
        return [
            factor.prepare(part, self.is_chordal) for factor, part in zip(self.factors, parts, strict=True)
        ]

    def measure_each(self, xs: Sequence[Tensor], ys: Sequence[Tensor], pairing: Pairing) -> Tensor:
        """Distances between the results of :meth:`prepare_each`."""
        sides = zip(self.factors, xs, ys, strict=True)
        distances = (factor.measure(x, y, pairing, self.is_chordal) for factor, x, y in sides)
        if len(self.factors) == 1:
            return next(distances)
        return masked_power(sum((part.square() for part in distances), xs[0].new_zeros(())), 0.5)

    def prepare(self, x: Tensor) -> Tensor:
        return torch.cat(self.prepare_each(x), -1)

    @cached_property
    def _prepared_widths(self) -> list[int]:
        no_points = torch.empty(0, self.width or 0, device="cpu")
        return [part.shape[-1] for part in self.prepare_each(no_points)]

    @property
    def has_smooth_square(self) -> bool:
        return all(factor.has_smooth_square(self.is_chordal) for factor in self.factors)

    def squared_distance(self, x: Tensor, y: Tensor) -> Tensor:
        widths = self._prepared_widths if len(self.factors) > 1 else [x.shape[-1]]
        sides = zip(self.factors, x.split(widths, -1), y.split(widths, -1), strict=True)
        return sum((factor.squared(a, b, self.is_chordal) for factor, a, b in sides), x.new_zeros(()))

    def measure(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        if len(self.factors) == 1:
            return self.measure_each([x], [y], pairing)
        widths = self._prepared_widths
        return pairing.in_tiles(
            lambda x, y: self.measure_each(x.split(widths, -1), y.split(widths, -1), pairing),
            x,
            y,
            4 * len(widths) if needing_gradients((x, y)) else 1,
        )

    def tangent_frame(self, x: Tensor) -> Frame:
        self._check_width(x)
        columns = np.split(np.arange(x.shape[-1]), np.cumsum([each.width or 0 for each in self.factors[:-1]]))
        parts = [
            (span.tolist(), factor.tangent_frame(x[..., span.tolist()], self.is_chordal))
            for factor, span in zip(self.factors, columns, strict=True)
        ]
        return Frame.of_product(parts, x.shape[-1])

    def geodesics(self) -> Geodesics:
        parts = [geodesics_of(factor) for factor in self.factors]
        widths = [factor.width or 0 for factor in self.factors]
        return parts[0] if len(parts) == 1 else ProductGeodesics(parts, widths)

    def spectrum(self) -> Spectrum:
        """The heat kernels of a sphere or a hyperbolic space, for ``IntrinsicMaternKernel``.

        :meta private:
        """
        factor, *others = self.factors
        if others or self.is_chordal or not isinstance(factor.space(kinds.ANY_WIDTH), (Sphere, Hyperbolic)):
            raise NotImplementedError("of geoopt's manifolds, only spheres and hyperbolic spaces have one")
        if self.width is None:
            raise NotImplementedError(
                "it does not know its dimension. Give the number of coordinates of a point, as in "
                "IntrinsicMaternKernel(as_space(manifold, shape=3))"
            )
        ours: Any = factor.space(self.width)
        return ConvertedSpectrum(self, replace(ours, radius=factor.unit).spectrum())

    def random(self, n: int, **options: Any) -> Tensor:
        if self.width is None:
            raise NotImplementedError(
                f"{self!r} does not know its dimension. Give it with as_space(manifold, shape=...)."
            )
        parts = [
            factor.from_ours(factor.space(factor.width or 0).random(n, **options)) for factor in self.factors
        ]
        return torch.cat(parts, -1).detach()

    def __repr__(self) -> str:
        return self.name + ".chordal" * self.is_chordal


@dataclass(frozen=True)
class ConvertedSpectrum(Spectrum):
    """The spectrum of one of our spaces, on geoopt's coordinates."""

    space: GeooptSpace
    ours: Spectrum

    smallest_nu = RadialSpectrum.smallest_nu

    def prepare(self, x: Tensor) -> Tensor:
        self.space.check_points(x)
        return self.ours.prepare(self.space.factors[0].to_ours(x))

    def matern(self, weights: MaternWeights, dtype: torch.dtype) -> Matern:
        return self.ours.matern(weights, dtype)

    def features(self, weights: MaternWeights, count: int, rng: np.random.Generator) -> Features:
        return self.ours.features(weights, count, rng)


class ManifoldModule(Space, nn.Module):
    """A space that holds its manifold, whose parameters are then trained and saved with the kernel."""

    def __init__(self, manifold: Any, shape: Shape, name: str) -> None:
        super().__init__()
        self.manifold, self.shape, self.name = _picklable(manifold), shape, name

    def __repr__(self) -> str:
        return self.name


class LearnedGeooptSpace(ManifoldModule):
    """A :class:`GeooptSpace` whose curvature or scale is read from the manifold at every call."""

    def __init__(self, manifold: Any, shape: Shape, name: str, is_chordal: bool = False) -> None:
        super().__init__(manifold, shape, name)
        self.is_chordal = is_chordal
        self.validity = self._current().validity

    def _current(self) -> GeooptSpace:
        factors: Any = _factors(self.manifold, self.shape)
        return GeooptSpace(tuple(factors), self.name, self.is_chordal)

    @property
    def is_proven(self) -> bool:
        return True

    @property
    def width(self) -> int | None:
        return self._current().width

    @property
    def chordal(self) -> Space:
        return LearnedGeooptSpace(self.manifold, self.shape, self.name, is_chordal=True)

    def spectrum(self) -> Spectrum:
        raise NotImplementedError(
            "its curvature or scale is learned. Build the manifold with learnable=False"
        )

    def _measure(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        space = self._current()
        return space.measure_each(space.prepare_each(x), space.prepare_each(y), pairing)

    def distance(self, x: Any, y: Any) -> Tensor:
        x, y = as_matching_floats(x=x, y=y)
        return self._measure(x, y, MATCHING)

    def pairwise(self, x: Any, y: Any) -> Tensor:
        x, y = as_matching_floats(x=x, y=y)
        return tiled_pairs(self.prepared_pairwise, self.prepare(x), self.prepare(y))

    def prepared_pairwise(self, x: Tensor, y: Tensor) -> Tensor:
        return self._measure(x, y, ALL_PAIRS)

    @property
    def has_smooth_square(self) -> bool:
        return self._current().has_smooth_square

    def squared_distance(self, x: Tensor, y: Tensor) -> Tensor:
        space = self._current()
        return space.squared_distance(space.prepare(x), space.prepare(y))

    def tangent_frame(self, x: Tensor) -> Frame:
        raise TypeError(
            f"Lengths on {self!r} change as it is trained, so a slope per unit of distance has no fixed "
            "meaning. Build the manifold with learnable=False."
        )

    def geodesics(self) -> Geodesics:
        return self._current().geodesics()

    def check_points(self, x: Any) -> None:
        with torch.no_grad():
            self._current().check_points(x)

    def random(self, n: int, **options: Any) -> Tensor:
        return self._current().random(n, **options)

    def __repr__(self) -> str:
        return self.name + ".chordal" * self.is_chordal


class ForeignManifold(ManifoldModule):
    """Any manifold through its own ``dist``. Nothing is known about its class."""

    @property
    def width(self) -> int | None:
        return math.prod(self.shape) if self.shape else None

    def _shape_of(self, x: Tensor) -> tuple[int, ...]:
        square = not self.shape and getattr(self.manifold, "ndim", 1) == 2
        return (kinds.matrix_size(x.shape[-1]),) * 2 if square else self.shape or x.shape[-1:]

    def _on_rows(self, method: Callable[[Tensor, Tensor], Tensor], x: Tensor, other: Tensor) -> Tensor:
        shape = self._shape_of(x)
        return method(*(side.unflatten(-1, shape) for side in torch.broadcast_tensors(x, other))).flatten(
            -len(shape)
        )

    def geodesics(self) -> Geodesics:
        """The manifold's own ``expmap`` and ``logmap``.

        :meta private:
        """
        if getattr(type(self.manifold), "logmap", geoopt.Manifold.logmap) is geoopt.Manifold.logmap:
            return super().geodesics()
        methods = self.manifold.expmap, self.manifold.logmap, self.manifold.proju
        exp, log, tangent_part = (partial(self._on_rows, method) for method in methods)
        return GivenGeodesics(exp, log, self.distance, tangent_part)

    def distance(self, x: Any, y: Any) -> Tensor:
        x, y = torch.broadcast_tensors(*as_matching_floats(x=x, y=y))
        shape = self._shape_of(x)
        # Few implementations give zero at equal points, or a finite gradient there.
        same = (x == y).all(-1)
        x, y = (torch.where(same.unsqueeze(-1), side.detach(), side).unflatten(-1, shape) for side in (x, y))
        distances = self.manifold.dist(x, y)
        if distances.shape != same.shape:
            raise ValueError(
                f"The `dist` of {self!r} must give one number for each pair of points of shape "
                f"{tuple(shape)}, but gave shape {tuple(distances.shape)} for {tuple(same.shape)} pairs."
            )
        return distances.masked_fill(same, 0)


def _as_shape(shape: Any, manifold: Any) -> Shape:
    if shape is None:
        return None
    sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    dimensions = max(getattr(manifold, "ndim", 1) or 1, 1)
    if len(sizes) < dimensions or not all(isinstance(size, Integral) and int(size) > 0 for size in sizes):
        raise ValueError(
            f"shape must be that of one point: at least {dimensions} positive whole numbers, not {shape!r}."
        )
    return tuple(map(int, sizes))


def _has_distance(manifold: Any) -> bool:
    if type(manifold) in (geoopt.Scaled, PicklableScaled):
        return _has_distance(manifold.base)
    if _is(manifold, geoopt.ProductManifold):
        return all(map(_has_distance, manifold.manifolds))
    return not _is(manifold, geoopt.Manifold)


def from_geoopt(manifold: Any, shape: Any) -> Space:
    """The space for anything with a ``dist`` method."""
    if isinstance(manifold, FlatManifold):
        return manifold.space
    shape = _as_shape(shape, manifold)
    name = f"as_space({type(manifold).__name__}(...){f', shape={shape}' if shape else ''})"
    found = _factors(manifold, shape)
    factors = tuple(factor for factor in found if factor is not None)
    if len(factors) < len(found):
        if not _has_distance(manifold):
            raise TypeError(f"{manifold!r} does not implement `dist`. Write a MetricSpace for its points.")
        return ForeignManifold(manifold, shape, name)
    if any(parameter.requires_grad for parameter in manifold.parameters()):
        return LearnedGeooptSpace(manifold, shape, name)
    first = factors[0]
    if len(factors) == 1 and first.width and first.is_plain:
        return first.space(first.width)
    return GeooptSpace(factors, name)
