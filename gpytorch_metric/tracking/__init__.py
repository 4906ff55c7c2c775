"""Extended object tracking: pose, motion and an unknown star-convex shape from a few points a scan."""

from .estimate import Estimate, OrientedBox
from .files.recordings import Recording, read_scans
from .filter.shapes import box, polygon
from .multi import MultiTracker
from .tracker import ContourTracker, SurfaceTracker, Tracker

__all__ = [
    "ContourTracker",
    "Estimate",
    "MultiTracker",
    "OrientedBox",
    "Recording",
    "SurfaceTracker",
    "Tracker",
    "box",
    "polygon",
    "read_scans",
]
