"""What is known of road users before they are seen, and which class and heading their points suggest.

A road user is a rounded box of its class's size, stretched along its axes, plus the GP. Class and heading are
too far from Gaussian for the filter, so they are scored on a grid. When another pair clearly wins, the shape
starts again from it, and the motion is kept.
"""

import math
from typing import Any, NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ...inputs import as_floats, require_rows
from ...linalg.filtering import RootGaussian, root_of_sum
from ...special.normal import log_normal
from ..filter.geometry import TINY, Planar
from ..filter.model import Model
from ..filter.scans import Scan, median, per_object
from ..filter.state import Given, State, replaced


class _Class(NamedTuple):
    """In metres and seconds."""

    name: str
    length: float
    width: float
    height: float
    #: Its share of the traffic.
    share: float
    #: The speed that most of the class stay below.
    top_speed: float = math.inf


_BUS = _Class("bus", 12.0, 2.55, 3.2, 0.02)
_CLASSES = (
    _Class("pedestrian", 0.8, 0.7, 1.75, 0.2, top_speed=2.56),
    _Class("cyclist", 1.8, 0.7, 1.75, 0.1, top_speed=13.0),
    _Class("motorcycle", 2.2, 0.8, 1.6, 0.01),
    _Class("car", 4.1, 1.75, 1.55, 0.55),
    _Class("van", 5.2, 2.0, 2.2, 0.1),
    _Class("lorry", 7.5, 2.4, 3.0, 0.03),
    _BUS,
    _Class("articulated lorry", 16.5, 2.55, 3.8, 0.01),
    _Class("road train", 23.0, 2.55, 3.8, 0.002),
    _Class("road train", 34.0, 2.55, 3.8, 0.0005),
    _Class("road train", 50.0, 2.55, 3.8, 0.0002),
)
COUNT = len(_CLASSES)
#: In metres. A shorter flat side may as well be that of a car or a van.
SHORTEST_WALL = 6.0
# In metres, the mean length of the part of a wall that is in view, beyond the shortest.
_WALL_LENGTH = 10.0
# In metres, the mean thickness of a wall's points.
_WALL_THICKNESS = 0.35
# In metres, the range of a wall's heights.
_WALL_HEIGHT = 2.5
# The number of such walls for each road user.
_WALL_SHARE = 0.3
# That number for the walls that stand free, with no shadow at either end.
_FREE_WALL_SHARE = 0.03
# In metres, the span of heights from which a side may go on above a lidar's highest beam.
_TALL = 1.4
# The cosine between an end's normal and the line of sight from which that end gets points.
_FACING = 0.2
#: The standard deviation of a road user's length, width and height, as shares of those of its class.
SIZE_DEVIATIONS = (0.1, 0.07, 0.1)
#: In square metres, how points scatter about any outline: they come from bumpers, windows and wheels.
LEAST_ROAD_NOISE = 0.08**2
#: In metres, the lowest part of a road user, which goes when the ground is removed.
GROUND_CLEARANCE = 0.25
#: The deviation of roll and pitch, and their share of the angular acceleration: a road user stays upright.
UPRIGHT = 1e-6
#: The headings that are tried, over half a turn from the present one.
ANGLES = 36
#: The GP's standard deviation, as a share of the box's radius.
SHAPE_DEVIATION = 0.05
#: The number of the GP's basis directions, by dimension.
BASIS = {2: 24, 3: 60}
# The template is the unit ball of this norm.
_SQUARENESS = 10.0
# In radians, the standard deviation of a heading that the user gave.
_GIVEN_HEADING = 0.05
# In radians, the standard deviation of a heading that the points suggest.
_GUESSED_HEADING = 0.15
# In m/s, the standard deviation of a new pedestrian's or rider's velocity.
_SPEED = 10.0
# In m/s, the standard deviation of a new road user's vertical speed.
_VERTICAL_SPEED = 0.3
# In rad/s, the standard deviation of a new road user's turn rate.
_YAW_RATE = 0.2
# In m/s, the deviation of a new vehicle's velocity. Three of them are the speed of the fastest traffic.
_VEHICLE_SPEED = 20.0
# In metres, how far a whole side's points stop short of its ends.
_SHORTFALL = 0.15
# A scan of this many points is dense.
_DENSE = 30
# A scan's points count as at most this many independent ones for the heading.
_INDEPENDENT_POINTS = 8.0
# The share of the evidence for a heading that lasts from one scan to the next.
_KEPT = 0.8
# The share of the way by which a longer span raises the remembered one.
_RISE = 0.5
# The share of the way by which a shorter span lowers it. A part is hidden more often than added.
_FALL = 0.02
# A person's points fit a box at no heading in particular: this share of the way from the best to the mean.
_SHAPELESS = 0.1
# The standard deviations of the position within which a scan is the object's.
_GATE = 4.0
# In radians, the standard deviation from which a heading is unknown.
_LOST_HEADING = 0.7
# The log-odds by which another class or heading must win.
_MARGIN = 2.0
# The log-odds in favour of a heading that the user gave.
_GIVEN_ODDS = 12.0
# In metres, the growth of a span that shows a part which was hidden.
_REVEALED = 0.4
# The share of the points that may lie outside a box in the right place.
_SHARE_OUTSIDE = 0.1
#: In m/s, the standard deviation of the sideways speed at rest.
SLIP = 0.3
#: In radians, the standard deviation of the angle between heading and course.
SLIP_PER_SPEED = 0.05


