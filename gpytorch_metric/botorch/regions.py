"""Where the optimiser may go: a product of boxes, and of manifolds within bounds and a ball."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import geoopt
import torch
from torch import Tensor

from ..inputs import as_floats
from ..spaces import Euclidean, Space, SpecialEuclidean, as_space
from ..spaces.geoopt_bridge.factors import matrix_size
from ..spaces.geoopt_bridge.manifolds import FlatManifold, FlatSimplex, Unitaries

Spaces: TypeAlias = Space | geoopt.Manifold | Sequence[Space | geoopt.Manifold]

# The ball holds all the data, and at least this many times their median distance from its centre. A margin
# on the farthest point would compound from trial to trial.
_MEDIANS = 1.5
# How many points compete to be the ball's centre, and how many pairs measure the region's size.
_CENTRES, _PAIRS = 128, 256
# Newton's steps back inside the constraints, and how far past the boundary each aims.
_CORRECTIONS, _OVERSHOOT = 6, 1.02
# A point is on the boundary within this share of the region's size.
_NEAR = 1e-4


class RandomSource:
    """Random numbers from a generator on any device, in the type and on the device of ``like``."""

    def __init__(self, generator: torch.Generator | None, like: Tensor) -> None:
        self.generator, self.like = generator, like
        self.source = like.device if generator is None else generator.device

    def points(self, space: Space, count: int) -> Tensor:
        drawn = space.random(count, generator=self.generator, dtype=self.like.dtype, device=self.source)
        return drawn.to(self.like.device)

    def uniform(self, count: int, width: int = 1) -> Tensor:
        return torch.rand(count, width, generator=self.generator, device=self.source).to(self.like)

    def rows(self, points: Tensor, count: int) -> Tensor:
        places = torch.randint(len(points), (count,), generator=self.generator, device=self.source)
        return points[places.to(points.device)]


class Factor(ABC):
    """Some of the columns. The optimiser measures ``x / scale`` on ``manifold``."""

    columns: list[int]
    manifold: geoopt.Manifold
    scale: Tensor | float = 1.0
    #: The typical way between two of its points, as the optimiser measures it.
    reach: float

    @abstractmethod
    def draw(self, count: int) -> Tensor:
        """Random points, most of which are inside."""

    def velocity(self, x: Tensor, slopes: Tensor) -> Tensor:
        """The direction of steepest ascent, in a metric in which the factor has a size of about one."""
        return self.manifold.egrad2rgrad(x, slopes) * (self.scale * self.reach) ** 2

    def squared_share(self, x: Tensor, step: Tensor) -> Tensor:
        """The squared length of each point's step in that metric."""
        tangent = self.manifold.proju(x, step / (self.scale * self.reach))
        return self.manifold.inner(x, tangent)

    def moved(self, x: Tensor, step: Tensor) -> Tensor:
        """The points after a step, or as near as the region allows."""
        moved, inside = self.confined(self._retracted(x, self.manifold.proju(x, step)))
        return moved.where(inside.unsqueeze(-1), x)

    def _retracted(self, x: Tensor, step: Tensor) -> Tensor:
        if isinstance(self.manifold, FlatSimplex):
            # Maxima often lie on a face, where the roots would bounce back. A root stops there.
            squares = (x + step / 2).relu().square() / x.masked_fill(x == 0, 1)
            return squares / squares.sum(-1, keepdim=True)
        return self.manifold.retr(x, step)

    @abstractmethod
    def free_slopes(self, x: Tensor, slopes: Tensor) -> Tensor:
        """The slopes, less what pushes a point on the boundary outwards."""

    @abstractmethod
    def confined(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The points moved inside, and where that succeeded."""


def joined(region: Sequence[Factor], parts: Sequence[Tensor]) -> Tensor:
    """Rows from the columns of each factor."""
    columns = [column for factor in region for column in factor.columns]
    return torch.cat(tuple(parts), -1)[..., sorted(range(len(columns)), key=columns.__getitem__)]


class Box(Factor):
    """Flat columns with two bounds each, which the optimiser sees as a unit cube."""

    def __init__(self, columns: list[int], bounds: Tensor, random: RandomSource) -> None:
        self.columns, self.random, (self.lower, self.upper) = columns, random, bounds[:, columns]
        self.manifold, self.reach = geoopt.Euclidean(1), 1.0
        self.scale = (self.upper - self.lower).masked_fill(self.upper == self.lower, 1)

    def draw(self, count: int) -> Tensor:
        return torch.lerp(self.lower, self.upper, self.random.uniform(count, len(self.columns)))

    def free_slopes(self, x: Tensor, slopes: Tensor) -> Tensor:
        return slopes * torch.where(slopes > 0, x < self.upper, x > self.lower)

    def confined(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x.clamp(self.lower, self.upper), x.isfinite().all(-1)


class Patch(Factor):
    """A manifold within bounds on its coordinates and, unless it is compact, a ball round the data."""

    def __init__(
        self,
        manifold: FlatManifold,
        columns: list[int],
        bounds: Tensor,
        known: Tensor,
        radius: float | None,
        random: RandomSource,
    ) -> None:
        self.manifold, self.space, self.columns, self.random = manifold, manifold.space, columns, random
        self.bounds, self.known = bounds[:, columns], known[:, columns]
        periodic = self.space.is_flat and not isinstance(self.space, Euclidean)
        self.is_compact = periodic or isinstance(manifold.base, (geoopt.Sphere, geoopt.Stiefel, Unitaries))
        if not len(self.known):
            self.known = random.points(self.space, _CENTRES)
        sample = self.known[:: -(-len(self.known) // _CENTRES)]
        self.centre = sample[self.space.pairwise(sample, sample).sum(-1).argmin()]
        distances = self.space.distance(self.known, self.centre)
        self.extent = max(distances.max().item(), _MEDIANS * distances.median().item())
        if self.extent == 0:
            # One point has no scale, so the space's own random points give one.
            self.extent = self.space.distance(*random.points(self.space, 2 * _PAIRS).chunk(2)).median().item()
        self.radius = (math.inf if self.is_compact else self.extent) if radius is None else radius
        self.is_whole = math.isinf(self.radius) and bool(self.bounds.isinf().all())
        self.extent = self.extent if math.isinf(self.radius) else self.radius
        # The optimiser's manifold may measure in other units than the space: it knows nothing of a radius.
        starts = random.rows(self.known, _PAIRS)
        step = 0.01 * (self.extent if self.space.is_flat else 1)
        nearby = manifold.expmap(starts, step * self._directions(starts))
        self.unit = step / self.space.distance(nearby, starts).median()
        ends = self.draw(_PAIRS)
        self.reach = (self.unit * self.space.distance(starts, ends).median()).item()

    def _directions(self, x: Tensor) -> Tensor:
        """Random tangent vectors of length one."""
        vectors = self.manifold.egrad2rgrad(x, self.random.points(Euclidean(x.shape[-1]), len(x)))
        return (vectors / self.manifold.norm(x, vectors).unsqueeze(-1)).nan_to_num(0, 0, 0)

    def _newton_step(self, x: Tensor, values: Tensor) -> Tensor:
        """The shortest tangent vectors that would bring ``values``, a function of ``x``, to zero."""
        gradients = self.manifold.egrad2rgrad(x.detach(), torch.autograd.grad(values.sum(), x)[0])
        rates = values.detach() / self.manifold.norm(x.detach(), gradients).square()
        return (-rates.unsqueeze(-1) * gradients).nan_to_num(0, 0, 0)

    @torch.enable_grad()
    def _way(self, starts: Tensor, ends: Tensor) -> Tensor:
        """The tangent vectors at ``starts`` that lead to ``ends``."""
        starts = starts.detach().requires_grad_()
        return self._newton_step(starts, self.space.distance(starts, ends))

    def draw(self, count: int) -> Tensor:
        starts, ends = (self.random.rows(self.known, count) for _ in range(2))
        shares, half = self.random.uniform(count), count // 2
        between = self.manifold.expmap(starts[:half], shares[:half] * self._way(starts[:half], ends[:half]))
        if self.is_compact and math.isinf(self.radius):
            return torch.cat((between, self.random.points(self.space, count - half)))
        # The space's own random points may all be far from the data.
        steps = shares[half:] * self.extent * self.unit * self._directions(starts[half:])
        return self.manifold.projx(torch.cat((between, self.manifold.expmap(starts[half:], steps))))

    def _excess(self, x: Tensor) -> Tensor:
        """By how much each point breaks the constraint that it breaks most."""
        excess = torch.cat((self.bounds[0] - x, x - self.bounds[1]), -1).amax(-1)
        if math.isinf(self.radius):
            return excess
        return excess.maximum(self.space.distance(x, self.centre) - self.radius)

    def free_slopes(self, x: Tensor, slopes: Tensor) -> Tensor:
        if self.is_whole:
            return slopes
        with torch.enable_grad():
            excess = self._excess(tracked := x.detach().requires_grad_())
            (normals,) = torch.autograd.grad(excess.sum(), tracked)
        outwards = self.manifold.egrad2rgrad(x, normals)
        steepness = (normals * outwards).sum(-1)
        is_near = -excess.detach() < _NEAR * self.reach * steepness.sqrt()
        pressure = ((slopes * outwards).sum(-1) / steepness).relu().where(is_near, 0)
        return slopes - (pressure.unsqueeze(-1) * normals).nan_to_num(0, 0, 0)

    def confined(self, x: Tensor) -> tuple[Tensor, Tensor]:
        finite = x.isfinite().all(-1)
        x = torch.where(finite.unsqueeze(-1), x, self.centre)
        if self.is_whole:
            return x, finite
        for _ in range(_CORRECTIONS):
            with torch.enable_grad():
                tracked = x.detach().requires_grad_()
                excess = self._excess(tracked).relu()
                if not excess.any():
                    return x, finite
                steps = _OVERSHOOT * self._newton_step(tracked, excess)
            x = torch.where(excess.unsqueeze(-1) > 0, self.manifold.projx(self.manifold.expmap(x, steps)), x)
        return x, finite & (self._excess(x) <= 0)


def _manifolds(space: Spaces, width: int | None) -> Iterator[FlatManifold]:
    """The factors of a space, in the order of their columns."""
    if isinstance(space, Sequence):
        for part in space:
            yield from _manifolds(part, None)
    elif isinstance(space, FlatManifold):
        yield from _manifolds(space.space, width) if isinstance(space.space, SpecialEuclidean) else [space]
    elif isinstance(space, geoopt.ProductManifold):
        for part, shape in zip(space.manifolds, space.shapes, strict=True):
            yield from _manifolds_of_geoopt(part, tuple(shape) or (1,))
    elif isinstance(space, geoopt.Manifold) and width is not None:
        # geoopt's manifolds do not know the shape of a point, but the model's data shows it.
        yield from _manifolds_of_geoopt(space, (matrix_size(width),) * 2 if space.ndim == 2 else (width,))
    elif isinstance(space, SpecialEuclidean):
        yield from _manifolds([Euclidean(space.n), space.rotations], None)
    else:
        yield as_space(space).to_geoopt()


def _manifolds_of_geoopt(manifold: geoopt.Manifold, shape: tuple[int, ...]) -> Iterator[FlatManifold]:
    if type(manifold) is geoopt.Euclidean:
        yield Euclidean(math.prod(shape)).to_geoopt()
    else:
        yield FlatManifold(as_space(manifold, shape), manifold, shape)


def _read_bounds(bounds: object, flat: list[int], width: int, like: Tensor) -> Tensor:
    """``(2, width)``, from bounds on all columns or on the flat ones."""
    whole = like.new_tensor([[-math.inf], [math.inf]]).repeat(1, width)
    if bounds is None:
        return whole
    given = as_floats(bounds, "bounds", like.device).to(like)
    given = given.unsqueeze(-1) if given.dim() == 1 else given
    if given.shape not in ((2, width), (2, len(flat))):
        raise ValueError(
            f"bounds must be a row of lower and a row of upper bounds, for all {width} columns or for the "
            f"{len(flat)} Euclidean ones, but has shape {tuple(given.shape)}. Use inf where there is none."
        )
    if not (given[0] <= given[1]).all():
        raise ValueError(f"Each lower bound must be at most its upper bound, but bounds is {given.tolist()}.")
    whole[:, flat if given.shape[1] < width else slice(None)] = given
    return whole


def factors(
    space: Spaces, bounds: object, radius: float | None, known: Tensor | None, random: RandomSource
) -> list[Factor]:
    """The region of ``optimize_acqf``'s arguments, round the ``known`` points."""
    manifolds = list(_manifolds(space, None if known is None else known.shape[-1]))
    widths = [manifold.space.width or 0 for manifold in manifolds]
    known = random.like.new_empty(0, sum(widths)) if known is None else known
    rest = known.shape[-1] - sum(widths)
    if rest < 0 or (rest and bounds is None):
        raise ValueError(
            f"The model's points have {known.shape[-1]} columns, but those of {space!r} have {sum(widths)}. "
            "For a product, pass a list such as [Sphere(2), Euclidean(1)], in the order of the columns."
        )
    if rest:
        manifolds, widths = [*manifolds, Euclidean(rest).to_geoopt()], [*widths, rest]
    column_groups = [part.tolist() for part in torch.arange(sum(widths), device="cpu").split(widths)]
    flat = [
        column
        for manifold, columns in zip(manifolds, column_groups, strict=True)
        if isinstance(manifold.space, Euclidean)
        for column in columns
    ]
    limits = _read_bounds(bounds, flat, sum(widths), random.like)
    closed = limits.isfinite().all(0).tolist()
    boxed = [column for column in flat if closed[column]]
    found: list[Factor] = [Box(boxed, limits, random)] if boxed else []
    for manifold, columns in zip(manifolds, column_groups, strict=True):
        if free := [column for column in columns if column not in boxed]:
            part = manifold if free == columns else Euclidean(len(free)).to_geoopt()
            found.append(Patch(part, free, limits, known, radius, random))
    return found
