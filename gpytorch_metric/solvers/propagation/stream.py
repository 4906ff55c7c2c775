"""Sites for new targets, without a propagation over all the old ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...compute.stamp import Stamp
from ...inference.protocols import Posterior
from ..neighbours.storage import Memory
from ..neighbours.training import most_loose
from .approximation import LatentData
from .sweeps import Normals, PropagationError, matching_sites, propagate
from .targets import require_targets

# New sites are matched one at a time. For more than one in this many targets, a propagation is faster.
_BATCH_RATIO = 64
# The sites that are tested around a row that came or went.
_NEAR_ROWS = 12
# They hold if matching them again moves their marginals by no more than this many deviations in all.
_HOLDING_MOVE = 0.5

#: Gives each latent function's posterior, for some data and its sites.
Posteriors = Callable[[LatentData, Normals], Sequence[Posterior]]


class _Stream(NamedTuple):
    """The sites of some consecutive rows, among all that a model has had."""

    first: int
    sites: Normals
    #: The prepared points.
    points: Tensor
    #: What the sites were matched to, for each row.
    rows: Sequence[Tensor]
    likelihood: Stamp
    #: The rows that were last propagated together.
    propagated: range


def _rows_of(data: LatentData) -> list[Tensor]:
    return [data.targets, data.offsets.detach(), *(data.features or ())[:1]]


def _still_holding(known: _Stream, data: LatentData, first: int, settings: object) -> Normals | None:
    """The known sites of the first rows, if the others are few."""
    gone, count, rows = first - known.first, len(data.targets), _rows_of(data)
    kept = len(known.sites.mean) - gone
    changed = max(first - known.propagated.start, first + count - known.propagated.stop)
    if (
        gone < 0
        or not 0 <= count - kept <= count // _BATCH_RATIO
        or changed > most_loose(len(known.propagated))
    ):
        return None
    holds = known.likelihood.holds(data.likelihood.state_dict().values(), settings) and len(rows) == len(
        known.rows
    )
    holds = holds and all(old[gone:].equal(new[:kept]) for old, new in zip(known.rows, rows, strict=True))
    return Normals(*(part[gone:] for part in known.sites)) if holds else None


def _marginals(at: LatentData, posteriors: Sequence[Posterior]) -> Normals:
    points = at.points if at.features is None else torch.cat((at.points, at.features[0]), -1)
    moments = [posterior.moments(points) for posterior in posteriors]
    mean = torch.stack([one.mean() for one in moments], -1)
    return Normals(mean + at.offsets, torch.stack([one.variance() for one in moments], -1))


def _cavities(data: LatentData, sites: Normals, rows: Tensor, posteriors: Posteriors) -> Normals:
    """The marginals of some rows, divided by their own sites."""
    at, site = data.rows(rows), sites.at(rows)
    mean, variance = _marginals(at, posteriors(data, sites))
    # An approximate marginal may be wider than its site, but no cavity is wider than the prior.
    prior = at.pool.covariance.variance(at.pool.points).unsqueeze(-1).maximum(variance)
    variance = (1 / variance - 1 / site.variance).maximum(1 / prior).reciprocal()
    return Normals(mean + (mean - site.mean) * variance / site.variance, variance)


def _unsettled(data: LatentData, sites: Normals, near: Tensor, posteriors: Posteriors) -> Tensor:
    """Those groups of rows in ``near`` whose sites no longer stand for their targets."""
    rows, places = near.unique(return_inverse=True)
    cavities = _cavities(data, sites, rows, posteriors)
    wanted = matching_sites(data.likelihood, data.targets[rows], cavities)
    moves = cavities.times(sites.at(rows)).change_to(cavities.times(wanted))[:, places]
    # Many weak sites can together move the function far, though none does alone.
    largest = torch.maximum(moves.sum(2).abs(), moves.abs().amax(2)).amax((0, 2))
    return near[~(largest <= _HOLDING_MOVE)]


def _revised(
    data: LatentData, sites: Normals, changes: Tensor, first_new: int, posteriors: Posteriors
) -> Normals | None:
    """Sites that hold around the points ``changes``; or ``None``, if that takes a change to the old ones.

    The posterior takes other sites cheaply only from the row ``first_new`` on.
    """
    # New rows at one place would crowd out the old ones around it. One scan is faster than new trees.
    pools = data.pool, replace(data.pool, points=data.pool.points[:first_new], index=None)
    near = torch.cat([pool.most_correlated(changes, _NEAR_ROWS) for pool in pools])
    near = _unsettled(data, sites, near, posteriors)
    if not len(near):
        return sites
    rows = near[near >= first_new].unique()
    if not len(rows):
        return None

    def replaced(new: Normals) -> Normals:
        with torch.inference_mode(False):
            return Normals(*(old.index_copy(0, rows, part) for old, part in zip(sites, new, strict=True)))

    def cavities_of(new: Normals) -> Normals:
        return _cavities(data, replaced(new), rows, posteriors)

    targets, offsets, tolerance = data.targets[rows], data.offsets[rows], _HOLDING_MOVE / _NEAR_ROWS
    try:
        found = replaced(
            propagate(data.likelihood, targets, offsets, cavities_of, sites.at(rows), tolerance)[0]
        )
    except PropagationError:
        return None
    return None if len(_unsettled(data, found, near, posteriors)) else found


def _continued(
    known: _Stream, data: LatentData, first: int, sites: Normals, posteriors: Posteriors
) -> Normals | None:
    """The ``sites`` that are left of a stream, followed by those of the new rows."""
    require_targets(data.likelihood, data.targets)
    changes = torch.cat((known.points[: first - known.first], data.pool.points[len(sites.mean) :]))
    for row in range(len(sites.mean), len(data.targets)):
        new = data.rows(slice(row, row + 1))
        cavity = _marginals(new, posteriors(data.rows(slice(row)), sites))
        site = matching_sites(data.likelihood, new.targets, cavity)
        with torch.inference_mode(False):
            sites = Normals(*map(torch.cat, zip(sites, site, strict=True)))
    return _revised(data, sites, changes, known.propagated.stop - first, posteriors)


@torch.no_grad()
def streamed_sites(
    data: LatentData, memory: Memory, settings: object, settle: Callable[[], Normals], posteriors: Posteriors
) -> Normals:
    """The sites of all targets. A new one is matched to the prediction from those before it.

    All are propagated again once many rows have come or gone, or when one has unsettled the old sites.

    :param settings: What the sites depend on besides the data.
    :param settle: Gives the settled sites of all the data.
    """
    known, first, count = memory.latest("stream"), memory.first, len(data.targets)
    sites = None if known is None else _still_holding(known, data, first, settings)
    if sites is not None:
        if len(sites.mean) == count and known.first == first:
            return sites
        sites, propagated = _continued(known, data, first, sites, posteriors), known.propagated
    if sites is None:
        sites, propagated = settle(), range(first, first + count)
    stamp = Stamp(data.likelihood.state_dict().values(), settings)
    rows = [part.clone() for part in _rows_of(data)]
    memory.keep("stream", _Stream(first, sites, data.pool.points, rows, stamp, propagated))
    return sites
