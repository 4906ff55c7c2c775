"""A model whose hyperparameters are averaged over, and not fitted."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any, NoReturn, Self

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from linear_operator import to_linear_operator
from torch import Tensor, nn

from ..compute.host import writes_in_float64
from ..compute.stamp import Stamp
from ..compute.transforms import outside_transforms
from ..inference.module_copies import independent_copy
from ..inputs import require_whole
from ..models.base import Model
from ..models.transaction import change_hyperparameters, lock_of
from ..predictions.mixture import NormalMixture
from ..predictions.response import Response, mixture_of
from .hyperparameter_draws import HyperparameterPosterior
from .result import ConvergenceWarning


class FullyBayesian(nn.Module):
    r"""A model averaged over the posterior of its hyperparameters. It needs no ``fit``.

    On a few dozen points the data leaves the hyperparameters :math:`\theta` unsure, and intervals at their
    best values are too narrow. This model gives

    .. math:: p(f \mid y) = \int p(f \mid y, \theta) \, p(\theta \mid y) \, d\theta,

    as an equal mixture over draws of :math:`\theta`. They come from importance sampling at the first call
    after any change of the data, and are the same every time. Their number is what a call costs, in calls
    of one model.

    A parameter with a GPyTorch prior keeps it, and one with ``requires_grad=False`` keeps its value. The
    others get wide log-normal priors round the data's own scales, so units do not matter. BoTorch's
    acquisition functions take it as they take BoTorch's fully Bayesian models. See section 5.2 of
    `Rasmussen and Williams (2006) <https://gaussianprocess.org/gpml/>`__.

    >>> x = gm.Sphere(2).random(10)
    >>> kernel = ScaleKernel(gm.ChordalKernel(gm.Sphere(2), gm.Matern(1.5)))
    >>> model = gm.FullyBayesian(gm.MetricGP(x, x[:, 2] + 0.1 * torch.randn(10), kernel))
    >>> model = model.observe([0.0, 0.0, 1.0], 0.95)
    >>> model.response(x[:4]).quantile([0.025, 0.975]).shape
    torch.Size([2, 4])

    :param model: Any model of this library that keeps its data. A copy of it becomes ``self.model``. The
        fields of a ``NonstationaryKernel`` or a ``VaryingNoise`` stay as they are.
    :param draws: How many draws make the mixture.
    :raises TypeError: For a ``RecursiveGP``, or a model that is not this library's.
    :raises ValueError: In a call, for more than 32 hyperparameters.
    :raises FactorizationError: In a call, if the covariance is singular at every draw.
    """

    # BoTorch averages an acquisition function over the draws of a model that says so.
    _is_ensemble = _is_fully_bayesian = True
    _has_transformed_inputs = False
    _members: tuple[Stamp, list[Model]] | None = None

    def __init__(self, model: Model, *, draws: int = 24) -> None:
        super().__init__()
        if not (isinstance(model, Model) and model.keeps_data):
            raise TypeError(
                f"FullyBayesian takes a model that keeps its data, such as a MetricGP or a subclass of "
                f"gpytorch_metric.ExactGP, and not a {type(model).__name__}."
            )
        require_whole(draws, "draws")
        with lock_of(model), torch.inference_mode(False):
            self.model, self.draws = independent_copy(model).eval(), draws

    @writes_in_float64
    def forward(self, *inputs: Any, **options: Any) -> NormalMixture:
        """The posterior of the latent function.

        :param inputs: Points ``(..., m, D)``, or whatever else a call of the model takes.
        :param options: Further arguments of that call.
        :return: A :class:`NormalMixture`, with ``mean``, ``variance`` and ``sample``.
        """
        return NormalMixture([member(*inputs, **options) for member in self.members()])

    @writes_in_float64
    def response(self, *inputs: Any, **options: Any) -> Response:
        """The distribution of a new reading at each point, noise included.

        :param inputs: Points ``(..., m, D)``.
        :param options: As for the model's ``response``.
        :return: A :class:`Response`. Its quantiles are the mixture's, whose tails are heavier than normal.
        """
        return mixture_of([member.response(*inputs, **options) for member in self.members()])

    def observe(self, x: Any, y: Any, noise: Any = None, **options: Any) -> Self:
        """Add observations in place. They inform the hyperparameters too.

        :param x: One point, or points ``(m, D)``.
        :param y: Their targets ``(m,)``.
        :param noise: Their noise variances, as for the model's ``observe``.
        :param options: Further arguments of that method.
        :return: This model.
        :raises ValueError: For data that the model refuses. Nothing has then changed.
        """
        self.model.observe(x, y, noise, **options)
        return self

    @writes_in_float64
    def members(self) -> list[Model]:
        """The model at each draw of the hyperparameters, from which to read their posterior.

        :return: Models of the class of ``model``; without data, that model alone.
        :raises FactorizationError: If the covariance is singular at every draw.
        """
        model = self.model
        with lock_of(model), outside_transforms():
            if model.train_inputs is None or not model.train_targets.numel():
                return [model.eval()]
            values, priors = _defining_values(model), [prior for _, _, prior, *_ in model.named_priors()]
            settings = self.draws, priors, [parameter.requires_grad for parameter in model.parameters()]
            if self._members is None or not self._members[0].holds(values, settings):
                with torch.inference_mode(False), gpytorch.settings.prior_mode(False):
                    trial = independent_copy(model)
                    members = change_hyperparameters(trial, lambda: self._drawn(trial), claim=False)
                    self._members = Stamp(values, settings), members
            return list(self._members[1])

    def _drawn(self, model: Model) -> list[Model]:
        posterior = HyperparameterPosterior(model, self.draws)
        if not posterior.is_enough:
            warnings.warn(
                "The sampling of the hyperparameters has not converged, and the draws spread more widely "
                "than their posterior. With this much data, gm.fit(model) serves as well.",
                ConvergenceWarning,
                stacklevel=6,
            )
        return posterior.members(self.draws)

    def checkpoint(self) -> dict[str, Any]:
        """The checkpoint of the model within, from which the draws follow.

        :return: A dictionary of tensors on the CPU, lists and numbers.
        """
        return self.model.checkpoint()

    def load_checkpoint(self, state: Mapping[str, Any]) -> Self:
        """Take over a ``checkpoint`` of a model that was built alike.

        :param state: The checkpoint.
        :return: This model.
        :raises ValueError: If the checkpoint is damaged or of another model. Nothing has then changed.
        """
        self.model.load_checkpoint(state)
        return self

    def freeze(self) -> NoReturn:
        """Refuse: a frozen model holds one posterior.

        :return: Never.
        :raises TypeError: Always.
        """
        raise TypeError("A FullyBayesian cannot be frozen. Each of its members() can, if the model is exact.")

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_members": None}

    @property
    def train_inputs(self) -> tuple[Tensor, ...] | None:
        """The observed points, near which BoTorch starts some searches.

        :meta private:
        """
        is_transformed = getattr(self.model, "_has_transformed_inputs", False)
        return (self.model._original_train_inputs,) if is_transformed else self.model.train_inputs

    @property
    def num_outputs(self) -> int:
        """For BoTorch.

        :meta private:
        """
        return 1

    @property
    def batch_shape(self) -> torch.Size:
        """For BoTorch, to which the draws are a batch.

        :meta private:
        """
        return torch.Size([len(self.members())])

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: Any = None,
    ) -> Any:
        """What BoTorch's acquisition functions call: a mixture with the draws in dimension -3.

        :meta private:
        """
        from botorch.posteriors.fully_bayesian import GaussianMixturePosterior

        parts = [_in_user_units(member, X, observation_noise) for member in self.members()]
        if len(parts[0].event_shape) > 1:
            raise TypeError(
                "For BoTorch, a FullyBayesian has one output. Build one for each, in a ModelList."
            )
        means = torch.stack([part.mean for part in parts], -2)
        covariances = torch.stack([part.covariance_matrix for part in parts], -3)
        posterior = GaussianMixturePosterior(MultivariateNormal(means, to_linear_operator(covariances)))
        return posterior if posterior_transform is None else posterior_transform(posterior=posterior, X=X)


def _defining_values(model: Model) -> list[Tensor]:
    """The data, and the values that are held. NaN would not equal itself."""
    values = [*model.parameters(), *model.buffers()]

    def listed(tensor: Tensor) -> Tensor:
        values.append(tensor)
        return tensor

    if (dataset := model._dataset()) is not None:
        dataset.mapped(listed)
    return [part for value in values for part in (value.nan_to_num(), value.isnan())]


def _in_user_units(model: Model, x: Tensor, noise: bool | Tensor) -> MultivariateNormal:
    """One model's posterior, through any transforms of BoTorch's."""
    if hasattr(model, "posterior"):
        posterior = model.posterior(x, observation_noise=noise)
        if not hasattr(posterior, "distribution"):
            raise TypeError(
                "A FullyBayesian takes linear outcome transforms. Transform the outcomes yourself."
            )
        return posterior.distribution
    if noise is False:
        return model(x)
    return model.likelihood(model(x), **({} if noise is True else {"noise": noise.squeeze(-1)}))
