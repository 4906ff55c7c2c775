"""How much each group of weights may vary, by the evidence under a quadratic log-likelihood."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

# At this deviation a group is as good as absent, but can come back.
_LEAST_STRENGTH = 0.02
_MOST_STRENGTH = 3.0
# A group is kept if it raises the evidence by this many nats. Chance does that to one in about 150.
_LEAST_GAIN = 3.0


class Posterior:
    """The normal posterior of some weights, with zero-mean priors, under ``pull . w - w' H w / 2``.

    :param precisions: Those of the priors. A weight with an infinite one stays at zero.
    """

    def __init__(self, pull: np.ndarray, information: np.ndarray, precisions: np.ndarray) -> None:
        self.precisions, free = precisions, np.flatnonzero(np.isfinite(precisions))
        self.covariance, block = np.zeros_like(information), np.ix_(free, free)
        self.covariance[block] = np.linalg.inv(information[block] + np.diag(precisions[free]))
        self.mean = self.covariance @ pull

    def determined(self, group: slice) -> float:
        """How many of a group's weights the data determines, and not the prior."""
        return float((1 - self.precisions[group] * self.covariance.diagonal()[group]).sum())

    def better_strength(self, group: slice) -> float:
        """MacKay's update of a group's prior deviation, towards that with the highest evidence."""
        strength = np.sqrt(np.square(self.mean[group]).sum() / max(self.determined(group), 1e-9))
        return float(strength.clip(_LEAST_STRENGTH, _MOST_STRENGTH))

    def gain(self, group: slice) -> float:
        """The nats of evidence that a group adds, by Savage and Dickey's ratio."""
        mean, covariance = self.mean[group], self.covariance[group, group]
        shrinking = np.linalg.slogdet(covariance * self.precisions[group])[1]
        return float(mean @ np.linalg.solve(covariance, mean) + shrinking) / 2


class Shrinkage:
    """Normal priors on some groups of weights, whose deviations are learned. Other weights have fixed ones.

    :param precisions: Those of all the weights at first.
    """

    def __init__(self, groups: Sequence[slice], precisions: np.ndarray) -> None:
        self.groups, self.precisions = list(groups), precisions.copy()

    def penalty(self, weights: np.ndarray) -> float:
        """Minus the log-density of the priors, up to a constant."""
        free = np.isfinite(self.precisions)
        return float(self.precisions[free] @ np.square(weights[free])) / 2

    def learn(self, pull: np.ndarray, information: np.ndarray, rounds: int) -> Posterior:
        """Update the deviations a few times, and give the posterior under the last."""
        posterior = Posterior(pull, information, self.precisions)
        for _ in range(rounds):
            self.precisions = self.precisions.copy()
            for group in self.groups:
                self.precisions[group] = posterior.better_strength(group) ** -2
            posterior = Posterior(pull, information, self.precisions)
        return posterior

    def pruned(self, pull: np.ndarray, information: np.ndarray, posterior: Posterior) -> Shrinkage:
        """These priors without the groups that lack evidence. The weakest goes first, as two may share it."""
        kept = Shrinkage(self.groups, self.precisions)
        while kept.groups:
            gains = list(map(posterior.gain, kept.groups))
            if min(gains) >= _LEAST_GAIN:
                break
            kept.precisions = kept.precisions.copy()
            kept.precisions[kept.groups.pop(int(np.argmin(gains)))] = np.inf
            posterior = kept.learn(pull, information, 1)
        return kept
