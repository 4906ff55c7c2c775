"""Predict every training point from the others, with one factorisation for each block of near points."""

from __future__ import annotations

import torch
from torch import Tensor

from ...compute.sizes import spans
from ...compute.workers import share
from ...inference.covariances import Covariance
from ...inference.protocols import LeftOut
from ...linalg.batched import noisy_factor, require_sound_rows
from .balls import compact_blocks
from .cells import Cells
from .kriging import designs_per_tile, whiten
from .ordering import Separations
from .pool import Pool, first_distinct
from .scales import Scales

# A design has this many readings for each point of its block.
_READINGS_PER_POINT = 3
# A design is filled with this many neighbours of each point of its block, and then with those of the centre.
_NEAREST_OF_EACH = 12
_BLOCKS_PER_SEARCH = 512


class BlockDesigns:
    """The training points in compact blocks, each with a design that holds the cells of all its points.

    It outlives small changes of the noise and the hyperparameters.

    :param scales: The scales of the cells' centres.
    :param room: How many kernel values to keep, for further calls with the same covariance.
    """

    @torch.no_grad()
    def __init__(self, pool: Pool, cells: Cells, scales: Scales, size: int, room: int = 0) -> None:
        self._room = room
        self._kept: tuple[Covariance | None, dict[int, tuple[Tensor, Tensor, Tensor]]] = None, {}
        width, size = max(size // _READINGS_PER_POINT, 1), min(size, len(scales.pool))
        # A few points fill the last block too. Each is predicted in just one of its blocks.
        rows = torch.arange(len(pool) + -len(pool) % width, device=cells.labels.device) % len(pool)
        separations = Separations(pool)
        self.cells, self.members = cells, compact_blocks(separations.between, [rows], width)
        self._places = self.members.flatten().argsort(stable=True)[rows.bincount().cumsum(0) - 1]

        def search(part: slice) -> Tensor:
            members = self.members[part]
            central = separations.medoids(members).unsqueeze(-1)
            centres = pool.at(members.gather(-1, central).squeeze(-1))
            near = scales.pool.most_correlated(pool.at(members.flatten()), min(_NEAREST_OF_EACH, size))
            wanted = (
                cells.labels[members],
                *scales.far(centres, size // 2),
                near.unflatten(0, members.shape).mT.flatten(1),
                scales.pool.most_correlated(centres, size),
            )
            return first_distinct(torch.cat(wanted, -1), size)

        first, *parts = spans(0, len(self.members), _BLOCKS_PER_SEARCH)
        self.designs = torch.cat(
            [search(first), *share(search, parts, rows.device, not pool.covariance.opaque)]
        )

    @torch.no_grad()
    def leave_out(self, pool: Pool, residuals: Tensor) -> LeftOut:
        """Predict ``residuals`` ``(n, k)`` row by row, under the covariance and the noise of ``pool``."""
        covariance, cells = pool.covariance, self.cells
        noise, values, shares = cells.readings(pool.noise, residuals)

        if self._kept[0] is not covariance:
            self._kept = covariance, {}
        kept, size = self._kept[1], self.designs.shape[-1]
        width = size * (size + self.members.shape[-1])

        def covariances(part: slice) -> tuple[Tensor, Tensor, Tensor]:
            points, queries = pool.at(cells.centres[self.designs[part]]), pool.at(self.members[part])
            found = (
                covariance.between(points, points),
                covariance.between(queries, points),
                covariance.variance(queries),
            )
            if part.stop * width <= self._room:
                kept[part.start] = found
            return found

        def predict(part: slice) -> Tensor:
            members, design = self.members[part], self.designs[part]
            inside, (gram, cross, prior) = cells.labels[members], kept.get(part.start) or covariances(part)
            lower, sound = noisy_factor(gram, noise[design])
            require_sound_rows(sound, cells.centres[design])
            units = (design.unsqueeze(-2) == inside.unsqueeze(-1)).to(noise.dtype)
            sides = torch.cat((cross, units, values[design].mT), -2)
            cross, units, whitened = whiten(lower, sides.mT).mT.split(
                [inside.shape[-1]] * 2 + [values.shape[-1]], -2
            )
            # Taking a point out of its cell changes one reading and its noise: an update of rank one.
            rest = 1 - shares[members]
            inverse_noise = torch.where(rest > 0, 1 / noise[inside], 0)
            weight = (cross * units).sum(-1)
            gain = weight / (units.square().sum(-1) + inverse_noise * rest / shares[members])
            shift = (values[inside] - residuals[members]) * inverse_noise.unsqueeze(-1) - units @ whitened.mT
            variance = prior - cross.square().sum(-1) + gain * weight
            return torch.cat((cross @ whitened.mT + gain.unsqueeze(-1) * shift, variance.unsqueeze(-1)), -1)

        device = noise.device
        parts = spans(0, len(self.members), designs_per_tile(size, device))
        blocks = torch.cat(list(share(predict, parts, device, not covariance.opaque)))
        found = blocks.flatten(0, 1)[self._places]
        return LeftOut(residuals - found[:, :-1], found[:, -1].clamp_min(0) + pool.noise)


def with_far_part(left_out: LeftOut, lower: Tensor, means: Tensor) -> LeftOut:
    """Add a low-rank part, whose weights do without each row in turn.

    :param left_out: Under the remainder, for the features followed by some columns.
    :param lower: The factor of the weights' precision given all rows.
    :param means: The weights' means for those columns.
    """
    (unexplained, errors), variance = left_out.errors.split(list(means.shape), -1), left_out.variance
    leverage = whiten(lower, unexplained.T).square().sum(0) / variance
    # The two come from different neighbours. Without any row, the weights are no less certain than the prior.
    kept = (1 - leverage).maximum(variance / (variance + unexplained.square().sum(-1)))
    return LeftOut((errors - unexplained @ means) / kept.unsqueeze(-1), variance / kept)
