"""The two halves of a step, for a track that has begun."""

from ..compute.sizes import require_memory
from . import motion, recovery, starting
from .scans import Scan
from .starting import Given
from .state import Progress

# In intervals. A longer step is a mistake, and its covariance may overflow.
_LONGEST = 1e12


def predicted(progress: Progress, given: Given, dt: float) -> Progress:
    """After ``dt``."""
    progress = starting.with_interval(progress, given, dt)
    assert progress.model is not None and progress.state is not None
    if dt > _LONGEST * (progress.model.interval or 1.0):
        raise ValueError(
            f"dt is {dt:g}, but scans have been {progress.model.interval:g} apart. Give the time since "
            "the last scan, in the same unit."
        )
    return progress._replace(state=motion.predict(progress.model, progress.state, dt))


def updated(progress: Progress, given: Given, scan: Scan) -> Progress:
    """After a scan with points."""
    model, state, dtype, waiting, total = progress[:5]
    assert model is not None and state is not None and total is not None
    require_memory(10.0 * scan.present.numel() * model.count, scan.points, "The scan", "Thin it out.")
    scan = scan if scan.points.device == state.mean.device else scan.to(state.mean.device)
    if waiting:
        state, waiting = starting.with_more_points(model, given, state, waiting, scan)
    state, weights, log_likelihood = recovery.update(model, given, state, scan)
    if model.settings.motion == "nose":
        state = starting.with_heading(model, state, scan, weights)
    return Progress(model, state, dtype, waiting, total + log_likelihood, weights)
