"""What users read from a tracker."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Mapping
from statistics import NormalDist
from typing import Any, NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ..compute.host import handed_to
from ..inputs import as_floats, require_finite, require_level
from .files import estimates
from .filter import association, silhouette
from .filter.measurement import Residuals, residuals, state_variance
from .filter.model import Model
from .filter.scans import Layout
from .filter.state import State

# Noise rounds corners off and spreads steep edges, by a share of its deviation that no point shrinks.
_BLUR = 0.4


class OrientedBox(NamedTuple):
    """The smallest box round a body that has the body's axes. A batch adds a leading dimension."""

    #: ``(dim,)``, in world coordinates.
    centre: Tensor
    #: ``(dim,)``: length, width and, in 3-D, height.
    size: Tensor
    #: ``(dim, dim)``, from the box's axes to the world's.
    rotation: Tensor

    @property
    def heading(self) -> Tensor:
        """The angle of the box's length, anticlockwise about z from the x axis: a scalar from -pi to pi."""
        return torch.atan2(self.rotation[..., 1, 0], self.rotation[..., 0, 0])

    @property
    def corners(self) -> Tensor:
        """``(4, 2)``, anticlockwise from the front left; in 3-D ``(8, 3)``, bottom and then top."""
        signs = [[x, y, z] for z in (-1, 1) for x, y in ((1, 1), (-1, 1), (-1, -1), (1, -1))]
        dim = self.size.shape[-1]
        offsets = self.size.new_tensor(signs)[: 2**dim, :dim] * self.size.unsqueeze(-2) / 2
        return self.centre.unsqueeze(-2) + offsets @ self.rotation.mT


class Category(NamedTuple):
    """The class of a road user. For a batch, the name and each probability are lists."""

    #: The likeliest class.
    name: str | list[str]
    #: By the name of each class, from ``"pedestrian"`` to ``"road train"``, and ``"structure"`` for a wall.
    probabilities: dict[str, float] | dict[str, list[float]]


class Snapshot(NamedTuple):
    """A batch at one moment."""

    model: Model
    state: State
    dtype: torch.dtype
    time: float
    #: ``(B,)``, where objects may not exist.
    existence: Tensor | None = None
    #: See ``Progress``.
    columns: list[str] | None = None
    #: ``(B,)``, the time of each object's last points.
    last_seen: Tensor | None = None
    #: Where results go, if not to the device of the state.
    device: torch.device | None = None


