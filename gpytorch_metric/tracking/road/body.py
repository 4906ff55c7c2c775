"""The body of a road user: a rounded box of its class, stretched along its axes, plus the GP."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..filter import silhouette
from ..filter.model import Body, Model
from ..filter.scans import Layout, Scan
from ..filter.state import Given, Outcome, Rows, State
from . import classes
from .classes import is_person

# In metres, the error that one side's points share: of the sensor's pose, and of where the beams hit.
_COMMON_ERROR = 0.05
# The error of a centre that no scan removes, as a share of the length or the width: no vehicle is a box.
_SHAPE_ERROR = 0.04
# In metres, how far a person's points are centred before the middle of the body.
_TORSO = 0.1
# In metres, the standard deviation of that distance in one scan.
_SWAY = 0.05


class RoadBody(Body):
    """A vehicle, a rider or a pedestrian, which a sensor sees from one side."""

    least_noise = classes.LEAST_ROAD_NOISE
    clearance = classes.GROUND_CLEARANCE
    stretch_deviations = classes.SIZE_DEVIATIONS
    # The beams meet a curved side a little inside its outline.
    inset = 0.05
    # The ends of a bus are no rounder than those of a van.
    longest_rounded = 5.2
    # Glass, dark paint, mirrors and limbs give the same wrong points each time.
    lasting_error = 0.1
    knows_size = True
    is_sought = False

    def layout(self, dim: int, columns: list[str] | None) -> Layout:
        return Layout(dim, dim == 2, columns)

    def state_widths(self) -> dict[str, int]:
        return {
            "class_size": 3,
            "spans": classes.ANGLES + 1,
            "alignment": classes.ANGLES,
            "categories": classes.COUNT + 1,
            "sliding": 2,
            "ends_shown": 2,
        }

    def first_state(self, model: Model, given: Given, scan: Scan) -> State:
        return classes.first_state(model, given.to(scan.points.device), scan)

    def update(self, model: Model, given: Given, prior: State, scan: Scan) -> tuple[State, Outcome]:
        prior = classes.reclassified(model, given, prior, scan)
        return prior, silhouette.update(model, prior, scan)

    def stretches(self, model: Model, state: State, mean: Tensor) -> tuple[Tensor, Tensor]:
        return classes.stretches(model, state, mean)

    def outer_radius(self, model: Model, state: State) -> Tensor:
        return state.size * torch.linalg.vector_norm(self.stretches(model, state, state.mean)[0], 2, -1, True)

    def common_variance(self, noise: Tensor) -> Tensor:
        return torch.full_like(noise, _COMMON_ERROR**2)

    def has_sides(self, state: State) -> Tensor:
        return ~is_person(state.class_size)

    def categories(self, state: State) -> dict[str, Tensor]:
        return classes.by_name(classes.probabilities(state))

    def centre_variance(self, model: Model, state: State) -> Tensor:
        # The sides in view stay put, so another class moves the centre by half the change of size.
        variance = (_SHAPE_ERROR * state.class_size).square() + classes.size_variance(state) / 4
        return self.lasting_error**2 + variance[:, : model.axes.dim]

    def further_rows(
        self, model: Model, state: State, scan: Scan, mean: Tensor, members: Tensor
    ) -> Sequence[Rows]:
        """The measurements of a person's centre: limbs and wheels come and go, but the trunk stays."""
        count = members.sum(-1, keepdim=True).to(mean)
        shares, offsets = (
            members[:, None] / count.clamp_min(1)[..., None],
            scan.points - mean[:, None, model.position],
        )
        error = (shares @ offsets)[:, 0, :2]
        scatter = (shares @ (offsets[..., :2] - error[:, None]).square())[:, 0]
        if scan.sensor is not None:
            error = error - _TORSO * torch.nn.functional.normalize(
                scan.sensor[:, 0, :2] - mean[:, :2], dim=-1
            )
        design = model.identity[:2].expand(len(mean), -1, -1)
        noise = model.noise if scan.noise is None else (shares @ scan.noise.diagonal(0, -2, -1))[:, 0, :2]
        ones, count = torch.ones_like(error), (count * is_person(state.class_size)).expand_as(error)
        rows = Rows(
            error,
            design,
            scatter + noise + state.size.square() / 4,
            count,
            0 * ones,
            _SWAY**2 * ones,
            ones,
            ones,
        )
        return [rows]
