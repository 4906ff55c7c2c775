"""The likelihood of recorded scans, and the hyperparameters that raise it."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..inference.module_copies import independent_copy
from ..inputs import as_floats
from .options import as_count, as_number


def score(tracker: Any, scans: Sequence[Any], dt: Any, sensors: Any) -> Tensor:
    """See ``Tracker.score``."""
    times = as_floats(dt, "dt")
    if times.shape not in ((), (len(scans),)) or (sensors is not None and len(sensors) != len(scans)):
        raise ValueError(f"There are {len(scans)} scans. Give dt and sensors one entry for each.")
    # Indexing a data frame would give its columns.
    sensors = [None] * len(scans) if sensors is None else getattr(sensors, "to_numpy", lambda: sensors)()
    fresh = copy.copy(tracker).reset()
    for points, time, sensor in zip(scans, times.expand(len(scans)).tolist(), sensors, strict=True):
        fresh._progress = fresh._next(as_number(time, "dt", zero=True), fresh._parts(points), sensor)
    if fresh._progress.dtype is None:
        raise ValueError("The scans hold no points.")
    return fresh._progress.log_likelihood.sum()


def best_values(tracker: Any, scans: Sequence[Any], dt: Any, sensors: Any, steps: int) -> dict[str, Tensor]:
    """The hyperparameters with the highest score in ``steps`` steps from the tracker's own."""
    trial = copy.copy(tracker)
    trial.hyperparameters = independent_copy(tracker.hyperparameters)
    # Gating makes the score too rough for a line search. Rprop needs only the gradient's sign.
    learned = [parameter for parameter in trial.parameters() if parameter.requires_grad]
    if not learned:
        raise ValueError("There is nothing to fit. Let one of parameters() require gradients.")
    optimizer = torch.optim.Rprop(learned, lr=0.2, step_sizes=(1e-3, 0.5), maximize=True)
    best, values = -math.inf, tracker.hyperparameters.state_dict()
    for _ in range(as_count(steps, "steps")):
        optimizer.zero_grad()
        with torch.enable_grad():
            total = score(trial, scans, dt, sensors)
            total.backward()
        if total.item() > best:
            best, values = total.item(), copy.deepcopy(trial.hyperparameters.state_dict())
        optimizer.step()
    return values
