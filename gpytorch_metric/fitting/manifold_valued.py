"""The fit of a ``ManifoldValuedGP``: one for each of its parts, told in the terms of the outputs' space."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from ..models.manifold_valued import ManifoldValuedGP
from ..models.metric_gp import MetricGP
from ..predictions.on_manifold import coordinate_scale, tangent_maps
from ..spaces.output_coordinates import OutputCoordinates, output_coordinates
from .members import joined
from .result import Estimate, FitResult


def _error_shape(errors: Tensor, even: Tensor) -> Tensor:
    """The scatter of errors ``(count, n)``, against the ``even`` one that favours no tangent direction.

    Both have the trace ``n``. Ledoit and Wolf's shrinkage takes out what chance explains of their difference,
    and one observation for each coordinate keeps the result definite.
    """
    size, identity = errors.shape[-1], torch.eye(len(errors), dtype=errors.dtype, device=errors.device)
    values, axes = torch.linalg.eigh(even + identity)
    whitener = axes * values.rsqrt() @ axes.mT
    white = whitener @ errors * (size / errors.square().sum()).sqrt()
    excess = white @ white.mT - whitener @ even @ whitener
    chance = white.square().sum(0).square().sum() - (white @ white.mT).square().sum() / size
    kept = (1 - chance / excess.square().sum()).relu()
    # Outputs that never change leave no errors, and so the identity.
    return identity + (kept * excess).nan_to_num(0, 0, 0)


@torch.no_grad()
def _error_shapes(
    model: ManifoldValuedGP, all_coordinates: list[OutputCoordinates], seen: Tensor
) -> list[Tensor]:
    """Each part's shape, from the errors of leaving out each observation that is ``seen``."""
    pairs = list(zip(model.parts, all_coordinates, strict=True))
    embedded = [(each, part.train_targets.mT[seen].double() / coordinate_scale(each)) for part, each in pairs]
    points = torch.cat([each.nearest(values, torch.float64) for each, values in embedded], -1)
    maps, shapes = tangent_maps(all_coordinates, points, model.space.tangent_frame(points)), []
    for (part, coordinates), (to_frame, slopes) in zip(pairs, maps, strict=True):
        left_out = part.leave_one_out()
        errors = (left_out.targets - left_out.mean) / left_out.predictive_variance.sqrt()
        even = to_frame.flatten(0, 1).mT @ slopes.flatten(0, 1) / coordinates.dim
        shapes.append(_error_shape(errors[:, seen].double(), even).to(errors.dtype))
    return shapes


def fit_parts(model: ManifoldValuedGP, fit: Callable[[MetricGP], FitResult]) -> FitResult:
    """Fit each part, and then the shape of its errors."""
    all_coordinates, results = output_coordinates(model.space), []
    for part, coordinates in zip(model.parts, all_coordinates, strict=True):
        result = fit(part)
        # The likelihood takes every coordinate for news, although a point holds only `dim` numbers.
        estimates = {
            name: Estimate(value, error * coordinate_scale(coordinates))
            for name, (value, error) in result.estimates.items()
            if not name.startswith("intercept")
        }
        results.append(replace(result, estimates=estimates))
    if (seen := ~model.parts[0].train_targets[0].isnan()).sum() > 1:
        model.set_error_shapes(_error_shapes(model.eval(), all_coordinates, seen))
    return joined([each.name for each in all_coordinates], results) if len(results) > 1 else results[0]
