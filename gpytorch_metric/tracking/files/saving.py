"""A tracker's options, hyperparameters and track as plain tensors, lists and numbers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...models import checkpoints
from ..filter.geometry import BodyAxes
from ..filter.model import Model, Progress
from ..filter.options import Hyperparameters
from ..filter.scans import Scan
from ..filter.sensors import Coverage
from ..filter.shapes import kernel_values
from ..filter.state import Given, Moment, Settings, State
from ..filter.stepping import Setup
from ..parts import body_and_motion
from ..scene.records import Scene
from ..timeline import Arrival, Known, Past, Step, Timeline
from .scenes import plain_register, plain_scene, restored_register, restored_scene

#: Names and plain values, as ``torch.load(weights_only=True)`` reads them.
Saved = Mapping[str, Any]
_DTYPES = {str(dtype): dtype for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)}
_NAMES_IN_FIRST_RELEASE = {"usual": "mean_weight", "jolt": "manoeuvre"}


def _stored(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else checkpoints.stored(tensor)


def _plain(record: State | Given | Scan | None) -> dict[str, Tensor | None] | None:
    return None if record is None else {name: _stored(value) for name, value in record._asdict().items()}


@torch.no_grad()
def _kernel_values(setup: Setup) -> dict[str, Tensor]:
    return {"kernel": kernel_values(setup.axes, setup.hyperparameters.kernel, setup.template)}


def plain_setup(setup: Setup) -> dict[str, Any]:
    """The entries of a checkpoint that scans do not change."""
    return {
        "dim": setup.axes.dim,
        "settings": setup.settings._asdict(),
        "objects": setup.objects,
        "template": _stored(setup.template),
        "given": _plain(setup.given),
        "witness": _kernel_values(setup),
    }


def _plain_progress(progress: Progress) -> dict[str, Any]:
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
            "last_seen": _stored(progress.last_seen),
        }
    return {
        "elapsed": progress.time,
        "start_time": progress.start_time,
        "scanned": progress.scanned,
        "columns": progress.columns and list(progress.columns),
        "track": track,
    }


def _plain_known(known: Known) -> dict[str, Any]:
    return _plain_progress(known.progress) | plain_scene(known.scene)


def plain_timeline(timeline: Timeline) -> dict[str, Any]:
    """The entries of a checkpoint that scans change."""
    steps = [
        (_plain_known(before), time, _plain(scan), list(coverage))
        for before, (time, scan, coverage) in timeline.steps
    ]
    history = [
        (_plain(state), dt, time, scanned, _stored(last_seen), plain_register(register))
        for (state, dt, time, scanned, last_seen), register in timeline.history or ()
    ]
    return _plain_known(timeline.present) | {
        "steps": steps,
        "later": timeline.later,
        "history": None if timeline.history is None else history,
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
    ).completed(model.body.state_widths())
    turn = (3, 3) if dim == 3 else (0, 0)
    shapes = [(count,), (count, count), turn, (1,), (dim,), (1,), (), (), (1,), (1,), (rates, rates), (2,)]
    widths = model.body.state_widths()
    shapes += [(model.pose,), *((widths.get(name, 0),) for name in State._fields[len(shapes) + 1 :])]
    for name, tensor, shape in zip(State._fields, state, shapes, strict=True):
        if tensor.shape != (objects, *shape) or not tensor.isfinite().all():
            raise ValueError(f"its {name} has another shape, or is not finite")
    return state


@torch.no_grad()
def restored_setup(axes: BodyAxes, hyperparameters: Hyperparameters, saved: Saved) -> Setup:
    """What ``plain_setup`` was given. The saved values are written into ``hyperparameters``."""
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
    return setup


def _moved(tensor: Tensor | None, device: torch.device) -> Tensor | None:
    return None if tensor is None else tensor.to(device, copy=True)


def _known(setup: Setup, model: Model | None, saved: Saved) -> Known:
    track, scene = saved["track"], restored_scene(saved)
    progress = Progress(
        time=saved["elapsed"],
        start_time=saved.get("start_time", 0.0 if track is None else -torch.inf),
        scanned=saved.get("scanned", track is not None),
        columns=saved.get("columns"),
    )
    tracks = len(scene.register.identity)
    if tracks and (track is None or track["state"] is None):
        raise ValueError("its register does not list its tracks")
    if track is None or model is None:
        return Known(progress, scene)
    device = model.table.device
    progress = progress._replace(
        model=model.with_interval(track["interval"]),
        state=_state(model, track["state"], tracks or setup.objects or 1),
        dtype=track["dtype"] and _DTYPES[track["dtype"]],
        waiting={index: points.to(device, copy=True) for index, points in track["waiting"].items()},
        log_likelihood=_moved(track["log_likelihood"], device),
        weights=_moved(track["weights"], device),
        last_seen=_moved(track.get("last_seen"), device),
    )
    return Known(progress, scene)


@torch.no_grad()
def restored_timeline(setup: Setup, saved: Saved, device: torch.device) -> Timeline:
    """What ``plain_timeline`` was given, but for the stamp."""
    track = saved["track"]
    model = None if track is None else setup.model(device, checkpoints.stored(track["projection"]))
    steps = []
    for before, time, fields, coverage in saved.get("steps", ()):
        scan = fields and Scan(**{name: _moved(value, device) for name, value in fields.items()})  # type: ignore[arg-type]
        steps.append(Step(_known(setup, model, before), Arrival(time, scan, Coverage(*coverage))))
    history, time = [], saved["elapsed"]
    for state, dt, *rest in saved["history"] or ():
        # Release 0.1 kept no times, and took every step for a scan. Release 0.2 kept only those two.
        defaults: list[Any] = [time, True, None, None]
        then, scanned, last_seen, listed = list(rest) + defaults[len(rest) :]
        time += 0.0 if rest else dt
        register = Scene().register if listed is None else restored_register(listed, then)
        state = _state(model, state, len(register.identity) or setup.objects or 1)
        history.append(Past(Moment(state, dt, then, scanned, _moved(last_seen, device)), register))
    present = _known(setup, model, {**saved, "elapsed": time})
    return Timeline(
        present,
        tuple(steps),
        None if saved["history"] is None else tuple(history),
        later=saved.get("later", 0),
    )
