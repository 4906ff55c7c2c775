"""The affine-invariant distance between positive definite matrices.

Its square is the sum of the squared logarithms of the eigenvalues of ``A^-1 B``. It splits into a part from
the determinants and a part from the matrices scaled to determinant one. The second is computed from the
difference of their Cholesky factors, so that it is exactly zero at equal points and accurate at close ones.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..compute.norms import masked_power
from ..compute.recompute import needing_gradients
from ..linalg.batched import singular_values
from .pairing import Pairing

#: Entry ``[i][j]``, ``j <= i``, of a triangular or symmetric matrix, for every pair of points.
Triangle = list[list[Tensor]]


def prepare(factors: Tensor) -> Tensor:
    """The scaled log-determinant, then the factor scaled to determinant one, then its inverse."""
    n = factors.shape[-1]
    log_scale = factors.diagonal(dim1=-2, dim2=-1).log().mean(-1, keepdim=True)
    unit = factors / log_scale.exp().unsqueeze(-1)
    identity = torch.eye(n, dtype=unit.dtype, device=unit.device)
    inverse = torch.linalg.solve_triangular(unit, identity, upper=False)
    return torch.cat((log_scale * (2 * math.sqrt(n)), unit.flatten(-2), inverse.flatten(-2)), -1)


def measure(x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
    """Distances between the results of :func:`prepare`."""
    n = math.isqrt(x.shape[-1] // 2)
    squared_shape = _in_closed_form if n in (2, 3) else _from_singular_values

    def distances(x: Tensor, y: Tensor) -> Tensor:
        size = torch.sub(*pairing.align(x[..., :1], y[..., :1])).squeeze(-1)
        return masked_power(torch.addcmul(squared_shape(x[..., 1:], y[..., 1:], n, pairing), size, size), 0.5)

    tracked = needing_gradients((x, y))
    return pairing.in_tiles(distances, x, y, (8 if tracked or n > 3 else 2) * n * n)


def _from_singular_values(x: Tensor, y: Tensor, n: int, pairing: Pairing) -> Tensor:
    """With ``M = L^-1 K``, those of ``M - M^-T`` are ``2 sinh(|log eigenvalue| / 2)``."""
    (x_factor, x_inverse), (y_factor, y_inverse) = (
        side.unflatten(-1, (2, n, n)).unbind(-3) for side in pairing.align(x, y)
    )
    step = y_factor - x_factor
    halves = (singular_values(x_inverse @ step + (y_inverse @ step).mT) / 2).asinh()
    return 4 * halves.square().sum(-1)


def scales_and_factors(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean log-eigenvalues ``(..., 1)`` of prepared points, and their factors of determinant one."""
    n = math.isqrt(x.shape[-1] // 2)
    return x[..., :1] / math.sqrt(n), x[..., 1 : 1 + n * n].unflatten(-1, (n, n))


def distance_from_scalars(x: Tensor) -> Tensor:
    """How far prepared points lie from the nearest multiple of the identity."""
    return 2 * torch.linalg.vector_norm(singular_values(scales_and_factors(x)[1]).log(), dim=-1)


def size_and_traces(x: Tensor, y: Tensor, pairing: Pairing) -> tuple[Tensor, Tensor]:
    """The determinants' part of the distance, and ``tr(A^-1 B) - n`` and ``tr(B^-1 A) - n`` without it."""
    step, inverses = _step_and_inverses(x[..., 1:], y[..., 1:], math.isqrt(x.shape[-1] // 2), pairing)
    traces = []
    for inverse in inverses:
        change = _change(inverse, step)
        entries = [entry for row in change for entry in row]
        traces.append(_dot(entries, entries).add(sum(row[-1] for row in change), alpha=2))
    return torch.sub(*pairing.align(x[..., :1], y[..., :1])).squeeze(-1), torch.stack(traces)


def _step_and_inverses(x: Tensor, y: Tensor, n: int, pairing: Pairing) -> tuple[Triangle, list[Triangle]]:
    """The difference of the factors, and what turns it into ``L^-1 K - I`` and into ``K^-1 L - I``."""
    first, second = pairing.columns(x, y)
    triangle = partial(_triangle, n)
    step = [
        [b - a for a, b in zip(*rows, strict=True)]
        for rows in zip(triangle(first), triangle(second), strict=True)
    ]
    return step, [triangle(first[n * n :]), triangle([-column for column in second[n * n :]])]


def _in_closed_form(x: Tensor, y: Tensor, n: int, pairing: Pairing) -> Tensor:
    """The largest eigenvalues of ``A^-1 B`` and ``B^-1 A`` are accurate; the determinant gives the rest."""
    step, (forth, back) = _step_and_inverses(x, y, n, pairing)
    up = _log_stretch(_change(forth, step))
    if n == 2:
        return 2 * up * up
    down = _log_stretch(_change(back, step))
    return 2 * torch.addcmul((up - down).square(), up, down)


def _triangle(n: int, columns: Sequence[Tensor]) -> Triangle:
    return [list(columns[n * i : n * i + i + 1]) for i in range(n)]


def _dot(first: Sequence[Tensor], second: Sequence[Tensor]) -> Tensor:
    total = first[0] * second[0]
    for a, b in zip(first[1:], second[1:], strict=True):
        total = torch.addcmul(total, a, b)
    return total


def _change(inverse: Triangle, step: Triangle) -> Triangle:
    n = len(step)
    return [
        [_dot(inverse[i][j:], [row[j] for row in step[j : i + 1]]) for j in range(i + 1)] for i in range(n)
    ]


def _log_stretch(change: Triangle) -> Tensor:
    """The logarithm of the largest eigenvalue of ``(I + N)(I + N)'``, for the change ``N``."""
    n = len(change)
    excess = [
        [
            _dot(change[i][: j + 1], change[j]).add(change[i][j], alpha=2 if i == j else 1)
            for j in range(i + 1)
        ]
        for i in range(n)
    ]
    return _largest_eigenvalue(excess).log1p()


def _largest_eigenvalue(matrix: Triangle) -> Tensor:
    if len(matrix) == 2:
        (a,), (b, c) = matrix
        return (a + c + masked_power(torch.addcmul((a - c).square(), b, b, value=4), 0.5)) / 2
    (a,), (d, b), (e, f, c) = matrix
    mean = (a + b + c) / 3
    a, b, c = a - mean, b - mean, c - mean
    spread = masked_power(_dot((a, b, c), (a, b, c)).add(_dot((d, e, f), (d, e, f)), alpha=2) / 6, 0.5)
    scale = spread.masked_fill(spread == 0, 1)
    a, b, c, d, e, f = (entry / scale for entry in (a, b, c, d, e, f))
    determinant = _dot((a, d, e), (b * c - f * f, 2 * e * f - c * d, -b * e))
    # At a repeated eigenvalue the arccosine has no derivative, but the distance does not depend on it there.
    limit = 1 - torch.finfo(mean.dtype).eps
    return torch.addcmul(mean, spread, ((determinant / 2).clamp(-limit, limit).acos() / 3).cos(), value=2)
