"""Our manifolds for geoopt's optimisers. Importing geoopt is slow, so this file is loaded on first use."""

from typing import Any

import geoopt
import torch
from torch import Tensor

from ...compute.norms import masked_power
from ...linalg.orthogonal import nearest_orthogonal
from ..base import Space
from ..circle import Circle
from ..euclidean import Chordal, Euclidean
from ..frames import Frames
from ..geodesics.orthonormal import UnitaryTurns
from ..hyperbolic import Hyperbolic
from ..matrices import as_rows, without_phase
from ..pairing import ImplicitChordal
from ..poses import SpecialEuclidean
from ..projective import ProjectiveSpace
from ..rotations import SpecialOrthogonal
from ..simplex import Simplex
from ..spd import PositiveMatrices
from ..spectra.root_systems import Unitary
from ..sphere import Sphere
from ..torus import Torus
from ..unitary import SpecialUnitary


class FlatManifold(geoopt.Manifold):
    """The flat rows of ``space``, moved as points of shape ``shape`` on the geoopt manifold ``base``.

    ``dist``, ``expmap``, ``logmap`` and ``mean`` are those of ``space``. A tangent vector is the rate at
    which a row changes. Its length, and so a learning rate, is measured by ``base``.
    """

    name = "Flat"
    ndim = 1
    reversible = False

    def __init__(self, space: Space, base: geoopt.Manifold, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.space, self.base, self.shape = space, base, shape

    def _point(self, x: Tensor) -> Tensor:
        """A row as a point of ``base``."""
        return x.unflatten(-1, self.shape)

    def _row(self, point: Tensor) -> Tensor:
        return point.flatten(-len(self.shape))

    def _vector(self, point: Tensor, u: Tensor) -> Tensor:
        """A change of a row as a change of its ``point``."""
        return self._point(u)

    def _change(self, point: Tensor, vector: Tensor) -> Tensor:
        return self._row(vector)

    def _gradient(self, point: Tensor, u: Tensor) -> Tensor:
        # geoopt's hyperboloid overwrites the gradient that it is given.
        return self._point(u).clone()

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        distances = self.space.distance(x, y)
        return distances.unsqueeze(-1) if keepdim else distances

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False) -> Tensor:
        point = self._point(x)
        vectors = self._vector(point, u), self._vector(point, u if v is None else v)
        # Without keepdim, geoopt's Poincare ball broadcasts the batch against itself.
        return (
            self.base.inner(point, *vectors, keepdim=True).flatten(-len(self.shape)).sum(-1, keepdim=keepdim)
        )

    def projx(self, x: Tensor) -> Tensor:
        return self._row(self.base.projx(self._point(x)))

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        point = self._point(x)
        return self._change(point, self.base.proju(point, self._vector(point, u)))

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        point = self._point(x)
        return self._change(point, self.base.egrad2rgrad(point, self._gradient(point, u)))

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        geodesics = self.space.geodesics()
        start = geodesics.project(x.double())
        return geodesics.exp(start, geodesics.tangent_part(start, u.double())).to(x.dtype)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return self.space.log(x, y) / self.space.geodesics().units(x)

    def mean(self, x: Tensor, weights: Tensor | None = None) -> Tensor:
        """The space's Frechet mean of points ``(..., n, D)``."""
        return self.space.mean(x, weights)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self.retr_transp(x, u, u)[0]

    def retr_transp(self, x: Tensor, u: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        point = self._point(x)
        # Without the projection, rounding errors grow from step to step on the hyperboloid.
        moved = self.base.projx(self.base.retr(point, self._vector(point, u)))
        return self._row(moved), self._change(moved, self.base.proju(moved, self._vector(point, v)))

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        end = self._point(y)
        return self._change(end, self.base.proju(end, self._vector(self._point(x), v)))

    def random(self, *size: Any, dtype: Any = None, device: Any = None) -> Tensor:
        shape = torch.Size(geoopt.utils.size2shape(*size))
        self._assert_check_shape(shape, "size")
        points = self.space.random(shape[:-1].numel(), dtype=dtype, device=device)
        return geoopt.ManifoldTensor(points.reshape(shape), manifold=self)

    def _check_shape(self, shape: tuple[int, ...], name: str) -> tuple[bool, str | None]:
        if tuple(shape[-1:]) == (self.space.width,):
            return True, None
        return False, f"`{name}` must have shape (..., {self.space.width}), not {tuple(shape)}"

    def _check_point_on_manifold(self, x: Tensor, **tolerances: float) -> tuple[bool, str | None]:
        try:
            self.space.check_points(x)
        except ValueError as error:
            return False, str(error)
        close = torch.allclose(self.projx(x), x, atol=tolerances["atol"], rtol=tolerances["rtol"])
        return close, None if close else f"`x` is not its own projection, with {tolerances}"

    def _check_vector_on_tangent(self, x: Tensor, u: Tensor, **tolerances: float) -> tuple[bool, str | None]:
        close = torch.allclose(self.proju(x, u), u, atol=tolerances["atol"], rtol=tolerances["rtol"])
        return close, None if close else f"`u` is not its own projection, with {tolerances}"

    def extra_repr(self) -> str:
        return repr(self.space)


class FlatSimplex(FlatManifold):
    """Probabilities, moved as their square roots on the sphere. An empty bin stays empty."""

    def _point(self, x: Tensor) -> Tensor:
        return x.relu().sqrt()

    def _row(self, point: Tensor) -> Tensor:
        return point.square()

    def _vector(self, point: Tensor, u: Tensor) -> Tensor:
        return u / (2 * point).masked_fill(point == 0, torch.inf)

    def _change(self, point: Tensor, vector: Tensor) -> Tensor:
        return 2 * point * vector

    def _gradient(self, point: Tensor, u: Tensor) -> Tensor:
        return self._change(point, u)


class Rotations(geoopt.EuclideanStiefel):
    """Orthogonal matrices, with a projection that never gives a reflection."""

    def projx(self, x: Tensor) -> Tensor:
        return nearest_orthogonal(x, proper=True)


class Unitaries(geoopt.Euclidean):
    """The rows of ``SpecialUnitary``. geoopt has no manifolds of complex matrices."""

    def __init__(self, n: int) -> None:
        super().__init__(ndim=1)
        self.group = Unitary(n)

    def projx(self, x: Tensor) -> Tensor:
        left, _, right = torch.linalg.svd(self.group.matrices(x))
        return as_rows(without_phase(left @ right))

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return UnitaryTurns(self.group.n).tangent_part(x, u)

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return UnitaryTurns(self.group.n).exp(x, u)

    egrad2rgrad, retr = proju, expmap


class Hyperboloid(geoopt.Lorentz):
    """The unit hyperboloid, on which a step of zero stays in place. geoopt's drifts outwards."""

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        length = masked_power(self.inner(x, u, keepdim=True), 0.5).clamp_min(torch.finfo(x.dtype).eps)
        return length.cosh() * x + length.sinh() / length * u

    retr = expmap


def to_geoopt(space: Space) -> FlatManifold:
    """The geoopt manifold of a space's rows."""
    points = space.manifold if isinstance(space, (Chordal, ImplicitChordal)) else space
    row = (space.width or 0,)
    match points:
        case Euclidean() | Circle() | Torus():
            return FlatManifold(space, geoopt.Euclidean(1), row)
        case Sphere() | ProjectiveSpace():
            return FlatManifold(space, geoopt.Sphere(), row)
        case Simplex():
            return FlatSimplex(space, geoopt.Sphere(), row)
        case Hyperbolic():
            return FlatManifold(space, Hyperboloid(), row)
        case SpecialOrthogonal(n=n):
            return FlatManifold(space, Rotations(), (n, n))
        case SpecialUnitary(n=n):
            return FlatManifold(space, Unitaries(n), row)
        case SpecialEuclidean(n=n):
            base = geoopt.ProductManifold((geoopt.Euclidean(1), n), (Rotations(), (n, n)))
            return FlatManifold(space, base, row)
        case Frames(n=n, k=k):
            return FlatManifold(space, geoopt.EuclideanStiefel(), (n, k))
        case PositiveMatrices(n=n):
            return FlatManifold(space, geoopt.SymmetricPositiveDefinite(), (n, n))
    raise NotImplementedError(
        f"{space!r} is not one of this library's manifolds. If it came from a geoopt manifold, use that one. "
        "On a finite space, compare the points one by one, as BoTorch's optimize_acqf_discrete does."
    )
