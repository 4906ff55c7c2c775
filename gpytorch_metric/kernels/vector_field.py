"""Kernels for tangent vector fields, from the derivatives of scalar potentials."""

from __future__ import annotations

from functools import reduce
from numbers import Real
from typing import Any, Literal

import torch
from gpytorch.kernels import ConstantKernel, ScaleKernel
from torch import Tensor

from ..compute.batches import concatenate
from ..compute.host import reads_in_float64
from ..inference.covariances import Covariance, Features
from ..inference.envelopes import Envelope
from ..inputs import as_floats, require_choice
from ..profiles import Matern
from ..spaces import Space, as_space
from ..spaces.euclidean import EmbeddedSpace
from ..special.jets import Runs, Tangents, autograd_jet, squared_chord_jet
from .base import CovarianceKernel
from .metric import ChordalKernel, MetricCovariance

_KINDS = ("full", "divergence-free", "curl-free")
# Beyond this, a divergence-free field needs too many potentials: one for each pair of axes.
_LARGEST_FLAT_DIMENSION = 6


def _turn_count(space: Space) -> int:
    """How many stream functions make a divergence-free field; zero where there is no such rule."""
    return space.turn_count if (space.width or 0) <= _LARGEST_FLAT_DIMENSION else 0


def field_sites(x: Tensor, velocities: Tensor) -> Tensor:
    """The rows ``[point | velocity]`` for points ``(..., n, D)`` and velocities ``(..., n, d, D)``."""
    return torch.cat((x.unsqueeze(-2).expand_as(velocities), velocities), -1).flatten(-3, -2)


class FieldCovariance(Covariance):
    """The covariance of a field's components. A site is a point and the velocity of one direction there.

    A prepared site holds the point, the velocity and its quarter turns after the embedding, and then the
    velocity as it was.
    """

    def __init__(self, kernel: VectorFieldKernel, dtype: torch.dtype) -> None:
        self.space, self.chordal = kernel.space, kernel.space.chordal
        self.turns = _turn_count(self.space) if kernel.divergence_free is not None else 0
        self.parts: dict[str, tuple[Any, Tensor]] = {}
        for name, part in kernel.parts().items():
            base, scale = part.base_kernel, part.outputscale.to(dtype)[..., None, None]
            # The scale is the variance of each component of the field, and not that of the potential.
            steepness = 1.0 if name == "projected" else -base.profile.curvature
            copies = (self.space.width or 0) - 1 if name == "divergence_free" and self.space.is_flat else 1
            self.parts[name] = (
                base.covariance(dtype),
                scale * base.lengthscale.to(dtype) ** 2 / (steepness * copies),
            )
        of_parts = [tensor for part, scale in self.parts.values() for tensor in (*part.parameters, scale)]
        self.constant = None
        if kernel.uniform is not None:
            self.constant = kernel.uniform.constant.to(dtype, copy=True).view(*kernel.batch_shape, 1, 1)
        self.parameters = of_parts if self.constant is None else [*of_parts, self.constant]
        self.definition = ("field", {name: part.definition for name, (part, _) in self.parts.items()})
        self.opaque = any(part.opaque for part, _ in self.parts.values())
        self.batch_shape = kernel.batch_shape

    def prepare(self, points: Tensor) -> Tensor:
        if points.shape[-1] != 2 * (self.space.width or 0):
            raise TypeError(
                "A VectorFieldKernel has a vector at each point, which this model does not take. Use "
                "MetricGP or LocalGP, with the kernel alone, scaled, or added to others of its class."
            )
        x, velocities = points.chunk(2, -1)
        turned = self.space.quarter_turns(x, velocities) if self.turns else []
        pushed = [Tangents(x, each).pushed(self.chordal.prepare) for each in (velocities, *turned)]
        return torch.cat((pushed[0].points, *(each.velocities for each in pushed), velocities), -1)

    def _moving(self, name: str, x: Tensor) -> list[Tangents]:
        """The slopes of potentials that add up to the components of one part."""
        points, along, *turned = x[..., : -(self.space.width or 0)].chunk(2 + self.turns, -1)
        return [Tangents(points, each) for each in (turned if name == "divergence_free" else [along])]

    def _points(self, x: Tensor) -> Tensor:
        return self._moving("curl_free", x)[0].points

    def _unmoved(self, x: Tensor) -> Tensor:
        return x[..., -(self.space.width or 0) :]

    def between(self, x: Tensor, y: Tensor) -> Tensor:
        runs = Runs.of(self._points(x), self._points(y), len(self.batch_shape))
        terms = [
            term
            for name, (part, scale) in self.parts.items()
            for rows, columns in zip(self._moving(name, x), self._moving(name, y), strict=True)
            for term in _terms(name, part, scale, *runs.apart(rows, columns))
        ]
        values = runs.joined(
            reduce(lambda total, term: total.addcmul(*term), terms[1:], torch.mul(*terms[0]))
        )
        if self.constant is None:
            return values
        return values + self._unmoved(x) * self.constant @ self._unmoved(y).mT

    def variance(self, x: Tensor) -> Tensor:
        return self.along(x, x)

    def envelope(self) -> Envelope | None:
        """Sites are as near as their points. The bound is a potential's, and only roughly the field's."""
        envelope = next(iter(self.parts.values()))[0].envelope()
        if envelope is None:
            return None

        def embed(x: Tensor) -> Tensor:
            points = self._points(x)
            return points if envelope.embed is None else envelope.embed(points)

        return envelope._replace(embed=embed, ranks=True)

    def random_features(
        self, count: int, generator: torch.Generator | None, prepared_like: Tensor
    ) -> Features:
        """The slopes of the potentials' features."""
        example = self._points(prepared_like)
        waves = {
            name: bound.random_features(count, generator, example) for name, (bound, _) in self.parts.items()
        }

        def features(x: Tensor) -> Tensor:
            found = [
                _part_features(name, part, waves[name], moving) * scale.sqrt()
                for name, (part, scale) in self.parts.items()
                for moving in self._moving(name, x)
            ]
            if self.constant is not None:
                found.append(self._unmoved(x) * self.constant.sqrt())
            return concatenate(found, -1, 2)

        return features


