"""The scene model: what is known of the place that the objects are in. This one knows nothing."""

import numpy as np
from scipy.spatial import KDTree

from ...linalg.host_autograd import host_array
from ..filter.model import Model
from ..filter.scans import Scan
from ..filter.state import State
from . import clustering, point_objects
from .clustering import Boxes, Cells, Clusters, Flags, Floats, Indices
from .records import Assignment, Cloud, Grouping, Sweep


class OpenScene:
    """Objects of any size, in any units."""

    #: Whether rays meet long flat sides, so that the returns of a grazed one are joined.
    has_flat_sides = False
    #: An object is a point while its scans have fewer points than this on average.
    resolved = point_objects.RESOLVED
    #: A track's gate may grow as if its radius were at least this.
    least_radius = 0.0

    def dim(self, model: Model) -> int:
        """The number of coordinates in which points are clustered."""
        return model.axes.dim

    def interval(self, model: Model) -> float:
        """The usual time between a sensor's scans."""
        return model.interval or 1.0

    def cloud(self, scan: Scan) -> tuple[Scan, Cloud]:
        """The scan with what the place tells of its points, and those that may be of objects."""
        points = host_array(scan.points[0])
        return scan, Cloud(np.arange(len(points)), points)

    def gap(self, cloud: Cloud, grouping: Grouping) -> float:
        """The least distance between objects, if the noise allows it."""
        # Where single points start tracks, the scan's density is that of the objects.
        return 0.0 if grouping.min_points < self.resolved else clustering.typical_gap(cloud.points)

    def rate_spread(self, model: Model, gap: float) -> float:
        """How much the range rates of neighbouring points of one object differ, apart from their noise."""
        return gap / (4 * self.interval(model))

    def single(self, groups: Clusters, state: State | None, boxes: Boxes | None) -> Flags:
        """Which clusters are small enough to be one object."""
        return np.ones(len(groups.sizes), bool)

    def split(self, groups: Clusters, tree: KDTree, cells: Cells, cloud: Cloud, gap: float) -> Clusters:
        """The clusters, with the objects set apart that are nearer to another than ``gap``."""
        return groups

    def solid(self, cloud: Cloud, scan: Scan, cluster: Indices, count: int) -> Flags | bool:
        """Which clusters may start a track, given that of each point."""
        return True

    def doubted(self, model: Model, state: State, boxes: Boxes) -> Flags:
        """Which tracks take only one cluster, and none that is too large."""
        return np.zeros(len(boxes.sharp), bool)

    def used(self, owner: Indices, cells: Cells, cloud: Cloud) -> Indices:
        """The points of the cloud that the filter is to use, given the track of each cell."""
        return np.arange(len(cloud.rows))

    def refuted(self, state: State, empty: Floats, scan: Scan) -> State:
        """The prior, given the share of each box that the sensor saw through or that is another object."""
        return state

    def compared(
        self,
        model: Model,
        prior: State,
        state: State,
        scan: Scan,
        assignment: Assignment,
        identity: Indices,
        now: Sweep,
        recent: tuple[Sweep, ...],
    ) -> State:
        """The state after a scan, given how its points lie against the same sensor's earlier scans."""
        return state

    def decided(
        self, model: Model, state: State, identity: Indices, now: Sweep, recent: tuple[Sweep, ...]
    ) -> Flags | bool:
        """Which tracks' motion is clear enough to confirm them."""
        return True

    def remembered(self, recent: tuple[Sweep, ...], now: Sweep) -> tuple[Sweep, ...]:
        """The scans that later ones are compared with."""
        return ()

    def are_two(self, state: State, boxes: Boxes, lower: Indices, higher: Indices) -> Flags:
        """Which pairs of overlapping tracks move so differently that they are two, if their clusters are."""
        return np.zeros(len(lower), bool)

    def possible(self, boxes: Boxes) -> Flags | bool:
        """Which tracks are small enough to go on."""
        return True

    def reported(self, state: State) -> Flags | bool:
        """Which tracks are objects, rather than parts of the place."""
        return True
