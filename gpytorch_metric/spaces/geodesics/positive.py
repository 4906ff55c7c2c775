"""Geodesics among positive definite matrices, under each of their four metrics."""

import math
from abc import abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from ...linalg.implicit import with_derivatives
from ...linalg.matrix_functions import symmetric_log, symmetric_root
from ...linalg.orthogonal import matrix_exp
from .base import Geodesics, weighted_sum


def _matrices(rows: Tensor) -> Tensor:
    return rows.unflatten(-1, (math.isqrt(rows.shape[-1]), -1))


def _rows(matrices: Tensor) -> Tensor:
    """The symmetric parts, as rows."""
    return ((matrices + matrices.mT) / 2).flatten(-2)


def _factors(x: Tensor) -> Tensor:
    return torch.linalg.cholesky(_matrices(x))


def _whitened(factors: Tensor, velocity: Tensor) -> Tensor:
    half = torch.linalg.solve_triangular(factors, _matrices(velocity), upper=False)
    return torch.linalg.solve_triangular(factors, half.mT, upper=False)


def _solve(
    operator: Callable[[Tensor], Tensor],
    eigenvalues: Callable[[Tensor, Tensor], Tensor],
    x: Tensor,
    velocity: Tensor,
) -> Tensor:
    """Invert an ``operator`` that scales each entry in the eigenbasis of ``x``, given the two roots."""
    axes, roots, _ = torch.linalg.svd(_factors(x.detach()))
    scales, target = eigenvalues(roots.unsqueeze(-1), roots.unsqueeze(-2)), _matrices(velocity)

    def inverse(matrices: Tensor) -> Tensor:
        return axes @ (axes.mT @ matrices @ axes / scales) @ axes.mT

    return with_derivatives(inverse(target.detach()), lambda z: inverse(target - operator(z)), x, velocity)


class Symmetric(Geodesics):
    """On row-major symmetric matrices."""

    def project(self, x: Tensor) -> Tensor:
        return _rows(_matrices(x))

    def tangent_part(self, x: Tensor, change: Tensor) -> Tensor:
        return _rows(_matrices(change))


class AffineInvariant(Symmetric):
    """Of the metric that every congruence keeps."""

    def inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        factors = _factors(x)
        return (_whitened(factors, u) * _whitened(factors, v)).sum((-2, -1)).unsqueeze(-1)

    def exp(self, x: Tensor, velocity: Tensor) -> Tensor:
        factors = _factors(x)
        root = factors @ matrix_exp(_whitened(factors, velocity) / 2)
        return _rows(root @ root.mT)

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        factors = _factors(x)
        relative = torch.linalg.solve_triangular(factors, _factors(y), upper=False)
        return _rows(factors @ symmetric_log(relative @ relative.mT, relative) @ factors.mT)


class BuresWasserstein(Symmetric):
    """Straight lines of factors. One that passes through a singular matrix is no longer a shortest way."""

    def _generator(self, x: Tensor, velocity: Tensor) -> Tensor:
        """The ``S`` of ``V = S X + X S``."""
        start = _matrices(x)
        return _solve(lambda z: z @ start + start @ z, lambda a, b: a * a + b * b, x, velocity)

    def inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return (self._generator(x, u).flatten(-2) * v).sum(-1, keepdim=True) / 2

    def exp(self, x: Tensor, velocity: Tensor) -> Tensor:
        factors = _factors(x)
        root = factors + self._generator(x, velocity) @ factors
        return _rows(root @ root.mT)

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        factors = _factors(x)
        overlap = factors.mT @ _factors(y)
        root = symmetric_root(overlap @ overlap.mT, overlap)
        return 2 * (_rows(torch.linalg.solve_triangular(factors.mT, root @ factors.mT, upper=True)) - x)


class Charted(Symmetric):
    """The straight lines of a chart whose images are square matrices."""

    @abstractmethod
    def to_chart(self, x: Tensor) -> Tensor:
        """The images of points."""

    @abstractmethod
    def from_chart(self, images: Tensor) -> Tensor:
        """The points of images."""

    def mean(self, x: Tensor, weights: Tensor) -> Tensor:
        return self.from_chart(_matrices(weighted_sum(self.to_chart(x).flatten(-2), weights)))


def _exp_slope(logs: Tensor, step: Tensor) -> Tensor:
    """The derivative of the matrix exponential along a ``step``."""
    logs, step = torch.broadcast_tensors(logs, step)
    block = torch.cat((torch.cat((logs, step), -1), torch.cat((torch.zeros_like(logs), logs), -1)), -2)
    return matrix_exp(block)[..., : logs.shape[-1], logs.shape[-1] :]


def _logarithmic_mean(a: Tensor, b: Tensor) -> Tensor:
    """Of the squares of ``a`` and ``b``."""
    ratio = (a / b).log()
    return a * b * torch.where(ratio == 0, 1, ratio.sinh() / ratio)


class LogEuclidean(Charted):
    """The chart is the matrix logarithm."""

    def to_chart(self, x: Tensor) -> Tensor:
        return symmetric_log(_matrices(x), _factors(x))

    def from_chart(self, images: Tensor) -> Tensor:
        root = matrix_exp((images + images.mT) / 4)
        return _rows(root @ root.mT)

    def exp(self, x: Tensor, velocity: Tensor) -> Tensor:
        logs = self.to_chart(x)
        return self.from_chart(logs + _solve(lambda z: _exp_slope(logs, z), _logarithmic_mean, x, velocity))

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        logs = self.to_chart(x)
        return _rows(_exp_slope(logs, self.to_chart(y) - logs))


def _diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=-2, dim2=-1)


def _with_diagonal(matrices: Tensor, diagonal: Tensor) -> Tensor:
    return matrices.tril(-1) + diagonal.diag_embed()


class LogCholesky(Charted):
    """The chart is the Cholesky factor, with the logarithm of its diagonal."""

    def to_chart(self, x: Tensor) -> Tensor:
        factors = _factors(x)
        return _with_diagonal(factors, _diagonal(factors).log())

    def from_chart(self, images: Tensor) -> Tensor:
        factors = _with_diagonal(images, _diagonal(images).exp())
        return _rows(factors @ factors.mT)

    def exp(self, x: Tensor, velocity: Tensor) -> Tensor:
        factors = _factors(x)
        whitened = _whitened(factors, velocity)
        rates = _diagonal(whitened) / 2
        step = _with_diagonal(factors @ _with_diagonal(whitened, rates), rates)
        return self.from_chart(self.to_chart(x) + step)

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        factors, step = _factors(x), self.to_chart(y) - self.to_chart(x)
        return 2 * _rows(_with_diagonal(step, _diagonal(step) * _diagonal(factors)) @ factors.mT)