def _terms(
    name: str, part: MetricCovariance, scale: Tensor, x: Tangents, y: Tangents
) -> list[tuple[Tensor, Tensor]]:
    """Products that add up to a part: each of a function of the points alone, and one of the geometry alone.

    So a gradient in the hyperparameters passes over the pairs of components only once for each.
    """
    is_chord = isinstance(part.space, EmbeddedSpace)
    jet = squared_chord_jet(x, y) if is_chord else autograd_jet(part.space.squared_distance, x, y)
    rate = part.inverse_lengthscale.square()
    if name == "projected":
        # The mixed derivative of a squared chord is -2 times the product of the embedded velocities.
        return [(part.between(x.points, y.points) * (scale * rate / -2), jet.both)]
    squares, slope = jet.value * rate, part.radial.derivative
    roots = squares.detach().sqrt()
    return [
        (slope(squares, roots) * (scale * rate), jet.both),
        (slope.derivative(squares, roots) * (scale * rate * rate), jet.left * jet.right),
    ]


def _part_features(name: str, part: MetricCovariance, waves: Features, x: Tangents) -> Tensor:
    if name != "projected":
        return x.pushed(waves).velocities
    velocities = x.velocities * part.inverse_lengthscale
    return (waves(x.points).unsqueeze(-1) * velocities.unsqueeze(-2)).flatten(-2)


