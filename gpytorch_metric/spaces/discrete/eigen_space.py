"""A space that is given by a user's own eigenpairs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ...inputs import require_finite, require_rows, require_whole
from ...validity import Validity
from ..pairing import PairedSpace, Pairing
from ..spectra.given import GivenSpectrum
from .indexed import CachingSpace, host_floats, require_indices
from .operator_space import checked_dimension

# An eigensolver's zero may be negative by this share of the largest eigenvalue.
_ROUNDED_ZERO = 1e-6


@dataclass(frozen=True, eq=False, init=False, repr=False)
class EigenSpace(CachingSpace, PairedSpace):
    """Any set on which some eigenpairs of a Laplacian are known, for ``IntrinsicMaternKernel``.

    The kernel is the sum over exactly these, and knows nothing of any others. The distance is that between
    the eigenfunctions' values, each over the root of its eigenvalue plus the least positive one.

    :param eigenvalues: ``(K,)``, at least zero, in any order.
    :param eigenfunctions: A matrix ``(N, K)`` of eigenvectors of equal norm, whose row numbers are the
        points; or a function from points ``(..., n, D)`` to values ``(..., n, K)`` of mean square one.
    :param dimension: The ``d`` in the kernel's power ``nu + d / 2``.
    :param width: ``D``, the number of coordinates that the function takes.
    :raises ValueError: If an eigenvalue is negative, or there is not one for each eigenfunction.
    """

    eigenvalues: Tensor
    eigenfunctions: Tensor | Callable[[Tensor], Tensor]
    dimension: float
    coordinates: int

    validity = Validity.HILBERTIAN

    def __init__(
        self, eigenvalues: Any, eigenfunctions: Any, *, dimension: float = 0, width: int = 1
    ) -> None:
        values = host_floats(eigenvalues, "eigenvalues").flatten()
        require_finite(values, "eigenvalues")
        require_whole(width, "width")
        if not (len(values) and values.any()):
            raise ValueError("eigenvalues needs at least one that is not zero.")
        zero = _ROUNDED_ZERO * values.abs().max()
        require_rows(
            values >= -zero, "eigenvalues", lambda row: f"is {values[row]:g}. Change the operator's sign."
        )
        if not callable(eigenfunctions):
            eigenfunctions, width = host_floats(eigenfunctions, "eigenfunctions"), 1
            _require_one_each(eigenfunctions, eigenfunctions.shape[:1], len(values))
        self._define(
            eigenvalues=values.where(values > zero**2 / values.abs().max(), 0),
            eigenfunctions=eigenfunctions,
            dimension=checked_dimension(dimension),
            coordinates=width,
        )

    @property
    def width(self) -> int:
        return self.coordinates

    @property
    def least_positive(self) -> float:
        """The least positive eigenvalue.

        :meta private:
        """
        return self.eigenvalues[self.eigenvalues > 0].min().item()

    @cached_property
    def mean_squares(self) -> Tensor:
        """Of each eigenfunction.

        :meta private:
        """
        if isinstance(self.eigenfunctions, Tensor):
            return self.eigenfunctions.square().mean(0)
        return torch.ones_like(self.eigenvalues)

    def prepare(self, x: Tensor) -> Tensor:
        """The eigenfunctions' values.

        :meta private:
        """
        self._check_finite_rows(x)
        if isinstance(self.eigenfunctions, Tensor):
            require_indices(x, len(self.eigenfunctions), "the points", "an index")
            return self.eigenfunctions[x[..., 0].long().cpu()].to(x)
        values = self.eigenfunctions(x)
        _require_one_each(values, x.shape[:-1], len(self.eigenvalues))
        return values.to(x.dtype)

    def measure(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        scales = (self.eigenvalues + self.least_positive).rsqrt().to(x)
        return pairing.l2(x * scales, y * scales)

    def random(self, n: int, *, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
        if not isinstance(self.eigenfunctions, Tensor):
            return super().random(n)
        return torch.randint(len(self.eigenfunctions), (n, 1), **options).to(
            dtype or torch.get_default_dtype()
        )

    def spectrum(self) -> GivenSpectrum:
        """The eigenpairs, for ``IntrinsicMaternKernel``.

        :meta private:
        """
        return GivenSpectrum(self)

    def __repr__(self) -> str:
        return f"EigenSpace(<{len(self.eigenvalues):,} eigenpairs>)"


def _require_one_each(values: Tensor, rows: torch.Size, count: int) -> None:
    if values.shape != (*rows, count):
        raise ValueError(
            f"There are {count} eigenvalues, so the eigenfunctions' values need shape {(*rows, count)}, not "
            f"{tuple(values.shape)}. Give a column for each eigenvalue."
        )
    require_finite(values, "the eigenfunctions' values", row_dims=1)
