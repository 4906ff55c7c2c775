"""Which pairs of space and profile are positive definite at every lengthscale, and what to use instead."""

import math

import torch
from gpytorch.constraints import Interval

from ..profiles import CompactProfile, Gaussian, Profile
from ..spaces import Space
from ..validity import InvalidKernelError, Validity

# A bound such as pi is rounded to float32 when it is put in a constraint.
_BOUND_ROUNDING = 2e-7


def require_profile(profile: object) -> None:
    """Refuse anything but a profile."""
    if not isinstance(profile, Profile):
        raise TypeError(f"Expected a profile such as gpytorch_metric.Matern(1.5), but got {profile!r}.")


def is_valid(space: Space, profile: Profile) -> bool:
    """Whether a theorem covers the pair; for a compact profile, within the space's largest support."""
    if isinstance(profile, CompactProfile):
        support = space.compact_support
        return support is not None and support.dimension <= profile.max_dimension
    return profile.requires is not None and space.validity >= profile.requires


def _reason(space: Space, profile: Profile) -> str:
    if isinstance(profile, CompactProfile):
        if space.compact_support is None:
            return "no compactly supported profile is known to be valid on this space"
        return (
            f"the profile is valid up to dimension {profile.max_dimension}, and this metric has dimension "
            f"{space.compact_support.dimension}"
        )
    if profile.requires is None:
        return "the profile does not declare the class of metric that it `requires`"
    if space.validity == Validity.UNKNOWN:
        return "the space does not declare the `validity` of its metric"
    if space.validity == Validity.NEITHER:
        return "this metric is not of negative type, so even the exponential fails at some lengthscales"
    return (
        "the profile needs a metric that embeds in a Hilbert space, and this one is only of negative type. "
        "A geodesic distance embeds only where the space is flat (Feragen, Lauze and Hauberg 2015)"
    )


def smooth_alternative(space: Space) -> str:
    """A valid Matern kernel on the points of ``space``."""
    if space.validity == Validity.HILBERTIAN:
        return f"MetricKernel({space!r}, Matern(nu))"
    try:
        _ = space.chordal
    except NotImplementedError:
        return "ExtrinsicKernel(embedding, Matern(nu)) with an embedding of your own"
    return f"ChordalKernel({space!r}, Matern(nu))"


def has_intrinsic_kernel(space: Space) -> bool:
    """Whether the space supplies the spectrum of its Laplacian."""
    try:
        return hasattr(space, "spectrum") and space.spectrum() is not None
    except NotImplementedError:
        return False


def alternatives(space: Space, profile: Profile) -> list[str]:
    """Valid kernels that are close to the pair."""
    found = []
    try:
        if is_valid(space.chordal, profile):
            found.append(f"ChordalKernel({space!r}, {profile!r})")
    except NotImplementedError:
        pass
    if has_intrinsic_kernel(space):
        nu = "math.inf" if isinstance(profile, Gaussian) else max(getattr(profile, "nu", 0.5), 0.5)
        found.append(f"IntrinsicMaternKernel({space!r}, nu={nu})")
    if space.validity >= Validity.NEGATIVE_TYPE:
        found.append("Exponential() or PoweredExponential(power <= 1) on this metric")
    if isinstance(profile, CompactProfile) and space.compact_support is not None:
        found.append(f"Askey or Wendland with max_dimension={space.compact_support.dimension}")
    return found


def require_valid(space: Space, profile: Profile) -> None:
    """Raise ``InvalidKernelError`` unless ``is_valid``."""
    if not is_valid(space, profile):
        instead = " or ".join(alternatives(space, profile))
        raise InvalidKernelError(
            f"{profile!r} of the distance on {space!r} is not guaranteed to be positive definite: "
            f"{_reason(space, profile)}. "
            + (f"Use {instead}. " if instead else "")
            + "To reproduce a published model at your own risk, pass allow_indefinite=True."
        )


def largest_lengthscale(space: Space, profile: Profile) -> float:
    """The lengthscale up to which a valid pair is valid."""
    compact = isinstance(profile, CompactProfile) and space.compact_support is not None
    return space.compact_support.largest if compact else math.inf  # type: ignore[union-attr]


def bounded_constraint(largest: float) -> Interval:
    """A constraint that stays below ``largest`` in either float type."""
    return Interval(0.0, largest * (1 - _BOUND_ROUNDING))


def _reach(constraint: Interval) -> float:
    return torch.max(constraint.upper_bound).item() if constraint.enforced else math.inf


def theorem(space: Space, profile: Profile, constraint: Interval) -> str | None:
    """Why the pair is positive definite at every lengthscale within ``constraint``, if it is."""
    largest = largest_lengthscale(space, profile)
    if not is_valid(space, profile) or _reach(constraint) > largest * (1 + _BOUND_ROUNDING):
        return None
    if isinstance(profile, CompactProfile):
        bound = "every radius" if largest == math.inf else f"radii up to {largest:g}"
        return f"{space!r} admits {profile!r} with a support of {bound}"
    kind = "Hilbertian" if space.validity == Validity.HILBERTIAN else "of negative type"
    return f"the metric of {space!r} is {kind}, so by Schoenberg's theorem it admits {profile!r}"


def require_within(constraint: Interval, largest: float) -> None:
    """Refuse a constraint that lets training carry the lengthscale past ``largest``."""
    upper = _reach(constraint)
    if upper > largest * (1 + _BOUND_ROUNDING):
        raise InvalidKernelError(
            f"This compactly supported kernel is positive definite only for lengthscales up to {largest:g}, "
            f"and the constraint lets training reach {upper:g}. Use gpytorch.constraints.Interval with an "
            f"upper bound of at most {largest:g}, or leave the constraint out."
        )
