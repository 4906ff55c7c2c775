"""Scalar functions of ``r = distance / lengthscale``, equal to one at zero."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from .compute.norms import masked_power
from .compute.transforms import kept_constants
from .inputs import require_whole
from .special import spectral_laws as laws
from .special.bessel import matern_correlation
from .special.damped_polynomial import damped_polynomial, decay, polynomial
from .special.sampling import directions, normal_lengths, stratified, tail_shares
from .special.squares import Radial, slope_in_square
from .validity import Validity

__all__ = [
    "Askey",
    "CompactProfile",
    "Exponential",
    "Gaussian",
    "Matern",
    "PoweredExponential",
    "Profile",
    "RationalQuadratic",
    "Spherical",
    "Wendland",
]

# The closed form's polynomial overflows float32 beyond this.
_LARGEST_CLOSED_FORM_NU = 15.5


class Profile(ABC):
    """A correlation as a function of scaled distance. Subclass it to add your own."""

    @property
    def requires(self) -> Validity | None:
        """The lowest class of metric on which every lengthscale is valid; ``None`` if there is none."""
        return None

    @property
    def is_builtin(self) -> bool:
        """False for a subclass, which may compute anything.

        :meta private:
        """
        return type(self).__module__ == __name__

    @property
    def curvature(self) -> float:
        """The second derivative at zero, where there is one and the slope is zero; otherwise zero.

        Give it in a smooth profile of your own, and its kernels have gradients and second derivatives.
        """
        descent = self._descent()
        return descent.factor if descent else 0.0

    def _descent(self) -> "_Descent | None":
        """``f'(r) / r`` in closed form, if it is finite at zero."""
        return None

    def of_square(self, tensors: Sequence[Tensor] = ()) -> Radial:
        """The profile as a function of ``r^2``, in which it is smooth at zero if it has a curvature.

        :param tensors: What else it is differentiable in.
        :meta private:
        """
        if self.is_builtin and not tensors:
            return _descending(_Descent(1.0, 1.0, self))
        slope = partial(Radial, partial(_slope_by_autograd, self))
        return Radial(self, slope if self.curvature else None, tensors)

    @abstractmethod
    def __call__(self, r: Tensor) -> Tensor:
        """The correlation at scaled distances ``r >= 0``, elementwise and differentiably."""

    def frequencies(self, count: int, dim: int, rng: np.random.Generator) -> np.ndarray:
        """Random ``w``, ``(count, dim)``, for which the mean of ``cos(w . x)`` is the profile of ``|x|``.

        :param count: How many.
        :param dim: The dimension of the Euclidean space.
        :param rng: NumPy's random generator.
        :meta private:
        """
        return directions(count, dim, rng) * self.frequency_lengths(stratified(count, rng), dim, rng)[:, None]

    def waves(self, count: int, dim: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Frequencies and amplitudes. Where the lengths' law is known, high ones are many and weak.

        :param count: How many.
        :param dim: The dimension of the Euclidean space.
        :param rng: NumPy's random generator.
        :meta private:
        """
        if type(self).frequencies is not Profile.frequencies:
            return self.frequencies(count, dim, rng), np.ones(count)
        tails, amplitudes = tail_shares(count, rng)
        return directions(count, dim, rng) * self.frequency_lengths(tails, dim, rng)[:, None], amplitudes

    def frequency_lengths(self, tails: np.ndarray, dim: int, rng: np.random.Generator) -> np.ndarray:
        """The lengths of :meth:`frequencies` from uniform ``tails``, long where those are small.

        :param tails: Numbers between 0 and 1, one for each length.
        :param dim: The dimension of the Euclidean space.
        :param rng: NumPy's random generator.
        :meta private:
        """
        raise NotImplementedError(
            f"{self!r} has no random features in {dim} dimensions. Use Matern, Gaussian or another built-in "
            "profile, give it a `frequencies` method, or sample at fixed points with model(x).sample()."
        )


@dataclass(frozen=True)
class _Descent:
    """``factor * profile(stretch * r)``."""

    factor: float
    stretch: float
    profile: Profile

    def __call__(self, r: Tensor) -> Tensor:
        values = self.profile(r if self.stretch == 1 else r * self.stretch)
        return values if self.factor == 1 else values * self.factor


def _descending(term: _Descent) -> Radial:
    """A built-in profile's derivative in ``r^2`` is a multiple of a rougher one: Matheron's descente."""
    step = term.profile._descent()
    if step is None:
        return Radial(term)
    factor = term.factor * step.factor * term.stretch**2 / 2
    derivative = partial(_descending, _Descent(factor, term.stretch * step.stretch, step.profile))
    return Radial(term, derivative, is_spline=isinstance(term.profile, Matern) and term.profile._is_spline)


def _slope_by_autograd(profile: Profile, r: Tensor) -> Tensor:
    # Closer to zero, the quotient would lose more to rounding than the limit is off.
    near = r < torch.finfo(r.dtype).eps ** 0.5
    return torch.where(near, profile.curvature / 2, slope_in_square(profile, r.masked_fill(near, 1)))


class CompactProfile(Profile):
    """A profile that is zero from ``r = 1`` on, so that the lengthscale is the radius of its support."""

    #: It is positive definite on Euclidean spaces up to this dimension.
    max_dimension: int = 3

    def frequency_lengths(self, tails: np.ndarray, dim: int, rng: np.random.Generator) -> np.ndarray:
        if dim > min(self.max_dimension, laws.LARGEST_TRANSFORM_DIMENSION):
            return super().frequency_lengths(tails, dim, rng)
        return laws.compact_lengths(self, tails, dim)


def _require_positive(profile: Profile, name: str, largest: float = math.inf) -> None:
    value = getattr(profile, name)
    if not isinstance(value, Real) or not 0 < float(value) <= largest:
        limit = "" if largest == math.inf else f" and at most {largest:g}"
        raise ValueError(f"{type(profile).__name__} needs a number above 0{limit} as {name}, not {value!r}.")


def _require_dimension(profile: CompactProfile) -> None:
    require_whole(profile.max_dimension, f"{type(profile).__name__}'s max_dimension")


@dataclass(frozen=True)
class Gaussian(Profile):
    """``exp(-r^2 / 2)``, as in GPyTorch's ``RBFKernel``."""

    @property
    def requires(self) -> Validity:
        return Validity.HILBERTIAN

    def _descent(self) -> _Descent | None:
        return _Descent(-1.0, 1.0, Gaussian())

    def __call__(self, r: Tensor) -> Tensor:
        return decay(r * r, 0.5)

    def frequency_lengths(self, tails: np.ndarray, dim: int, rng: np.random.Generator) -> np.ndarray:
        return normal_lengths(tails, dim)


@dataclass(frozen=True)
class Exponential(Profile):
    """``exp(-r)``, the same as ``Matern(0.5)``."""

    @property
    def requires(self) -> Validity:
        return Validity.NEGATIVE_TYPE

    def __call__(self, r: Tensor) -> Tensor:
        return decay(r)

    def frequency_lengths(self, tails: np.ndarray, dim: int, rng: np.random.Generator) -> np.ndarray:
        return laws.matern_lengths(0.5, tails, dim)


@kept_constants(32)
def _matern_coefficients(order: int) -> tuple[float, ...]:
    """The coefficients of ``r``, ``r^2``, ... for ``nu = order + 1/2``."""
    rate = math.sqrt(2 * order + 1)
    return tuple(
        (2 * rate) ** power * math.comb(order, power) / math.perm(2 * order, power)
        for power in range(1, order + 1)
    )


@dataclass(frozen=True)
class Matern(Profile):
    """``2^(1 - nu) z^nu K_nu(z) / Gamma(nu)`` with ``z = sqrt(2 nu) r``, as in GPyTorch's ``MaternKernel``.

    :param nu: Any smoothness above 0, or ``math.inf`` for the Gaussian. 0.5, 1.5, ..., 15.5 have closed
        forms; the others come from a table.
    :raises ValueError: If ``nu`` is not above zero.
    """

    nu: float = 2.5

    def __post_init__(self) -> None:
        _require_positive(self, "nu")

    @property
    def requires(self) -> Validity:
        return Validity.NEGATIVE_TYPE if self.nu <= 0.5 else Validity.HILBERTIAN

    def _descent(self) -> _Descent | None:
        if self.nu <= 1:
            return None
        ratio = 1 / (1 - 1 / self.nu)
        return _Descent(-ratio, math.sqrt(ratio), Matern(self.nu - 1))

    @property
    def _is_spline(self) -> bool:
        return self.nu < math.inf and (self.nu % 1 != 0.5 or self.nu > _LARGEST_CLOSED_FORM_NU)

    def __call__(self, r: Tensor) -> Tensor:
        if self.nu == math.inf:
            return Gaussian()(r)
        if self.nu == 0.5:
            return Exponential()(r)
        if self._is_spline:
            return matern_correlation(self.nu, r)
        if self.nu > 1.5:
            # Where the exponential has underflowed, the polynomial must not overflow: inf * 0 is NaN.
            r = r.clamp_max((8 - math.log(torch.finfo(r.dtype).tiny)) / math.sqrt(2 * self.nu))
        return damped_polynomial(r, _matern_coefficients(int(self.nu)))

    def frequency_lengths(self, tails: np.ndarray, dim: int, rng: np.random.Generator) -> np.ndarray:
        return laws.matern_lengths(self.nu, tails, dim)


@dataclass(frozen=True)
class PoweredExponential(Profile):
    """``exp(-r^power)``, for ``0 < power <= 2``.

    :param power: The exponent: 1 is the exponential, and 2 a Gaussian.
    :raises ValueError: If ``power`` is outside that range.
    """

    power: float

    def __post_init__(self) -> None:
        _require_positive(self, "power", largest=2)

    @property
    def requires(self) -> Validity:
        return Validity.NEGATIVE_TYPE if self.power <= 1 else Validity.HILBERTIAN

    def _descent(self) -> _Descent | None:
        return _Descent(-2.0, math.sqrt(2), Gaussian()) if self.power == 2 else None

    def __call__(self, r: Tensor) -> Tensor:
        return decay(masked_power(r, self.power))

    def frequency_lengths(self, tails: np.ndarray, dim: int, rng: np.random.Generator) -> np.ndarray:
        return laws.stable_lengths(self.power, tails, dim, rng)


@dataclass(frozen=True)
class RationalQuadratic(Profile):
    """``(1 + r^2 / (2 alpha))^-alpha``, as in GPyTorch's ``RQKernel``, with ``alpha`` fixed.

    :param alpha: Above zero. The larger it is, the lighter the tails.
    :raises ValueError: If ``alpha`` is not above zero.
    """

    alpha: float = 1.0

    def __post_init__(self) -> None:
        _require_positive(self, "alpha", largest=1e20)

    @property
    def requires(self) -> Validity:
        return Validity.HILBERTIAN

    def _descent(self) -> _Descent | None:
        return _Descent(-1.0, math.sqrt(1 + 1 / self.alpha), RationalQuadratic(self.alpha + 1))

    def __call__(self, r: Tensor) -> Tensor:
        return decay(torch.log1p(r * r / (2 * self.alpha)), self.alpha)

    def frequency_lengths(self, tails: np.ndarray, dim: int, rng: np.random.Generator) -> np.ndarray:
        return laws.rational_lengths(self.alpha, tails, dim, rng)


@dataclass(frozen=True)
class Askey(CompactProfile):
    """``(1 - r)^T`` inside the support, with ``T = max_dimension // 2 + 1``: 2 by default.

    :param max_dimension: The largest dimension in which it is to be positive definite.
    :raises ValueError: If ``max_dimension`` is not a whole number above zero.
    """

    max_dimension: int = 3

    def __post_init__(self) -> None:
        _require_dimension(self)

    def __call__(self, r: Tensor) -> Tensor:
        return torch.relu(1 - r) ** (self.max_dimension // 2 + 1)


@dataclass(frozen=True)
class Spherical(CompactProfile):
    """``(1 + r / 2) (1 - r)^2`` inside the support."""

    def __call__(self, r: Tensor) -> Tensor:
        return (1 + r / 2) * torch.relu(1 - r) ** 2


@dataclass(frozen=True)
class Wendland(CompactProfile):
    """``(1 + T r) (1 - r)^T``, or ``(1 + T r + (T^2 - 1) r^2 / 3) (1 - r)^T``, inside the support.

    ``T = max_dimension // 2 + 1 + smoothness``: 4 and 6 by default.

    :param smoothness: The number of continuous derivatives: 2 for the first formula, 4 for the second.
    :param max_dimension: The largest dimension in which it is to be positive definite.
    :raises ValueError: For another ``smoothness``, or a dimension that is not a whole number above zero.
    """

    smoothness: int = 2
    max_dimension: int = 3

    def __post_init__(self) -> None:
        _require_dimension(self)
        if self.smoothness not in (2, 4):
            raise ValueError(
                f"Wendland takes smoothness 2 or 4, not {self.smoothness!r}. For 0, use Askey()."
            )

    @property
    def _power(self) -> int:
        return self.max_dimension // 2 + 1 + self.smoothness

    def _descent(self) -> _Descent | None:
        power, dimension = self._power, self.max_dimension + 2
        if self.smoothness == 2:
            return _Descent(-(power + 1) * power, 1.0, Askey(dimension))
        return _Descent(-(power + 1) * (power + 2) / 3, 1.0, Wendland(2, dimension))

    def __call__(self, r: Tensor) -> Tensor:
        power = self._power
        coefficients = (1, power) if self.smoothness == 2 else (1, power, (power**2 - 1) / 3)
        r = r.clamp_max(1)
        return polynomial(coefficients, r) * (1 - r) ** power
