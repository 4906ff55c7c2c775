"""A kernel whose deviation and lengthscale vary from place to place."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import Kernel, MaternKernel, RBFKernel
from torch import Tensor

from ..compute.recompute import needing_gradients
from ..inference.binding import active_columns, bind, is_pointwise
from ..inference.covariances import (
    SUM,
    CombinedCovariance,
    Covariance,
    Factors,
    Features,
    ScaledCovariance,
)
from ..inference.envelopes import Envelope
from ..inference.hyperparameters import set_checked
from ..inference.modulated import ModulatedCovariance
from ..inference.module_copies import snapshot
from ..inputs.columns import at_columns
from ..profiles import CompactProfile
from ..spaces.euclidean import EmbeddedSpace
from ..spaces.pairing import ALL_PAIRS, MATCHING, Pairing
from ..special.jets import Jet, Tangents, autograd_jet
from ..special.squares import once_differentiable
from .base import CovarianceKernel
from .metric import MetricCovariance, MetricKernel, stock_covariance
from .smooth_fields import Covariates, SmoothFields
from .theorems import guarantees

# The kernels of GPyTorch that are profiles of the Euclidean distance.
_STOCK = MaternKernel, RBFKernel
_TOO_ROUGH = "the profile has no derivatives at equal points. Use a Matern with nu above 1."


class VaryingLengthCovariance(Covariance):
    """Paciorek's covariance, without its factors of one point.

    A prepared point ends in half the square of its lengthscale, in units of the ``base``'s.

    :param longest: A bound on those lengthscales.
    :param weights: The weights of their field.
    """

    def __init__(self, base: MetricCovariance, longest: Tensor, weights: Tensor) -> None:
        self.base, self._longest, self._weights = base, longest, weights
        self.parameters, self.definition = base.parameters, ("varying length", base.definition)
        self.opaque, self.is_light = base.opaque, base.is_light

    def _values(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        base, halves = self.base, pairing.align(x[..., -1:], y[..., -1:])
        rate = (halves[0] + halves[1]).squeeze(-1).rsqrt()
        # Scaling rounds, which far from the origin would swamp the differences between points.
        origin = x[..., :1, :-1].detach() if x.shape[-2] else 0
        left, right = ((side[..., :-1] - origin) * base.inverse_lengthscale for side in (x, y))
        moving, volume = needing_gradients((x, y)), rate ** (x.shape[-1] - 1)
        if moving and base.radial.is_smooth:
            return base.radial(pairing.squared_l2(left, right) * rate.square()) * volume
        distances = pairing.l2(left, right) * rate
        values = base.profile(distances) * volume
        if not moving:
            return values
        return once_differentiable(values, distances, x, y, pairing.l2, _TOO_ROUGH)

    def between(self, x: Tensor, y: Tensor) -> Tensor:
        return self._values(x, y, ALL_PAIRS)

    def along(self, x: Tensor, y: Tensor) -> Tensor:
        return self._values(x, y, MATCHING)

    def variance(self, x: Tensor) -> Tensor:
        return (2 * x[..., -1]) ** ((1 - x.shape[-1]) / 2)

    def jet(self, x: Tangents, y: Tangents) -> Jet:
        places = [side.columns(slice(-1)) for side in (x, y)]
        if not self.base.radial.is_smooth:
            # It raises, with the remedy.
            return self.base.jet(*places)

        def power_of_mean(power: float) -> Jet:
            first, second = (side.columns(slice(-1, None)) for side in (x, y))
            return autograd_jet(lambda left, right: (left + right).squeeze(-1) ** power, first, second)

        correlation = (self.base.squared_jet(*places) * power_of_mean(-1)).then(self.base.radial)
        return correlation * power_of_mean((1 - x.points.shape[-1]) / 2)

    def factors(self, columns: list[int]) -> Factors:
        return self.base.factors(columns)

    def envelope(self) -> Envelope | None:
        """It bounds the correlation."""
        if (plain := self.base.envelope()) is None:
            return None
        embed = plain.embed or (lambda x: x)
        return plain._replace(
            bound=lambda distances: plain.bound(distances / self._longest), embed=lambda x: embed(x[..., :-1])
        )

    def random_features(
        self, count: int, generator: torch.Generator | None, prepared_like: Tensor
    ) -> Features:
        if self._weights.any():
            raise NotImplementedError(
                "A lengthscale that varies has no random features. Sample at fixed points with "
                "model(x).sample()."
            )
        features = self.base.random_features(count, generator, prepared_like[..., :-1])
        return lambda x: features(x[..., :-1])


def _prepared(base: Covariance, columns: list[int] | None, fields: SmoothFields, points: Tensor) -> Tensor:
    """The base's prepared points, followed by what the varying covariances take from the fields."""
    plain, logs = base.prepare(at_columns(points, columns)), fields(points)
    if logs.shape[-1] == 1:
        return torch.cat((plain, logs.exp()), -1)
    deviation, length = logs.split(1, -1)
    return torch.cat((plain, (2 * length).exp() / 2, (deviation + plain.shape[-1] / 2 * length).exp()), -1)


