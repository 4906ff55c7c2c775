"""Each row's noise: what came with it, or else its kind's learned variance, or else the likelihood's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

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


class NoiseGroup(NamedTuple):
    """The rows that share one learned variance, which is ``module.noise[..., place]``."""

    module: HomoskedasticNoise
    rows: Tensor
    place: int = 0


def _places(likelihood: LearnedNoise, rows: Functionals) -> Tensor | None:
    """Which of a kind's variances each row has, if there are several: the one of its direction's columns."""
    columns = getattr(likelihood, "column_places", None)
    return None if columns is None else columns[rows.velocities.abs().argmax(-1)]


def _kind_noise(likelihood: LearnedNoise, rows: Functionals) -> Tensor:
    if (places := _places(likelihood, rows)) is None:
        return likelihood.noise
    chosen = torch.nn.functional.one_hot(unexpand(places, 1), likelihood.noise.shape[-1])
    return (likelihood.noise.unsqueeze(-2) * chosen).sum(-1)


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
    noise = likelihood.noise if dataset.noise_width > 1 else training_noise(likelihood, dataset.inputs)
    if dataset.functionals is not None:
        known = per_point_noise(likelihood)
        for name, test in KIND_LIKELIHOODS.items():
            if hasattr(model, name):
                learned = _kind_noise(getattr(model, name), dataset.functionals)
                rows = test(dataset.functionals.kinds)
                noise = unexpand(torch.where(rows, learned if known is None else learned + known, noise), 1)
    noise = with_given_noise(model, dataset, noise)
    return noise if tasks is None or noise.shape[-1] > dataset.size else noise.repeat_interleave(tasks, -1)


def noise_groups(model: GP, dataset: Dataset) -> list[NoiseGroup]:
    """Each learned variance with its rows."""
    if (learned := _learned(model.likelihood)) is None:
        return []
    kinds, given, groups = dataset.measures().kinds, given_noise(model, dataset), []
    left = torch.ones_like(kinds, dtype=torch.bool) if given is None else given.isnan()
    for name, test in KIND_LIKELIHOODS.items():
        if hasattr(model, name):
            likelihood = getattr(model, name)
            places = _places(likelihood, dataset.measures())
            for place in range(likelihood.noise.shape[-1]):
                rows = left & test(kinds) if places is None else left & test(kinds) & (places == place)
                groups.append(NoiseGroup(likelihood.noise_covar, rows, place))
            left = left & ~test(kinds)
    return [NoiseGroup(learned, left), *groups]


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
    return OwnNoise(
        _kind_noise(getattr(model, name), asked), per_point_noise(model.likelihood) is not None, stock
    )


def add_kind_likelihoods(model: GP, dataset: Dataset, column_places: Callable[[], Tensor]) -> None:
    """Give a kind that is new to the model learned variances of its own, if values have one.

    :param column_places: Numbers the columns, alike where their slopes are in the same units.
    """
    learned, kinds, given = _learned(model.likelihood), dataset.measures().kinds, given_noise(model, dataset)
    if learned is None or not learned.raw_noise.requires_grad:
        return
    for name, test in KIND_LIKELIHOODS.items():
        if not hasattr(model, name) and (test(kinds) if given is None else test(kinds) & given.isnan()).any():
            places = column_places() if name == "gradient_likelihood" else None
            _add_likelihood(model, name, learned, places).noise = learned.noise.detach()


def match_kind_likelihoods(model: GP, state_dict: Mapping[str, Tensor]) -> None:
    """Add or remove the kinds' likelihoods, to fit a ``state_dict``."""
    learned, modules = _learned(model.likelihood), {name.partition(".")[0] for name in state_dict}
    for name in KIND_LIKELIHOODS:
        if learned is not None and name in modules:
            _add_likelihood(model, name, learned, state_dict.get(f"{name}.column_places"))
        elif hasattr(model, name):
            delattr(model, name)


def _add_likelihood(model: GP, name: str, like: HomoskedasticNoise, places: Tensor | None) -> LearnedNoise:
    with torch.inference_mode(False):
        likelihood = LearnedNoise(batch := like.raw_noise.shape[:-1])
        if places is not None and (count := int(places.max()) + 1) > 1:
            likelihood.noise_covar.raw_noise = torch.nn.Parameter(torch.zeros(*batch, count))
            likelihood.register_buffer("column_places", places.clone())
        likelihood.to(like.raw_noise).train(model.training)
    replace_child(model, name, likelihood)
    return likelihood
