"""What users read from a tracker."""

from __future__ import annotations

import operator
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor

from ..inputs import as_floats, require_finite
from . import association
from .measurement import Residuals, residuals, spread
from .scans import as_points
from .state import Model, State

# Noise rounds corners off and spreads steep edges, by a share of its deviation that no point shrinks.
_BLUR = 0.4


class Estimate:
    """Pose, motion and shape at one moment. A batch adds a leading dimension to every result.

    An object of a batch that has not started yet has NaN for each number, and contains no point.
    """

    def __init__(self, model: Model, state: State, batched: bool, dtype: torch.dtype) -> None:
        self._model, self._state, self._batched, self._dtype = model, state, batched, dtype

    def _current(self) -> tuple[Model, State]:
        return self._model, self._state

    def _result(self, values: Tensor) -> Tensor:
        started = (self._current()[1].starts > 0).view(-1, *[1] * (values.dim() - 1))
        values = torch.where(started, values, torch.nan).to(self._dtype)
        return values if self._batched else values[0]

    @property
    def position(self) -> Tensor:
        """The point that radii are measured from. It may lie anywhere in the body: see ``centroid``."""
        model, state = self._current()
        return self._result(state.mean[:, model.position])

    @property
    def velocity(self) -> Tensor:
        """The velocity of ``position``, in world axes."""
        model, state = self._current()
        return self._result(state.mean[:, model.velocity])

    @property
    def rotation(self) -> Tensor:
        """The matrix from body to world axes."""
        return self._result(self._rotation())

    @property
    def orientation(self) -> Tensor:
        """In 2-D the anticlockwise heading in radians, not wrapped; in 3-D the same as ``rotation``."""
        model, state = self._current()
        return self._result(state.mean[:, 2]) if model.geometry.dim == 2 else self.rotation

    @property
    def angular_velocity(self) -> Tensor:
        """In 2-D a number; in 3-D a vector in body axes."""
        model, state = self._current()
        return self._result(state.mean[:, model.spin].squeeze(-1))

    @property
    def covariance(self) -> Tensor:
        """Of position, orientation (in 3-D a turn in body axes), velocity and angular velocity, in order."""
        model, state = self._current()
        rows = state.root[:, : model.kinematic]
        return self._result(rows @ rows.mT)

    @property
    def pose_covariance(self) -> Tensor:
        """The block of ``covariance`` for position and orientation."""
        pose = self._current()[0].pose
        return self.covariance[..., :pose, :pose]

    @property
    def velocity_covariance(self) -> Tensor:
        """The block of ``covariance`` for the velocity."""
        velocity = self._current()[0].velocity
        return self.covariance[..., velocity, velocity]

    @property
    def centroid(self) -> Tensor:
        """The centre of the area or volume."""
        model, dim = self._current()[0], self._current()[0].geometry.dim
        rays, radius, _ = self._boundary(360 * (dim - 1) ** 2)
        moment = (rays * radius ** (dim + 1)).sum(1) / (radius**dim).sum(1) * (dim / (dim + 1))
        return self._result(self._current()[1].mean[:, model.position] + moment)

    def outline(self, n: int = 180) -> Tensor:
        """``n`` boundary points in world coordinates; in 2-D anticlockwise from the nose."""
        rays, radius, _ = self._boundary(n)
        return self._placed(rays * radius)

    def band(self, n: int = 180, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """The inner and outer ends of an interval for the boundary on each ray of ``outline(n)``.

        It covers the uncertainty of both shape and pose, with probability ``level`` on each ray.
        """
        if not 0 < level < 1:
            raise ValueError(f"level is a probability between 0 and 1, such as 0.95, not {level!r}.")
        rays, radius, found = self._boundary(n)
        blur = _BLUR**2 * (found.variance - found.rest)
        deviation = (found.rest + blur + spread(found, self._current()[1].root)).sqrt().unsqueeze(-1)
        margin = NormalDist().inv_cdf((1 + level) / 2) * deviation
        return self._placed(rays * (radius - margin).clamp_min(0)), self._placed(rays * (radius + margin))

    def mesh(self, n: int = 642) -> tuple[Tensor, Tensor]:
        """``outline(n)``, and the indices of the triangles (in 2-D, the edges) that join its points."""
        from scipy.spatial import ConvexHull

        model = self._current()[0]
        if operator.index(n) <= model.geometry.dim:
            raise ValueError(f"A mesh has at least {model.geometry.dim + 1} points, not {n}.")
        directions = model.geometry.spread(n, model.table)
        faces = torch.as_tensor(
            ConvexHull(directions.cpu().numpy()).simplices, device=directions.device
        ).long()
        inward = torch.linalg.det(directions[faces]).unsqueeze(-1) < 0
        return self.outline(n), torch.where(inward, faces.flip(-1), faces)

    def contains(self, points: Any) -> Tensor:
        """Which of the points ``(..., dim)`` lie inside the outline."""
        model, state = self._current()
        points = as_floats(points, "points", model.table.device)
        flat, shape = points.flatten(0, -2) if points.dim() > 2 else points, points.shape[:-1]
        chunks = association.against(model, state, self._checked(flat), False)
        inside = torch.cat([found.error <= 0 for found in chunks], -1)
        inside = (inside & (state.starts > 0)[:, None]).view(
            len(inside), *((0,) if points.shape == (0,) else shape)
        )
        return inside if self._batched else inside[0]

    def assign(self, points: Any) -> Tensor:
        """For each point, the object that most probably gave it, or -1 for clutter.

        Call it between ``predict`` and ``update``.
        """
        return association.assign(*self._current(), self._checked(points))

    def _checked(self, points: Any) -> Tensor:
        model, state = self._current()
        checked = as_points(points, model.geometry.dim, "points", model.table.device).detach().to(state.mean)
        require_finite(checked, "the points", row_dims=1)
        return checked

    def _rotation(self) -> Tensor:
        model, state = self._current()
        return model.geometry.rotation(state.mean[:, model.angle], state.reference)

    def _boundary(self, n: int) -> tuple[Tensor, Tensor, Residuals]:
        model, state = self._current()
        if operator.index(n) < 1:
            raise ValueError(f"An outline has at least one point, not {n}.")
        rays = model.geometry.spread(n, model.table) @ self._rotation().mT
        # Just inside the body, the residuals are linearised on the boundary.
        found = residuals(model, state, state.mean, rays * (1e-6 * state.size.unsqueeze(-1)))
        return rays, found.radius.clamp_min(0).unsqueeze(-1), found

    def _placed(self, offsets: Tensor) -> Tensor:
        model, state = self._current()
        return self._result(state.mean[:, None, model.position] + offsets)
