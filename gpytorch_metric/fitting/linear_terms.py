"""The terms of a mean that are solved for by generalised least squares: a trend, and linear parameters."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ..inference.trend import standardizer
from .estimates import listed, parameter_names
from .mean_parameters import add_to, whitening
from .objectives import Coefficients
from .result import Estimate
from .structure import Structure


def with_priors(model: nn.Module, parameters: Sequence[Tensor]) -> set[int]:
    """The ``id`` of each of some trainable parameters that a prior depends on."""
    values = [value_of(module).sum() for _, module, _, value_of, _ in model.named_priors()]  # type: ignore[operator]
    values = [value for value in values if value.requires_grad]
    if not (values and parameters):
        return set()
    slopes = torch.autograd.grad(values, parameters, allow_unused=True)
    return {id(parameter) for parameter, slope in zip(parameters, slopes, strict=True) if slope is not None}


def _unconstrained(structure: Structure) -> list[nn.Parameter]:
    """The mean's linear parameters that nothing else depends on."""
    model = structure.model
    bound = with_priors(model, structure.mean.linear)
    bound |= {
        id(parameter) for _, parameter, constraint in model.named_parameters_and_constraints() if constraint
    }
    for module in (model.likelihood, *(term.kernel for term in structure.terms)):
        bound |= set(map(id, module.parameters()))
    return [parameter for parameter in structure.mean.linear if id(parameter) not in bound]


class LinearTerms:
    """Whitened features and residuals at the ``observed`` rows, and the way back to the user's units."""

    def __init__(self, structure: Structure, observed: Tensor | slice) -> None:
        self._structure, self._observed = structure, observed
        self.parameters = _unconstrained(structure)
        self._mean_features = structure.mean.features(self.parameters)[observed]
        features = self._features()
        self._trend_width = features.shape[-1] - self._mean_features.shape[-1]
        #: Whether ``columns`` depends on the other parameters.
        self.varies = features.requires_grad or len(structure.mean.used) > len(self.parameters)
        features = features.detach()
        if structure.trend is not None and not self.parameters:
            self._transform = standardizer(features, structure.trend.names(self._trend_width))
        else:
            self._transform = whitening(features)
        #: The number of coefficients that the data determines.
        self.rank = self._transform.shape[-1]
        # Least squares first, since a large mean would cost the solves digits.
        self._rough = (features @ self._transform).mT @ self._residual().detach()

    def _features(self) -> Tensor:
        if self._structure.trend is None:
            return self._mean_features
        return torch.cat((self._structure.trend_features()[self._observed], self._mean_features), -1)

    def _residual(self) -> Tensor:
        return (self._structure.targets - self._structure.prior_mean())[self._observed]

    def columns(self) -> Tensor:
        """The features, and then the residuals."""
        features = self._features() @ self._transform
        return torch.column_stack((features, self._residual() - features @ self._rough))

    def move(self, coefficients: np.ndarray) -> Tensor:
        """Move the parameters by these coefficients of the columns. Gives them in the user's units."""
        values = self._transform @ (self._rough + self._rough.new_tensor(coefficients))
        add_to(self.parameters, values[self._trend_width :])
        return values

    def settle(self, found: Coefficients) -> Iterator[tuple[str, Estimate]]:
        """Give the parameters their best values, and list those and the trend's coefficients."""
        values = self.move(found.values)
        transform, width = self._transform.cpu().numpy(), self._trend_width
        lengths = np.sqrt(np.maximum(found.precision.diagonal(), 1e-300))
        covariance = np.linalg.pinv(found.precision / np.outer(lengths, lengths), 1e-14, hermitian=True)
        errors = np.sqrt(((transform / lengths) @ covariance * (transform / lengths)).sum(-1))
        # Slopes alone say nothing about a constant.
        errors = np.where(transform.any(-1), errors, np.inf)
        if self._structure.trend is not None:
            pairs = map(Estimate, values[:width].tolist(), errors[:width].tolist())
            yield from zip(self._structure.trend.names(width), pairs, strict=True)
        names = parameter_names(self._structure.model)
        for parameter in self.parameters:
            part, width = errors[width : width + parameter.numel()], width + parameter.numel()
            yield from listed(names[id(parameter)], parameter.detach(), part)
