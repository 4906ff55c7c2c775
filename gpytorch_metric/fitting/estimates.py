"""The fitted values in the user's units, with their standard errors and readable names."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence

import gpytorch
import numpy as np
import torch
from gpytorch.kernels import IndexKernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from torch import Tensor, nn

from ..models.means import Trend
from .coordinates import Coordinate, Coordinates, LogCoordinate, ManifoldCoordinate
from .result import Estimate

# Larger tensors are the weights of a network, or inducing points, which nobody reads in a table.
_MOST_LISTED = 256
# A scale whose logarithm has a larger standard error is on a plateau, where that means nothing.
_LARGEST_LOG_ERROR = 5.0
_FLAT_CURVATURE = 1e-9
_NEAR_BOUND = 1e-3
# Parts of a parameter's path that tell a reader nothing.
_WRAPPERS = re.compile(r"\b(covar_module|base_kernel|likelihood|noise_covar|function|profile)\.")


def _as_read(module: nn.Module, name: str) -> Tensor | None:
    """What a module makes of its parameter ``raw_x``, if it offers that as ``x``."""
    value = getattr(module, name.removeprefix("raw_"), None) if name.startswith("raw_") else None
    return value if isinstance(value, Tensor) and value.numel() == getattr(module, name).numel() else None


def parameter_names(model: nn.Module) -> dict[int, str]:
    """For each parameter, by ``id``, the shortest readable name that tells it from the others."""
    paths = {id(parameter): path for path, parameter in model.named_parameters()}
    names = {}
    for key, path in paths.items():
        owner, _, last = path.rpartition(".")
        module = model.get_submodule(owner)
        is_read = hasattr(module, f"{last}_constraint") or _as_read(module, last) is not None
        name = _WRAPPERS.sub("", path.removesuffix(last) + (last.removeprefix("raw_") if is_read else last))
        name = re.sub(r"\.(\d+)\b", r"[\1]", name).replace("mean_module", "mean")
        names[key] = name.replace("mean.constant", "mean")
    likelihood = getattr(model, "likelihood", None)
    if isinstance(likelihood, FixedNoiseGaussianLikelihood) and likelihood.second_noise_covar is not None:
        names[id(likelihood.second_noise_covar.raw_noise)] = "nugget"
    counts = Counter(names.values())
    return {key: name if counts[name] == 1 else paths[key] for key, name in names.items()}


def _element_names(name: str, values: Tensor) -> list[str]:
    """A name for each number of a tensor."""
    shape = values.squeeze().shape
    return [f"{name}[{', '.join(map(str, at))}]" if at else name for at in np.ndindex(*shape)]


def entries(name: str, values: Tensor, errors: Sequence[float]) -> Iterator[tuple[str, Estimate]]:
    """An entry for each number of a tensor."""
    pairs = map(Estimate, values.flatten().tolist(), errors)
    return zip(_element_names(name, values), pairs, strict=True)


def listed(name: str, values: Tensor, errors: np.ndarray) -> Iterator[tuple[str, Estimate]]:
    """An entry for each number of a tensor, unless there are very many."""
    if values.numel() <= _MOST_LISTED:
        yield from entries(name, values, errors.tolist())


def trend_estimates(model: gpytorch.models.GP) -> Iterator[tuple[str, Estimate]]:
    """The coefficients of a model that solves for its trend itself."""
    if not isinstance(trend := getattr(model, "mean_module", None), Trend):
        return
    with torch.no_grad():
        values, covariance = model.eval().current_posterior().coefficients()
    names = trend.with_columns(model.column_names()).names(values.shape[-1])
    errors = covariance.diagonal(dim1=-2, dim2=-1).sqrt().expand_as(values)
    for name, value, error in zip(names, values.unbind(-1), errors.unbind(-1), strict=True):
        yield from entries(name, value, error.flatten().tolist())


def bound_sides(coordinates: Coordinates, position: np.ndarray) -> np.ndarray:
    """For each coordinate, -1 on its lower bound, 1 on its upper one, and else 0."""
    return 1 * (position > coordinates.upper - _NEAR_BOUND) - 1 * (position < coordinates.lower + _NEAR_BOUND)


def _covariance_root(hessian: np.ndarray | None, free: np.ndarray) -> np.ndarray | None:
    """A root of the position's covariance by the observed information, with all but the ``free`` held."""
    if hessian is None or not free.any():
        return None
    values, vectors = np.linalg.eigh(hessian[free][:, free])
    # Differences leave a flat direction a little curvature of either sign.
    return np.eye(len(free))[:, free] @ vectors / np.sqrt(np.maximum(np.abs(values), _FLAT_CURVATURE))


