"""Geodesics among matrices with orthonormal columns: rotations, unitary matrices, subspaces and frames."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...compute.transforms import refuse_trace
from ...inputs import require_rows
from ...linalg.implicit import with_derivatives
from ...linalg.orthogonal import group_log, matrix_exp, nearest_orthogonal, skew_part
from .. import quaternions
from ..matrices import as_rows, orthonormal_columns, without_phase
from .base import Geodesics, coordinate_axes
from .round import GreatCircles

# Gauss's nodes and weights on [-1, 1]. Twelve give an angle over its sine to rounding.
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(12)
_MOST_SHOTS = 200
# The longest change of a velocity from one shot to the next, in radians.
_LONGEST_CORRECTION = 0.5
# A shot has hit within this distance.
_HIT = 1e-12
# The length of the sidestep that takes a shot off a saddle, such as the way to an opposite frame.
_SIDESTEP = 1e-3
# Singular values of a Jacobian below this share of the largest are rounding.
_RANK_TOLERANCE = 1e-8
# The step of its central differences.
_DIFFERENCE = 1e-5


@dataclass(frozen=True)
class OrthonormalColumns(Geodesics):
    """On row-major matrices with ``k`` columns."""

    k: int
    unit: float = 1.0

    def _matrices(self, rows: Tensor) -> Tensor:
        return rows.unflatten(-1, (-1, self.k))

    def _rows(self, matrices: Tensor) -> Tensor:
        return matrices.flatten(-2)

    def project(self, x: Tensor) -> Tensor:
        return self._rows(orthonormal_columns(self._matrices(x).flatten(-2), self.k, ""))


class Turns(OrthonormalColumns):
    """Among rotations. The way to a half turn is about either direction of its axis."""

    def _generator(self, x: Tensor, change: Tensor) -> Tensor:
        return skew_part(self._matrices(x).conj_physical().mT @ self._matrices(change))

    def tangent_part(self, x: Tensor, change: Tensor) -> Tensor:
        return self._rows(self._matrices(x) @ self._generator(x, change))

    def exp(self, x: Tensor, velocity: Tensor) -> Tensor:
        return self._rows(self._matrices(x) @ matrix_exp(self._generator(x, velocity)))

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        start = self._matrices(x)
        return self._rows(start @ self._log(start.conj_physical().mT @ self._matrices(y)))

    def _log(self, turns: Tensor) -> Tensor:
        if self.k > 3 or turns.is_complex():
            return group_log(turns)
        if self.k == 2:
            angles = torch.atan2(turns[..., 1:, :1], turns[..., :1, :1])
            return angles * turns.new_tensor([[0, -1], [1, 0]])
        halves = quaternions.from_rotations(turns.flatten(-2))
        halves = halves.where(halves[..., :1] >= 0, -halves)
        zero, a, b, c = (2 * GreatCircles().log(halves.new_tensor([1, 0, 0, 0]), halves)).unbind(-1)
        return self._matrices(torch.stack((zero, -c, b, c, zero, -a, -b, a, zero), -1))


class UnitaryTurns(Turns):
    """Among unitary matrices of determinant one, with each entry's two parts side by side."""

    def _matrices(self, rows: Tensor) -> Tensor:
        return super()._matrices(torch.complex(rows[..., ::2], rows[..., 1::2]))

    def _rows(self, matrices: Tensor) -> Tensor:
        return as_rows(matrices)

    def project(self, x: Tensor) -> Tensor:
        return as_rows(without_phase(self._matrices(super().project(x))))

    def _generator(self, x: Tensor, change: Tensor) -> Tensor:
        skew = super()._generator(x, change)
        diagonal = skew.diagonal(dim1=-2, dim2=-1)
        return skew - diagonal.mean(-1, keepdim=True).expand_as(diagonal).diag_embed()


