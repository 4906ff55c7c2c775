"""Each observation predicted from all the others, or from the groups that it is not in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..compute.host import float64_device
from ..inference.protocols import StoredPosterior
from ..linalg.semidefinite import without_rounding
from ..predictions.response import normal_crps
from ..special.tangent_frames import Frame
from .dataset import Dataset

# The half-width of a 95% interval, in standard deviations.
_NORMAL_95 = 1.959963984540054


class _Predictions(NamedTuple):
    mean: Tensor
    variance: Tensor
    predictive_variance: Tensor


class LeaveOneOut(_Predictions):
    """Tensors of the targets' shape, with NaN where a target is missing, and their scores.

    Without groups, each task is left out alone.

    :param mean: ``(..., n)``, the prediction of each target.
    :param variance: ``(..., n)``, that of the latent function, as ``model(x)`` would give it.
    :param predictive_variance: ``(..., n)``, that plus the noise: what ``(y - mean) ** 2`` is compared with.
    """

    #: The targets that were left out.
    targets: Tensor

    def _errors(self) -> tuple[Tensor, Tensor]:
        present = ~self.mean.isnan()
        parts, device = (self.targets - self.mean, self.predictive_variance), float64_device(present.device)
        errors, variances = (part[present].to(device).double() for part in parts)
        return errors, variances.sqrt()

    @property
    def rmse(self) -> float:
        """The root of the mean squared error."""
        return self._errors()[0].square().mean().sqrt().item()

    @property
    def crps(self) -> float:
        """The mean continuous ranked probability score, in the targets' units. Lower is better."""
        return normal_crps(*self._errors()).mean().item()

    @property
    def coverage(self) -> float:
        """The share of the targets inside their 95% intervals."""
        errors, spreads = self._errors()
        return (errors.abs() <= _NORMAL_95 * spreads).double().mean().item()


class VectorsLeftOut(LeaveOneOut):
    """Tangent vectors, which are scored by their independent ``components``."""

    components: LeaveOneOut

    @staticmethod
    def of(components: LeaveOneOut, frame: Frame, targets: Tensor) -> VectorsLeftOut:
        """In coordinates. The variances leave out the correlation of a vector's components."""
        squares = frame._replace(axes=frame.axes.square())
        parts = frame.vectors(components.mean), *map(squares.vectors, components[1:])
        result = VectorsLeftOut(*(part.to(targets.dtype) for part in parts))
        result.components, result.targets = components, targets.clone()
        return result

    def _errors(self) -> tuple[Tensor, Tensor]:
        return self.components._errors()


def _group_numbers(groups: Any, dataset: Dataset, observed: slice | Tensor) -> Tensor:
    """For each observed target, its group's number."""
    labels = groups.cpu().numpy() if isinstance(groups, Tensor) else np.asarray(groups)
    if labels.shape != (dataset.size,):
        raise ValueError(
            f"groups has shape {labels.shape}, but the model holds {dataset.size} observations. Pass one "
            "label for each row of model.train_targets."
        )
    names = labels.astype(str) if labels.dtype == object else labels
    if len(blank := np.flatnonzero(np.isin(names.astype(str), ["nan", "None", "<NA>", "NaT"]))):
        raise ValueError(f"Row {blank[0]} of groups has no label. Give it one, or forget that observation.")
    numbers = torch.from_numpy(np.unique(names, return_inverse=True)[1]).to(dataset.targets.device)
    return numbers.repeat_interleave(dataset.tasks or 1)[observed].unique(return_inverse=True)[1]


@torch.no_grad()
def leave_one_out(
    posterior: StoredPosterior,
    dataset: Dataset,
    groups: Any,
    user_outputs: Callable[..., tuple[Tensor, Tensor]],
) -> LeaveOneOut:
    """See ``Model.leave_one_out``."""
    targets = dataset.targets.flatten(-dataset.event_dims)
    observed = dataset.observed()
    rows = slice(None) if observed is None else observed
    _, noise, residual = posterior.observations
    numbers = None if groups is None else _group_numbers(groups, dataset, rows)
    errors, predictive, _ = posterior.leave_out(residual.unsqueeze(-1), numbers)
    latent = without_rounding(predictive - noise, predictive, torch.finfo(predictive.dtype).eps)
    mean = targets[..., rows] - errors.squeeze(-1)

    def shaped(values: Tensor) -> Tensor:
        full = targets.new_full((*mean.shape[:-1], targets.shape[-1]), torch.nan)
        full[..., rows] = values.to(full.dtype)
        return full.unflatten(-1, dataset.targets.shape[-dataset.event_dims :])

    centre = shaped(mean)
    result = LeaveOneOut(*user_outputs(centre, shaped(latent)), user_outputs(centre, shaped(predictive))[1])
    result.targets = user_outputs(dataset.targets.clone())[0]
    return result
