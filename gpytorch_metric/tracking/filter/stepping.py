"""One step of the filter, from a tracker's options and its progress so far."""

from typing import NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ...compute import sizes
from ...compute.host import HOST, float64_device, on_host
from ...compute.sizes import require_memory
from . import doppler, motion, shapes, starting
from .geometry import BodyAxes
from .model import Body, Model, Motion, Progress
from .options import Hyperparameters
from .scans import (
    Layout,
    PerObject,
    Scan,
    Sensing,
    as_scan,
    by_index,
    first_columns,
    result_type,
    rows_by_label,
)
from .state import Given, Outcome, Settings, State

# In intervals. A longer step is a mistake, and its covariance may overflow.
_LONGEST = 1e12


class Setup(NamedTuple):
    """All of a tracker that scans do not change."""

    axes: BodyAxes
    settings: Settings
    body: Body
    motion: Motion
    hyperparameters: Hyperparameters
    #: The template's radii on the grid, with a mean of 1.
    template: Tensor
    given: Given
    #: The size of the batch, if there is one.
    objects: int | None

    @property
    def has_start(self) -> bool:
        """Whether the user gave enough for an estimate before the first scan."""
        return self.given.position is not None and self.given.size is not None

    def layout(self, columns: list[str] | None) -> Layout:
        return self.body.layout(self.axes.dim, columns)

    def working_device(self, home: torch.device) -> torch.device:
        """Where the filter runs for scans on a device. A few objects would not pay for their launches."""
        return HOST if (self.objects or 1) <= sizes.MOST_HOST_OBJECTS else float64_device(home)

    def model(self, device: torch.device, projection: Tensor | None = None) -> Model:
        axes, settings, body, movement, hyperparameters, template = self[:6]
        entries = 4.0 * settings.basis * (settings.basis + len(template))
        require_memory(entries, template, "The basis", "Lower basis.")
        table, projection = shapes.shape_table(
            axes, hyperparameters.kernel, settings.symmetry, settings.basis, template, projection
        )
        scales = hyperparameters.scales().to(device)
        return Model(axes, settings, body, movement, table.to(device), projection, scales, settings.interval)


def read(
    setup: Setup, progress: Progress, points: PerObject, sensing: Sensing, labels: ArrayLike | None = None
) -> tuple[Progress, Scan]:
    """The user's scan, checked; and the progress with its type and column names, if it is the first."""
    layout, noise = setup.layout(progress.columns), setup.hyperparameters.log_noise.exp().item()
    objects = setup.objects if labels is None else None
    first = points[0] if isinstance(points, list | tuple) and points else points
    arriving = first.device if isinstance(first, Tensor) else HOST
    if progress.model is None:
        progress = progress._replace(device=arriving)
    working = setup.working_device(arriving) if progress.model is None else progress.model.table.device
    if working == HOST and arriving != HOST:
        points, sensing, labels = on_host((points, sensing, labels))
    parts = layout.parts(points, objects, None if progress.model is None else working)
    scan = as_scan(parts, sensing.in_order_of(points), layout, noise, objects is not None)
    if setup.body.least_noise and scan.noise is not None:
        variances = scan.noise.diagonal(0, -2, -1)
        lacking = (setup.body.least_noise - variances.mean(-1, keepdim=True)).clamp_min(0)
        scan = scan._replace(noise=scan.noise + lacking.expand_as(variances).diag_embed())
    if progress.dtype is None and scan.points.shape[1]:
        progress = progress._replace(dtype=result_type(parts, noise), columns=first_columns(points))
    if labels is not None:
        labels = by_index(labels, points, "labels")
        scan = scan.shared_out(rows_by_label(labels, len(parts[0]), setup.objects or 1, scan.points.device))
    return progress, scan


def begun(setup: Setup, progress: Progress, scan: Scan | None) -> Progress:
    """With a first state, from a scan or from the given start alone."""
    if scan is None:
        assert setup.given.position is not None
        progress = progress._replace(device=setup.given.position.device)
        position = setup.given.position.to(setup.working_device(setup.given.position.device))
        scan = Scan(position[:, None], torch.zeros_like(position[:, :1]))
    model = setup.model(scan.points.device)
    state, waiting = starting.begin(model, setup.given, scan)
    nothing = scan.points.new_zeros(len(scan.points))
    return progress._replace(model=model, state=state, waiting=waiting, log_likelihood=nothing)


def advanced(setup: Setup, progress: Progress, dt: float, time: float, scan: Scan | None) -> Progress:
    """After ``dt``, which ends at ``time``, and then a scan, if there is one."""
    empty = scan is None or not scan.points.shape[1]
    if progress.state is None:
        if empty and not setup.has_start:
            return progress._replace(time=time, scanned=scan is not None)
        # A given position is that at time 0, or at the first absolute time.
        dt = 0.0 if setup.given.position is None else time - progress.start_time
        progress = begun(
            setup, progress._replace(time=time - dt, start_time=time - dt), None if empty else scan
        )
    progress = predicted(starting.with_interval(progress, setup.given, dt), dt)._replace(
        time=time, scanned=scan is not None
    )
    if scan is None:
        return progress
    if empty:
        return progress._replace(weights=None)
    model, state, _, waiting, total = progress[:5]
    assert model is not None and state is not None and total is not None
    scan = scan if scan.points.device == state.mean.device else scan.to(state.mean.device)
    if waiting:
        state, waiting = starting.with_more_points(model, setup.given, state, waiting, scan)
    state, weights, log_likelihood = updated(model, setup.given, state, scan)
    earlier = torch.full_like(total, torch.nan) if progress.last_seen is None else progress.last_seen
    return progress._replace(
        state=state,
        waiting=waiting,
        log_likelihood=total + log_likelihood,
        weights=weights,
        last_seen=earlier.masked_fill(scan.present[:, 0] > 0, time),
    )


def predicted(progress: Progress, dt: float) -> Progress:
    """The state after ``dt``. The caller moves the time on."""
    assert progress.model is not None and progress.state is not None
    if progress.model.interval and dt > _LONGEST * progress.model.interval:
        raise ValueError(
            f"dt is {dt:g}, but scans have been {progress.model.interval:g} apart. Give the time since "
            "the last scan, in the same unit."
        )
    return progress._replace(state=motion.predict(progress.model, progress.state, dt))


def updated(model: Model, given: Given, prior: State, scan: Scan) -> Outcome:
    """After a scan with points."""
    require_memory(10.0 * scan.present.numel() * model.count, scan.points, "The scan", "Thin it out.")
    prior, outcome = model.body.update(model, given, prior, scan)
    if scan.doppler is not None:
        outcome = doppler.update(model, outcome, scan)
    outcome = outcome._replace(state=motion.adapted(model, prior, outcome.state))
    return outcome._replace(state=model.motion.constrained(model, outcome, scan))
