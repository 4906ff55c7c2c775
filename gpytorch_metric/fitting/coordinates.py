"""The optimiser's coordinates: logarithms of scales, and offsets in units of the data."""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from gpytorch.constraints import Interval
from gpytorch.kernels import RQKernel
from gpytorch.means import Mean
from gpytorch.priors import UniformPrior
from gpytorch.utils.transforms import inv_softplus
from torch import Tensor, nn
from torch.nn.functional import softplus

from ..inference.gpytorch_internals import is_softplus
from .starting_values import Guess

# How far, as a factor either way, a scale may move from the data's.
_SCALE_RANGE = 1e10
_LOGIT_RANGE = 30.0
# A retraction distorts longer steps, so a fit starts anew from where it has come to.
_TANGENT_RANGE = 1.5
# By here the rational quadratic is the Gaussian, and GPyTorch's formula rounds by alpha times epsilon.
_LARGEST_ALPHA = 1e5
# On its bound a raw parameter would be infinite, so it stays this share of the bound away.
_MARGIN = 1e-7
# The least such share, in roundings of its type.
_MARGIN_ROUNDINGS = 64
# A period's position changes by this much for one more cycle in the data.
_STEPS_PER_CYCLE = 4


def _flat(tensor: Tensor) -> np.ndarray:
    return tensor.detach().flatten().cpu().numpy().astype(float)


class Coordinate:
    """One raw parameter as a function of unitless numbers: ``raw = origin + unit * position``."""

    #: The places of its numbers in a whole position.
    places: np.ndarray

    def __init__(self, module: nn.Module, name: str, unit: Tensor | float = 1.0) -> None:
        self.module, self.name, self.parameter, self.unit = module, name, getattr(module, name), unit
        self.constraint: Interval | None = (
            module.constraint_for_parameter_name(name) if hasattr(module, "constraints") else None  # type: ignore[operator]
        )
        self.origin = self.parameter.detach().to(torch.float64, copy=True)
        self.start, self.lower, self.upper = (
            np.full(self.origin.numel(), value) for value in (0.0, -math.inf, math.inf)
        )
        if self.constraint is not None:
            self._take_bounds(self.constraint)

    def _take_bounds(self, constraint: Interval) -> None:
        ends = constraint.lower_bound, constraint.upper_bound
        if constraint.enforced and not (ends[0].isfinite().all() and ends[1].isfinite().all()):
            return
        raw_ends = (-_LOGIT_RANGE, _LOGIT_RANGE) if constraint.enforced else ends
        self.lower, self.upper = (_flat((end - self.origin) / self.unit) for end in raw_ends)

    def shaped(self, position: np.ndarray) -> Tensor:
        return torch.as_tensor(position, device=self.origin.device).view_as(self.origin)

    def raw(self, position: Tensor) -> Tensor:
        return self.origin + self.unit * position

    def value(self, raw: Tensor) -> Tensor:
        """What the user reads for a raw value."""
        return raw if self.constraint is None else self.constraint.transform(raw)

    def rate(self) -> Tensor | float:
        """The derivative of the raw parameter in its position, where ``pull_back`` is a product with it."""
        return self.unit

    def pull_back(self, gradient: Tensor, position: np.ndarray) -> Tensor:
        """The gradient in the position, from that in the raw parameter."""
        return gradient * self.rate()


class FactorCoordinate(Coordinate):
    """The factor of a covariance between tasks: linear through zero, and logarithmic beyond its first size.

    A long lengthscale takes variances many times as large, to which even steps would crawl.
    """

    unit: Tensor

    def __init__(self, module: nn.Module, name: str) -> None:
        lengths = getattr(module, name).detach().double().norm(dim=-1, keepdim=True)
        super().__init__(module, name, lengths.where(lengths > 0, 1))
        self._first = (self.origin / self.unit).asinh()
        self.upper[:] = math.log(_SCALE_RANGE) / 2
        self.lower = -self.upper

    def raw(self, position: Tensor) -> Tensor:
        return self.unit * (self._first + position).sinh()

    def rate(self) -> Tensor:
        return self.parameter.detach().double().hypot(self.unit)


