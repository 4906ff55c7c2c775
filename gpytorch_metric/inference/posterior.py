"""The exact posterior: equations (2) and (3) of Koepernik and Pfaff, through a Cholesky factor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..compute.batches import broadcast, concatenate, first_copy, fits_in, inner
from ..compute.recompute import needing_gradients
from ..linalg.cholesky import factor_corner, require_sound
from ..linalg.whitening import Whitener
from .covariances import Covariance, NoisyGram
from .solution import Observations, Slack, Solution, agree, leading, solve

# Beyond this many rows, a branch that only carries gradients costs more than it saves.
_LONGEST_UNBATCHED_BRANCH = 128


class Fork(NamedTuple):
    """Where fantasies begin that have batches or gradients which the earlier observations lack.

    The earlier rows, the trunk, keep one factor for all batches. The later rows, the branch, are
    conditioned on under autograd. A batch shape that does not fit the data only costs time.
    """

    #: Counted in the data, missing targets included.
    rows: int
    batch_shape: torch.Size
    #: Whether the trunk's points need no gradient, although the tensor that holds all points may.
    constant_inputs: bool


def next_fork(
    fork: Fork | None,
    rows: int,
    solution: Solution,
    inputs: Sequence[Tensor],
    noise: Tensor | None,
    constant_inputs: bool,
) -> Fork | None:
    """The fork after new ``inputs`` and ``noise`` join the ``rows`` that ``solution`` was made for."""
    if fork is not None:
        return fork
    batch_shape = solution.factor.batch_shape
    batches = [x.shape[:-2] for x in inputs] + ([] if noise is None else [noise.shape[:-1]])
    if all(fits_in(batch, batch_shape) for batch in batches) and not needing_gradients(inputs):
        return None
    return Fork(rows, batch_shape, constant_inputs)


def without_repeats(tensor: Tensor, batch_shape: Sequence[int], event_dims: int, slack: float) -> Tensor:
    """Drop the batch dimensions that ``batch_shape`` lacks, if the values only repeat along them."""
    if tensor.dim() == event_dims:
        return tensor
    single = first_copy(tensor, batch_shape, event_dims)
    return single if agree(single, tensor, slack, (-2,) if event_dims == 2 else ()) else tensor


@dataclass(frozen=True)
class Cache:
    """What a posterior leaves for the next one. Like its parts, it is immutable and holds no graph."""

    solution: Solution
    #: The branch's prepared points, and the whitened covariance of the trunk with them.
    branch: tuple[Tensor, Tensor] | None = None

    def __deepcopy__(self, memo: dict[int, object]) -> Cache:
        return self


class Posterior:
    """A zero-mean process with the given covariance, conditioned on observations.

    :param previous: The cache of any earlier posterior. Whatever still holds in it is used again.
    :param observed: The rows to condition on, if not all.
    """

    def __init__(
        self,
        covariance: Covariance,
        observations: Observations,
        previous: Cache | None,
        slack: Slack,
        fork: Fork | None = None,
        observed: Tensor | None = None,
    ) -> None:
        self.covariance, self.observed = covariance, observed
        if observed is not None:
            observations = observations.rows(observed)
            fork = fork and fork._replace(rows=int((observed < fork.rows).sum()))
        trunk, branch = _split(observations, fork, slack)
        self.solution = solution = solve(covariance, trunk, previous.solution if previous else None, slack)

        tracked = needing_gradients([trunk.points])
        self.points = covariance.prepare(trunk.points) if tracked else solution.prepared_points
        self.residual = trunk.residual
        self.matrix = NoisyGram(covariance, self.points, trunk.noise)
        self.whitener = Whitener(solution.factor, self.matrix)
        self.sources = [*self.matrix.sources, self.residual]
        self.batch_shape = broadcast(
            self.matrix.batch_shape,
            *(tensor.shape[:-1] for tensor in observations[1:]),
            observations.points.shape[:-2],
        )
        self.size = observations.points.shape[-2]

        self.branch, self.cache = None, Cache(solution)
        if branch is not None:
            self.branch = branch._replace(points=covariance.prepare(branch.points))
            self.sources += self.branch
            self.cache = self._with_branch(self.branch.points.detach(), previous)

    @torch.no_grad()
    def _with_branch(self, points: Tensor, previous: Cache | None) -> Cache:
        factor, links = self.solution.factor, []
        if previous is not None and previous.branch is not None and previous.solution.factor is factor:
            old_points, old_link = previous.branch
            count = old_points.shape[-2]
            if count <= points.shape[-2] and agree(old_points, leading(points, -2, count)):
                if count == points.shape[-2]:
                    return Cache(self.solution, previous.branch)
                links.append(old_link)
        added = points[..., links[0].shape[-1] :, :] if links else points
        links.append(factor.solve(self.covariance.matrix(self.points, added)))
        return Cache(self.solution, (points, concatenate(links, -1, 2)))

    def check(self) -> None:
        """Raise now if the branch cannot be conditioned on. The trunk was checked when it was factored."""
        if self.branch is not None:
            with torch.no_grad():
                self._branch_rows(self.branch)

    def _branch_rows(self, branch: Observations) -> tuple[Tensor, Tensor]:
        """The rows that the branch adds to the factor: their left part, transposed, and their corner."""
        link = self.cache.branch[1]  # type: ignore[index]
        if needing_gradients(self.sources):
            link = self.whitener.whiten(self.covariance.matrix(self.points, branch.points), link)
        block = NoisyGram(self.covariance, branch.points, branch.noise).corner(slice(None))
        corner, sound = factor_corner(block - inner(link, link), block.detach().diagonal(dim1=-2, dim2=-1))
        require_sound(sound, self.matrix.size, block.dtype)
        return link, corner

    def _whitened_residual(self) -> Tensor:
        return self.whitener.whiten(self.residual.unsqueeze(-1), self.solution.whitened)

    def cross_covariances(self, points: Tensor) -> list[Tensor]:
        """The prior covariances of the trunk, and of the branch if there is one, with prepared points."""
        own = [self.points] if self.branch is None else [self.points, self.branch.points]
        return [self.covariance.matrix(rows, points) for rows in own]

    def split_rows(self, cross: Tensor) -> list[Tensor]:
        """``cross_covariances`` from the covariances with all observations, ``(..., n, m)``."""
        rows, cross = self.matrix.size, cross if self.observed is None else cross[..., self.observed, :]
        return [cross] if self.branch is None else [cross[..., :rows, :], cross[..., rows:, :]]

    def explain(self, crosses: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The posterior mean, and matrices ``V`` such that the covariance falls by the sum of ``V' V``."""
        whitened, residual = self.whitener.whiten(crosses[0]), self._whitened_residual()
        mean = inner(whitened, residual)
        if self.branch is None:
            return mean.squeeze(-1), [whitened]
        link, corner = self._branch_rows(self.branch)
        more, surprise = (
            torch.linalg.solve_triangular(corner, own - inner(link, earlier), upper=False)
            for own, earlier in ((crosses[1], whitened), (self.branch.residual.unsqueeze(-1), residual))
        )
        return (mean + inner(more, surprise)).squeeze(-1), [whitened, more]

    def mean(self, crosses: Sequence[Tensor]) -> Tensor:
        """The posterior mean alone, in O(n) per point where there is no branch."""
        if self.branch is not None:
            return self.explain(crosses)[0]
        weights = self.whitener.unwhiten(self._whitened_residual(), self.solution.weights)
        return inner(crosses[0], weights).squeeze(-1)


def _split(
    observations: Observations, fork: Fork | None, slack: Slack
) -> tuple[Observations, Observations | None]:
    if fork is None or not 0 < fork.rows < observations.points.shape[-2]:
        return observations, None
    batch_shape = broadcast(observations.points.shape[:-2], observations.noise.shape[:-1])
    long = observations.points.shape[-2] - fork.rows > _LONGEST_UNBATCHED_BRANCH
    if long and fits_in(batch_shape, fork.batch_shape):
        return observations, None
    points, noise, residual = observations.rows(slice(fork.rows))
    trunk = Observations(
        without_repeats(
            points.detach() if fork.constant_inputs else points, fork.batch_shape, 2, slack.points
        ),
        without_repeats(noise, fork.batch_shape, 1, slack.noise),
        residual,
    )
    return trunk, observations.rows(slice(fork.rows, None))
