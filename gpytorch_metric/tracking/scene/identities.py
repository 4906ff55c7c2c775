"""Identities that last when scans are taken again, after a late one."""

from collections.abc import Sequence

import numpy as np

from .clustering import Indices
from .records import Scene


def kept(before: Sequence[Scene], after: Sequence[Scene]) -> list[Scene]:
    """The scenes ``after`` a late scan and each later one, in the identities that those had ``before``.

    A track that was started again takes the name of the one whose points it shares most.
    """
    first_new = before[-1].births
    old, new = (np.concatenate([scene.labels for scene in scenes]) for scenes in (before, after[1:]))
    in_use = np.concatenate([scene.register.identity for scene in after])
    shared = (new >= first_new) & (old >= 0) & ~np.isin(old, in_use)
    pairs, counts = np.unique(new[shared] * first_new + old[shared], return_counts=True)
    names, reported = np.arange(first_new, after[-1].births), before[-1].register.identity
    taken: set[int] = set()
    for pair in pairs[np.lexsort((-counts, ~np.isin(pairs % max(first_new, 1), reported)))]:
        fresh, former = divmod(pair, first_new)
        if not {fresh, former} & taken:
            names[fresh - first_new], taken = former, taken | {fresh, former}

    def renamed(labels: Indices) -> Indices:
        labels, fresh = labels.copy(), labels >= first_new
        labels[fresh] = names[labels[fresh] - first_new]
        return labels

    return [
        scene._replace(
            register=scene.register._replace(identity=renamed(scene.register.identity)),
            labels=renamed(scene.labels),
            recent=tuple(sweep._replace(labels=renamed(sweep.labels)) for sweep in scene.recent),
        )
        for scene in after
    ]
