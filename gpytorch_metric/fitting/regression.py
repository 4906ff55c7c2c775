"""A model as a pointwise kernel, independent noise and a mean. Its linear part and scale are solved for."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from ..compute.reads import read_together
from ..inference.covariances import Covariance, NoisyGram
from ..solvers.dense.solver import DenseSolver
from ..solvers.neighbours.solver import NeighbourSolver
from ..solvers.neighbours.vecchia import Density, VecchiaDensity
from .exact_density import ExactDensity
from .objectives import Coefficients, Objective, Point, Problem

# What a lengthscale is tried with. Where the common scale is solved for, noises as shares of the signal.
_NOISE_RATIOS = np.array([1e-8, 1e-6, 1e-4, 2e-3, 2e-2, 0.15, 1.0, 10.0])
# A low-rank part can find a signal under this many times as much noise.
_FAR_NOISE = 100
# Elsewhere, signals and learned noises as shares of the variance of the residuals.
_SIGNAL_SHARES = np.array([0.01, 0.1, 0.5, 2.0, 10.0, 100.0, 1e4])
_NOISE_SHARES = np.array([1e-6, 1e-3, 0.02, 0.15, 0.7])
# In nats: each step to less noise must gain this much, since a descent cannot leave a negligible noise.
_PREFERENCE = 0.05
_VARIANCE_POINTS = 256
# In float32, the loss is rounded by about this many nats for each observation.
_NARROW_ROUNDING = 2e-5
# Differences of a gradient in float32 take steps that are this many times as long.
_NARROW_STRETCH = 4


class Regression:
    """The observations of a model, ready for a ``Density``.

    :param covariance: Gives it at the current hyperparameters.
    :param sites: What it is a function of.
    :param noise: Computes each point's noise variance.
    :param columns: Computes the whitened features of the mean, followed by the residuals.
    :param varies: Whether those depend on the position.
    :param groups: The rows of each learned noise, if they are not simply all.
    """

    def __init__(
        self,
        covariance: Callable[[], Covariance],
        sites: Tensor,
        noise: Callable[[], Tensor],
        columns: Callable[[], Tensor],
        varies: bool,
        groups: Sequence[Tensor] = (),
    ) -> None:
        self.covariance, self.noise = covariance, noise
        self.groups: Sequence[Tensor | slice] = [*groups] or [slice(None)]
        with torch.no_grad():
            self.points, fixed = covariance().prepare(sites.detach()), columns()
        self.columns = columns if varies else lambda: fixed
        self.variance, self.dtype = fixed[:, -1].square().mean().item(), fixed.dtype

    def matrix(self) -> NoisyGram:
        """The covariance at the points, with the noise."""
        return NoisyGram(self.covariance(), self.points, self.noise().clone())

    @torch.no_grad()
    def suits_blocks(self) -> bool:
        """Whether the covariance can be evaluated on batches of points, which a user's own may not allow."""
        covariance, points = self.covariance(), self.points[:6].unflatten(0, (2, 3))
        if not covariance.opaque:
            return True
        try:
            apart = torch.stack([covariance.between(block, block) for block in points])
            return torch.allclose(covariance.between(points, points), apart)
        except (RuntimeError, ValueError, IndexError):
            return False

    def mean_variance(self, covariance: Covariance, rows: Tensor | slice = slice(None)) -> Tensor:
        """About the mean prior variance."""
        points = self.points[rows]
        return covariance.variance(points[:: -(-len(points) // _VARIANCE_POINTS)]).mean()


def _least_squares(products: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The coefficients of the features and the sum of squares that is left, from ``Whitened.products``."""
    precision, right = products[..., :-1, :-1], products[..., :-1, -1]
    # A sample of the terms may miss a rare covariate.
    ridged = precision + np.eye(right.shape[-1]) * (1e-14 * precision + 1e-300)
    values = np.linalg.solve(ridged, right[..., None])[..., 0]
    return values, np.maximum(products[..., -1, -1] - (values * right).sum(-1), 1e-300)


class RegressionObjective(Objective):
    """The likelihood of a ``Regression`` under some density, at the best coefficients of the mean.

    :param scalable: Whether the problem's signal and noise together multiply the whole covariance, and
        have no priors. Their best common factor is then known in closed form.
    :param is_exact: Whether a ``VecchiaDensity`` is one block of all the rows.
    """

    def __init__(
        self, problem: Problem, data: Regression, density: Density, scalable: bool, is_exact: bool = False
    ) -> None:
        super().__init__(problem)
        self._is_exact, self._is_narrow = is_exact, data.dtype == torch.float32
        self.data, self.density, self.thinning = data, density, density.thinning
        self.small_operations = isinstance(density, VecchiaDensity)
        self.scales = np.concatenate((problem.signal, problem.noise)) if scalable else None

    def solver(self) -> str:
        if isinstance(self.density, ExactDensity):
            return self.density.solver
        return DenseSolver.name if self._is_exact else NeighbourSolver.name

    def tolerance(self, final: bool) -> float:
        return max(super().tolerance(final), self._is_narrow * _NARROW_ROUNDING * self.count)

    def differences(self, guess: np.ndarray | None) -> np.ndarray:
        return super().differences(guess) * (_NARROW_STRETCH if self._is_narrow else 1)

    def _rescaled(self, positions: np.ndarray, squares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Positions at the best common factor that the bounds allow, and its logarithm."""
        places, moved = self.scales, positions.copy()
        least = (self.coordinates.lower[places] - positions[..., places]).max(-1)
        most = (self.coordinates.upper[places] - positions[..., places]).min(-1)
        shift = np.minimum(np.maximum(np.log(squares / self.count), least), most)
        moved[..., places] += shift[..., None]
        return self.coordinates.clip(moved), shift

    def _losses(self, squares: np.ndarray, log_determinant: np.ndarray, shift: np.ndarray) -> np.ndarray:
        return (squares * np.exp(-shift) + log_determinant + self.count * (shift + math.log(2 * math.pi))) / 2

    def _evaluate(self, position: np.ndarray, rescale: bool) -> Point:
        problem, matrix, columns = self.problem, self.data.matrix(), self.data.columns()
        whitened = self.density.whiten(matrix, columns)
        log_prior = problem.log_prior()
        levels = [
            (matrix.noise[rows].min(), self.data.mean_variance(matrix.covariance, rows))
            for rows in (self.data.groups if len(problem.noise) else ())
        ]
        products, log_determinant, *numbers = read_together(
            whitened.products,
            whitened.log_determinant,
            *chain(*levels),
            *([] if log_prior is None else [log_prior]),
        )
        (values, squares), shift = _least_squares(products), np.zeros(())
        if rescale and self.scales is not None:
            position, shift = self._rescaled(position, squares)
        value = -float(self._losses(squares, log_determinant, shift))
        scale, others, penalty = math.exp(shift), columns.new_zeros(()), 0.0
        if log_prior is not None:
            value, others = value + float(numbers[-1]), others - log_prior
        for place, (noise, variance) in enumerate(levels):
            if numbers[2 * place] < problem.least_noise * numbers[2 * place + 1]:
                barrier = problem.barrier(noise, variance)
                penalty, others = penalty + barrier.item(), others + barrier
        gradient = np.empty(0)
        if torch.is_grad_enabled():
            ranks, weights = self.density.ranks, columns.new_tensor(np.append(-values, 1))

            def part_of_rank() -> np.ndarray:
                return self.coordinates.gradient(others / ranks.size - whitened.link(weights, scale))

            if ranks.size == 1:
                gradient = part_of_rank()
            else:
                gradient = ranks.total(lambda: columns.new_tensor(part_of_rank())).cpu().numpy()
        coefficients = Coefficients(values, products[:-1, :-1] / scale)
        return Point(position, penalty - value, gradient, value, coefficients, penalty > 0)

    def screen(self, position: np.ndarray) -> Point:
        if self.data.covariance().sparse_precision(self.count) and isinstance(self.density, ExactDensity):
            # A factor takes seconds, and the descent finds the noise.
            return self.at(position, gradient=False)
        if not isinstance(self.density, VecchiaDensity) or not isinstance(self.data.groups[0], slice):
            return super().screen(position)
        return self._attempt(position, False, lambda: self._best_variant(position, self.density))  # type: ignore[arg-type]

    def _best_variant(self, position: np.ndarray, density: VecchiaDensity) -> Point:
        problem, matrix, variance = self.problem, self.data.matrix(), self.data.variance
        level = max(self.data.mean_variance(matrix.covariance).item(), 1e-300)
        ratios = _NOISE_RATIOS * (_FAR_NOISE if density.pivots else 1)
        signals, noises = np.ones(1), level * ratios[problem.least_noise < ratios]
        if self.scales is None:
            signals = _SIGNAL_SHARES * variance / level if len(problem.signal) else signals
            noises = _NOISE_SHARES * variance
        learned = 1.0
        if len(problem.noise):
            learned = problem.learned_noise().item()
        else:
            noises = np.ones(1)
        signals, noises = np.tile(signals, len(noises)), np.repeat(noises, len(signals))
        positions = np.tile(position, (len(noises), 1))
        positions[:, problem.signal] += np.log(signals)[:, None]
        positions[:, problem.noise] += np.log(noises / learned)[:, None]

        columns = self.data.columns()
        sums = density.variants(matrix, columns, *columns.new_tensor(np.stack((signals, noises - learned))))
        products, log_determinants = read_together(*sums)
        if not len(sound := np.flatnonzero(np.isfinite(log_determinants))):
            return self._evaluate(position, True)
        positions, squares, shift = positions[sound], _least_squares(products[sound])[1], np.zeros(())
        if self.scales is not None:
            positions, shift = self._rescaled(positions, squares)
        losses = self._losses(squares, log_determinants[sound], shift)
        best = (losses - _PREFERENCE * self.thinning * np.log10(noises[sound]) / 2).argmin()
        position = self.coordinates.clip(positions[best])
        if self.scales is None and problem.log_prior() is not None:
            self.coordinates.move_to(position)
        return Point(position, losses[best] - problem.log_prior_value())