class Estimate:
    """Pose, motion and shape at one moment. A batch adds a leading dimension to every result.

    An object that has not started yet has NaN for each number, and contains no point. Trackers make
    estimates.

    :param snapshot: The state of a batch.
    :param row: The object of the batch that the estimate is of, or ``None`` for all.
    :param shared: The results so far for the whole batch, which serve for each of its objects.
    """

    def __init__(
        self, snapshot: Snapshot, row: int | None, shared: dict[Hashable, Tensor] | None = None
    ) -> None:
        self._snapshot, self._row, self._shared = snapshot, row, shared

    def __getstate__(self) -> dict[str, Any]:
        snapshot, row = self._snapshot, self._row
        if row is not None:
            rows = torch.tensor([row], device=snapshot.state.mean.device)
            existence, last_seen = (
                None if each is None else each[rows] for each in (snapshot.existence, snapshot.last_seen)
            )
            snapshot, row = (
                snapshot._replace(state=snapshot.state.of(rows), existence=existence, last_seen=last_seen),
                0,
            )
        details = {name: getattr(snapshot, name) for name in Snapshot._fields[2:]}
        return {
            "batch": estimates.plain_batch(snapshot.model, snapshot.state),
            "details": details,
            "row": row,
        }

    def __setstate__(self, saved: Mapping[str, Any]) -> None:
        if "batch" in saved:
            snapshot, row = (
                Snapshot(*estimates.restored_batch(saved["batch"]), **saved["details"]),
                saved["row"],
            )
        elif "snapshot" in saved:
            snapshot, row = saved["snapshot"], saved["row"]
        else:
            # Release 0.1 kept no time.
            snapshot = Snapshot(saved["_model"], saved["_state"], saved["_dtype"], torch.nan)
            row = None if saved["_batched"] else 0
        Estimate.__init__(
            self, snapshot._replace(state=snapshot.state.completed(snapshot.model.body.state_widths())), row
        )

    def _now(self) -> Snapshot:
        return self._snapshot

    def _handed_out(self, values: Tensor) -> Tensor:
        return handed_to(self._now().device or values.device, values)

    def _result(self, compute: Callable[..., Tensor], *arguments: Hashable) -> Tensor:
        """This estimate's part of ``compute(model, state, *arguments)``, in the type of the points."""
        key, shared = (compute, *arguments), {} if self._shared is None else self._shared
        if key not in shared:
            model, state, dtype = self._now()[:3]
            values = compute(model, state, *arguments)
            started = (state.starts > 0).view(-1, *[1] * (values.dim() - 1))
            shared[key] = self._handed_out(torch.where(started, values, torch.nan).to(dtype))
        return shared[key] if self._row is None else shared[key][self._row].clone()

    @property
    def time(self) -> float:
        """The time of the tracker's latest scan, or the sum of every ``dt`` that it had been given."""
        return self._now().time

    @property
    def last_seen(self) -> float | list[float]:
        """The time of the object's last points, or NaN before any; for a batch, a list."""
        now = self._now()
        times = [torch.nan] * len(now.state.mean) if now.last_seen is None else now.last_seen.tolist()
        return times if self._row is None else times[self._row]

    @property
    def category(self) -> Category | None:
        """On a road, the class and its probabilities; elsewhere ``None``."""
        model, state = self._batch()
        if (classes := model.body.categories(state)) is None:
            return None
        names, shares = list(classes), torch.stack(list(classes.values()))
        likeliest, shares = (
            [names[index] for index in shares.argmax(0).tolist()],
            shares if self._row is None else shares[:, 0],
        )
        return Category(
            likeliest if self._row is None else likeliest[0], dict(zip(names, shares.tolist(), strict=True))
        )

    @property
    def existence(self) -> Tensor:
        """The probability that the object exists, as a scalar. Only a ``MultiTracker`` doubts that."""
        _, state, dtype, _, existence = self._now()[:5]
        existence = ((state.starts > 0) if existence is None else existence).to(dtype, copy=True)
        return self._handed_out(existence if self._row is None else existence[self._row])

    @property
    def position(self) -> Tensor:
        """``(dim,)``, the point that radii are measured from. It may be anywhere inside: see ``centroid``."""
        return self._result(_position)

    @property
    def velocity(self) -> Tensor:
        """``(dim,)``, the velocity of ``position``, in world axes."""
        return self._result(_rates)[..., : self._now().model.axes.dim]

    @property
    def rotation(self) -> Tensor:
        """``(dim, dim)``, the matrix from body to world axes."""
        return self._result(Model.rotation)

    @property
    def orientation(self) -> Tensor:
        """In 2-D the anticlockwise heading, a scalar in radians that is not wrapped; in 3-D ``rotation``."""
        return self._result(_heading) if self._now().model.axes.dim == 2 else self.rotation

    @property
    def angular_velocity(self) -> Tensor:
        """In 2-D a scalar; in 3-D a vector ``(3,)`` in body axes."""
        return self._result(_rates)[..., self._now().model.axes.dim :].squeeze(-1)

    @property
    def covariance(self) -> Tensor:
        """Of position, orientation, velocity and angular velocity: ``(6, 6)`` in 2-D, and ``(12, 12)`` in
        3-D.

        In 3-D, the orientation's error is a turn in body axes.
        """
        return self._result(_covariance)

    @property
    def pose_covariance(self) -> Tensor:
        """The block of ``covariance`` for position and orientation: ``(3, 3)`` in 2-D, ``(6, 6)`` in 3-D."""
        pose = self._now().model.pose
        return self.covariance[..., :pose, :pose]

    @property
    def velocity_covariance(self) -> Tensor:
        """``(dim, dim)``, the block of ``covariance`` for the velocity."""
        velocity = self._now().model.velocity
        return self.covariance[..., velocity, velocity]

    @property
    def centroid(self) -> Tensor:
        """``(dim,)``, the centre of the area or volume."""
        return self._result(_centroid)

    @property
    def centroid_covariance(self) -> Tensor:
        """``(2 dim, 2 dim)``, of ``centroid`` and ``velocity`` together, with the shape's part in it."""
        return self._result(_centroid_covariance)

    def box(self) -> OrientedBox:
        """The smallest box round the body, along the body's axes.

        :return: Its ``centre``, ``size`` and ``rotation``, from which follow ``heading`` and ``corners``.
        :raises RuntimeError: If the tracker has not started.
        """
        centre, size = self._result(_box).unbind(-2)
        return OrientedBox(centre, size, self.rotation)

    def outline(self, n: int = 180) -> Tensor:
        """Points on the boundary.

        :param n: Their number.
        :return: ``(n, dim)`` in world coordinates; in 2-D anticlockwise from the nose.
        :raises RuntimeError: If the tracker has not started.
        """
        return self._result(_outline, operator.index(n))

    def band(self, n: int = 180, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """An interval for the boundary on each ray of ``outline(n)``, for shape and pose together.

        :param n: The number of rays.
        :param level: The probability that the interval on one ray holds the boundary.
        :return: The inner and the outer ends, each ``(n, dim)``.
        :raises ValueError: If ``level`` is not between 0 and 1.
        :raises RuntimeError: If the tracker has not started.
        """
        require_level(float(level))
        inner, outer = self._result(_band, operator.index(n), level).unbind(-3)
        return inner, outer

    def mesh(self, n: int = 642) -> tuple[Tensor, Tensor]:
        """The boundary as triangles, or in 2-D as edges.

        :param n: The number of vertices.
        :return: ``outline(n)``, and the indices ``(faces, dim)`` of each face's vertices.
        :raises ValueError: If ``n`` is not above ``dim``.
        :raises RuntimeError: If the tracker has not started.
        """
        from scipy.spatial import ConvexHull

        model = self._now().model
        if operator.index(n) <= model.axes.dim:
            raise ValueError(f"A mesh has at least {model.axes.dim + 1} points, not {n}.")
        directions = model.axes.spread(n, model.table)
        faces = torch.as_tensor(
            ConvexHull(directions.cpu().numpy()).simplices, device=directions.device
        ).long()
        inward = torch.linalg.det(directions[faces]).unsqueeze(-1) < 0
        return self.outline(n), self._handed_out(torch.where(inward, faces.flip(-1), faces))

    def contains(self, points: ArrayLike) -> Tensor:
        """Which points lie inside the outline.

        :param points: ``(..., dim)``
        :return: Booleans ``(...)``.
        :raises ValueError: If a point is not finite, or has another width.
        :raises RuntimeError: If the tracker has not started.
        """
        model, state = self._batch()
        points = as_floats(self._layout().by_name(points), "points", model.table.device)
        flat, shape = points.flatten(0, -2) if points.dim() > 2 else points, points.shape[:-1]
        chunks = association.against(model, state, self._checked(flat), False)
        inside = torch.cat([found.error <= 0 for found in chunks], -1)
        inside = (inside & (state.starts > 0)[:, None]).view(
            len(inside), *((0,) if points.shape == (0,) else shape)
        )
        return self._handed_out(inside if self._row is None else inside[0])

    def assign(self, points: ArrayLike) -> Tensor:
        """Share out one scan among the objects. Call it between ``predict`` and ``update``.

        :param points: ``(M, dim)``
        :return: ``(M,)``, the object that most probably gave each point, or -1 for clutter.
        :raises ValueError: If a point is not finite, or has another width.
        :raises RuntimeError: If the tracker has not started.
        """
        return self._handed_out(association.assign(*self._batch(), self._checked(points)))

    def _batch(self) -> tuple[Model, State]:
        model, state = self._now()[:2]
        return model, state if self._row is None else state.of(slice(self._row, self._row + 1))

    def _layout(self) -> Layout:
        now = self._now()
        return now.model.body.layout(now.model.axes.dim, now.columns)

    def _checked(self, points: ArrayLike) -> Tensor:
        model = self._now().model
        checked = self._layout().points(points, "points", model.table.device).detach()
        checked = checked.to(model.table.device).double()
        require_finite(checked, "the points", row_dims=1)
        return checked[:, : model.axes.dim]


def _position(model: Model, state: State) -> Tensor:
    return state.mean[:, model.position]


def _heading(model: Model, state: State) -> Tensor:
    return state.mean[:, 2]


def _rates(model: Model, state: State) -> Tensor:
    return model.motion.rates(model, state)


def _covariance(model: Model, state: State) -> Tensor:
    rows = state.root[:, : model.kinematic]
    return rows @ rows.mT


def _boundary(model: Model, state: State, n: int) -> tuple[Tensor, Tensor, Residuals]:
    """Rays ``(B, n, dim)`` in world axes, the radii ``(B, n, 1)``, and their linearisation."""
    if n < 1:
        raise ValueError(f"An outline has at least one point, not {n}.")
    rays = model.axes.spread(n, model.table) @ model.rotation(state).mT
    # Just inside the body, the residuals are linearised on the boundary.
    found = residuals(model, state, state.mean, rays * (1e-6 * state.size.unsqueeze(-1)))
    return rays, found.radius.clamp_min(0).unsqueeze(-1), found


def _outline(model: Model, state: State, n: int) -> Tensor:
    rays, radius, _ = _boundary(model, state, n)
    return state.mean[:, None, model.position] + rays * radius


def _band(model: Model, state: State, n: int, level: float) -> Tensor:
    rays, radius, found = _boundary(model, state, n)
    variance = (
        found.rest + _BLUR**2 * (found.variance - found.rest) + state_variance(found.design, state.root)
    )
    variance = variance + model.body.lasting_error**2 * found.normal.square().sum(-1)
    margin = NormalDist().inv_cdf((1 + level) / 2) * variance.sqrt().unsqueeze(-1)
    ends = torch.stack(((radius - margin).clamp_min(0), radius + margin), 1)
    return state.mean[:, None, None, model.position] + rays[:, None] * ends


def _mass(model: Model, state: State) -> tuple[Tensor, Tensor, Tensor]:
    """The centroid's offset ``(B, 1, dim)``, its derivative in each radius, and theirs in the state."""
    dim = model.axes.dim
    rays, radius, found = _boundary(model, state, 360 * (dim - 1) ** 2)
    volume = (radius**dim).sum(1, keepdim=True) / dim
    offset = (rays * radius ** (dim + 1)).sum(1, keepdim=True) / (volume * (dim + 1))
    return offset, (rays * radius - offset) * radius ** (dim - 1) / volume, found.design


def _centroid(model: Model, state: State) -> Tensor:
    return state.mean[:, model.position] + _mass(model, state)[0][:, 0]


def _centroid_covariance(model: Model, state: State) -> Tensor:
    _, slopes, design = _mass(model, state)
    jacobian = (slopes.mT @ design).slice_scatter(
        model.identity[model.position, model.position].expand(len(design), -1, -1), 2, 0, model.axes.dim
    )
    rows = torch.cat((jacobian @ state.root, state.root[:, model.velocity]), 1)
    covariance = rows @ rows.mT
    rotation, further = model.rotation(state), model.body.centre_variance(model, state)
    covariance[:, model.position, model.position] += (rotation * further[:, None]) @ rotation.mT
    return covariance


def _box(model: Model, state: State) -> Tensor:
    """``(B, 2, dim)``, the centre and the size."""
    return torch.stack(silhouette.bounding_box(model, state, 1e-9), 1)
