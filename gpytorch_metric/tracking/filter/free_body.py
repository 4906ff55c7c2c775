"""A body of any star-convex shape, in any unit of length."""

from torch import Tensor

from . import recovery, silhouette, starting
from .model import Body, Model
from .scans import Scan
from .state import Given, Outcome, State

# The error that all points on one side of a scan share, as a share of the noise's deviation.
_COMMON = 0.3


def is_one_sided(model: Model, scan: Scan) -> bool:
    """Whether the scan shows only the side that faces its sensor."""
    return scan.sensor is not None and model.settings.interior < 1


class FreeBody(Body):
    """The template plus the GP."""

    def first_state(self, model: Model, given: Given, scan: Scan) -> State:
        return starting.first_state(model, given, scan)

    def update(self, model: Model, given: Given, prior: State, scan: Scan) -> tuple[State, Outcome]:
        if is_one_sided(model, scan):
            return prior, silhouette.update(model, prior, scan)
        return prior, recovery.update(model, given, prior, scan)

    def outer_radius(self, model: Model, state: State) -> Tensor:
        radii = state.mean[:, model.kinematic :] @ model.table[:, :-2].mT + model.table[:, -2]
        return radii.amax(-1, keepdim=True) * state.size

    def common_variance(self, noise: Tensor) -> Tensor:
        return _COMMON**2 * noise
