"""The likelihood of recorded scans, and the hyperparameters that raise it."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ...compute.host import handed_to
from ...inference.module_copies import independent_copy
from ...inputs import as_floats
from . import stepping
from .model import Progress
from .numbers import as_count, as_number
from .scans import PerObject, Sensing
from .stepping import Setup


def score(setup: Setup, scans: Sequence[PerObject], dt: ArrayLike, sensors: ArrayLike | None) -> Tensor:
    """See ``Tracker.score``."""
    times, progress = as_floats(dt, "dt"), Progress()
    places: Any = [None] * len(scans) if sensors is None else setup.layout(None).by_name(sensors)
    # Iterating over a data frame would give its columns.
    each = list(getattr(places, "to_numpy", lambda: places)())
    if times.shape not in ((), (len(scans),)) or len(each) != len(scans):
        raise ValueError(f"There are {len(scans)} scans. Give dt and sensors one entry for each.")
    for points, time, sensor in zip(scans, times.expand(len(scans)).tolist(), each, strict=True):
        progress, scan = stepping.read(setup, progress, points, Sensing(sensor))
        passed = as_number(time, "dt", zero=True)
        progress = stepping.advanced(setup, progress, passed, progress.time + passed, scan)
    if progress.dtype is None or progress.log_likelihood is None:
        raise ValueError("The scans hold no points.")
    return handed_to(progress.device or progress.log_likelihood.device, progress.log_likelihood.sum())


def best_values(
    setup: Setup, scans: Sequence[PerObject], dt: ArrayLike, sensors: ArrayLike | None, steps: int
) -> dict[str, Tensor]:
    """The hyperparameters with the highest score in ``steps`` steps from the tracker's own."""
    trial = setup._replace(hyperparameters=independent_copy(setup.hyperparameters))
    # Gating makes the score too rough for a line search. Rprop needs only the gradient's sign.
    learned = [parameter for parameter in trial.hyperparameters.parameters() if parameter.requires_grad]
    if not learned:
        raise ValueError("There is nothing to fit. Let one of parameters() require gradients.")
    optimizer = torch.optim.Rprop(learned, lr=0.2, step_sizes=(1e-3, 0.5), maximize=True)
    best, values = -math.inf, setup.hyperparameters.state_dict()
    for _ in range(as_count(steps, "steps")):
        optimizer.zero_grad()
        with torch.enable_grad():
            total = score(trial, scans, dt, sensors)
            total.backward()
        if total.item() > best:
            best, values = total.item(), copy.deepcopy(trial.hyperparameters.state_dict())
        optimizer.step()
    return values
