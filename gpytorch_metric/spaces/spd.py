"""Symmetric positive definite matrices, such as covariances and diffusion tensors, with four metrics."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..compute.transforms import derivative_order
from ..inputs import as_floats, keeps_labels, require_rows
from ..linalg.batched import eigh, polar_factors
from ..linalg.matrix_functions import symmetric_log, symmetric_root
from ..special.jets import Tangents
from ..special.tangent_frames import Frame, matrix_basis
from ..validity import Validity
from . import affine_invariant
from .arguments import require_count
from .base import BuiltinSpace, Space
from .euclidean import EmbeddedSpace, Manifold
from .geodesics.base import Geodesics
from .geodesics.positive import AffineInvariant, BuresWasserstein, LogCholesky, LogEuclidean
from .matrices import FROM_MATRIX, flat_rows
from .pairing import PairedSpace, Pairing
from .spectra.base import Spectrum
from .spectra.positive import PositiveSpectrum
from .spectra.positive_waves import WaveSpectrum
from .symmetric import below_diagonal, symmetric_coordinates
from .tolerance import tolerance


@dataclass(frozen=True)
class PositiveMatrices(BuiltinSpace):
    """A space whose points are symmetric positive definite matrices, in rows of ``n * n`` numbers."""

    n: int

    def __post_init__(self) -> None:
        require_count(self, "n")

    @property
    def width(self) -> int:
        return self.n**2

    @property
    def embedding_width(self) -> int:
        """The number of entries on and above the diagonal."""
        return math.comb(self.n + 1, 2)

    def _factorise(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Checked points as symmetric matrices, and their Cholesky factors, both in float64."""
        self._check_width(x, FROM_MATRIX)
        self._check_finite_rows(x)
        given = x.double().contiguous().unflatten(-1, (self.n, self.n))
        # Each entry is compared with its own row and column, so that variables may have any units.
        spreads = given.detach().diagonal(dim1=-2, dim2=-1).abs().sqrt()
        sizes = (spreads.unsqueeze(-1) * spreads.unsqueeze(-2)).flatten(-2)
        skew = (given - given.mT).detach().abs()
        require_rows(
            (skew.flatten(-2) <= tolerance(x).unsqueeze(-1) * sizes).all(-1),
            "the points",
            lambda index: (
                f"is not symmetric: it differs from its transpose by {skew[index].max().item():.3g}. "
                + (
                    "If that is an error of measurement, pass (A + A.mT) / 2."
                    if given[index].triu(1).any() and given[index].tril(-1).any()
                    else "Pass whole matrices, not triangles or Cholesky factors."
                )
            ),
        )
        matrices = (given + given.mT) / 2
        # Rounding leaves half of all singular matrices definite, by less than this share of their diagonal.
        rounding = self.n * max(torch.finfo(x.dtype).eps, 16 * torch.finfo(torch.float64).eps)
        failures = torch.linalg.cholesky_ex(matrices.detach() - (rounding * spreads**2).diag_embed()).info
        require_rows(
            failures == 0,
            "the points",
            lambda index: (
                "is not positive definite: its smallest eigenvalue is "
                f"{torch.linalg.eigvalsh(matrices[index])[0].item():.3g}, which is negative or within "
                "rounding of zero. If it is a singular covariance, add a small multiple of the identity."
            ),
        )
        return matrices, torch.linalg.cholesky_ex(matrices).L

    def _invariant_axes(self, x: Tensor) -> Tensor:
        """A basis of the symmetric matrices that is orthonormal in the affine-invariant metric at ``x``."""
        factors = self._factorise(x)[1].to(x.dtype).unsqueeze(-3)
        return (factors @ matrix_basis(self.n, x, skew=False) @ factors.mT).flatten(-2)

    def tangent_frame(self, x: Tensor) -> Frame:
        """Orthonormal in the metric of the embedding.

        :param x: Points ``(..., D)``.
        :return: A frame, whose ``velocities`` ``(..., d, D)`` are the ``d`` directions, and whose ``vectors``
            turns slopes along them into a gradient.
        :raises ValueError: Naming the first row that is not a point.
        """
        axes = self._invariant_axes(x)
        images = Tangents(x.unsqueeze(-2).expand_as(axes), axes).pushed(self.chordal.prepare).velocities
        lower = torch.linalg.qr(images.mT).R.mT
        return Frame.riemannian(torch.linalg.solve_triangular(lower, axes, upper=False))

    def random(self, n: int, **options: Any) -> Tensor:
        """Exponentials of symmetric normal matrices, whose log-eigenvalues have a variance near one.

        :param n: How many.
        :param options: As for :meth:`Space.random`.
        :return: Points ``(n, D)``.
        """
        noise = torch.randn(n, self.n, self.n, **options)
        logs, axes = eigh((noise + noise.mT) / math.sqrt(2 * self.n + 2))
        matrices = (axes * logs.exp().unsqueeze(-2)) @ axes.mT
        return ((matrices + matrices.mT) / 2).flatten(-2)

    @keeps_labels
    def from_matrix(self, matrices: Any) -> Tensor:
        """Points from symmetric positive definite matrices.

        :param matrices: ``(..., n, n)``
        :return: Points ``(..., n * n)``.
        :raises ValueError: For another shape, or a matrix that is not symmetric and positive definite.
        """
        rows = flat_rows(matrices, self.n, self.n, self)
        return self.to_matrix(rows).flatten(-2)

    def to_matrix(self, x: Any) -> Tensor:
        """The matrices that points stand for.

        :param x: Points ``(..., D)``.
        :return: Symmetric matrices ``(..., n, n)``.
        :raises ValueError: Naming the first row that is not a point.
        """
        x = as_floats(x, "the points")
        return self._factorise(x)[0].to(x.dtype)


