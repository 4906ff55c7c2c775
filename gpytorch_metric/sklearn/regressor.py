"""GP regression as a scikit-learn estimator."""

import copy
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from sklearn.base import RegressorMixin
from sklearn.utils import check_random_state
from torch import Tensor

from ..fitting import FullyBayesian, fit
from ..inputs import require_whole
from ..models import KnownNoise, LocalGP, MetricGP, VecchiaGP
from .arguments import unmasked
from .base import GPEstimator

# Beyond this many rows, averaging over the hyperparameters hardly changes an interval.
_MOST_AVERAGED_ROWS = 100
# With more hyperparameters than this, it would take seconds.
_MOST_AVERAGED = 16


class GPRegressor(RegressorMixin, GPEstimator):
    """A :class:`~gpytorch_metric.MetricGP`, or a :class:`~gpytorch_metric.LocalGP` on large data.

    There, covariances and samples come from a :class:`~gpytorch_metric.VecchiaGP` with the same values.
    On up to 100 rows, deviations, covariances and samples include the uncertainty of the fitted
    hyperparameters, through a :class:`~gpytorch_metric.FullyBayesian`. The mean is that of the fit.

    >>> x = gm.Sphere(2).random(40).numpy()
    >>> kernel = ScaleKernel(gm.ChordalKernel(gm.Sphere(2), gm.Matern(1.5)))
    >>> mean, std = gm.sklearn.GPRegressor(kernel, noise=0.01).fit(x, x[:, 2]).predict(x[:5], return_std=True)

    :param kernel: Any GPyTorch kernel, of which a copy is fitted on its device. By default, a Matern 3/2 on
        the columns, with a lengthscale for each. A prior draws these to one multiple of their spreads.
    :param mean: As for ``MetricGP``; a ``Trend`` may name the columns of a data frame.
    :param noise: The noise variance: ``None`` to learn it, a number, or a function of the points.
    :param optimize: Whether to fit the hyperparameters, or to keep those of ``kernel``.
    :param exact_limit: The most observations for the exact model.
    :ivar model_: The fitted model.
    :ivar kernel_: Its kernel.
    :ivar result_: What ``gm.fit`` returned, or ``None`` without ``optimize``.
    """

    # Pickles from before release 0.3 have none.
    _averaged: FullyBayesian | None = None

    def __init__(
        self,
        kernel: Kernel | None = None,
        mean: Any = None,
        noise: Any = None,
        *,
        optimize: bool = True,
        exact_limit: int = 10_000,
    ) -> None:
        self.kernel, self.mean, self.noise = kernel, mean, noise
        self.optimize, self.exact_limit = optimize, exact_limit

    def fit(self, X: Any, y: Any, variances: Any = None) -> Self:
        """Condition on the data. As everywhere in scikit-learn, rows are paired by position.

        :param X: Points ``(n, D)``.
        :param y: Targets ``(n,)``.
        :param variances: Each target's known noise variance, to which a learned one is added.
        :return: This estimator.
        :raises ValueError: For data that is not finite or not on the kernel's space.
        """
        require_whole(self.exact_limit, "exact_limit", smallest=0)
        if variances is not None and self.noise is not None:
            raise ValueError("variances go with a learned noise. Leave out the estimator's noise=.")
        points, y, kernel = self._training_data(X, y, y_numeric=True)
        noise = self.noise if variances is None else KnownNoise(np.asarray(unmasked(variances)))

        def build(kind: Any, kernel: Kernel) -> Any:
            return self._placed(
                kind(points, y.astype(np.float64), kernel, *map(copy.deepcopy, (self.mean, noise)))
            )

        exact = len(y) <= self.exact_limit
        model = build(MetricGP if exact else LocalGP, kernel)
        self.result_ = fit(model, progress=False) if self.optimize else None
        self.model_, self.kernel_ = model.eval(), model.covar_module
        unknowns = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        is_small = self.optimize and exact and len(y) <= _MOST_AVERAGED_ROWS and unknowns <= _MOST_AVERAGED
        # It draws its hyperparameters when it is first asked for a deviation.
        self._averaged = FullyBayesian(model) if is_small else None
        # It does no work until it is asked for a covariance or a sample.
        self._joint_model = model if exact else build(VecchiaGP, copy.deepcopy(self.kernel_)).eval()
        if not exact:
            self._joint_model.load_state_dict(model.state_dict())
        return self

    @torch.no_grad()
    def predict(
        self, X: Any, return_std: bool = False, return_cov: bool = False, *, noisy: bool = False
    ) -> Any:
        """The posterior mean at new points.

        :param X: Points ``(m, D)``.
        :param return_std: Whether to return the standard deviations ``(m,)`` too.
        :param return_cov: Whether to return the covariance ``(m, m)`` too.
        :param noisy: Whether those are of a new measurement, and not of the function. Of a fit with
            ``variances``, only the learned part of the noise is added.
        :return: An array ``(m,)``, or a pair of arrays.
        :raises ValueError: For both ``return_std`` and ``return_cov``.
        """
        if return_std and return_cov:
            raise ValueError("Ask for one of return_std and return_cov, not both.")
        if not (return_std or return_cov):
            points = self._query_points(X)
            return self.model_(points).mean.cpu().numpy().copy()
        mean, parts = self._posteriors(X, return_cov, noisy)
        spread = _covariance_about(mean, parts) if return_cov else _deviation_about(mean, parts)
        return mean.cpu().numpy().copy(), spread.cpu().numpy().copy()

    @torch.no_grad()
    def sample_y(self, X: Any, n_samples: int = 1, random_state: Any = 0) -> np.ndarray:
        """Joint samples of the function.

        :param X: Points ``(m, D)``.
        :param n_samples: How many to draw.
        :param random_state: A seed, a ``numpy.random.RandomState`` or ``None``.
        :return: An array ``(m, n_samples)``.
        :raises ValueError: For points that are not finite or not on the kernel's space.
        """
        require_whole(n_samples, "n_samples")
        (mean, parts), generator = self._posteriors(X, True, False), check_random_state(random_state)
        draws = torch.from_numpy(generator.standard_normal((n_samples, len(mean)))).to(mean.device)
        chosen = torch.from_numpy(generator.randint(len(parts), size=n_samples))
        for place in chosen.unique().tolist():
            draws[chosen == place] = parts[place].rsample(base_samples=draws[chosen == place])
        return draws.cpu().numpy().T

    def _posteriors(self, X: Any, joint: bool, noisy: bool) -> tuple[Tensor, list[MultivariateNormal]]:
        """The mean of the fitted model, and the posteriors whose equal mixture gives the spread."""
        points = self._query_points(X)
        fitted = self._joint_model if joint else self.model_
        models = [fitted] if self._averaged is None else self._averaged.members()
        parts = [model(points) for model in models]
        mean = parts[0].mean if self._averaged is None else fitted(points).mean
        if not noisy:
            return mean, parts
        known = {"noise": torch.zeros_like(mean)} if hasattr(fitted.likelihood, "second_noise") else {}
        return mean, [model.likelihood(part, **known) for model, part in zip(models, parts, strict=True)]


def _deviation_about(mean: Tensor, parts: Sequence[MultivariateNormal]) -> Tensor:
    """The root of the expected squared error of ``mean``."""
    return torch.stack([part.variance + (part.mean - mean).square() for part in parts]).mean(0).sqrt()


def _covariance_about(mean: Tensor, parts: Sequence[MultivariateNormal]) -> Tensor:
    errors = torch.stack([part.mean - mean for part in parts])
    return sum((part.covariance_matrix for part in parts), errors.T @ errors) / len(parts)
