"""A posterior that is kept for as long as one comparison shows that nothing has changed.

Up to about a thousand points, reading the hyperparameters and comparing each with the stored factor's takes
longer than the arithmetic of an update. Beyond that, reading the factor from memory does. So a few new
observations wait, where they cannot make the factorisation fail, and share one pass with the next prediction.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import chain
from operator import is_
from typing import Any, NamedTuple, Self

import torch
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import GaussianLikelihood
from torch import Tensor, nn

from ..compute.recompute import needing_gradients
from ..inference.covariances import Covariance
from ..inference.gpytorch_internals import module_tables, overrides_prior, packed
from ..inference.module_copies import independent_copy
from ..inference.moments import FEW_POINTS
from ..inference.protocols import Observations, StoredPosterior
from ..inputs.columns import at_columns
from ..inputs.data import Inputs
from ..inputs.missing import masks_missing
from ..kernels.theorems import guarantees
from ..linalg.cholesky import CholeskyFactor
from ..solvers.dense.posterior import DenseCache, DensePosterior
from .dataset import Dataset
from .functionals import FunctionalGP
from .likelihoods import FixedNoise, LearnedNoise
from .plain_forward import uses_only_modules
from .priors import Prior

# Beyond this many numbers in the parameters and buffers, packing them costs more than it saves.
_MOST_NUMBERS = 4096
# A user's own class may compute its values from anything.
_KNOWN_PACKAGES = ("gpytorch.", "gpytorch_metric.", "torch.nn.modules.")
_CONSTANT_NOISES = (GaussianLikelihood, LearnedNoise, FixedNoise)
# No kernel of this library is further from a positive definite one, in any entry and for unit variance.
_KERNEL_ERROR = 1e-7
# Distances between points within this size do not overflow.
_LARGEST_POINT = 1e50


class Parts(NamedTuple):
    """All that the prior and the noise of a plain model are computed from."""

    forward: object
    #: The modules' attributes and children, and copies of those tables.
    tables: list[dict[str, object]]
    copies: list[dict[str, object]]
    #: The tables of their parameters and buffers, and the very tensors in them.
    tensor_tables: list[dict[str, Tensor]]
    tensors: list[Tensor]

    @classmethod
    def of(cls, model: nn.Module) -> Parts | None:
        """``None`` if a module might compute its values from something else."""
        tables, tensor_tables = [module_tables(model)[0]], []
        modules = list(tables[0].values())
        for module in modules:
            if module is None:
                continue
            if not type(module).__module__.startswith(_KNOWN_PACKAGES):
                return None
            children, *own = module_tables(module)
            tables += (vars(module), children)
            tensor_tables += own
            modules += children.values()
        tensors = _tensors_in(tensor_tables)
        if sum(map(Tensor.numel, tensors)) > _MOST_NUMBERS:
            return None
        return cls(type(model).forward, tables, list(map(dict, tables)), tensor_tables, tensors)

    def are_of(self, model: nn.Module) -> bool:
        """Whether they are this model's, with none added, removed or replaced."""
        if self.tables[0] is not module_tables(model)[0] or self.forward is not type(model).forward:
            return False
        now = _tensors_in(self.tensor_tables)
        same = len(now) == len(self.tensors) and all(map(is_, now, self.tensors))
        try:
            return same and "forward" not in vars(model) and self.tables == self.copies
        except (RuntimeError, ValueError):
            # A tensor or an array has taken the place of another, and their comparison has no truth value.
            return False


def _tensors_in(tables: list[dict[str, Tensor]]) -> list[Tensor]:
    return [tensor for tensor in chain.from_iterable(map(dict.values, tables)) if tensor is not None]


class Process(NamedTuple):
    """A prior with one mean and one noise variance for all points."""

    #: That of the model's points.
    dtype: torch.dtype
    mean: Tensor
    covariance: Covariance
    columns: list[int] | None
    noise: Tensor
    #: Up to how many observations the noise outweighs all errors in the matrix, so that no pivot can fail.
    safe_size: float

    def at(self, x: Tensor) -> Prior:
        return Prior(self.mean.expand(x.shape[:-1]), self.covariance, self.sites(x), True, self.columns)

    def sites(self, x: Tensor) -> Tensor:
        return at_columns(x, self.columns).to(torch.float64, copy=True)


@dataclass(frozen=True, kw_only=True)
class SteadyCache(DenseCache):
    """A posterior without batches or a graph, and what it was made from."""

    posterior: DensePosterior
    process: Process
    parts: Parts
    #: The hyperparameters and the data in one vector.
    values: Tensor
    #: The number of observations, with those that wait.
    size: int
    #: The prepared points of the observations that the posterior still lacks.
    waiting: tuple[Tensor, ...] = ()

    def holds(self, model: nn.Module, x: Tensor, y: Tensor) -> bool:
        """Whether conditioning on ``x`` and ``y`` afresh would give the same values."""
        if self.values.is_inference() > torch.is_inference_mode_enabled() or not self.parts.are_of(model):
            return False
        sound = x.dim() == 2 and y.shape == x.shape[:1] and x.dtype == self.process.dtype
        if not (sound and x.device == y.device == self.values.device):
            return False
        return len(y) == self.size and packed([*self.parts.tensors, x, y]).equal(self.values)

    def changed(self, **changes: Any) -> SteadyCache:
        """As ``dataclasses.replace``, in a fifth of its time."""
        twin = object.__new__(SteadyCache)
        vars(twin).update(vars(self), **changes)
        return twin

    def settled(self, x: Tensor, y: Tensor, sites: Tensor | None = None) -> SteadyCache:
        """The same with no observation waiting, ready for a question about a few ``sites``."""
        process = self.process
        observations = Observations(
            process.sites(x), process.noise.expand(self.size), y.double() - process.mean
        )
        posterior = self.posterior.bordered(observations, self.waiting, sites)
        return self.changed(solution=posterior.solution, posterior=posterior, waiting=())