class FrameTurns(OrthonormalColumns):
    """Among orthonormal frames, in the metric of their entries."""

    def tangent_part(self, x: Tensor, change: Tensor) -> Tensor:
        start, change = self._matrices(x), self._matrices(change)
        inside = start.mT @ change
        return self._rows(change - start @ (inside + inside.mT) / 2)

    def _mixture(self, x: Tensor, velocity: Tensor) -> tuple[Tensor, ...]:
        """The matrices ``P`` and ``Q`` with which the geodesic ends at ``X P + V Q``."""
        start, velocity = self._matrices(x), self._matrices(velocity)
        turn, squares = torch.broadcast_tensors(start.mT @ velocity, velocity.mT @ velocity)
        identity = torch.eye(self.k, dtype=x.dtype, device=x.device).expand_as(turn)
        flow = matrix_exp(torch.cat((torch.cat((turn, -squares), -1), torch.cat((identity, turn), -1)), -2))
        return (flow[..., : self.k] @ matrix_exp(-turn)).chunk(2, -2)

    def exp(self, x: Tensor, velocity: Tensor) -> Tensor:
        of_start, of_velocity = self._mixture(x, velocity)
        return self._rows(self._matrices(x) @ of_start + self._matrices(velocity) @ of_velocity)

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        """There is no closed form. The geodesic stays in the span of both frames, and is shot for there."""
        refuse_trace("the search for a geodesic")
        x, y = torch.broadcast_tensors(x, y)
        start, end = self._matrices(x.detach()), self._matrices(y.detach())
        span = torch.linalg.qr(torch.cat((start, end), -1)).Q
        within, inverse = self._shoot(self._rows(span.mT @ start), self._rows(span.mT @ end))
        velocity = self._rows(span @ self._matrices(within))

        def correction(velocity: Tensor) -> Tensor:
            misfit = self._matrices(y - self.exp(x, self.tangent_part(x, velocity)))
            inside = span.mT @ misfit
            step = self._matrices((self._rows(inside).unsqueeze(-2) @ inverse).squeeze(-2))
            outwards = torch.linalg.pinv(self._mixture(x.detach(), velocity.detach())[1])
            return self._rows(span @ step + (misfit - span @ inside) @ outwards)

        return self.tangent_part(x, with_derivatives(velocity, correction, x, y))

    def _shoot(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Newton's method in short steps: the velocity, and the inverse of the Jacobian of its end."""

        def end(velocity: Tensor) -> Tensor:
            return self.exp(x, self.tangent_part(x, velocity))

        sidestep = torch.arange(x.shape[-1], dtype=x.dtype, device=x.device).square().cos() * _SIDESTEP
        velocity, axes = self.tangent_part(x, y - x + sidestep), coordinate_axes(x)
        for _ in range(_MOST_SHOTS):
            slopes = (end(velocity + _DIFFERENCE * axes) - end(velocity - _DIFFERENCE * axes)) / _DIFFERENCE
            inverse = torch.linalg.pinv(slopes.movedim(0, -2) / 2, rtol=_RANK_TOLERANCE)
            misfit = y - end(velocity)
            if (hit := misfit.norm(dim=-1) <= _HIT).all():
                break
            step = (misfit.unsqueeze(-2) @ inverse).squeeze(-2)
            step = step / (step.norm(dim=-1, keepdim=True) / _LONGEST_CORRECTION).clamp_min(1)
            velocity = velocity.where(hit.unsqueeze(-1), velocity + step)
        require_rows(
            hit,
            "y",
            lambda _: (
                "is too far from x for a geodesic to be found; none joins square frames of opposite "
                "orientation. Take the logarithm at a nearer frame."
            ),
        )
        return velocity, inverse


class Subspaces(FrameTurns):
    """Among subspaces: the geodesics of those of their bases that turn least."""

    def tangent_part(self, x: Tensor, change: Tensor) -> Tensor:
        start, change = self._matrices(x), self._matrices(change)
        return self._rows(change - start @ (start.mT @ change))

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        start, end = self._matrices(x), self._basis_nearest(x, y)
        cosines = start.mT @ end
        # An angle over its sine is the integral of 2 / (1 + 2 t cos + t^2) from 0 to 1, for matrices too.
        times, weights = (x.new_tensor(values).view(-1, 1, 1) for values in ((_NODES + 1) / 2, _WEIGHTS))
        identity = torch.eye(self.k, dtype=x.dtype, device=x.device)
        terms = torch.linalg.inv((1 + times.square()) * identity + 2 * times * cosines.unsqueeze(-3))
        return self._rows((end - start @ cosines) @ (weights * terms).sum(-3))

    def mean(self, x: Tensor, weights: Tensor) -> Tensor:
        """In the basis that is nearest the first point's, which does not depend on the search."""
        return self._rows(self._basis_nearest(x[..., :1, :], super().mean(x, weights)))

    def _basis_nearest(self, x: Tensor, y: Tensor) -> Tensor:
        """The basis of the subspace ``y`` that is nearest the basis ``x``."""
        return self._matrices(y) @ nearest_orthogonal(self._matrices(y).mT @ self._matrices(x))
