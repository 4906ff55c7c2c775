"""An estimate's model and state in a pickle."""

from typing import Any

from ..filter.geometry import BodyAxes, Planar, Spatial
from ..filter.model import Model
from ..filter.state import Settings, State
from ..parts import body_and_motion
from .saving import Saved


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