def _why_one_lengthscale(kernel: Kernel) -> str | None:
    """Why no theorem lets the kernel's lengthscale vary, unless one does."""
    if type(kernel) in _STOCK:
        return None
    if not isinstance(kernel, MetricKernel) or type(kernel).forward is not CovarianceKernel.forward:
        return f"a {type(kernel).__name__} is not known to be one profile of a straight distance"
    if not isinstance(kernel.space, EmbeddedSpace):
        return f"the distance on {kernel.space!r} is not that of finitely many coordinates"
    if isinstance(kernel.profile, CompactProfile) or kernel.profile.requires is None:
        return f"{kernel.profile!r} is not known to be valid in every dimension"
    return None


class NonstationaryKernel(CovarianceKernel):
    r"""A kernel that is calm here and rough there. It stands where a ``ScaleKernel`` does.

    The logarithms of the deviation :math:`s` and of the lengthscale :math:`\ell` are smooth fields over the
    kernel's space, plus linear terms in any covariates. ``gm.fit`` learns them and how much they vary, and
    leaves constant what the data does not show to vary. With :math:`m = (\ell(x)^2 + \ell(y)^2) / 2`,

    .. math:: k(x, y) = s(x) s(y) \left(\frac{\ell(x) \ell(y)}{m}\right)^{D/2}
        \operatorname{profile}\left(\frac{d(x, y)}{\sqrt m}\right).

    This is positive definite for a straight distance in :math:`D` coordinates, as a ``ChordalKernel`` has,
    and a profile that is valid in all dimensions: see `Paciorek and Schervish (2004)
    <https://papers.nips.cc/paper/2350-nonstationary-covariance-functions-for-gaussian-process-regression.pdf>`__.
    Of any other kernel the deviation alone varies.

    >>> x = torch.rand(400, 1)
    >>> y = (4 * (3 * x[:, 0]).exp()).sin() + 0.05 * torch.randn(400)  # ever faster
    >>> kernel = gm.NonstationaryKernel(gm.ChordalKernel(gm.Euclidean(1), gm.Matern(2.5)))
    >>> result = gm.fit(gm.MetricGP(x, y, kernel))
    >>> slow, fast = kernel.lengthscale_at([0.1, 0.9])
    >>> bool(slow > 2 * fast)
    True

    :param kernel: A pointwise kernel of one output, without batches. It becomes ``base_kernel``; its
        ``lengthscale`` and this kernel's ``outputscale`` are the values where the fields are zero.
    :param covariates: A function from points ``(..., n, D)`` to covariates ``(..., n, p)``, or a list of the
        points' columns, by name or by number. Beyond its range in the data, a covariate has no more effect.
    :raises TypeError: For another kind of kernel or of covariates.
    """

    def __init__(self, kernel: Kernel, covariates: Covariates = None) -> None:
        if not isinstance(kernel, Kernel):
            raise TypeError(
                f"Expected a kernel such as ChordalKernel(space, Matern(1.5)), but got {kernel!r}."
            )
        point = torch.zeros(1, 1, device="cpu")
        if kernel.batch_shape or not is_pointwise(kernel) or kernel.num_outputs_per_input(point, point) != 1:
            raise TypeError(
                f"NonstationaryKernel takes a pointwise kernel of one output without batches, but got "
                f"{kernel!r}. For several tasks, put it inside the MultitaskKernel."
            )
        super().__init__()
        self.base_kernel = kernel
        self.register_parameter("raw_outputscale", torch.nn.Parameter(torch.zeros(())))
        self.register_constraint("raw_outputscale", Positive())
        names = ["deviation"] if _why_one_lengthscale(kernel) else ["deviation", "lengthscale"]
        self.fields = SmoothFields(names, covariates)
        if (like := next(kernel.parameters(), None)) is not None:
            self.to(like.device, like.dtype)

    @property
    def outputscale(self) -> Tensor:
        """The variance where the field of the deviation is zero, ``()``. It may be set."""
        return self.raw_outputscale_constraint.transform(self.raw_outputscale)

    @outputscale.setter
    def outputscale(self, value: Any) -> None:
        set_checked(self, "outputscale", value)

    def why_one_lengthscale(self) -> str | None:
        """Why the lengthscale may not vary, unless it may.

        :meta private:
        """
        return _why_one_lengthscale(self.base_kernel)

    def deviation(self, x: Any) -> Tensor:
        """The prior standard deviation of the function.

        :param x: Points ``(..., m, D)``, with all the model's columns.
        :return: ``(..., m)``.
        :raises ValueError: For points that are not finite or not on the space.
        """
        points = self.fields.read(x, self.raw_outputscale.device)
        covariance = self.covariance_at(points.double())
        variance = covariance.variance(covariance.prepare(points.double()))
        return variance.sqrt().expand(points.shape[:-1]).to(points.dtype)

    def lengthscale_at(self, x: Any) -> Tensor:
        """The local lengthscale, in the units of the distance.

        :param x: Points ``(..., m, D)``, with all the model's columns.
        :return: ``(..., m)``; or ``(..., m, E)`` for a kernel with a lengthscale for each coordinate.
        :raises TypeError: For a sum or a product, which has no single lengthscale.
        :raises ValueError: For points that are not finite or not on the space.
        """
        if not self.base_kernel.has_lengthscale:
            raise TypeError(
                f"A {type(self.base_kernel).__name__} has no single lengthscale, and those of its parts do "
                "not vary. Read them from the parts."
            )
        points = self.fields.read(x, self.raw_outputscale.device)
        factors = self.fields.on(self.base_kernel)(points.double())[..., 1:].sum(-1, keepdim=True).exp()
        return (factors * self.base_kernel.lengthscale.flatten()).squeeze(-1).to(points.dtype)

    def covariance_at(self, points: Tensor) -> Covariance:
        """The covariance function now, for points of this width and float type.

        :param points: Any number of points.
        :meta private:
        """
        columns, no_points = active_columns(self.base_kernel), points[..., :0, :]
        base, scale = (
            bind(self.base_kernel, at_columns(no_points, columns)),
            self.outputscale.to(points.dtype, copy=True),
        )
        if self.fields.is_constant:
            # This form keeps the solvers that need the base's structure.
            chosen = base if columns is None else CombinedCovariance(SUM, [(base, columns)], no_points)
            return ScaledCovariance(chosen, scale)
        with torch.no_grad():
            fields = snapshot(self.fields.on(self.base_kernel), points.dtype)[0]
        if type(self.base_kernel) in _STOCK:
            base = stock_covariance(self.base_kernel, at_columns(no_points, columns).shape[-1], points.dtype)
        deviation, *length = fields.greatest().exp()
        prepare = partial(_prepared, base, columns, fields)
        if length:
            assert isinstance(base, MetricCovariance)
            base = VaryingLengthCovariance(base, length[0], fields.weights[:, 1])
        modulated = ModulatedCovariance(base, prepare, fields.definition(), deviation.square(), columns)
        return ScaledCovariance(modulated, scale)

    def why_definite(self) -> str | None:
        if (reasons := guarantees(self.base_kernel)) is None:
            return None
        reasons.append("s(x) s(y) times a valid kernel is valid for any function s")
        if not self.why_one_lengthscale():
            reasons.append(
                "the lengthscale may vary by a theorem of Paciorek and Schervish (2004), as the distance is "
                "that of finitely many coordinates and the profile is valid in every dimension"
            )
        return "; ".join(reasons)
