"""What a space hands to an intrinsic kernel."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...compute.transforms import host_values
from ...linalg.cholesky import FactorizationError
from ...linalg.sparse.precision import SparsePrecision
from ...special.jets import Jet, Tangents
from ..search import SearchMetric

if TYPE_CHECKING:
    from ..base import Space
    from ..pairing import Pairing

Features = Callable[[Tensor], Tensor]


class UnresolvedLengthscaleError(FactorizationError, ValueError):
    """An intrinsic kernel cannot be computed accurately at this lengthscale. ``fit`` backs off from it."""


class MaternWeights(NamedTuple):
    """The weights ``(2 nu / l^2 + eigenvalue)^-(nu + dimension / 2)``, or ``exp(-l^2 eigenvalue / 2)``.

    Both tensors are float64 and have the kernel's batch shape. ``nu`` is ``None`` for the heat kernel.
    """

    lengthscale: Tensor
    nu: Tensor | None

    def in_units_of(self, length: float) -> MaternWeights:
        return MaternWeights(self.lengthscale / length, self.nu)

    def detached(self) -> MaternWeights:
        return MaternWeights(self.lengthscale.detach(), None if self.nu is None else self.nu.detach())

    def viewed(self) -> MaternWeights:
        """Fresh views, from which nothing has been computed yet."""
        lengthscale, nu = self
        return MaternWeights(lengthscale.view_as(lengthscale), None if nu is None else nu.view_as(nu))

    @property
    def time(self) -> Tensor:
        """``l^2 / 2``, with a last dimension of one: the time of the heat kernel."""
        return self.lengthscale.square().unsqueeze(-1) / 2

    def log(self, eigenvalues: Tensor, dimension: float) -> Tensor:
        """The log-weights ``(*batch, K)``, relative to that of the eigenvalue zero."""
        if self.nu is None:
            return -self.time * eigenvalues
        nu = self.nu.unsqueeze(-1)
        return -(nu + dimension / 2) * torch.log1p(eigenvalues * (self.time / nu))

    def host_log(self, eigenvalues: np.ndarray, dimension: int) -> np.ndarray:
        """:meth:`log`, for drawing frequencies."""
        return host_values(self.log(on_device(eigenvalues, self.lengthscale), dimension))


class Matern(ABC):
    """One Matern kernel of a spectrum, with all that depends only on its hyperparameters computed."""

    #: All that the values depend on differentiably. None is computed from another.
    tables: Sequence[Tensor]
    #: As for a ``Covariance``.
    features_are_draws = False

    @property
    def sources(self) -> Sequence[Tensor]:
        """All that the values and their derivatives in the points depend on differentiably."""
        return self.tables

    @abstractmethod
    def values(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        """The kernel at each pair of prepared points: ``(..., N, M)``, or ``(..., N)`` for matching rows."""

    def variance(self, x: Tensor) -> Tensor:
        return x.new_ones(1)

    def sparse_precision(self, observations: int | None) -> SparsePrecision | None:
        """As for a ``Covariance``."""
        return None

    def multiplier(self, x: Tensor, y: Tensor, count: int) -> Callable[[Tensor], Tensor] | None:
        """As for a ``Covariance``."""
        return None

    def jet(self, x: Tangents, y: Tangents) -> Jet:
        """The kernel and its derivatives along the velocities, for all pairs."""
        raise NotImplementedError(
            "This intrinsic kernel has no derivatives in its points. On a manifold, use ChordalKernel."
        )


class Spectrum(ABC):
    """A space's Laplacian, in the form that its Matern kernels need. It is immutable, and cheap to make."""

    space: Space
    #: The kernel is accurate from this smoothness on.
    smallest_nu: ClassVar[float] = 0.0

    def prepare(self, x: Tensor) -> Tensor:
        """Check points, and put them in the form that the kernel's values and features take.

        :meta private:
        """
        return self.space.prepare(x)

    @abstractmethod
    def matern(self, weights: MaternWeights, dtype: torch.dtype) -> Matern:
        """The kernel with these weights and unit variance."""

    @abstractmethod
    def features(self, weights: MaternWeights, count: int, rng: np.random.Generator) -> Features:
        """About ``count`` features of prepared points, whose inner product has the kernel as its mean."""

    def distances(self, x: Tensor) -> Tensor:
        """Distances between points in the lengthscale's units."""
        return self.space.pairwise(x, x)

    def search_metric(self) -> SearchMetric | None:
        """The metric of prepared points that the kernels are falling functions of, if there is one.

        :meta private:
        """
        return None

    def dropped_variance(self, weights: MaternWeights) -> Tensor:
        """The share of the variance in eigenvectors that are left out."""
        return torch.zeros_like(weights.lengthscale)


def on_device(array: np.ndarray, like: Tensor | torch.device) -> Tensor:
    """A constant in float64 on a device, or on a tensor's. It may be kept, whatever autograd's mode is."""
    device = like.device if isinstance(like, Tensor) else like
    with torch.inference_mode(False):
        return torch.as_tensor(np.ascontiguousarray(array), dtype=torch.float64, device=device)