class VectorFieldKernel(CovarianceKernel):
    r"""A Matern kernel for tangent vector fields, such as wind, currents or forces.

    The field is :math:`\nabla \phi + n \times \nabla \psi`: the gradient of one chordal Matern process of
    smoothness ``nu + 1``, which has no curl, plus that of another turned by a right angle, which has no
    divergence, as in `Robert-Nicoud, Krause and Borovitskiy (2024) <https://arxiv.org/abs/2310.18824>`__. It
    does not depend on a map, so nothing happens at the poles or at the date line.

    The parts ``curl_free`` and ``divergence_free`` are scale kernels. The ``outputscale`` of each is the
    variance that it gives to every component, and its ``base_kernel`` has the lengthscale. Flat spaces add a
    constant field, whose variance is ``uniform.constant``. Where there is no right angle to turn by, the full
    kind's second part is ``projected``: the tangent part of a field in the space of the embedding.

    Called on ``n`` and ``m`` points it gives a matrix ``(n D, m D)``, with each point's coordinates together.

    >>> sphere = gm.Sphere(2)
    >>> x = sphere.random(20)
    >>> wind = sphere.from_east_north(x, east=1 - x[:, 2] ** 2, north=0.0)
    >>> model = gm.MetricGP(x, wind, gm.VectorFieldKernel(sphere, nu=2.5), noise=0.01).eval()
    >>> model(sphere.random(5)).mean.shape  # tangent vectors
    torch.Size([5, 3])

    :param space: A manifold. The divergence-free kind needs ``Sphere(2)``, or a ``Euclidean`` space or a
        ``Torus`` of two to six dimensions.
    :param nu: The field's smoothness, above 0; ``math.inf`` gives Gaussian potentials.
    :param kind: ``"full"``, ``"divergence-free"`` or ``"curl-free"``.
    :param active_dims: The columns that make a point, by number or by name.
    :param options: GPyTorch's ``batch_shape``, ``lengthscale_prior`` and ``lengthscale_constraint``, for
        each part.
    :raises ValueError: If the space has no field of that kind.
    """

    working_dtype = torch.float64

    def __init__(
        self,
        space: Any,
        nu: float = 2.5,
        kind: Literal["full", "divergence-free", "curl-free"] = "full",
        *,
        active_dims: Any = None,
        **options: Any,
    ) -> None:
        space = as_space(space)
        _require_field(space, nu, kind)
        batch_shape = torch.Size(options.get("batch_shape") or ())
        super().__init__(active_dims=active_dims, batch_shape=batch_shape)
        self.space, self.nu, self.kind = space, nu, kind

        def part(wanted: bool, smoothness: float) -> ScaleKernel | None:
            base = ChordalKernel(space, Matern(smoothness), **options)
            return ScaleKernel(base, batch_shape=batch_shape) if wanted else None

        turns, is_line = _turn_count(space), space.is_flat and space.width == 1
        self.curl_free = part(kind != "divergence-free", nu + 1)
        self.divergence_free = part(kind != "curl-free" and turns > 0, nu + 1)
        self.projected = part(kind == "full" and not turns and not is_line, nu)
        self.uniform = ConstantKernel(batch_shape=batch_shape) if space.is_flat else None

    def parts(self) -> dict[str, ScaleKernel]:
        """The parts that have a scale and a lengthscale.

        :return: Each scale kernel by its name, such as ``"curl_free"``.
        """
        return {name: part for name, part in self.named_children() if isinstance(part, ScaleKernel)}

    @property
    def lengthscale(self) -> Tensor:
        """The parts' lengthscales, along the last dimension. Setting one number sets them all."""
        return torch.cat([part.base_kernel.lengthscale for part in self.parts().values()], -1)

    @lengthscale.setter
    def lengthscale(self, value: Any) -> None:
        values = as_floats(value, "lengthscale").expand(self.lengthscale.shape)
        for part, each in zip(self.parts().values(), values.split(1, -1), strict=True):
            part.base_kernel.lengthscale = each

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> int:
        """The number ``D`` of coordinates in a vector."""
        return self.space.width or 0

    def covariance(self, dtype: torch.dtype) -> Covariance:
        return FieldCovariance(self, dtype)

    def as_covariance(self, points: Tensor) -> Covariance:
        return self.covariance_at(points)

    def why_definite(self) -> str:
        return "its fields are derivatives and projections of chordal Matern processes"

    @reads_in_float64
    def forward(self, x1: Tensor, x2: Tensor, *arguments: Any, **options: Any) -> Tensor:
        def sites(x: Tensor) -> Tensor:
            return field_sites(x, self.space.chordal.tangent_frame(x).coordinate_velocities())

        dtype = x1.dtype if x1.is_floating_point() else self._any_parameter().dtype
        return super().forward(sites(x1.double()), sites(x2.double()), *arguments, **options).to(dtype)

    def extra_repr(self) -> str:
        return f"{self.space!r}, nu={self.nu}, kind={self.kind!r}"


def _require_field(space: Space, nu: Any, kind: Any) -> None:
    require_choice(kind, "kind", _KINDS)
    if not (isinstance(nu, Real) and float(nu) > 0):
        raise ValueError(f"nu must be a number above 0, such as 2.5, or math.inf; not {nu!r}.")
    if space.width is None:
        raise ValueError(
            f"{space!r} does not know its dimension. Give it with as_space(manifold, shape=...)."
        )
    if kind == "divergence-free" and not _turn_count(space):
        raise ValueError(
            f"Divergence-free fields are known on Sphere(2), and on Euclidean spaces and tori of 2 to "
            f'{_LARGEST_FLAT_DIMENSION} dimensions, but not on {space!r}. Use kind="full".'
        )
    space.tangent_frame(torch.empty(0, space.width, dtype=torch.float64, device="cpu"))
