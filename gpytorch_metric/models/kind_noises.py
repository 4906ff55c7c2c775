"""The part of ``ExactGP`` that gives gradients and averages noise variances of their own."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from gpytorch.likelihoods.noise_models import HomoskedasticNoise
from torch import Tensor

from ..compute.batches import unexpand
from ..inference.functionals import SLOPE, VALUE, Functionals
from ..inference.gpytorch_internals import replace_child
from ..inference.noise import per_point_noise
from ..predictions.distribution import OwnNoise, Prediction
from .base import Query
from .conditioned import ConditionedGP
from .dataset import Dataset
from .likelihoods import IndependentNoise, LearnedNoise

#: The likelihood that learns each kind's own noise, with a test for that kind's rows.
KIND_LIKELIHOODS: dict[str, Callable[[Tensor], Tensor]] = {
    "gradient_likelihood": lambda kinds: kinds == SLOPE,
    "average_likelihood": lambda kinds: kinds > VALUE,
}


class KindNoises(ConditionedGP):
    """A row has the noise that came with it, or else its kind's learned one, or else the likelihood's."""

    #: What the rows measure; ``None`` while all are values.
    train_functionals: Functionals | None = None

    def _prediction(
        self, query: Query, batch_shape: torch.Size, asked: Functionals | None = None
    ) -> Prediction:
        prediction = super()._prediction(query, batch_shape)
        if (own := self._own_noise(asked)) is not None:
            prediction.lazy_covariance_matrix.in_components().own_noise = own
        return prediction

    def _own_noise(self, asked: Functionals | None) -> OwnNoise | None:
        is_stock = not isinstance(self.likelihood, IndependentNoise)
        if self.training and (self.train_functionals is not None or self._given_noise is not None):
            return OwnNoise(
                self._training_noise(None), False, super()._training_noise(None) if is_stock else None
            )
        if asked is None or (learned := self._learned_noise()) is None:
            return None
        name = next(name for name, test in KIND_LIKELIHOODS.items() if test(asked.kinds).all())
        if not hasattr(self, name):
            return None
        is_nugget = per_point_noise(self.likelihood) is not None
        return OwnNoise(getattr(self, name).noise, is_nugget, learned.noise if is_stock else None)

    def _learned_noise(self) -> HomoskedasticNoise | None:
        """The variance that all values share, if the likelihood learns one."""
        parts = (getattr(self.likelihood, name, None) for name in ("noise_covar", "second_noise_covar"))
        return next((part for part in parts if isinstance(part, HomoskedasticNoise)), None)

    def _training_noise(self, tasks: int | None) -> Tensor:
        noise, held = super()._training_noise(tasks), self.train_functionals
        if held is None:
            return noise
        known = per_point_noise(self.likelihood)
        for name, test in KIND_LIKELIHOODS.items():
            if hasattr(self, name):
                own = getattr(self, name).noise
                noise = torch.where(test(held.kinds), own if known is None else own + known, noise)
        return unexpand(torch.where(held.noise.isnan(), noise, held.noise), 1)

    def _noise_groups(self, held: Functionals) -> list[tuple[HomoskedasticNoise, Tensor]]:
        """Each learned variance with its rows."""
        if (learned := self._learned_noise()) is None:
            return []
        left, noises = held.noise.isnan(), []
        left = left if self._given_noise is None else left & self._given_noise.isnan()
        for name, test in KIND_LIKELIHOODS.items():
            if hasattr(self, name):
                noises.append((getattr(self, name).noise_covar, left & test(held.kinds)))
                left = left & ~test(held.kinds)
        return [(learned, left), *noises]

    def _extend_noise(self, new: Dataset) -> None:
        """Give a kind that is new to the model a learned variance of its own, if values have one."""
        learned, added = self._learned_noise(), new.measures()
        if learned is None or not learned.raw_noise.requires_grad:
            return
        for name, test in KIND_LIKELIHOODS.items():
            if not hasattr(self, name) and (test(added.kinds) & added.noise.isnan()).any():
                self._kind_likelihood(name, learned).noise = learned.noise.detach()

    def _kind_likelihood(self, name: str, like: HomoskedasticNoise) -> LearnedNoise:
        with torch.inference_mode(False):
            likelihood = LearnedNoise(like.raw_noise.shape[:-1]).to(like.raw_noise).train(self.training)
        replace_child(self, name, likelihood)
        return likelihood

    def _load_state(self, state: Mapping[str, Any], device: torch.device | None) -> None:
        learned = self._learned_noise()
        for name in KIND_LIKELIHOODS:
            if learned is not None and any(key.startswith(f"{name}.") for key in state["state_dict"]):
                self._kind_likelihood(name, learned)
            elif hasattr(self, name):
                delattr(self, name)
        super()._load_state(state, device)