class SteadyGP(FunctionalGP):
    """The part of ``ExactGP`` that skips ``forward`` while the model is plain and unchanged."""

    def _has_plain_forward(self) -> bool:
        return uses_only_modules(self)

    def _is_simple(self) -> bool:
        plain = self._fork is None and self.train_functionals is None and self.solve_dtype == torch.float64
        return plain and self._given_noise is None and not masks_missing()

    def _steady(self) -> SteadyCache | None:
        """The last posterior, if its values still hold."""
        cache, inputs = self._cache, self.train_inputs
        if not isinstance(cache, SteadyCache) or inputs is None or not self._is_simple():
            return None
        return cache if cache.holds(self, inputs[0], self.train_targets) else None

    def _settle(self, steady: SteadyCache, sites: Tensor | None = None) -> SteadyCache:
        if not steady.waiting:
            return steady
        if torch.is_inference_mode_enabled() and not steady.solution.whitened.is_inference():
            # A factor with rows from inference mode would be of no use outside it.
            with torch.inference_mode(False):
                return self._settle(steady, sites)
        with torch.no_grad():
            steady = steady.settled((self.train_inputs or ())[0], self.train_targets, sites)
        self._remember(steady)
        return steady

    def _query(self, test: Inputs, options: dict[str, Any], forked: bool) -> tuple[Prior, StoredPosterior]:
        if not options and (steady := self._steady()):
            if not needing_gradients((*steady.parts.tensors, *(self.train_inputs or ()), self.train_targets)):
                prior = steady.process.at(test[0])
                sites = prior.points
                few = sites.dim() == 2 and sites.shape[0] <= FEW_POINTS and not sites.requires_grad
                return prior, self._settle(steady, sites if few else None).posterior
            self._settle(steady)
        return self._query_afresh(test, options, forked)

    def _query_afresh(
        self, test: Inputs, options: dict[str, Any], forked: bool
    ) -> tuple[Prior, StoredPosterior]:
        return super()._query(test, options, forked)

    def _posterior(self, prior: Prior, forked: bool = True) -> StoredPosterior:
        steady, posterior = self._cache, super()._posterior(prior, forked)
        if not isinstance(posterior, DensePosterior) or posterior.batch_shape or not self._is_simple():
            return posterior
        if needing_gradients(posterior.sources):
            # A call with a graph leaves what calls without one can use.
            if isinstance(steady, SteadyCache) and steady.solution is posterior.solution:
                self._remember(steady)
        elif self._is_plain(prior) and (parts := Parts.of(self)):
            (x,), level = self.train_inputs or (), prior.mean[0].detach().clone()
            noise = posterior.observations.noise[0]
            process = Process(
                x.dtype, level, prior.covariance, prior.columns, noise, self._safe_size(posterior, noise)
            )
            values = packed([*parts.tensors, x, self.train_targets]).detach()
            self._remember(
                SteadyCache(
                    posterior.solution,
                    posterior=posterior,
                    process=process,
                    parts=parts,
                    values=values,
                    size=posterior.size,
                )
            )
        return posterior

    def _safe_size(self, posterior: DensePosterior, noise: Tensor) -> float:
        if any(isinstance(child, Kernel) and guarantees(child) is None for child in self.children()):
            return 0
        assert isinstance(posterior.solution.factor, CholeskyFactor)
        # The squares in a row of the factor add up to that observation's variance.
        deviation = torch.linalg.vector_norm(posterior.solution.factor.panels[0].corner, dim=1).max()
        return (noise / deviation.square()).item() / _KERNEL_ERROR

    def _is_plain(self, prior: Prior) -> bool:
        """Whether the prior and the noise at any new point follow from those at hand."""
        return (
            prior.direct
            and prior.mean.dim() == 1
            and (self.train_inputs or ())[0].is_floating_point()
            and not prior.covariance.opaque
            and type(self.likelihood) in _CONSTANT_NOISES
            and self._has_plain_forward()
            and not overrides_prior(self)
            # A mean that is one number is not stored once for each point, unless that number is zero.
            and (prior.mean.stride(0) == 0 or not prior.mean.any())
        )

    def _extend_steadily(self, old: Dataset, new: Dataset) -> bool:
        """Store a few observations without a call of ``forward``, and say whether that was possible."""
        few = 0 < new.size <= FEW_POINTS and new.noise is None and not (new.functionals or new.batch_shape)
        if not few or (steady := self._steady()) is None:
            return False
        joined, process = old.followed_by(new), steady.process
        (x,), y = joined.inputs, joined.targets
        with torch.no_grad():
            points = process.covariance.prepare(process.sites(x[old.size :]))
            values = packed([*steady.parts.tensors, x, y])
            steady = steady.changed(waiting=(*steady.waiting, points), size=joined.size, values=values)
            may_wait = steady.size <= min(steady.posterior.size + FEW_POINTS, process.safe_size)
            if not (may_wait and torch.linalg.vector_norm(points).item() < _LARGEST_POINT):
                steady = steady.settled(x, y)
        self._remember(steady)
        self._store(joined)
        return True

    def _twin(self) -> Self:
        """A copy that shares the data and the factor, which nothing writes to."""
        if steady := self._steady():
            # Each of many copies would otherwise add the waiting rows again.
            steady = self._settle(steady)
        held = self.train_inputs, self.train_targets, self.train_functionals, self._row_labels
        twin = independent_copy(self, (self._cache, self._fork, *held))
        if steady and (parts := Parts.of(twin)):
            twin._remember(steady.changed(parts=parts))
        return twin
