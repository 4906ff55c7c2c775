"""Sites for new targets, without a propagation over all the old ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...compute.stamp import Stamp
from ...inference.protocols import Posterior
from ..neighbours.storage import Memory
from ..neighbours.training import most_loose
from .approximation import LatentData
from .sweeps import Normals, matching_sites
from .targets import require_targets

# New sites are matched one at a time. For more than one in this many targets, a propagation is faster.
_BATCH_RATIO = 64


class _Stream(NamedTuple):
    """The sites of some consecutive rows, among all that a model has had."""

    first: int
    sites: Normals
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


@torch.no_grad()
def streamed_sites(
    data: LatentData,
    memory: Memory,
    settings: object,
    propagate: Callable[[], Normals],
    posteriors: Callable[[LatentData, Normals], Sequence[Posterior]],
) -> Normals:
    """The sites of all targets. A new one is matched once, to the prediction from those before it.

    That is the first sweep of its propagation. The others follow once many rows have come or gone.

    :param settings: What the sites depend on besides the data.
    :param propagate: Gives the settled sites of all the data.
    :param posteriors: Gives each latent function's, for some data and its sites.
    """
    known, first, count = memory.latest("stream"), memory.first, len(data.targets)
    if known is None or (sites := _still_holding(known, data, first, settings)) is None:
        sites, propagated = propagate(), range(first, first + count)
    elif len(sites.mean) == count and known.first == first:
        return sites
    else:
        propagated = known.propagated
        require_targets(data.likelihood, data.targets)
    for row in range(len(sites.mean), count):
        new = data.rows(slice(row, row + 1))
        at = new.points if new.features is None else torch.cat((new.points, new.features[0]), -1)
        moments = [posterior.moments(at) for posterior in posteriors(data.rows(slice(row)), sites)]
        mean, variance = (
            torch.stack(part, -1) for part in zip(*((m.mean(), m.variance()) for m in moments), strict=True)
        )
        site = matching_sites(data.likelihood, new.targets, Normals(mean + new.offsets, variance))
        with torch.inference_mode(False):
            sites = Normals(*map(torch.cat, zip(sites, site, strict=True)))
    stamp = Stamp(data.likelihood.state_dict().values(), settings)
    memory.keep("stream", _Stream(first, sites, [part.clone() for part in _rows_of(data)], stamp, propagated))
    return sites