class LogCoordinate(Coordinate):
    """A positive parameter: ``value = natural * exp(position)``."""

    def __init__(self, module: nn.Module, name: str, natural: Tensor | None) -> None:
        self.natural = natural
        super().__init__(module, name)

    def _take_bounds(self, constraint: Interval) -> None:
        margin = max(_MARGIN, _MARGIN_ROUNDINGS * torch.finfo(self.parameter.dtype).eps)
        low, high = constraint.lower_bound.double(), constraint.upper_bound.double()
        for name, _, prior, *_ in self.module.named_priors():  # type: ignore[operator]
            is_for_this = f"raw_{name}" == f"{self.name}_prior"
            if is_for_this and isinstance(prior, UniformPrior) and prior.transform(low) is low:
                low, high = low.maximum(prior.low), high.minimum(prior.high)
        width = high - low
        low = (low + margin * low.minimum(width)).clamp_min(torch.finfo(self.parameter.dtype).tiny ** 0.8)
        high = high - margin * width.nan_to_num(posinf=0)
        if isinstance(self.module, RQKernel) and self.name == "raw_alpha":
            high = high.clamp_max(_LARGEST_ALPHA).maximum(low)
        current = constraint.transform(self.origin)
        natural = (current if self.natural is None else self.natural).expand_as(current)
        self.origin = natural.maximum(low).minimum(high)
        self.lower = np.maximum(_flat((low / self.origin).log()), -math.log(_SCALE_RANGE))
        self.upper = np.minimum(_flat((high / self.origin).log()), math.log(_SCALE_RANGE))
        self.start = self.position_of(current)

    def position_of(self, value: Tensor) -> np.ndarray:
        """The nearest position to a value that the bounds allow."""
        return np.clip(_flat((value / self.origin).log()), self.lower, self.upper)

    def value_at(self, position: Tensor) -> Tensor:
        return self.origin * position.exp()

    def slope(self, value: Tensor) -> Tensor:
        """The derivative of a value in its position."""
        return value

    def raw(self, position: Tensor) -> Tensor:
        assert self.constraint is not None
        return self.constraint.inverse_transform(self.value_at(position))

    def pull_back(self, gradient: Tensor, position: np.ndarray) -> Tensor:
        # Dividing by the very slope that autograd multiplied by cancels its rounding near a bound.
        raw = self.parameter.detach()
        if is_softplus(self.constraint):
            return gradient / raw.sigmoid() * self.slope(self.value(raw))
        value = self.value(raw.requires_grad_())
        return (
            gradient / torch.autograd.grad(value, raw, torch.ones_like(value))[0] * self.slope(value.detach())
        )


class PeriodCoordinate(LogCoordinate):
    """A period, by its logarithm where it is longer than the data, and else by the cycles in the data.

    In the logarithm alone, the peak of a period would narrow with every cycle.
    """

    def __init__(self, module: nn.Module, name: str, natural: Tensor, length: Tensor) -> None:
        self._length = _STEPS_PER_CYCLE * length
        super().__init__(module, name, natural)

    def _take_bounds(self, constraint: Interval) -> None:
        current = constraint.transform(self.origin)
        super()._take_bounds(constraint)
        ends = [self.origin * self.shaped(end).exp() for end in (self.lower, self.upper)]
        self.lower, self.upper = map(self._unbounded, ends)
        self.start = self.position_of(current)

    def _unbounded(self, value: Tensor) -> np.ndarray:
        return _flat(-inv_softplus(self._length / value).expand_as(self.origin))

    def position_of(self, value: Tensor) -> np.ndarray:
        return np.clip(self._unbounded(value), self.lower, self.upper)

    def value_at(self, position: Tensor) -> Tensor:
        return self._length / softplus(-position)

    def slope(self, value: Tensor) -> Tensor:
        return -torch.expm1(-self._length / value) * value * (value / self._length)


class ManifoldCoordinate(Coordinate):
    """A ``ManifoldParameter``, retracted onto its manifold along the tangent part of the position."""

    def __init__(self, module: nn.Module, name: str) -> None:
        super().__init__(module, name, max(getattr(module, name).detach().abs().max().item(), 1.0))
        self.lower[:], self.upper[:] = -_TANGENT_RANGE, _TANGENT_RANGE

    def raw(self, position: Tensor) -> Tensor:
        manifold = self.parameter.manifold
        return manifold.retr(self.origin, manifold.proju(self.origin, self.unit * position))

    def pull_back(self, gradient: Tensor, position: np.ndarray) -> Tensor:
        tracked = self.shaped(position).requires_grad_()
        return torch.autograd.grad(self.raw(tracked), tracked, gradient)[0]