def is_person(class_size: Tensor) -> Tensor:
    """``(..., 1)``, whether a class is under 1 m wide: of pedestrians or riders, who have no flat sides."""
    return class_size[..., 1:2] < 1


def template(directions: Tensor) -> Tensor:
    """The radii of a square or a cube with rounded corners."""
    return 1 / torch.linalg.vector_norm(directions, _SQUARENESS, -1)


#: The arguments of a ``Tracker`` for road users. The accelerations adapt from these; the first is per size.
OPTIONS: dict[str, Any] = {
    "template": template,
    "symmetry": "mirror",
    "interior": 0.5,
    "acceleration": 1.2,
    "angular_acceleration": 0.5,
    "forgetting": 0.1,
    "iterations": 1,
}


def _table(like: Tensor) -> Tensor:
    return like.new_tensor([each[1:] for each in _CLASSES])


def _nearest_class(sizes: Tensor) -> Tensor:
    return (sizes[:, :1] / _table(sizes)[:, 0]).log().abs().argmin(-1)


def probabilities(state: State) -> Tensor:
    """``(B, C + 1)``, the probability of each class and last of a structure, which never moves."""
    shares, structure = state.categories.tensor_split([-1], 1)
    # A given size, or one in a file of an earlier release, comes without evidence.
    known = torch.arange(COUNT, device=shares.device) == _nearest_class(state.class_size)[:, None]
    shares = torch.where(shares.sum(-1, keepdim=True) > 0, shares, known.to(shares))
    shares = torch.cat((shares, structure * state.sliding[:, 1:].clamp_max(1).square()), -1)
    return shares / shares.sum(-1, keepdim=True)


def by_name(shares: Tensor) -> dict[str, Tensor]:
    """``probabilities``, summed over the classes of one name."""
    named: dict[str, Any] = {}
    for name, share in zip([*(each.name for each in _CLASSES), "structure"], shares.unbind(-1), strict=True):
        named[name] = named.get(name, 0) + share
    return named


def size_variance(state: State) -> Tensor:
    """``(B, 3)``, the mean square by which the true class's length, width and height are off the present."""
    shares, sizes = state.categories[:, :-1], _table(state.size)[:, :3]
    squares = (shares[..., None] * (sizes - state.class_size[:, None]).square()).sum(1)
    return squares / (shares.sum(-1, keepdim=True) + TINY)


def as_given(size: ArrayLike | None, heading: ArrayLike | None, objects: int) -> Given:
    """The user's class size and first heading, checked. The rotation is about z alone, in 3-D too."""
    sizes = rotation = None
    if size is not None:
        sizes = as_floats(size, "size")
        sizes = per_object(sizes, (3 if sizes.shape[-1:] == (3,) else 2,), objects, "size")
        require_rows((sizes > 0).all(-1), "size", lambda _: "is not above zero. Give a length and a width.")
        sizes = torch.cat((sizes, _table(sizes)[_nearest_class(sizes), 2:3]), -1)[:, :3]
    if heading is not None:
        rotation = Planar().as_rotation(per_object(heading, (), objects, "heading"))
    return Given(rotation=rotation, class_size=sizes)


