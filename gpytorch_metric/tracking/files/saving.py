"""A tracker's options, hyperparameters and track as plain tensors, lists and numbers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...models import checkpoints
from ..filter.geometry import BodyAxes, Planar, Spatial
from ..filter.model import Model, Progress
from ..filter.options import Hyperparameters
from ..filter.shapes import kernel_values
from ..filter.state import Given, Moment, Settings, State
from ..filter.stepping import Setup
from ..parts import body_and_motion

#: Names and plain values, as ``torch.load(weights_only=True)`` reads them.
Saved = Mapping[str, Any]
_DTYPES = {str(dtype): dtype for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)}
_NAMES_IN_FIRST_RELEASE = {"usual": "mean_weight", "jolt": "manoeuvre"}


def _stored(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else checkpoints.stored(tensor)


def _plain(record: State | Given | None) -> dict[str, Tensor | None] | None:
    return None if record is None else {name: _stored(value) for name, value in record._asdict().items()}


@torch.no_grad()
def _kernel_values(setup: Setup) -> dict[str, Tensor]:
    return {"kernel": kernel_values(setup.axes, setup.hyperparameters.kernel, setup.template)}


def contents(setup: Setup, progress: Progress, history: list[Moment] | None) -> dict[str, Any]:
    """A checkpoint without its header."""
    track = None
    if progress.model is not None:
        track = {
            "projection": _stored(progress.model.projection),
            "interval": progress.model.interval,
            "state": _plain(progress.state),
            "dtype": progress.dtype and str(progress.dtype),
            "waiting": {index: _stored(points) for index, points in (progress.waiting or {}).items()},
            "log_likelihood": _stored(progress.log_likelihood),
            "weights": _stored(progress.weights),
        }
    return {
        "settings": setup.settings._asdict(),
        "objects": setup.objects,
        "template": _stored(setup.template),
        "given": _plain(setup.given),
        "elapsed": progress.time,
        "start_time": progress.start_time,
        "scanned": progress.scanned,
        "columns": progress.columns and list(progress.columns),
        "track": track,
        "history": None if history is None else [(_plain(state), *rest) for state, *rest in history],
        "witness": _kernel_values(setup),
    }


def _state(model: Model | None, saved: Saved | None, objects: int) -> State | None:
    if model is None or saved is None:
        return None
    dim, rates, count, size = model.axes.dim, model.kinematic, model.count, saved["size"]
    # The earliest files lack these.
    fields = {"mean_weight": size**0, "hits": 0 * size, "manoeuvre": size.new_zeros(len(size), rates, rates)}
    fields |= {_NAMES_IN_FIRST_RELEASE.get(name, name): value for name, value in saved.items()}
    state = State(
        **{name: value.to(model.table.device, copy=True) for name, value in fields.items()}
    ).completed()
    turn = (3, 3) if dim == 3 else (0, 0)
    shapes = [(count,), (count, count), turn, (1,), (dim,), (1,), (), (), (1,), (1,), (rates, rates), (2,)]
    widths = model.body.state_widths()
    shapes += [(model.pose,), *((widths.get(name, 0),) for name in State._fields[len(shapes) + 1 :])]
    for name, tensor, shape in zip(State._fields, state, shapes, strict=True):
        if tensor.shape != (objects, *shape) or not tensor.isfinite().all():
            raise ValueError(f"its {name} has another shape, or is not finite")
    return state


@torch.no_grad()
def restored(
    axes: BodyAxes,
    hyperparameters: Hyperparameters,
    saved: Saved,
    device: torch.device,
    objects: int | None = None,
) -> tuple[Setup, Progress, list[Moment] | None]:
    """What ``contents`` was given. The saved values are written into ``hyperparameters``.

    :param objects: The number of objects in the state, if that is not an option of the tracker.
    """
    checkpoints.load_hyperparameters(hyperparameters, saved)
    settings = Settings(**saved["settings"])
    setup = Setup(
        axes,
        settings,
        *body_and_motion(settings),
        hyperparameters,
        checkpoints.stored(saved["template"]),
        Given(**{name: _stored(value) for name, value in saved["given"].items()}),
        saved["objects"],
    )
    checkpoints.require_same_values(saved["witness"], _kernel_values(setup))
    track, model, objects = saved["track"], None, objects or setup.objects or 1
    if track is not None:
        model = setup.model(device, checkpoints.stored(track["projection"])).with_interval(track["interval"])
    history, time = [], saved["elapsed"]
    for state, dt, *rest in saved["history"] or ():
        # Release 0.1 kept no times, and took every step for a scan.
        history.append(Moment(_state(model, state, objects), dt, *(rest or (time, True))))
        time += 0.0 if rest else dt
    progress = Progress(
        time=time,
        start_time=saved.get("start_time", -torch.inf),
        scanned=saved.get("scanned", track is not None),
        columns=saved.get("columns"),
    )
    if track is not None:
        moved = {
            name: track[name] if track[name] is None else track[name].to(device, copy=True)
            for name in ("log_likelihood", "weights")
        }
        progress = progress._replace(
            model=model,
            state=_state(model, track["state"], objects),
            dtype=track["dtype"] and _DTYPES[track["dtype"]],
            waiting={index: points.to(device, copy=True) for index, points in track["waiting"].items()},
            **moved,
        )
    return setup, progress, None if saved["history"] is None else history


class PickledModel(Model):
    """Stands in a pickled estimate for its ``Model``, whose parts follow from the settings."""

    def __init__(self, axes: BodyAxes, settings: Settings, *values: Any) -> None:
        super().__init__(axes, settings, *body_and_motion(settings), *values)

    def __setstate__(self, saved: Saved) -> None:
        """Release 0.1 pickled the attributes."""
        names = ("geometry", "settings", "table", "projection", "scales", "interval")
        PickledModel.__init__(self, *(saved[name] for name in names))


def plain_batch(model: Model, state: State) -> dict[str, Any]:
    """A state with its model, as values that name no class."""
    values = [model.table, model.projection, model.scales, model.interval]
    return {
        "dim": model.axes.dim,
        "settings": model.settings._asdict(),
        "model": values,
        "state": state._asdict(),
    }


def restored_batch(saved: Saved) -> tuple[Model, State]:
    """What ``plain_batch`` was given."""
    axes = Planar() if saved["dim"] == 2 else Spatial()
    return PickledModel(axes, Settings(**saved["settings"]), *saved["model"]), State(**saved["state"])
