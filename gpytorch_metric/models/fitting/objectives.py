"""What ``fit`` minimises."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import gpytorch
import torch
from linear_operator.utils.errors import NanError, NotPSDError
from torch import Tensor
from tqdm.auto import tqdm

from ...inference.distribution import ExactNormal
from ..exact import ExactGP
from ..likelihoods import task_count
from .starting_values import Guess, spread

# The least learned noise as a share of the prior variance, and in roundings of the solve. Above it, more
# data can always be added, duplicates included.
_LEAST_NOISE, _LEAST_NOISE_ROUNDINGS = 1e-9, 2e3


class Objective(ABC):
    """The negative log-likelihood per point, shifted so that it does not depend on the units of y."""

    def __init__(self, model: Any, guesses: list[Guess], bar: tqdm) -> None:
        self.model, self.bar = model, bar
        self.noises = [
            guess
            for guess in guesses
            if guess.name == "raw_noise"
            and guess.parameter.requires_grad
            and not task_count(model.likelihood)
        ]
        rounding = torch.finfo(getattr(model, "solve_dtype", torch.float64)).eps
        self.least_noise = max(_LEAST_NOISE, _LEAST_NOISE_ROUNDINGS * rounding)
        # Targets in float64 keep the loss of a float32 model from being rounded.
        self.targets = model.train_targets.detach().double()
        self.offset = spread(self.targets.flatten()).log().item()
        self.evaluations = self.failures = 0
        self.last_failure = ""
        self.log_likelihood = math.nan

    @abstractmethod
    def evaluate(self) -> tuple[Tensor, int, Tensor | None]:
        """The log-likelihood per point of each batch, the number of points, and their prior variances."""

    def adapt(self) -> bool:
        """Bring an approximation up to date with the hyperparameters, and say whether that changed it."""
        return False

    def __call__(self) -> Tensor:
        self.evaluations += 1
        per_batch, count, variances = self.evaluate()
        loss = -per_batch.mean() - self.offset
        if not loss.isfinite():
            raise NanError("The log-likelihood is not finite. Check the hyperparameters and their priors.")
        self.log_likelihood = per_batch.sum().item() * count
        self.bar.set_postfix(log_likelihood=f"{self.log_likelihood:.7g}", refresh=False)
        self.bar.update()
        return loss + self._barrier(variances)

    def _barrier(self, variances: Tensor | None) -> Tensor | float:
        """Zero, until noise-free data drives a learned noise towards the rounding of the prior variance."""
        if len(self.noises) != 1 or variances is None:
            return 0.0
        least = self.least_noise * variances.double().mean(-1, keepdim=True)
        return (least / self.noises[0].module.noise).clamp_min(1).log().square().mean()

    def or_infinity(self, compute: Callable[[], float]) -> float:
        """The result of ``compute``, or infinity where the covariance cannot be factored."""
        try:
            return compute()
        except (NotPSDError, NanError) as error:
            self.failures, self.last_failure = self.failures + 1, str(error)
            return math.inf


class ExactObjective(Objective):
    """The marginal likelihood of an exact GP, ours or GPyTorch's."""

    def __init__(self, model: gpytorch.models.ExactGP, guesses: list[Guess], bar: tqdm) -> None:
        super().__init__(model, guesses, bar)
        self.mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)

    def evaluate(self) -> tuple[Tensor, int, Tensor | None]:
        inputs = self.model.train_inputs
        prior = self.model(*inputs)
        if type(prior) is gpytorch.distributions.MultivariateNormal and not isinstance(self.model, ExactGP):
            prior = ExactNormal(prior.mean, prior.lazy_covariance_matrix)
        targets = self.targets if isinstance(prior, ExactNormal) else self.model.train_targets
        per_batch = self.mll(prior, targets, *inputs)
        wanted = len(self.noises) == 1 and isinstance(prior, ExactNormal)
        variances = prior.lazy_covariance_matrix.diagonal() if wanted else None
        return per_batch, prior.event_shape.numel(), variances
