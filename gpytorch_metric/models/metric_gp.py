"""A ready-made exact GP."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch
from gpytorch.kernels import Kernel, LCMKernel, MultitaskKernel
from torch import Tensor

from ..compute.host import writes_in_float64
from ..compute.transforms import may_differentiate
from ..inference.binding import NotPointwiseError, bound_at, is_pointwise
from ..inference.covariances import NoisyGram
from ..inference.protocols import StoredPosterior
from ..inputs.data import Inputs
from ..linalg.cholesky import require_factor_memory
from ..solvers.choice import choose_solver
from ..solvers.dense.solver import DenseSolver
from .exact import ExactGP
from .likelihoods import task_count
from .means import Trend
from .priors import Prior, UnsupportedPriorError
from .ready_made import ReadyMade


class MetricGP(ReadyMade, ExactGP):
    r"""An exact GP with a ``mean_module``, a ``covar_module`` and a ``likelihood``.

    The model takes the float type and the device of its data, and moves ``kernel`` and ``mean`` there.

    With the points :math:`X`, their Gram matrix :math:`K` and the diagonal :math:`\Sigma` of their noise, the
    posterior is that of equations (2) and (3) in `Koepernik and Pfaff (2021), JMLR 22(244)
    <https://jmlr.org/papers/v22/>`__:

    .. math::
        \mu(x) &= m(x) + k(x, X) (K + \Sigma)^{-1} (y - m(X)), \\
        c(x, x') &= k(x, x') - k(x, X) (K + \Sigma)^{-1} k(X, x').

    ``model(x)`` takes points ``(..., m, D)``, and gives a ``MultivariateNormal`` with a mean ``(..., m)``:
    the posterior in evaluation mode, and the prior in training mode. ``model.likelihood(model(x))`` adds the
    noise.

    >>> sphere = gm.Sphere(2)
    >>> x = sphere.random(50)
    >>> y = x[:, 2] + 0.1 * torch.randn(50)
    >>> model = gm.MetricGP(x, y, ScaleKernel(gm.ChordalKernel(sphere, gm.Matern(1.5))))
    >>> result = gm.fit(model)
    >>> model = model.observe([0.0, 0.0, 1.0], 1.05)
    >>> model(sphere.random(5)).stddev.shape
    torch.Size([5])

    :param x: Points ``(..., n, D)``, as a tensor, an array or a data frame; ``None`` to start without data.
    :param y: Targets ``(..., n)``.
    :param kernel: Any GPyTorch kernel. A learned mean and noise take its batch shape.
    :param mean: ``None`` for a learned constant, a number, a function of the points, a ``Trend`` or a
        GPyTorch mean.
    :param noise: The noise *variance*: ``None`` to learn it, a number, one number for each point, a
        ``KnownNoise`` or a function of the points.
    :param window: The most observations to keep. The oldest are dropped, from ``x`` and ``y`` too.
    :param solve_dtype: The precision of the kernel and the solves, whatever the model's own.
    :raises ValueError: For a point off its space, NaN, lengths that differ or negative noise. It names the
        row.
    :raises FactorizationError: In a call, if the covariance is singular, as for duplicates without noise.
    :raises MemoryError: In a call, before it starts, if the factor cannot fit.
    """

    general = takes_outputs = True

    @writes_in_float64
    def __init__(
        self,
        x: Any,
        y: Any,
        kernel: Kernel,
        mean: Any = None,
        noise: Any = None,
        *,
        window: int | None = None,
        solve_dtype: torch.dtype = torch.float64,
    ) -> None:
        with torch.inference_mode(False):
            super().__init__(
                None, None, self._likelihood_for(kernel, noise), window=window, solve_dtype=solve_dtype
            )
            self._assemble(kernel, mean)
            self._start(x, y, noise)

    def _prior(self, inputs: Inputs, options: dict[str, Any], noisy_points: int = 0) -> Prior:
        # Building GPyTorch's lazy distribution, only to take it apart, would be a third of a small update.
        plain = self.is_made_of_parts() and len(inputs) == 1 and not options
        if plain and (not task_count(self.likelihood) or self._is_field()):
            with suppress(NotPointwiseError):
                return ReadyMade._prior(self, inputs, options)
        return ExactGP._prior(self, inputs, options, noisy_points)

    def _query(self, test: Inputs, options: dict[str, Any], forked: bool) -> tuple[Prior, StoredPosterior]:
        if not (self._is_field() or (may_differentiate(test[0]) and self._has_rows_apart())):
            return super()._query(test, options, forked)
        prior = self._prior(test, options)
        return prior, self._posterior_under(prior.covariance, options, forked)

    def _has_rows_apart(self) -> bool:
        """Whether tasks or a trend are found without the queries, whose graph they would otherwise share."""
        if not self.is_made_of_parts() or not is_pointwise(self.covar_module):
            return False
        if task_count(self.likelihood):
            return type(self.covar_module) in (MultitaskKernel, LCMKernel) and not getattr(
                self.likelihood, "rank", 0
            )
        return isinstance(self.mean_module, Trend) and self.mean_module.reads_columns_alone()

    def _training_prior(self, options: dict[str, Any]) -> Prior:
        if self._is_field() and not options:
            return self._component_prior((self.train_inputs or ())[0])
        return super()._training_prior(options)

    def _replace_data(self, inputs: Any, targets: Any, noise: Any, strict: bool) -> None:
        super()._replace_data(inputs, targets, noise, strict)
        if (dataset := self._dataset()) is not None and dataset.targets.shape[-2:-1] == (dataset.size,):
            self._require_tangent(dataset, None)

    def _check_points(self, inputs: Inputs, options: dict[str, Any]) -> None:
        self._check_new_points(inputs)

    def _check_new_points(self, inputs: Inputs) -> None:
        if not task_count(self.likelihood):
            return check_training_points(self.covar_module, inputs[0], self.solve_dtype, self.window)
        with torch.no_grad(), suppress(UnsupportedPriorError):
            self._prior(inputs, {}).moments()
        return None


@torch.no_grad()
def check_training_points(kernel: Kernel, x: Tensor, dtype: torch.dtype, window: int | None = None) -> None:
    """Refuse points that the kernel does not take, or too many of them for an exact GP."""
    with suppress(NotPointwiseError):
        covariance, points, _ = bound_at(kernel, x, dtype)
        prepared = covariance.prepare(points)[..., -(window or 0) :, :]
        try:
            require_factor_memory(prepared.shape[-2], x.shape[:-2], points)
        except MemoryError:
            matrix = NoisyGram(covariance, prepared, prepared.new_ones(prepared.shape[:-1]))
            if isinstance(choose_solver(matrix), DenseSolver):
                raise
