"""Extended object tracking: pose, motion and an unknown star-convex shape from a few points a scan."""

from .estimate import Category, Estimate, OrientedBox
from .files.recordings import Recording, read_scans
from .filter.sensors import Sensor
from .filter.shapes import box, polygon
from .multi import MultiTracker
from .scoring import Scores, score
from .tracker import ContourTracker, SurfaceTracker, Tracker

__all__ = [
    "Category",
    "ContourTracker",
    "Estimate",
    "MultiTracker",
    "OrientedBox",
    "Recording",
    "Scores",
    "Sensor",
    "SurfaceTracker",
    "Tracker",
    "box",
    "polygon",
    "read_scans",
    "score",
]
