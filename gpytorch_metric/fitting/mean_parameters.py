"""The parameters of a prior mean: which of them are linear, where they start, and in what units they move."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from ..inference.hyperparameters import set_raw_values

# Each number of a Jacobian takes a backward pass.
_MOST_LINEAR = 256
# More than these are a network, which least squares would fit to the signal and the noise.
_MOST_NONLINEAR = 8
# The Gauss-Newton steps that give those parameters their start.
_NONLINEAR_STEPS = 10
# How often such a step may be halved.
_HALVINGS = 12
# Directions of the standardised features below this share of the largest are taken for collinear.
_LEAST_SINGULAR_VALUE = 1e-7


def whitening(features: Tensor) -> Tensor:
    """A matrix that makes features ``(n, p)`` orthonormal, and drops the combinations that vanish."""
    lengths = features.norm(dim=0)
    lengths = lengths.where(lengths > 0, 1)
    _, values, right = torch.linalg.svd(features / lengths, full_matrices=False)
    kept = values > _LEAST_SINGULAR_VALUE * values[:1]
    return right[kept].mT / values[kept] / lengths.unsqueeze(-1)


def _depends_on_any(value: Tensor, parameters: Sequence[Tensor]) -> bool:
    slopes = torch.autograd.grad(value.sum(), parameters, retain_graph=True, allow_unused=True)
    return any(slope is not None for slope in slopes)


def _smallest_first(parameters: Iterable[nn.Parameter], most: int) -> list[nn.Parameter]:
    taken: list[nn.Parameter] = []
    for parameter in sorted(parameters, key=Tensor.numel):
        if sum(map(Tensor.numel, taken)) + parameter.numel() <= most:
            taken.append(parameter)
    return taken


def add_to(parameters: Sequence[Tensor], steps: Tensor) -> None:
    """Move parameters by the consecutive parts of a vector."""
    for parameter, step in zip(parameters, steps.split([each.numel() for each in parameters]), strict=True):
        parameter.detach().add_(step.view_as(parameter))


class MeanParameters:
    """What autograd finds out about a mean, whatever module computes it.

    :param mean: Computes the mean at the observations, as one vector.
    :param parameters: The model's trainable parameters.
    """

    def __init__(self, mean: Callable[[], Tensor], parameters: Sequence[nn.Parameter]) -> None:
        self._mean = mean
        _, slopes = self._slopes(parameters)
        #: All that the mean depends on.
        self.used = [
            parameter for parameter, slope in zip(parameters, slopes, strict=True) if slope is not None
        ]
        is_nonlinear = {
            parameter: _depends_on_any(slope, self.used)
            for parameter, slope in zip(parameters, slopes, strict=True)
            if slope is not None and slope.requires_grad and type(parameter) is nn.Parameter
        }
        #: The parameters whose features depend on no parameter.
        self.linear = _smallest_first(
            (parameter for parameter, found in is_nonlinear.items() if not found), _MOST_LINEAR
        )
        nonlinear = [parameter for parameter, found in is_nonlinear.items() if found]
        self._nonlinear = nonlinear if sum(map(Tensor.numel, nonlinear)) <= _MOST_NONLINEAR else []

    def _slopes(self, parameters: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor | None]]:
        """Weights on the observations, and the weighted mean's gradients as a function of them."""
        mean = self._mean()
        weights = torch.zeros_like(mean, requires_grad=True)
        if not (mean.requires_grad and parameters):
            return weights, [None] * len(parameters)
        return weights, torch.autograd.grad(mean, parameters, weights, create_graph=True, allow_unused=True)

    def features(self, parameters: Sequence[Tensor]) -> Tensor:
        """The derivatives of the mean in each number of some of its parameters, ``(n, p)``."""
        weights, slopes = self._slopes(parameters)
        columns = [
            torch.autograd.grad(number, weights, retain_graph=True)[0]
            for slope in slopes
            if slope is not None
            for number in slope.flatten()
        ]
        return (torch.stack(columns, -1) if columns else weights.new_empty(len(weights), 0)).double()

    def start(self, targets: Tensor) -> dict[int, Tensor]:
        """Move the parameters to least squares. Gives, by ``id``, steps of the residuals' size."""
        moved = [*self.linear, *self._nonlinear]
        if not moved:
            return {}

        def residual() -> Tensor:
            return (targets - self._mean().detach()).nan_to_num(0, torch.inf, -torch.inf)

        errors = residual()
        for _ in range(_NONLINEAR_STEPS if self._nonlinear else 1):
            features = self.features(moved).nan_to_num(0, 0, 0) * targets.isfinite().unsqueeze(-1)
            transform = whitening(features)
            step = transform @ ((features @ transform).mT @ errors)
            before = [parameter.detach().clone() for parameter in moved]
            for _ in range(_HALVINGS):
                add_to(moved, step)
                if self._mean().isfinite().all() and (after := residual()).norm() <= errors.norm():
                    errors = after
                    break
                set_raw_values(moved, before)
                step = step / 2
        squares = features.square()
        units = (errors.square() @ squares / squares.square().sum(0)).sqrt()
        units = units.where(units > 0, 1).split([parameter.numel() for parameter in moved])
        return {id(parameter): unit.view_as(parameter) for parameter, unit in zip(moved, units, strict=True)}
