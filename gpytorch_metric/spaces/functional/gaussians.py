"""Normal distributions, whose Wasserstein-2 distance has a closed form."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...compute.batches import concatenate
from ...compute.norms import masked_power
from ...inputs import as_matching_floats, keeps_labels, require_rows
from ...validity import Validity
from ..arguments import finite_rows, require_count
from ..euclidean import EmbeddedSpace, Manifold
from ..geodesics.base import Geodesics, ProductGeodesics
from ..geodesics.flat import Straight
from ..matrices import flat_rows
from ..pairing import PairedSpace, Pairing
from ..spd import BuresWassersteinSPD
from .ragged import stacked, weighted_samples

_CONVERT = "Convert with from_moments or from_samples. "


def _joined(mean: Tensor, spread: Tensor) -> Tensor:
    try:
        return concatenate((mean, spread), -1, 1)
    except ValueError:
        raise ValueError(
            f"There are {tuple(mean.shape[:-1])} means and {tuple(spread.shape[:-1])} spreads. Give one of "
            "each for every distribution, or one for all."
        ) from None


def _deviations(weights: Tensor, locations: Tensor) -> tuple[Tensor, Tensor]:
    """The mean, and rows whose sum of outer products is the covariance."""
    mean = weights @ locations.double()
    return mean.to(locations.dtype), ((locations - mean) * weights.sqrt().unsqueeze(-1)).to(locations.dtype)


def _numbers_as_rows(values: Tensor, dim: int) -> Tensor:
    return values.reshape(-1, 1) if dim == 1 and values.dim() < 2 else values


@dataclass(frozen=True)
class GaussianWasserstein(PairedSpace, Manifold):
    """Normal distributions on ``R^dim``: a mean, then a positive definite covariance, row by row.

    ``chordal`` compares means and the square roots of covariances, and is the same where those commute.

    :param dim: The dimension of the space that the distributions are on.
    :raises ValueError: If a size is too small, or not a whole number.
    """

    dim: int

    def __post_init__(self) -> None:
        require_count(self, "dim")

    @property
    def _covariances(self) -> BuresWassersteinSPD:
        return BuresWassersteinSPD(self.dim)

    @property
    def validity(self) -> Validity:  # type: ignore[override]
        return self._covariances.validity

    @property
    def width(self) -> int:
        return self.dim + self._covariances.width

    @property
    def embedding_width(self) -> int:
        return self.dim + self._covariances.embedding_width

    def prepare(self, x: Tensor) -> Tensor:
        self._check_width(x, _CONVERT)
        self._check_finite_rows(x)
        return torch.cat((x[..., : self.dim], self._covariances.prepare(x[..., self.dim :])), -1)

    def measure(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        shift = pairing.l2(x[..., : self.dim], y[..., : self.dim])
        reshaping = self._covariances.measure(x[..., self.dim :], y[..., self.dim :], pairing)
        return masked_power(shift**2 + reshaping**2, 0.5)

    def embed_prepared(self, x: Tensor) -> Tensor:
        return torch.cat((x[..., : self.dim], self._covariances.embed_prepared(x[..., self.dim :])), -1)

    def geodesics(self) -> Geodesics:
        return ProductGeodesics((Straight(), self._covariances.geodesics()), (self.dim, self.dim**2))

    def random(self, n: int, **options: Any) -> Tensor:
        return torch.cat((torch.randn(n, self.dim, **options), self._covariances.random(n, **options)), -1)

    @keeps_labels
    def from_moments(self, *, mean: Any, covariance: Any) -> Tensor:
        """Points from means and covariances, which broadcast.

        :param mean: ``(..., dim)``
        :param covariance: ``(..., dim, dim)``
        :return: Points ``(..., dim + dim * dim)``.
        :raises ValueError: If the shapes do not fit, or a covariance is not positive definite.
        """
        mean, covariance = as_matching_floats(mean=mean, covariance=covariance)
        if self.dim == 1 and covariance.dim() < 2:
            covariance = covariance.reshape(-1, 1, 1)
        mean = finite_rows(_numbers_as_rows(mean, self.dim), "mean", self.dim)
        points = _joined(mean, flat_rows(covariance, self.dim, self.dim, self))
        self.check_points(points)
        return points

    @keeps_labels
    def from_samples(self, samples: Any, weights: Any = None) -> Tensor:
        """The Gaussians with the moments of samples.

        :param samples: A list of arrays ``(n_i, dim)``, one for each distribution, with ``n_i > dim``.
        :param weights: A matching list of arrays ``(n_i,)``, in any units; equal by default.
        :return: Points ``(len(samples), D)``.
        :raises ValueError: Naming the distribution with a wrong shape or bad weights.
        """
        moments = (_deviations(*each) for each in weighted_samples(samples, weights, self.dim))
        points = stacked([torch.cat((mean, (rows.T @ rows).flatten())) for mean, rows in moments], self.width)
        self.check_points(points)
        return points


@dataclass(frozen=True)
class DiagonalGaussianWasserstein(EmbeddedSpace):
    """Normal distributions with ``dim`` independent coordinates: the means, then the standard deviations.

    :param dim: The dimension of the space that the distributions are on.
    :raises ValueError: If a size is too small, or not a whole number.
    """

    dim: int

    def __post_init__(self) -> None:
        require_count(self, "dim")

    @property
    def width(self) -> int:
        return 2 * self.dim

    @property
    def embedding_width(self) -> int:
        return self.width

    def prepare(self, x: Tensor) -> Tensor:
        self._check_width(x, _CONVERT)
        self._check_finite_rows(x)
        require_rows(
            (x[..., self.dim :] >= 0).all(-1),
            "the points",
            lambda row: (
                f"has a negative standard deviation: {x[row][self.dim :].tolist()}. Means come first."
            ),
        )
        return x

    def random(self, n: int, **options: Any) -> Tensor:
        return torch.cat((torch.randn(n, self.dim, **options), torch.randn(n, self.dim, **options).exp()), -1)

    @keeps_labels
    def from_moments(self, *, mean: Any, std: Any) -> Tensor:
        """Points from means and standard deviations, which broadcast.

        :param mean: ``(..., dim)``
        :param std: ``(..., dim)``
        :return: Points ``(..., 2 dim)``.
        :raises ValueError: If the shapes do not fit, or a standard deviation is negative.
        """
        mean, std = (_numbers_as_rows(values, self.dim) for values in as_matching_floats(mean=mean, std=std))
        return self.prepare(_joined(finite_rows(mean, "mean", self.dim), finite_rows(std, "std", self.dim)))

    @keeps_labels
    def from_samples(self, samples: Any, weights: Any = None) -> Tensor:
        """Points as from :meth:`GaussianWasserstein.from_samples`, without the correlations.

        :param samples: A list of arrays ``(n_i, dim)``, one for each distribution.
        :param weights: A matching list of each sample's weights; by default equal.
        :return: Points ``(len(samples), D)``.
        :raises ValueError: Naming the distribution with a wrong shape or bad weights.
        """
        moments = (_deviations(*each) for each in weighted_samples(samples, weights, self.dim))
        return stacked([torch.cat((mean, rows.norm(dim=0))) for mean, rows in moments], self.width)
