"""The parts of any GPyTorch kernel, and whether theorems make the whole positive definite."""

from collections.abc import Iterator

from gpytorch import kernels
from torch import nn

from ..inference.binding import active_columns
from .base import CovarianceKernel
from .extrinsic import ExtrinsicKernel
from .invariant import InvariantKernel
from .metric import MetricKernel

_CLOSED_UNDER = (kernels.ScaleKernel, kernels.AdditiveKernel, kernels.ProductKernel, InvariantKernel)
_VALID_ON_COORDINATES = (
    kernels.ConstantKernel,
    kernels.LinearKernel,
    kernels.MaternKernel,
    kernels.PeriodicKernel,
    kernels.PolynomialKernel,
    kernels.RBFKernel,
    kernels.RQKernel,
)
_METHODS_THAT_DECIDE_VALUES = ("__call__", "forward", "covar_dist", "covariance")


def child_kernels(module: nn.Module) -> Iterator[kernels.Kernel]:
    """The kernels that ``module`` holds, directly or in lists."""
    for child in module.children():
        if isinstance(child, kernels.Kernel):
            yield child
        else:
            yield from child_kernels(child)


def parts_with_columns(
    kernel: kernels.Kernel, columns: list[int] | None = None
) -> Iterator[tuple[kernels.Kernel, list[int] | None]]:
    """The kernel and all kernels within it, each with the columns of the whole's points that it is given."""
    active = active_columns(kernel)
    if active is not None:
        columns = active if columns is None else [columns[index] for index in active]
    yield from parts_of_forward(kernel, columns)


def parts_of_forward(
    kernel: kernels.Kernel, columns: list[int] | None
) -> Iterator[tuple[kernels.Kernel, list[int] | None]]:
    """``parts_with_columns``, where ``columns`` are those that the kernel's ``forward`` is given."""
    yield kernel, columns
    # A ScaleKernel selects its base's columns itself.
    descend = parts_of_forward if isinstance(kernel, kernels.ScaleKernel) else parts_with_columns
    for child in child_kernels(kernel):
        yield from descend(child, columns)


def _is_altered(kernel: kernels.Kernel) -> bool:
    """Whether the user has replaced a method that decides the values, on the object or in a subclass."""
    libraries = ("gpytorch.", "gpytorch_metric.", "torch.")
    owners = [kernel, *(kind for kind in type(kernel).__mro__ if not kind.__module__.startswith(libraries))]
    return any(name in vars(owner) for owner in owners for name in _METHODS_THAT_DECIDE_VALUES)


def _can_turn_negative(kernel: kernels.Kernel) -> bool:
    constraints = [part for part in kernel.children() if hasattr(part, "lower_bound")]
    return any(not part.enforced or (part.lower_bound < 0).any() for part in constraints)


def _breaks_a_premise(kernel: kernels.Kernel) -> bool:
    if isinstance(kernel, kernels.PolynomialKernel):
        return not (kernel.power >= 0 and kernel.power % 1 == 0)
    if isinstance(kernel, InvariantKernel) and kernel.isometric:
        # Training moves the lengthscales apart, and then few symmetries keep the kernel's values.
        parts = (part for part, _ in parts_with_columns(kernel) if part.has_lengthscale)
        return any(part.lengthscale.shape[-1] > 1 or getattr(part, "_weight", None) for part in parts)
    return False


def rests_on_a_declaration(kernel: kernels.Kernel) -> bool:
    """Whether a theorem's premise is the user's word about a space, a profile or a symmetry."""
    return any(
        not (part.space.is_proven and part.profile.is_builtin)
        if isinstance(part, (MetricKernel, ExtrinsicKernel))
        else isinstance(part, InvariantKernel) and part.isometric
        for part, _ in parts_with_columns(kernel)
    )


def guarantees(kernel: kernels.Kernel) -> list[str] | None:
    """The theorem for each basic kernel within ``kernel``, or ``None`` unless theorems cover the whole."""
    kind = type(kernel)
    if _is_altered(kernel) or _breaks_a_premise(kernel):
        return None
    if kind in _CLOSED_UNDER:
        found = [guarantees(child) for child in child_kernels(kernel)]
        if _can_turn_negative(kernel) or None in found:
            return None
        return [reason for reasons in found for reason in reasons or ()]
    if isinstance(kernel, CovarianceKernel):
        reason = kernel.why_definite()
        return None if reason is None else [reason]
    if kind in _VALID_ON_COORDINATES and not _can_turn_negative(kernel):
        return [f"GPyTorch's {kind.__name__} is valid on any coordinates"]
    return None