class _View(NamedTuple):
    """What one scan shows at each trial heading."""

    #: ``(B, A)``, in world axes.
    headings: Tensor
    #: ``(B, A + 1)``, see ``State``. The height is zero if the points have none.
    spans: Tensor
    #: ``(B, A)``, see ``State``.
    alignment: Tensor
    #: ``(B, A)``, the share of a length along each heading that lies across the line of sight.
    across: Tensor
    #: ``(B, M)``, the points that are not far from the rest.
    near: Tensor
    #: ``(B, 2)``, their median on the ground.
    middle: Tensor
    #: ``(B, 1)``, the noise variance on the ground.
    noise: Tensor
    #: ``(B, 2)``, see ``State``.
    ends_shown: Tensor


def _limits(values: Tensor, near: Tensor) -> tuple[Tensor, Tensor]:
    """The least and the greatest along the last dimension of the points ``near``; zero if there are none."""
    low, high = torch.where(near, values, math.inf).amin(-1), torch.where(near, values, -math.inf).amax(-1)
    return low.nan_to_num(posinf=0), high.nan_to_num(neginf=0)


def _unit(angles: Tensor) -> Tensor:
    return torch.stack((angles.cos(), angles.sin()), -1)


def heading_of(model: Model, state: State) -> Tensor:
    if model.axes.dim == 2:
        return state.mean[:, model.angle]
    return torch.atan2(state.reference[:, 1, :1], state.reference[:, 0, :1])


