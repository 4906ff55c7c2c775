"""The labels of a prediction, by which it reads the targets, thresholds and noise that it is given."""

from typing import Any, NamedTuple

from .axes import Axes
from .columns import in_order_if_named, in_output_order
from .labels import aligned, aligned_vectors


class QueryLabels(NamedTuple):
    """What the points and the outputs of a prediction are called."""

    axes: Axes = ()
    #: ``None`` for one output at each point. For several, their names, or none if they have none.
    outputs: tuple[str, ...] | None = None
    #: The names of the points' columns, if the outputs are vectors in those coordinates.
    coordinates: tuple[str, ...] = ()

    def targets(self, values: Any, name: str) -> Any:
        """A labelled container of the prediction's shape in the prediction's order; any other as it is.

        :raises ValueError: If its labels are not those of the points, or it lacks an output.
        """
        if self.outputs is None:
            return aligned(values, self.axes, name)
        return aligned_vectors(in_output_order(values, self.outputs, None, self.coordinates), self.axes, name)

    def noise(self, values: Any) -> Any:
        """Likewise for variances, which several outputs may share."""
        if self.outputs is None or getattr(values, "ndim", 0) <= len(self.axes):
            return aligned(values, self.axes, "noise")
        return aligned_vectors(in_order_if_named(values, self.outputs), self.axes, "noise")
