"""A tracker's options, hyperparameters and track as plain tensors, lists and numbers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..models import checkpoints
from .shapes import kernel_values
from .starting import Given
from .state import Progress, Settings, State

_DTYPES = {str(dtype): dtype for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)}


def _stored(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else checkpoints.stored(tensor)


def _plain(record: State | Given) -> dict[str, Tensor | None]:
    return {name: _stored(value) for name, value in record._asdict().items()}


@torch.no_grad()
def _witness(tracker: Any) -> dict[str, Tensor]:
    return {"kernel": kernel_values(tracker._geometry, tracker.kernel, tracker._template)}


def save(tracker: Any) -> dict[str, Any]:
    """See ``Tracker.checkpoint``."""
    progress, track = tracker._progress, None
    if progress.state is not None:
        track = {
            "projection": _stored(progress.model.projection),
            "interval": progress.model.interval,
            "state": _plain(progress.state),
            "dtype": progress.dtype and str(progress.dtype),
            "waiting": {index: _stored(points) for index, points in progress.waiting.items()},
            "log_likelihood": _stored(progress.log_likelihood),
            "weights": _stored(progress.weights),
        }
    history = tracker._history
    return {
        **checkpoints.header(f"tracker in {tracker._geometry.dim}-D", tracker.hyperparameters),
        "settings": tracker._settings._asdict(),
        "objects": tracker._objects if tracker._batched else None,
        "template": _stored(tracker._template),
        "given": _plain(tracker._given),
        "elapsed": progress.elapsed,
        "track": track,
        "history": None if history is None else [(_plain(state), dt) for state, dt in history],
        "witness": _witness(tracker),
    }


def _state(tracker: Any, saved: Mapping[str, Tensor], count: int, device: torch.device) -> State:
    dim, rates = tracker._geometry.dim, 2 * (tracker._geometry.dim + tracker._geometry.angles)
    # The earliest files lack these.
    size = saved["size"]
    saved = {
        "usual": torch.ones_like(size),
        "hits": 0 * size,
        "jolt": size.new_zeros(len(size), rates, rates),
        **saved,
    }
    state = State(**{name: saved[name].to(device, copy=True) for name in State._fields})
    turn = (3, 3) if dim == 3 else (0, 0)
    shapes = ((count,), (count, count), turn, (1,), (dim,), (1,), (), (), (1,), (1,), (rates, rates))
    for name, tensor, shape in zip(State._fields, state, shapes, strict=True):
        if tensor.shape != (tracker._objects, *shape) or not tensor.isfinite().all():
            raise ValueError(f"its {name} has another shape, or is not finite")
    return state


@torch.no_grad()
def restore(tracker: Any, saved: Mapping[str, Any], device: torch.device) -> None:
    """Set everything in a tracker that has a kernel."""
    checkpoints.load_hyperparameters(tracker.hyperparameters, saved)
    tracker._settings, tracker._template = (
        Settings(**saved["settings"]),
        saved["template"].to("cpu", copy=True),
    )
    checkpoints.require_same_values(saved["witness"], _witness(tracker))
    tracker._batched, tracker._objects = saved["objects"] is not None, saved["objects"] or 1
    tracker._given = Given(**{name: _stored(value) for name, value in saved["given"].items()})
    tracker._history = None if saved["history"] is None else []
    tracker.reset()._progress = Progress(elapsed=saved["elapsed"])
    if (track := saved["track"]) is not None:
        model = tracker._built(device, track["projection"].to("cpu", copy=True)).with_interval(
            track["interval"]
        )
        tracker._progress = Progress(
            model,
            _state(tracker, track["state"], model.count, device),
            track["dtype"] and _DTYPES[track["dtype"]],
            {index: points.to(device, copy=True) for index, points in track["waiting"].items()},
            track["log_likelihood"].to(device, copy=True),
            None if track["weights"] is None else track["weights"].to(device, copy=True),
        )
        for state, dt in saved["history"] or ():
            tracker._history.append((_state(tracker, state, model.count, device), dt))
        tracker._freeze()


def load(tracker: Any, saved: Any) -> None:
    """See ``Tracker.load_checkpoint``."""
    device = tracker._device() or torch.device("cpu")

    def apply(hyperparameters: Any) -> None:
        target = tracker if hyperparameters is tracker.hyperparameters else tracker.__copy__()
        target.hyperparameters = hyperparameters
        restore(target, saved, device)

    checkpoints.load_whole(tracker.hyperparameters, saved, f"tracker in {tracker._geometry.dim}-D", apply)
