"""Motion along the body's x axis, which turns with the body."""

import torch
from torch import Tensor

from . import measurement, silhouette
from .free_body import is_one_sided
from .model import Model, Motion
from .scans import Scan
from .starting import first_state
from .state import Given, Outcome, State, replaced

# The share of the acceleration that is sideways: an object's centre is not where it pivots.
_SIDEWAYS_SHARE = 0.3


class NoseMotion(Motion):
    """Keeps the forward speed. An object moves freely until its velocity shows where its nose is."""

    def moved(
        self, model: Model, state: State, free: State, jacobian: Tensor, noise: Tensor, dt: float
    ) -> tuple[State, Tensor, Tensor]:
        """Change a free move into one that keeps the forward speed and turns the velocity with the body."""
        position, angle, velocity = model.position, model.angle, model.velocity
        rows = model.identity[: model.kinematic, : model.kinematic]
        nose, swing = model.axes.nose(state.mean[:, angle], state.reference)
        next_nose, next_swing = model.axes.nose(free.mean[:, angle], free.reference)
        given = state.mean[:, velocity, None]
        speed, nose_rows = nose.mT @ given, swing @ rows[angle]
        speed_rows = given.mT @ nose_rows + nose.mT @ rows[velocity]
        start_rows = speed * nose_rows + nose * speed_rows
        end_rows = speed * (next_swing @ jacobian[:, angle]) + next_nose * speed_rows
        forward = torch.lerp(next_nose * next_nose.mT, rows[position, position], _SIDEWAYS_SHARE)
        steering = speed * (next_swing @ noise[:, angle])

        def if_aligned(old: Tensor, new_position: Tensor, new_velocity: Tensor) -> Tensor:
            new = torch.cat((new_position, old[:, angle], new_velocity, old[:, velocity.stop :]), 1)
            return torch.where(state.aligned[:, None, None], new, old)

        travelled = (nose + next_nose) * speed * (dt / 2)
        mean = if_aligned(free.mean[..., None], state.mean[:, position, None] + travelled, next_nose * speed)
        return (
            free._replace(mean=mean.squeeze(-1)),
            if_aligned(jacobian, rows[position] + (start_rows + end_rows) * (dt / 2), end_rows),
            if_aligned(
                noise,
                forward @ noise[:, position] + steering * (dt / 3),
                forward @ noise[:, velocity] + steering,
            ),
        )

    def constrained(self, model: Model, outcome: Outcome, scan: Scan) -> State:
        """Start the objects whose velocity has become clear again, facing that way."""
        state = outcome.state
        if state.aligned.all():
            return state
        velocity = state.mean[:, model.velocity]
        error = torch.linalg.matrix_norm(state.root[:, model.velocity])
        clear = torch.linalg.vector_norm(velocity, dim=-1) > 4 * error
        rows = (~state.aligned & clear & (outcome.weights.sum(-1) > 0.5)).nonzero()[:, 0]
        if not len(rows):
            return state
        given = Given(None, model.axes.facing(velocity[rows]), velocity[rows], None, state.size[rows])
        prior = first_state(model, given, scan.of(rows), sure_of_rotation=False)
        update = silhouette.update if is_one_sided(model, scan) else measurement.update
        again = update(model, prior._replace(starts=state.starts[rows] + 1), scan.of(rows))
        return replaced(state, rows, again.state)
