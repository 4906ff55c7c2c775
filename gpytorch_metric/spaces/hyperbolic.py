"""Space of constant negative curvature, in which trees and hierarchies embed well."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..compute.norms import masked_power, rowwise_squares, smooth_square
from ..compute.transforms import is_readable
from ..inputs import as_floats, keeps_labels, require_finite, require_rows
from ..special.tangent_frames import Frame
from ..validity import Validity
from .arguments import finite_rows, require_count, require_length
from .base import Space
from .geodesics.base import Geodesics
from .geodesics.round import Hyperbolas, lift
from .pairing import ImplicitChordal, PairedSpace, Pairing
from .spectra.hyperbolic import HyperbolicSpectrum, Saddle
from .tolerance import TOLERANCE, tolerance

# Far out, neighbours differ so little in direction that the square of the difference would underflow.
_MAGNIFICATION = 2.0**32


def _dimension(prepared: Tensor) -> int:
    return (prepared.shape[-1] - 3) // 2


def _squared_half_sinh(x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
    """``sinh(d / 2)^2 = sinh((r - s) / 2)^2 + sinh(r) sinh(s) |u - v|^2 / 4``, in which nothing cancels."""
    (x_growth, x_decay, x_spread), (y_growth, y_decay, y_spread) = pairing.columns(x[..., :3], y[..., :3])
    radial, direction = (x_growth - y_growth) * x_decay * y_decay, slice(3, -_dimension(x))
    angular = pairing.l2(x[..., direction], y[..., direction]) * x_spread * y_spread
    return torch.addcmul(radial * radial, angular, angular)


def _distance(squared: Tensor) -> Tensor:
    """``2 asinh(sqrt(squared))``. Torch's asinh is several times as slow, and ONNX has none in float64."""
    return torch.log1p(2 * torch.addcmul(squared, masked_power(squared, 0.5), (1 + squared).sqrt()))


def _smooth_squared_half_sinh(x: Tensor, y: Tensor) -> Tensor:
    """``sinh(d / 2)^2`` from the Poincare ball, whose coordinates are smooth at the origin and on rays."""
    x, y = (lift(side[..., -_dimension(side) :]) for side in (x, y))
    x_scale, y_scale = 1 + x[..., :1], 1 + y[..., :1]
    return rowwise_squares(x[..., 1:] / x_scale, y[..., 1:] / y_scale) * (x_scale * y_scale).squeeze(-1) / 4


