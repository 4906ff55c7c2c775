"""Vecchia's likelihood: in a random order, each point given its most correlated predecessors."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ...compute.recompute import accumulate_gradients, needing_gradients
from ...compute.sizes import chunk_entries, spans
from ...inference.covariances import Covariance, NoisyGram
from ...linalg.gaussian import log_density
from ..local.kriging import Neighbourhoods, designs_per_tile, noisy_factor, require_sound_rows, whiten
from ..local.model import LocalGP
from ..local.ranks import Ranks
from ..neighbours.pool import Pool
from ..priors import bound_at
from .objectives import Objective
from .starting_values import Guess

# The fit is repeated if more than this share of the neighbours has changed with the hyperparameters.
_STALE_SHARE = 0.15
# A stratum's share of the sample goes with this power of its size. The early terms are few, but only they
# reach far enough to tell the lengthscale and the mean. Weights that undid this would let the noise of the
# late terms swamp them; each term is a valid density, so none are needed.
_STRATUM_POWER = 0.9
# One in this many terms of the sample goes to an unbroken run of the earliest. They hold most of what the
# data say about the mean and a long lengthscale, which would otherwise rest on a few dozen random points.
_EARLY_RATIO = 32


def sampled_terms(count: int, first: int, terms: int) -> Iterator[tuple[Tensor, int]]:
    """Places in the order from ``first`` on, in strata that double in size; each with its stratum's end."""
    early = min(max(terms // _EARLY_RATIO, first), count)
    yield from _stratified(early, first, early - first)
    yield from _stratified(count, early, terms - (early - first))


def _stratified(count: int, first: int, terms: int) -> Iterator[tuple[Tensor, int]]:
    ends = [count]
    while ends[0] > first:
        ends.insert(0, max(ends[0] // 2, first))
    sizes = [stop - start for start, stop in pairwise(ends)]
    for stratum, size in enumerate(sizes):
        share = size**_STRATUM_POWER / sum(later**_STRATUM_POWER for later in sizes[stratum:])
        taken = min(size, max(math.ceil(terms * share), 1))
        terms -= taken
        yield ends[stratum] + torch.arange(taken, device="cpu") * size // taken, ends[stratum + 1]


def predecessors(pool: Pool, places: Tensor, count: int) -> Tensor:
    """For points in the later half of a pool, the ``count`` most correlated of those before them."""
    found = places.new_empty(len(places), count)
    pending, width = torch.arange(len(places), device=places.device), 2 * count
    while len(pending):
        width, short = min(width, len(pool)), []
        for part in spans(0, len(pending), chunk_entries(places.device) // width):
            own = pending[part]
            rows = pool.most_correlated(pool.points[places[own]], width)
            later = rows >= places[own].unsqueeze(-1)
            found[own] = rows.gather(-1, later.argsort(dim=-1, stable=True)[:, :count])
            short.append(own[later.sum(-1) > width - count])
        pending, width = torch.cat(short), 2 * width
    return found


def conditional_log_densities(covariance: Covariance, data: Neighbourhoods) -> Tensor:
    """The log-density of each design's last target given the others, with its first derivatives.

    The derivative in the Gram matrix has rank one, so autograd need not go through the factorisation.
    """
    gram = covariance.between(data.points, data.points)
    with torch.no_grad():
        lower, sound = noisy_factor(gram, data.noise)
        require_sound_rows(sound, data.rows)
        whitened = whiten(lower, data.residual.unsqueeze(-1))
        error = whitened[:, -1].clone()
        values = -(error[:, 0].square() + math.log(2 * math.pi)) / 2 - lower[:, -1, -1].log()
    if not torch.is_grad_enabled():
        return values
    last = torch.zeros_like(whitened)
    last[:, -1], whitened[:, -1] = 1, 0
    # One column at a time is faster than two: LAPACK would start threads for each small system.
    contrast, solved = (
        torch.linalg.solve_triangular(lower.mT, side, upper=True).squeeze(-1) for side in (last, whitened)
    )
    left = contrast * (error.square() - 1) / 2 + error * solved
    applied = (contrast.unsqueeze(-2) @ gram).squeeze(-2) + data.noise * contrast
    linear = (left * applied - error * contrast * data.residual).sum(-1)
    return values + (linear - linear.detach())


class VecchiaObjective(Objective):
    """The mean of a fixed sample of the likelihood's terms, which the ranks share."""

    def __init__(self, model: LocalGP, guesses: list[Guess], bar: tqdm, ranks: Ranks) -> None:
        super().__init__(model, guesses, bar)
        self.ranks, self.count = ranks, len(self.targets)
        self.neighbours = self.count if model.size >= self.count else model.fit_neighbours
        generator = torch.Generator().manual_seed(int(model.seed))
        self.order = torch.randperm(self.count, generator=generator, device="cpu").to(self.targets.device)
        #: These have too few predecessors to leave any out, and are taken jointly.
        self.first_rows = self.order[: self.neighbours + 1].sort().values
        self.strata = list(sampled_terms(self.count, len(self.first_rows), model.fit_terms or self.count))
        self.term_count = len(self.first_rows) + sum(len(places) for places, _ in self.strata)
        self.rows: Tensor | None = None

    @torch.no_grad()
    def adapt(self) -> bool:
        """Find the neighbours, unless those that are known are still about the most correlated."""
        self.ranks.agree_on(self.model.parameters())
        pool = self.model.pool()
        fixed = pool.index and pool.index.geometry.ranks and not pool.index.geometry.settings
        if self.rows is not None and fixed:
            return False
        found: list[Tensor] = []

        def changes() -> Tensor:
            found.append(rows := self._terms(pool))
            if self.rows is None:
                return rows.new_tensor([1, 0])
            both = torch.cat((rows, self.rows), -1).sort().values
            return rows.new_tensor([rows.numel() - int((both.diff() == 0).sum()), rows.numel()])

        changed, total = self.ranks.total(changes).tolist()
        if stale := changed > _STALE_SHARE * total:
            self.points, self.rows = pool.points, found[0]
        return stale

    def _terms(self, pool: Pool) -> Tensor:
        """This rank's terms, each as the rows of the neighbours and then the point's own."""
        rows = [self.order.new_empty(0, self.neighbours + 1)]
        for places, stop in self.strata:
            own = places[self.ranks.share(len(places))].to(self.order.device)
            earlier = predecessors(pool.subset(self.order[:stop]), own, self.neighbours)
            rows.append(self.order[torch.cat((earlier, own.unsqueeze(-1)), -1)])
        return torch.cat(rows)

    def _joint_log_density(self, covariance: Covariance) -> Tensor:
        data = self.model.neighbourhoods(self.points, self.first_rows)
        if len(self.first_rows) < self.count:
            with torch.no_grad():
                gram = covariance.matrix(data.points, data.points)
                require_sound_rows(noisy_factor(gram, data.noise)[1], data.rows)
        return log_density(NoisyGram(covariance, data.points, data.noise.clone()), data.residual)

    def _own_terms(self, covariance: Covariance, parameters: list[Tensor]) -> Tensor:
        """The sum of this rank's terms, followed by its gradient. One tile's graph is held at a time."""
        assert self.rows is not None
        rows, total, one = self.rows, self.targets.new_zeros(1), self.targets.new_ones(())

        def piece(part: slice | None) -> Tensor:
            with torch.set_grad_enabled(bool(parameters)):
                if part is None:
                    value = self._joint_log_density(covariance)
                else:
                    data = self.model.neighbourhoods(self.points, rows[part])
                    value = conditional_log_densities(covariance, data).sum()
            total.add_(value.detach())
            return value

        parts: list[slice | None] = [None] if self.ranks.rank == 0 else []
        parts += spans(0, len(rows), designs_per_tile(self.neighbours + 1, rows.device))
        with torch.no_grad():
            gradients = accumulate_gradients(((partial(piece, part), one) for part in parts), parameters)
        filled = (torch.zeros_like(p) if g is None else g for p, g in zip(parameters, gradients, strict=True))
        return torch.cat([total, *(gradient.double().flatten() for gradient in filled)])

    def evaluate(self) -> tuple[Tensor, int, Tensor]:
        model = self.model
        covariance = bound_at(model.covar_module, model.train_inputs[0][:1], torch.float64)[0]
        parameters = needing_gradients(model.parameters())
        summed = self.ranks.total(lambda: self._own_terms(covariance, parameters))
        summed *= self.count / self.term_count
        total, *gradients = summed.split([1, *(parameter.numel() for parameter in parameters)])
        for parameter, gradient in zip(parameters, gradients, strict=True):
            total = total + (parameter - parameter.detach()).double().flatten() @ gradient
        for _, module, prior, value_of, _ in model.named_priors():
            total = total + prior.log_prob(value_of(module)).sum()
        return total / self.count, self.count, covariance.variance(self.points[self.first_rows])
