"""Each row's noise: what came with it, or else its kind's learned variance, or else the likelihood's."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch
from gpytorch.likelihoods import Likelihood, MultitaskGaussianLikelihood
from gpytorch.likelihoods.noise_models import HomoskedasticNoise
from gpytorch.models import GP
from torch import Tensor

from ..compute.batches import unexpand
from ..inference.functionals import SLOPE, VALUE
from ..inference.gpytorch_internals import replace_child, task_noise
from ..inference.noise import per_point_noise, training_noise
from ..inference.rows import Functionals
from ..predictions.distribution import OwnNoise
from .dataset import Dataset
from .likelihoods import IndependentNoise, LearnedNoise

#: The likelihood that learns each kind's own noise, with a test for that kind's rows.
KIND_LIKELIHOODS: dict[str, Callable[[Tensor], Tensor]] = {
    "gradient_likelihood": lambda kinds: kinds == SLOPE,
    "average_likelihood": lambda kinds: kinds > VALUE,
}


def _learned(likelihood: Likelihood) -> HomoskedasticNoise | None:
    """The variance that all values share, if the likelihood learns one."""
    parts = (getattr(likelihood, name, None) for name in ("noise_covar", "second_noise_covar"))
    return next((part for part in parts if isinstance(part, HomoskedasticNoise)), None)


def given_noise(model: GP, dataset: Dataset) -> Tensor | None:
    """The variances that stand in for the likelihood's, with NaN for the other rows, if there are any."""
    return None if dataset.noise is None or per_point_noise(model.likelihood) is not None else dataset.noise


def with_given_noise(model: GP, dataset: Dataset, noise: Tensor) -> Tensor:
    """The likelihood's ``noise``, except in the rows that came with another."""
    if (given := given_noise(model, dataset)) is None:
        return noise
    if given.shape[-1] != noise.shape[-1]:
        raise ValueError(
            f"The model holds noise for {given.shape[-1]} observations, but {noise.shape[-1]} points. "
            "Change its data by observe, forget or set_train_data."
        )
    return unexpand(noise.where(given.isnan(), given), 1)


def row_noise(model: GP, dataset: Dataset, tasks: int | None = None) -> Tensor:
    """One variance for each flat target, where each point has so many ``tasks``."""
    likelihood = model.likelihood
    if isinstance(likelihood, MultitaskGaussianLikelihood):
        return task_noise(likelihood).diagonal(dim1=-2, dim2=-1).tile(dataset.size)
    noise = training_noise(likelihood, dataset.inputs)
    if dataset.functionals is not None:
        known = per_point_noise(likelihood)
        for name, test in KIND_LIKELIHOODS.items():
            if hasattr(model, name):
                learned = getattr(model, name).noise
                rows = test(dataset.functionals.kinds)
                noise = unexpand(torch.where(rows, learned if known is None else learned + known, noise), 1)
    noise = with_given_noise(model, dataset, noise)
    return noise if tasks is None else noise.repeat_interleave(tasks, -1)


def noise_groups(model: GP, dataset: Dataset) -> list[tuple[HomoskedasticNoise, Tensor]]:
    """Each learned variance with its rows."""
    if (learned := _learned(model.likelihood)) is None:
        return []
    kinds, given, groups = dataset.measures().kinds, given_noise(model, dataset), []
    left = torch.ones_like(kinds, dtype=torch.bool) if given is None else given.isnan()
    for name, test in KIND_LIKELIHOODS.items():
        if hasattr(model, name):
            groups.append((getattr(model, name).noise_covar, left & test(kinds)))
            left = left & ~test(kinds)
    return [(learned, left), *groups]


def noise_of_training_rows(model: GP, dataset: Dataset) -> OwnNoise | None:
    """What the likelihood must add to the prior at the training rows, unless that is its own noise."""
    if dataset.functionals is None and given_noise(model, dataset) is None:
        return None
    is_stock = not isinstance(model.likelihood, IndependentNoise)
    stock = training_noise(model.likelihood, dataset.inputs) if is_stock else None
    return OwnNoise(row_noise(model, dataset), False, stock)


def noise_of_kind(model: GP, asked: Functionals) -> OwnNoise | None:
    """What the likelihood must add to a prediction of gradients or averages, if these have a noise."""
    name = next(name for name, test in KIND_LIKELIHOODS.items() if test(asked.kinds).all())
    if (learned := _learned(model.likelihood)) is None or not hasattr(model, name):
        return None
    stock = None if isinstance(model.likelihood, IndependentNoise) else learned.noise
    return OwnNoise(getattr(model, name).noise, per_point_noise(model.likelihood) is not None, stock)


def add_kind_likelihoods(model: GP, dataset: Dataset) -> None:
    """Give a kind that is new to the model a learned variance of its own, if values have one."""
    learned, kinds, given = _learned(model.likelihood), dataset.measures().kinds, given_noise(model, dataset)
    if learned is None or not learned.raw_noise.requires_grad:
        return
    for name, test in KIND_LIKELIHOODS.items():
        if not hasattr(model, name) and (test(kinds) if given is None else test(kinds) & given.isnan()).any():
            _add_likelihood(model, name, learned).noise = learned.noise.detach()


def match_kind_likelihoods(model: GP, saved_names: Iterable[str]) -> None:
    """Add or remove the kinds' likelihoods, to fit a ``state_dict`` with these keys."""
    learned, modules = _learned(model.likelihood), {name.partition(".")[0] for name in saved_names}
    for name in KIND_LIKELIHOODS:
        if learned is not None and name in modules:
            _add_likelihood(model, name, learned)
        elif hasattr(model, name):
            delattr(model, name)


def _add_likelihood(model: GP, name: str, like: HomoskedasticNoise) -> LearnedNoise:
    with torch.inference_mode(False):
        likelihood = LearnedNoise(like.raw_noise.shape[:-1]).to(like.raw_noise).train(model.training)
    replace_child(model, name, likelihood)
    return likelihood
