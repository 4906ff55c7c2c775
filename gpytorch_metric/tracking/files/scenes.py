"""A ``Scene`` as plain tensors, lists and numbers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from ..filter.sensors import Coverage
from ..scene.horizon import Horizon
from ..scene.records import Register, Scene, Sweep


def _saved(array: np.ndarray) -> Tensor:
    return torch.tensor(array, device="cpu")


def _loaded(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().numpy().copy()


def plain_register(register: Register) -> dict[str, Tensor]:
    return {name: _saved(values) for name, values in register._asdict().items()}


def plain_scene(scene: Scene) -> dict[str, Any]:
    return {
        "register": plain_register(scene.register),
        "births": scene.births,
        "labels": _saved(scene.labels),
        "recent": [
            (time, _saved(cells.data), [*map(_saved, horizon or ())], _saved(labels), list(coverage), gap)
            for time, coverage, cells, labels, horizon, gap in scene.recent
        ],
        "sensors": [(list(coverage), time) for coverage, time in scene.sensors],
    }


def restored_register(saved: Mapping[str, Tensor], time: float) -> Register:
    fields = {name: _loaded(values) for name, values in saved.items()}
    count = len(fields["identity"])
    # Release 0.2 kept neither of these.
    register = Register(**{"last_seen": np.full(count, time), "detected": np.zeros((count, 0))} | fields)
    if any(len(field) != count for field in register):
        raise ValueError("its register does not list its tracks")
    return register


def _sweep(
    time: float,
    cells: Tensor,
    horizon: list[Tensor],
    labels: Tensor | None = None,
    coverage: tuple = (),
    gap: float = 0.5,
) -> Sweep:
    names = np.full(len(cells), -1) if labels is None else _loaded(labels)
    return Sweep(
        time,
        Coverage(*coverage),
        KDTree(_loaded(cells)),
        names,
        Horizon(*map(_loaded, horizon)) if horizon else None,
        gap,
    )


def restored_scene(saved: Mapping[str, Any]) -> Scene:
    """What ``plain_scene`` was given. A tracker of one object had no scene before release 0.3."""
    if "register" not in saved:
        return Scene()
    return Scene(
        restored_register(saved["register"], saved["elapsed"]),
        saved["births"],
        _loaded(saved["labels"]),
        tuple(_sweep(*entry) for entry in saved["recent"]),
        tuple((Coverage(*coverage), time) for coverage, time in saved.get("sensors", ())),
    )
