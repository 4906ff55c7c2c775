"""The optimiser's coordinates: logarithms of scales, and offsets in units of the data."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gpytorch.constraints import GreaterThan
from gpytorch.kernels import RQKernel
from gpytorch.means import ConstantMean, LinearMean
from torch import Tensor, nn

from .starting_values import Guess, per_batch, spread

# How far, as a factor either way, a scale may move from the data's.
_SCALE_RANGE = 1e-10
_LOGIT_RANGE = 30.0
# By here the rational quadratic is the Gaussian, and GPyTorch's formula rounds by alpha times epsilon.
_LARGEST_ALPHA = 1e5


class Coordinate:
    """One raw parameter as a function of unitless numbers: ``raw = origin + unit * position``."""

    def __init__(self, parameter: nn.Parameter, unit: Tensor | float = 1.0) -> None:
        self.parameter, self.unit = parameter, unit
        self.origin = parameter.detach().to(torch.float64, copy=True)
        self.lower = torch.full_like(self.origin, -math.inf)
        self.upper = torch.full_like(self.origin, math.inf)

    def raw(self, position: Tensor) -> Tensor:
        return self.origin + self.unit * position


class LogCoordinate(Coordinate):
    """A parameter with a lower bound: ``value = bound + origin * exp(position)``."""

    def __init__(self, parameter: nn.Parameter, constraint: GreaterThan, guess: Guess | None) -> None:
        super().__init__(parameter)
        self.constraint, self.bound = constraint, constraint.lower_bound.double()
        excess = constraint.transform(self.origin) - self.bound
        natural = excess if guess is None else guess.value.expand_as(excess)
        self.origin = excess.maximum(self.bound.abs() * 1e-3).maximum(natural * 1e-100)
        # Closer to the bound than its rounding, the raw parameter would be infinite.
        smallest = (natural * _SCALE_RANGE).maximum(self.bound.abs() * 1e-6)
        self.lower = (smallest / self.origin).log().clamp_max(0)
        self.upper = (natural / _SCALE_RANGE / self.origin).log().clamp_min(0)

    def raw(self, position: Tensor) -> Tensor:
        return self.constraint.inverse_transform(self.bound + self.origin * position.exp())


def _coordinate(
    module: Any, name: str, parameter: nn.Parameter, guess: Guess | None, model: Any
) -> Coordinate:
    constraint = module.constraint_for_parameter_name(name) if hasattr(module, "constraints") else None
    if isinstance(constraint, GreaterThan) and not isinstance(module, ConstantMean):
        scale = LogCoordinate(parameter, constraint, guess)
        if isinstance(module, RQKernel) and name == "raw_alpha":
            scale.upper = (_LARGEST_ALPHA / scale.origin).log().clamp_min(0)
        return scale
    unit: Tensor | float = 1.0
    if isinstance(module, (ConstantMean, LinearMean)) and (constraint is None or not constraint.enforced):
        spreads = per_batch(
            spread(model.train_targets.double()), parameter, {"weights": 2, "bias": 1}.get(name, 0)
        )
        unit = spreads if guess is None or guess.unit is None else guess.unit
        columns = model.train_inputs[0].double().flatten(0, -2).mT
        if name == "weights" and len(columns) == parameter.shape[-2]:
            unit = unit / columns.square().mean(-1, keepdim=True).sqrt().where(
                columns.any(-1, keepdim=True), 1
            )
    if name in ("covar_factor", "task_noise_covar_factor"):
        lengths = parameter.detach().double().norm(dim=-1, keepdim=True)
        unit = lengths.where(lengths > 0, 1)
    coordinate = Coordinate(parameter, unit)
    if constraint is not None:
        lower, upper = (-_LOGIT_RANGE, _LOGIT_RANGE) if constraint.enforced else constraint
        if (
            constraint.upper_bound.isfinite().all() and constraint.lower_bound.isfinite().all()
        ) or not constraint.enforced:
            coordinate.lower, coordinate.upper = ((end - coordinate.origin) / unit for end in (lower, upper))
    return coordinate


class Coordinates:
    """All trainable parameters of a model as one vector, which is zero at their current values."""

    def __init__(self, model: Any, guesses: Sequence[Guess]) -> None:
        by_parameter = {id(guess.parameter): guess for guess in guesses}
        found = {
            id(parameter): _coordinate(module, name, parameter, by_parameter.get(id(parameter)), model)
            for module in model.modules()
            for name, parameter in module.named_parameters(recurse=False)
            if parameter.requires_grad
        }
        self.parts = list(found.values())
        self.sizes = [part.parameter.numel() for part in self.parts]

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and the highest positions."""
        return _flat([part.lower for part in self.parts]), _flat([part.upper for part in self.parts])

    def move_to(self, position: np.ndarray) -> None:
        """Set the model's parameters."""
        self._position = torch.tensor(position, device=self.parts[0].origin.device, requires_grad=True)
        pieces = zip(self.parts, self._position.split(self.sizes), strict=True)
        self._raws = [part.raw(piece.view_as(part.origin)) for part, piece in pieces]
        with torch.no_grad():
            for part, raw in zip(self.parts, self._raws, strict=True):
                part.parameter.copy_(raw)

    def gradient(self, loss: Tensor) -> np.ndarray:
        """The gradient, at the last position, of a loss that was computed from the parameters."""
        in_parameters = torch.autograd.grad(
            loss, [part.parameter for part in self.parts], materialize_grads=True
        )
        return _flat(torch.autograd.grad(self._raws, self._position, [g.double() for g in in_parameters]))


def _flat(tensors: Sequence[Tensor]) -> np.ndarray:
    return torch.cat([tensor.flatten() for tensor in tensors]).cpu().numpy()