@dataclass(frozen=True)
class LogEuclideanSPD(PositiveMatrices, EmbeddedSpace):
    """Positive definite matrices with the distance ``|log A - log B|``, in the Frobenius norm.

    :param n: The size of the matrices.
    :raises ValueError: If a size is too small, or not a whole number.
    """

    def geodesics(self) -> Geodesics:
        return LogEuclidean()

    def prepare(self, x: Tensor) -> Tensor:
        return symmetric_coordinates(symmetric_log(*self._factorise(x))).to(x.dtype)


@dataclass(frozen=True)
class LogCholeskySPD(PositiveMatrices, EmbeddedSpace):
    """Positive definite matrices with the l2 distance between Cholesky factors, whose diagonal is logged.

    :param n: The size of the matrices.
    :raises ValueError: If a size is too small, or not a whole number.
    """

    def geodesics(self) -> Geodesics:
        return LogCholesky()

    def prepare(self, x: Tensor) -> Tensor:
        factors = self._factorise(x)[1]
        return torch.cat((factors.diagonal(dim1=-2, dim2=-1).log(), below_diagonal(factors)), -1).to(x.dtype)


@dataclass(frozen=True)
class SPD(PositiveMatrices, PairedSpace):
    r"""Positive definite matrices with the affine-invariant distance, row by row.

    .. math:: d(A, B) = \lVert \log(A^{-1/2} B A^{-1/2}) \rVert_F

    Neither its exponential nor its Gaussian is a valid kernel (see `Feragen, Lauze and Hauberg (2015)
    <https://arxiv.org/abs/1411.0296>`__). The chordal form is :class:`LogEuclideanSPD`.

    >>> space = gm.SPD(2)
    >>> x, y = space.from_matrix([[[1.0, 0.0], [0.0, 1.0]], [[2.0, 0.0], [0.0, 1.0]]])
    >>> round(space.distance(x, y).item(), 3)  # log 2
    0.693

    :param n: The size of the matrices.
    :raises ValueError: If a size is too small, or not a whole number.
    """

    @property
    def validity(self) -> Validity:  # type: ignore[override]
        return Validity.HILBERTIAN if self.n == 1 else Validity.NEITHER

    @property
    def chordal(self) -> Space:
        return LogEuclideanSPD(self.n)

    def embed(self, x: Any) -> Tensor:
        return self.chordal.embed(x)

    def tangent_frame(self, x: Tensor) -> Frame:
        return Frame.riemannian(self._invariant_axes(x))

    def geodesics(self) -> Geodesics:
        return AffineInvariant()

    def prepare(self, x: Tensor) -> Tensor:
        return affine_invariant.prepare(self._factorise(x)[1]).to(x.dtype)

    def measure(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        return affine_invariant.measure(x, y, pairing)

    def spectrum(self) -> Spectrum:
        """The heat kernels, for ``IntrinsicMaternKernel``.

        :meta private:
        """
        if self.n == 1:
            raise NotImplementedError("it is the line of the logarithms, where that kernel is Matern's own")
        return PositiveSpectrum(self) if self.n <= 3 else WaveSpectrum(self)


def _nearest_orthogonal(matrices: Tensor) -> Tensor:
    """The polar factors of matrices with a positive determinant."""
    if matrices.shape[-1] != 2:
        return polar_factors(matrices)
    a, b, c, d = matrices.flatten(-2).unbind(-1)
    cosine, sine = a + d, c - b
    turns = torch.stack((cosine, -sine, sine, cosine), -1) / torch.hypot(cosine, sine).unsqueeze(-1)
    return turns.unflatten(-1, (2, 2))


@dataclass(frozen=True)
class BuresWassersteinSPD(PositiveMatrices, PairedSpace, Manifold):
    """Positive definite matrices with the Wasserstein-2 distance between Gaussians of those covariances.

    The chordal distance is ``|A^1/2 - B^1/2|``, which is the same where the matrices commute.

    :param n: The size of the matrices.
    :raises ValueError: If a size is too small, or not a whole number.
    """

    @property
    def validity(self) -> Validity:  # type: ignore[override]
        return Validity.HILBERTIAN if self.n == 1 else Validity.NEITHER

    def geodesics(self) -> Geodesics:
        return BuresWasserstein()

    def prepare(self, x: Tensor) -> Tensor:
        return symmetric_root(*self._factorise(x)).flatten(-2).to(x.dtype)

    def measure(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        if derivative_order() > 1:
            raise NotImplementedError(
                "The Bures-Wasserstein distance has only first derivatives here. Use ChordalKernel."
            )

        def procrustes(x: Tensor, y: Tensor) -> Tensor:
            """The least ``|X - Y Q|`` over orthogonal ``Q``. The usual traces cancel between close points."""
            x, y = pairing.align(x, y)
            same = (x == y).all(-1)
            first, second = (side.double().unflatten(-1, (self.n, self.n)) for side in (x, y))
            # At a minimum the gradient does not depend on how Q moves, and an SVD's would not be finite.
            turn = _nearest_orthogonal(second.detach() @ first.detach())
            return torch.linalg.matrix_norm(first - second @ turn).masked_fill(same, 0).to(x.dtype)

        return pairing.in_tiles(procrustes, x, y, 8 * self.width)

    def tangent_frame(self, x: Tensor) -> Frame:
        """Orthonormal in the Bures metric, where ``V = S X + X S`` has the squared length ``tr(S V) / 2``.

        :param x: Points ``(..., D)``.
        :return: A frame, whose ``velocities`` ``(..., d, D)`` are the ``d`` directions, and whose ``vectors``
            turns slopes along them into a gradient.
        :raises ValueError: Naming the first row that is not a point.
        """
        matrices, basis = self._factorise(x)[0].to(x.dtype).unsqueeze(-3), matrix_basis(self.n, x, skew=False)
        axes = (basis @ matrices + matrices @ basis).flatten(-2)
        lower = torch.linalg.cholesky(axes @ basis.flatten(-2).mT / 2)
        return Frame.riemannian(torch.linalg.solve_triangular(lower, axes, upper=False))

    def embed_prepared(self, x: Tensor) -> Tensor:
        return symmetric_coordinates(x.unflatten(-1, (self.n, self.n)))