def _estimates_of(part: Coordinate, name: str, errors: np.ndarray) -> Iterator[tuple[str, Estimate]]:
    """A coordinate's current values. Its errors go from positions to values by the delta method."""
    if isinstance(part, LogCoordinate):
        value = part.value(part.parameter.detach().double())
        slopes, errors = part.slope(value), np.where(errors > _LARGEST_LOG_ERROR, math.inf, errors)
    else:
        read = _as_read(part.module, part.name) if part.constraint is None else None
        value = part.value(part.parameter.double()) if read is None else read
        slopes = torch.autograd.grad(value.sum(), part.parameter)[0] * (
            math.nan if isinstance(part, ManifoldCoordinate) else part.rate()
        )
    return listed(name, value.detach(), slopes.abs().flatten().cpu().numpy() * errors)


def _of_tasks(
    kernel: IndexKernel, prefix: str, coordinates: Coordinates, root: np.ndarray | None
) -> Iterator[tuple[str, Estimate]]:
    """The variances of tasks and their correlations, which tell more than a factor of their covariance."""
    factor = kernel.covar_factor.double()
    matrix = factor @ factor.mT + kernel.var.double().diag_embed()
    variances = matrix.diagonal(dim1=-2, dim2=-1)
    correlations = matrix * (variances.unsqueeze(-1) * variances.unsqueeze(-2)).rsqrt()
    for name, values in (("variance", variances), ("correlation", correlations)):
        for at in np.ndindex(*values.shape) if values.numel() <= 2 * _MOST_LISTED else ():
            if values is variances or at[-2] < at[-1]:
                slopes = None if root is None else coordinates.gradient(values[at], keep_graph=True) @ root
                error = math.nan if slopes is None else float(np.linalg.norm(slopes))
                yield f"{prefix}task_{name}[{', '.join(map(str, at))}]", Estimate(values[at].item(), error)


def tabulate(
    model: nn.Module, coordinates: Coordinates, hessian: np.ndarray | None, sides: np.ndarray
) -> tuple[dict[str, Estimate], list[str]]:
    """The estimates at the model's current values, and remarks on those that need one.

    :param hessian: The Hessian of minus the log-likelihood in the coordinates.
    :param sides: As ``bound_sides`` gives them.
    """
    root, names = _covariance_root(hessian, sides == 0), parameter_names(model)
    deviations = math.nan if root is None else np.linalg.norm(coordinates.jacobian() @ root, axis=-1)
    errors = np.where(sides == 0, deviations, math.nan)
    estimates: dict[str, Estimate] = {}
    remarked: dict[int, list[str]] = {-1: [], 1: [], 0: []}
    for part in coordinates.parts:
        if type(part.module) is IndexKernel:
            if part.name == "raw_var" and part.module.covar_factor.requires_grad:
                continue
            prefix = re.sub(r"(task_covar_module\.)?covar_factor$", "", names[id(part.module.covar_factor)])
            estimates.update(_of_tasks(part.module, prefix, coordinates, root))
            continue
        estimates.update(rows := dict(_estimates_of(part, names[id(part.parameter)], errors[part.places])))
        for (label, estimate), side in zip(rows.items(), sides[part.places], strict=False):
            if side or estimate.standard_error == math.inf:
                remarked[side].append(label)
    notes = []
    for side, labels in remarked.items():
        if labels and side:
            verb = "is on its" if len(labels) == 1 else "are on their"
            notes.append(f"{', '.join(labels)} {verb} {'upper' if side > 0 else 'lower'} bound")
        elif labels:
            notes.append(f"the data does not determine {', '.join(labels)}")
    return estimates, notes