@dataclass(frozen=True)
class Hyperbolic(PairedSpace):
    r"""Points ``(t, x)`` of the hyperboloid ``t = sqrt(1 + |x|^2)``, time first.

    With ``d`` the distance at curvature -1, the distance is ``radius * d`` and the chordal distance is
    ``radius * sqrt(2 log cosh d)``. Random points have a standard normal tangent vector at the origin,
    divided by ``sqrt(dim)``.

    Here :math:`\cosh d = t t' - x \cdot x'`. The distance is of negative type, and not Hilbertian: see
    `Feragen, Lauze and Hauberg (2015) <https://arxiv.org/abs/1411.0296>`__.

    >>> plane = gm.Hyperbolic(2)
    >>> x, y = plane.from_poincare([[0.0, 0.0], [0.5, 0.0]])
    >>> round(plane.distance(x, y).item(), 3)  # log 3
    1.099

    :param dim: The dimension.
    :param radius: The curvature is ``-1 / radius^2``. The coordinates do not depend on it.
    :raises ValueError: If ``dim`` is not a whole number above zero, or ``radius`` is not above zero.
    """

    dim: int = 2
    radius: float = 1.0

    def __post_init__(self) -> None:
        require_count(self, "dim")
        require_length(self, "radius")

    @property
    def validity(self) -> Validity:  # type: ignore[override]
        return Validity.HILBERTIAN if self.dim == 1 else Validity.NEGATIVE_TYPE

    @property
    def width(self) -> int:
        return self.dim + 1

    @property
    def chordal(self) -> Space:
        return ImplicitChordal(self)

    def prepare(self, x: Tensor) -> Tensor:
        """Three functions of the distance ``r`` from the origin, the direction ``u``, and ``x`` itself.

        :meta private:
        """
        self._check_width(x, "Convert points of the Poincare ball with from_poincare. ")
        limits = torch.finfo(x.dtype)
        spatial = x[..., 1:].contiguous()
        # The origin has no direction. A step far below rounding gives it one, and the right gradient.
        step = limits.tiny**0.4
        spatial = torch.where(spatial.abs().amax(-1, keepdim=True) < step, spatial + 2 * step, spatial)
        sinh = torch.linalg.vector_norm(spatial, dim=-1, keepdim=True)
        cosh = (1 + sinh * sinh).sqrt()
        self._check_times(x, cosh.detach().squeeze(-1), largest=math.sqrt(limits.max) / 4)
        growth = sinh + sinh * sinh / (1 + cosh)  # exp(r) - 1
        decay, spread = (2 + 2 * growth).sqrt().reciprocal(), (sinh / (2 * _MAGNIFICATION)).sqrt()
        return torch.cat((growth, decay, spread, spatial / sinh * _MAGNIFICATION, x[..., 1:]), -1)

    def _check_times(self, x: Tensor, expected: Tensor, largest: float) -> None:
        times = x[..., 0].detach()
        near, errors = times <= largest, (times / expected - 1).abs()
        if not is_readable(x) or (near & (errors <= TOLERANCE)).all():
            return
        require_finite(x, "the points", row_dims=1)
        require_rows(
            near,
            "the points",
            lambda _: (
                f"lies more than {math.acosh(largest):.0f} from the origin, where distances overflow "
                f"{x.dtype}. Use float64, or move the origin to the middle of the data."
            ),
        )
        require_rows(
            errors <= tolerance(x),
            "the points",
            lambda index: (
                f"is not on the hyperboloid: its first coordinate is {times[index].item():.6g}, but must be "
                f"sqrt(1 + |the others|^2) = {expected[index].item():.6g}. Put time first, or convert "
                "points of the Poincare ball with from_poincare."
            ),
        )

    def measure(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        return _distance(_squared_half_sinh(x, y, pairing)) * self.radius

    def measure_chord(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        log_cosh = torch.log1p(2 * _squared_half_sinh(x, y, pairing))
        return masked_power(log_cosh, 0.5) * (math.sqrt(2) * self.radius)

    @property
    def has_smooth_square(self) -> bool:
        return True

    def squared_distance(self, x: Tensor, y: Tensor) -> Tensor:
        squared = _smooth_squared_half_sinh(x, y)
        return smooth_square(_distance(squared), 4 * squared) * self.radius**2

    def squared_chord(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.log1p(2 * _smooth_squared_half_sinh(x, y)) * (2 * self.radius**2)

    def tangent_frame(self, x: Tensor) -> Frame:
        """The images of the origin's axes under the boost that takes it to each point.

        :param x: Points ``(..., D)``.
        :return: A frame, whose ``velocities`` ``(..., d, D)`` are the ``d`` directions, and whose ``vectors``
            turns slopes along them into a gradient.
        :raises ValueError: Naming the first row that is not a point.
        """
        times, spatial = lift(self.prepare(x)[..., -self.dim :]).unsqueeze(-1).split((1, self.dim), -2)
        identity = torch.eye(self.dim, dtype=x.dtype, device=x.device)
        boost = identity + spatial * spatial.mT / (1 + times)
        return Frame.riemannian(torch.cat((spatial, boost), -1), self.radius)

    def spectrum(self) -> HyperbolicSpectrum:
        """The heat kernels, for ``IntrinsicMaternKernel``.

        :meta private:
        """
        return HyperbolicSpectrum(self, Saddle(self.dim), self.radius)

    def geodesics(self) -> Geodesics:
        return Hyperbolas(self.radius)

    def random(self, n: int, **options: Any) -> Tensor:
        tangents = torch.randn(n, self.dim, **options) / math.sqrt(self.dim)
        lengths = torch.linalg.vector_norm(tangents, dim=-1, keepdim=True)
        return lift(torch.nn.functional.normalize(tangents, dim=-1) * lengths.sinh())

    @keeps_labels
    def from_poincare(self, points: Any) -> Tensor:
        """Points from coordinates in the open unit ball.

        :param points: ``(..., dim)``
        :return: Points ``(..., dim + 1)``.
        :raises ValueError: For another shape, or a row whose length is not below one.
        """
        points = finite_rows(points, "the points", self.dim)
        wide = points.double().contiguous()
        squared = wide.square().sum(-1, keepdim=True)
        require_rows(
            squared.squeeze(-1) < 1,
            "the points",
            lambda index: (
                f"lies at {squared[index].item() ** 0.5:.9g} times the radius of the Poincare ball, but must "
                "lie strictly inside. If rounding put it on the boundary, keep the points in float64."
            ),
        )
        return (torch.cat((1 + squared, 2 * wide), -1) / (1 - squared)).to(points.dtype)

    def to_poincare(self, x: Any) -> Tensor:
        """Coordinates in the open unit ball.

        :param x: Points ``(..., D)``.
        :return: Coordinates ``(..., dim)``.
        :raises ValueError: Naming the first row that is not a point.
        """
        x = as_floats(x, "the points")
        self.check_points(x)
        return x[..., 1:] / (1 + x[..., :1])