def is_on_manifold(parameter: Tensor) -> bool:
    """Whether it is a ``ManifoldParameter``. There is none before geoopt is imported, which takes seconds."""
    return "geoopt" in sys.modules and isinstance(parameter, sys.modules["geoopt"].ManifoldParameter)


def _coordinate(module: nn.Module, name: str, guess: Guess | None, unit: Tensor | None) -> Coordinate:
    parameter = getattr(module, name)
    if is_on_manifold(parameter):
        return ManifoldCoordinate(module, name)
    if name in ("covar_factor", "task_noise_covar_factor"):
        return FactorCoordinate(module, name)
    constraint = module.constraint_for_parameter_name(name) if hasattr(module, "constraints") else None  # type: ignore[operator]
    if constraint is not None and (constraint.lower_bound >= 0).all() and not isinstance(module, Mean):
        if guess and guess.span and name == "raw_period_length" and guess.span[1].isfinite().all():
            return PeriodCoordinate(module, name, guess.value, guess.span[1])
        return LogCoordinate(module, name, None if guess is None else guess.value)
    return Coordinate(module, name, 1.0 if unit is None else unit)


class Coordinates:
    """The trainable parameters of a model as one vector.

    :param units: For some parameters, by ``id``, the step that changes the model by the data's spread.
    :param left_out: Parameters that are solved for or held.
    """

    def __init__(
        self,
        model: nn.Module,
        guesses: Sequence[Guess],
        units: Mapping[int, Tensor],
        left_out: Iterable[Tensor] = (),
    ) -> None:
        known, skipped = {id(guess.parameter): guess for guess in guesses}, set(map(id, left_out))
        self._parts = {
            id(parameter): _coordinate(module, name, known.get(id(parameter)), units.get(id(parameter)))
            for module in model.modules()
            for name, parameter in module.named_parameters(recurse=False)
            if parameter.requires_grad and id(parameter) not in skipped
        }
        self.parts, self.size = list(self._parts.values()), 0
        for part in self.parts:
            part.places = np.arange(self.size, self.size + len(part.start))
            self.size += len(part.start)
        self.lower, self.upper, self.start = (
            np.concatenate([[], *(getattr(part, side) for part in self.parts)])
            for side in ("lower", "upper", "start")
        )
        self.start, self._position = self.clip(self.start), np.full(self.size, math.nan)

    def scale_of(self, parameter: Tensor) -> LogCoordinate | None:
        """The coordinate of a parameter, if it is a trained scale."""
        part = self._parts.get(id(parameter))
        return part if isinstance(part, LogCoordinate) else None

    def part_at(self, place: int) -> Coordinate:
        """The coordinate that a place belongs to."""
        return next(part for part in self.parts if place in part.places)

    def places_of(self, parameters: Iterable[Tensor]) -> np.ndarray:
        """The places of some scales in a position; none unless all are trained scales."""
        parts = [self.scale_of(parameter) for parameter in parameters]
        return np.array(
            [] if None in parts else [at for part in parts if part for at in part.places], dtype=int
        )

    def clip(self, position: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(position, self.lower), self.upper)

    @torch.no_grad()
    def move_to(self, position: np.ndarray) -> None:
        """Set the model's parameters."""
        moved = position != self._position
        if moved.any():
            # One copy takes the whole position to a card.
            whole = torch.tensor(position, device=self.parts[0].origin.device)
            for part, numbers in zip(
                self.parts, whole.split([len(p.places) for p in self.parts]), strict=True
            ):
                if moved[part.places].any():
                    part.parameter.copy_(part.raw(numbers.to(part.origin.device).view_as(part.origin)))
        self._position = position.copy()

    def jacobian(self) -> np.ndarray:
        """The derivatives of the parts' own positions in the last position."""
        return np.eye(self.size)

    def gradient(self, value: Tensor, keep_graph: bool = False) -> np.ndarray:
        """The gradient, at the last position, of a number that was computed from the parameters."""
        if not (value.requires_grad and self.parts):
            return np.zeros(self.size)
        in_raws = torch.autograd.grad(
            value, [part.parameter for part in self.parts], None, keep_graph, materialize_grads=True
        )
        sides = zip(self.parts, in_raws, strict=True)
        slopes = [
            part.pull_back(slope.double(), self._position[part.places]).flatten() for part, slope in sides
        ]
        return _flat(torch.cat(slopes))