def _view(model: Model, scan: Scan, heading: Tensor) -> _View:
    present, ground = scan.present.unsqueeze(-1), scan.points[..., :2]
    middle = median(ground, present)
    offsets = ground - middle
    distances = torch.linalg.vector_norm(offsets, dim=-1, keepdim=True)
    near = ((present > 0) & (distances <= 10 * median(distances, present) + 1))[..., 0]
    count = near.sum(-1, keepdim=True)
    noise = model.noise.expand_as(heading)
    if scan.noise is not None:
        noise = (scan.noise[..., :2, :2].diagonal(0, -2, -1).mean(-1) * near).sum(-1, True) / count.clamp_min(
            1
        )

    headings = heading + torch.arange(ANGLES, dtype=heading.dtype, device=heading.device) * (math.pi / ANGLES)
    directions = _unit(headings)
    along = directions @ offsets.mT
    low, high = _limits(along, near[:, None])
    # In a dense scan, one stray point must not make a larger class.
    inner = _limits(along, near[:, None] & (along > low[..., None]) & (along < high[..., None]))
    low, high = (torch.where(count >= _DENSE, *pair) for pair in zip(inner, (low, high), strict=True))
    from_low, from_high, across = along - low[..., None], high[..., None] - along, torch.ones_like(low)
    faces = torch.ones_like(near[:, 0])
    clear = faces if scan.cut is None else ~(scan.cut & near).any(-1)
    if scan.sensor is None:
        to_side = from_low.minimum(from_high)
    else:
        sight = scan.sensor[..., :2] - middle
        sensor = (directions * sight).sum(-1)
        hidden = ((sensor > low) & (sensor < high))[..., None]
        to_side = torch.where((sensor < low)[..., None], from_low, from_high) + hidden * 1e3
        across = 1 - sensor.square() / (sight.square().sum(-1) + TINY)
        beyond_end, aside = (sensor - sensor.clamp(low, high))[:, 0], sensor[:, ANGLES // 2]
        faces = beyond_end.abs() > _FACING * torch.hypot(beyond_end, aside)
    to_edge = torch.minimum(*to_side.tensor_split(2, 1))
    closeness = 1 / (1 + to_edge.square() / (LEAST_ROAD_NOISE + noise[..., None]))
    mean_fit = ((closeness + 0.1).log() * near[:, None]).sum(-1) / count.clamp_min(1)
    alignment = (mean_fit * (count - 2).clamp(0, _INDEPENDENT_POINTS)).repeat(1, 2)

    heights = scan.points[..., 2] if model.axes.dim == 3 else scan.heights
    heights = heights if heights is None or scan.ground is None else heights - scan.ground
    bottom, top = (0 * heading[:, 0],) * 2 if heights is None else _limits(heights, near)
    spans = torch.cat(((high - low - noise.sqrt()).clamp_min(0), (top - bottom)[:, None]), -1)
    alignment, ends_shown = alignment - alignment.amax(-1, keepdim=True), torch.stack((faces, clear), -1)
    return _View(headings, spans, alignment, across, near, middle[:, 0], noise, ends_shown)


def _log_span(span: Tensor, side: Tensor, deviation: float, whole: Tensor | float, noise: Tensor) -> Tensor:
    """The log-density of the span of a side's points, which is the whole side or any part of it."""
    variance = (deviation * side).square() + _SHORTFALL**2 + 4 * noise
    entire = log_normal((span + _SHORTFALL - side).square(), variance).exp()
    part = torch.special.ndtr((side - span) * variance.rsqrt()) / side
    # The last term is for points of a neighbour, and prefers the largest class when none is large enough.
    return (whole * entire + (1 - whole) * part + 1e-3 / (1 + (span - side).square())).log()


def _scores(
    view: _View, spans: Tensor, alignment: Tensor, sizes: Tensor, odds: Tensor
) -> tuple[Tensor, Tensor]:
    """The log-probabilities ``(B, C, A)`` of the classes ``sizes`` ``(B, C, 3)`` at each trial heading.

    The second result is the part of them that is due to the width and the height.
    """
    length, width, height = sizes.split(1, -1)
    along, noise, whole = spans[:, None, :-1], view.noise[..., None], 0.6 * view.across[:, None]
    sideways, whole_sideways = along.roll(ANGLES // 2, -1), whole.roll(ANGLES // 2, -1)
    upwards = spans[:, None, -1:]
    tall = _log_span(upwards, height - GROUND_CLEARANCE / 2, SIZE_DEVIATIONS[2], 0.6, noise)
    section = _log_span(sideways, width, SIZE_DEVIATIONS[1], whole_sideways, noise) + tall * (upwards > 0)
    fit = torch.where(is_person(sizes), _SHAPELESS * alignment.mean(-1)[:, None, None], alignment[:, None])
    lengthwise = _log_span(along, length, SIZE_DEVIATIONS[0], whole, noise)
    return lengthwise + section + fit + odds.log()[:, None], section


def _wall_score(state: State, bus_section: Tensor) -> Tensor:
    """The log-probability ``(B, 1)`` of a structure, on the scale of ``_scores``.

    From abreast, a tall side shows neither its thickness nor its top, so these fit it as they fit a bus.
    """
    along, upwards = state.spans[:, :-1], state.spans[:, -1:]
    beyond, (faced, clear) = along - SHORTEST_WALL, (state.ends_shown > 0).split(1, -1)
    length = torch.where(beyond > 0, -beyond / _WALL_LENGTH - math.log(_WALL_LENGTH), -math.inf)
    thickness = -along.roll(ANGLES // 2, -1) / _WALL_THICKNESS - math.log(_WALL_THICKNESS)
    section = thickness - math.log(_WALL_HEIGHT) * (upwards > 0).to(along) + math.log(_WALL_SHARE)
    like_a_bus = clear & ~faced & ((upwards > _TALL) | (upwards == 0))
    section = torch.where(like_a_bus, section.minimum(bus_section + math.log(_FREE_WALL_SHARE)), section)
    return (length + section + state.alignment).logsumexp(-1, keepdim=True)


def _classes(given: Given, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The sizes ``(B, C, 3)`` that the objects may have, their priors ``(C,)``, and their top speeds."""
    table = _table(like)
    if given.class_size is not None:
        sizes = given.class_size.to(like)
        return (
            sizes[:, None].expand(len(like), 1, 3),
            like.new_ones(1),
            table[_nearest_class(sizes), 4:, None],
        )
    return table[:, :3].expand(len(like), -1, -1), table[:, 3], table[:, 4:]


def _turned(evidence: Tensor, steps: Tensor) -> Tensor:
    """Values for the trial headings, counted from a heading that is ``steps`` further on."""
    index = (torch.arange(ANGLES, device=steps.device) + steps) % ANGLES
    return torch.cat((evidence.gather(1, index), evidence[:, ANGLES:]), -1)


def _placed(
    model: Model, scan: Scan, near: Tensor, class_size: Tensor, heading: Tensor, known: bool
) -> State:
    """A body of this class at rest, that holds the points and lies behind them."""
    dim, objects = model.axes.dim, len(heading)
    turn = _GIVEN_HEADING if known else _GUESSED_HEADING
    rotation = model.axes.facing(torch.nn.functional.pad(_unit(heading[:, 0]), (0, dim - 2)))
    angle, reference = model.axes.from_rotation(rotation)
    origin = scan.points[:, :1]
    low, high = _limits(((scan.points - origin) @ rotation).mT, near[:, None])
    spare, behind = (class_size[:, :dim] - (high - low)).clamp_min(0) / 2, torch.zeros_like(low)
    if scan.sensor is not None:
        sensor = ((scan.sensor - origin) @ rotation)[:, 0]
        # At a grazing angle, a small error in the heading would put the body on the wrong side of its points.
        distance = torch.linalg.vector_norm(sensor, dim=-1, keepdim=True) + TINY
        behind = ((sensor.clamp(low, high) - sensor) / (distance * turn)).clamp(-1, 1)
    if dim == 3:
        behind = behind * behind.new_tensor([1, 1, 0])
    position = origin[:, 0] + (rotation @ ((low + high) / 2 + spare * behind).unsqueeze(-1)).squeeze(-1)

    size = class_size[:, :2].prod(-1, keepdim=True).sqrt() / 2
    tilt = [UPRIGHT] * (2 * (dim - 2))
    deviations = [*[1.0] * dim, *tilt, turn, *(_SPEED, _SPEED, _VERTICAL_SPEED)[:dim], *tilt, _YAW_RATE]
    root = model.identity.repeat(objects, 1, 1)
    root[:, : model.kinematic] *= size.new_tensor(deviations)[:, None]
    root[:, model.pose : model.pose + 2] *= torch.where(is_person(class_size), 1.0, _VEHICLE_SPEED / _SPEED)[
        ..., None
    ]
    root[:, model.position, model.position] = rotation * (spare + 0.3 * size)[:, None]
    mean = torch.nn.functional.pad(
        torch.cat((position, heading if dim == 2 else angle), -1), (0, model.count - model.pose)
    )
    count = near.sum(-1, keepdim=True)
    anchor = ((scan.points - position[:, None]) * near[..., None]).sum(1) / count.clamp_min(1)
    aligned, started = torch.full_like(near[:, 0], known), count[:, 0] > 0
    state = State.at_start(
        RootGaussian(mean, root),
        model.kinematic,
        reference,
        size,
        anchor,
        aligned,
        started,
        model.body.state_widths(),
    )
    return state._replace(class_size=class_size)


def first_state(model: Model, given: Given, scan: Scan) -> State:
    """The prior for a first scan, of the likeliest class and heading."""
    heading = scan.points.new_zeros(len(scan.points), 1)
    if given.rotation is not None:
        heading = heading + torch.atan2(given.rotation[:, 1, :1], given.rotation[:, 0, :1])
    view, (sizes, odds, _) = _view(model, scan, heading), _classes(given, heading)
    scores = _scores(view, view.spans, view.alignment, sizes, odds)[0]
    scores = scores if given.rotation is None else scores[..., :1]
    best = scores.flatten(1).argmax(1, keepdim=True)
    steps, class_size = (
        best % scores.shape[-1],
        sizes.take_along_dim((best // scores.shape[-1])[..., None], 1),
    )
    state = _placed(
        model, scan, view.near, class_size[:, 0], view.headings.gather(1, steps), given.rotation is not None
    )
    # `reclassified` adds this scan's alignment.
    return state._replace(spans=_turned(view.spans, steps), alignment=0 * view.alignment)


def speeds_by_heading(model: Model, state: State, headings: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The speeds along and across headings ``(B, A)``, and the variance with which the latter is zero."""
    ground, noses = slice(model.pose, model.pose + 2), _unit(headings)
    lefts = torch.stack((-noses[..., 1], noses[..., 0]), -1)
    velocity = state.mean[:, None, ground]
    variance = SLIP**2 + SLIP_PER_SPEED**2 * velocity.square().sum(-1)
    return (
        (noses * velocity).sum(-1),
        (lefts * velocity).sum(-1),
        variance + (lefts @ state.root[:, ground]).square().sum(-1),
    )


def without_size_evidence(state: State, objects: Tensor) -> State:
    """Drop what the vehicles among ``objects`` ``(B,)`` have shown of their size: they start again."""
    return state._replace(spans=torch.where(objects[:, None] & ~is_person(state.class_size), -1, state.spans))


def stretches(model: Model, state: State, mean: Tensor) -> tuple[Tensor, Tensor]:
    """The factors ``(B, dim)`` on the template, and their derivatives in their weights."""
    typical = state.class_size[:, : model.axes.dim] / (2 * state.size * model.table[0, -2])
    slope = typical * model.size_deviations
    return torch.addcmul(typical, slope, mean[:, model.stretch]).maximum(typical / 4), slope


def _misplaced(model: Model, state: State, scan: Scan, view: _View) -> Tensor:
    """Whether each box is in the wrong place because a part was hidden, and not because it moved."""
    body = ((scan.points - state.mean[:, None, model.position]) @ model.rotation(state))[..., :2]
    halves = (stretches(model, state, state.mean)[0] * state.size * model.table[0, -2])[:, :2]
    tolerance = _REVEALED + 2 * view.noise.sqrt()
    beyond = torch.where(view.near[..., None], body.abs() - halves[:, None], 0)
    many = (beyond > tolerance[..., None] / 2).sum(1) > _SHARE_OUTSIDE * view.near.sum(
        -1, keepdim=True
    ).double()
    spans, before = (values[:, : ANGLES : ANGLES // 2] for values in (view.spans, state.spans))
    revealed = (spans > before + tolerance) & ((beyond > 1.5 * tolerance[..., None]).sum(1) > 1)
    refuted = revealed | (many & (state.mean_weight < 1 - _SHARE_OUTSIDE) & (spans < 2 * halves))
    if scan.sensor is not None:
        # As much of the body is in view as ever, and yet the points are well behind a side that faces the
        # sensor.
        sight = ((scan.sensor - state.mean[:, None, model.position]) @ model.rotation(state))[..., :2]
        gap = halves - _limits((body * sight.sign()).mT, view.near[:, None])[1]
        error = torch.linalg.matrix_norm(state.root[:, :2, : model.kinematic])[:, None]
        whole = (spans > before - _SHORTFALL) & (
            view.near.sum(-1, keepdim=True) > state.hits.clamp_min(_INDEPENDENT_POINTS)
        )
        refuted = refuted | (whole & (sight[:, 0].abs() > halves) & (gap > tolerance + 3 * error))
    return refuted.any(-1)


def reclassified(model: Model, given: Given, state: State, scan: Scan) -> State:
    """The prior for a scan, with a new shape where the scan refutes the class, heading or place."""
    view = _view(model, scan, heading_of(model, state))
    misplaced = _misplaced(model, state, scan, view)
    # A few points far from the object say nothing about it.
    error = torch.linalg.matrix_norm(state.root[:, :2])[:, None]
    distance = torch.linalg.vector_norm(view.middle - state.mean[:, :2], dim=-1, keepdim=True)
    count, change = view.near.sum(-1, keepdim=True), view.spans - state.spans
    close_by = distance < model.body.outer_radius(model, state) + _GATE * error
    seen = (count > 0) & (close_by | (count >= (state.hits / 2).clamp_min(_INDEPENDENT_POINTS)))
    lost = torch.linalg.vector_norm(state.root[:, model.pose - 1], dim=-1) > _LOST_HEADING
    dropped = (state.spans[:, 0] < 0) | lost
    rate = torch.where(change > 0, _RISE, torch.full_like(change, _FALL))
    # From abreast, the width is out of view.
    rate[:, ANGLES // 2] *= (
        (change[:, ANGLES // 2] > 0) | view.ends_shown[:, 0] | (state.spans[:, 0] < SHORTEST_WALL)
    )
    spans = state.spans + seen * change * torch.where(dropped[:, None], 1, rate)
    alignment = torch.where(seen, _KEPT * state.alignment * ~lost[:, None] + view.alignment, state.alignment)
    # The ends of a short piece say nothing about those of a wall.
    ends_shown = state.ends_shown.maximum(view.ends_shown & (view.spans[:, :1] > SHORTEST_WALL))
    state = state._replace(spans=spans, alignment=alignment, ends_shown=ends_shown)

    sizes, odds, top_speeds = _classes(given, state.size)
    forward, sideways, variance = speeds_by_heading(model, state, view.headings)
    least_speed = (forward.abs() - 2 * variance.sqrt()).clamp_min(0)[:, None]
    too_fast = (least_speed / top_speeds).square()
    scores, sections = _scores(view, spans, alignment, sizes, odds)
    scores = scores - too_fast - 4 * torch.log1p(sideways.square() / (4 * variance))[:, None]
    if given.class_size is None:
        wall = _wall_score(state, sections[:, _CLASSES.index(_BUS)])
        each = torch.cat((scores.logsumexp(-1), wall), -1).detach()
        # The remembered length fades while it is out of view, which is no evidence of a shorter class.
        in_view = (view.spans[:, :1] >= spans[:, :1] / 2) | (state.categories[:, :1] == 0)
        state = state._replace(categories=torch.where(in_view, each.softmax(-1) + TINY, state.categories))
    # The filter itself follows small changes of the heading.
    close = (torch.arange(ANGLES, device=seen.device) + 2) % ANGLES <= 4
    scores = scores + _GIVEN_ODDS * ((state.aligned & ~lost)[:, None, None] & close)
    present_class = (sizes == state.class_size[:, None]).all(-1, keepdim=True)
    present = torch.where(present_class & close, scores, -math.inf).amax((1, 2))
    top, best = scores.flatten(1).max(1)
    backwards = ~state.aligned & (forward[:, 0] < -1 - 3 * variance[:, 0].sqrt())
    # A new start learns nothing of the velocity from its scan, so it must not follow another at once.
    ready = seen[:, 0] & ((state.starts == 1) | (state.seen > state.hits)[:, 0] | lost)
    rows = (((top > present + _MARGIN) | backwards | dropped | misplaced) & ready).nonzero()[:, 0]
    if not len(rows):
        return state

    old, steps = state.of(rows), (best[rows] % ANGLES)[:, None]
    # Of the two ways along an axis, take that of the motion, or else the nearer to the present heading.
    bias = 0.5 * torch.cos(steps * (math.pi / ANGLES))
    reverse = forward[rows].gather(1, steps) + bias < 0
    turn = (steps + ANGLES * reverse + ANGLES) % (2 * ANGLES) - ANGLES
    heading = view.headings[rows, :1] + turn.double() * (math.pi / ANGLES)
    new = _placed(model, scan.of(rows), view.near[rows], sizes[rows, best[rows] // ANGLES], heading, False)
    mean, root = new.mean.clone(), new.root.clone()
    # A box may have been in the wrong place because its velocity was wrong.
    speed = torch.linalg.vector_norm(old.mean[:, model.velocity], dim=-1)
    doubt = ((misplaced | dropped)[rows] * speed / 3)[:, None, None]
    mean[:, model.velocity] = old.mean[:, model.velocity]
    root[:, model.velocity, model.velocity] = root_of_sum(
        old.root[:, model.velocity], doubt * model.identity[model.velocity, model.velocity]
    )
    prior = old._replace(
        mean=mean,
        root=root,
        reference=new.reference,
        size=new.size,
        anchor=new.anchor,
        starts=old.starts + 1,
        seen=new.seen,
        class_size=new.class_size,
        spans=_turned(old.spans, steps),
        alignment=_turned(old.alignment, steps),
    )
    return replaced(state, rows, prior)
