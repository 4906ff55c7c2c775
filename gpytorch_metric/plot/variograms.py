"""The empirical semivariogram beside a model's."""

from typing import Any

from .. import diagnostics
from .canvas import array, axes, legend


def variogram(source: Any, *data: Any, ax: Any = None, title: str | None = None, **options: Any) -> Any:
    """The semivariance in each bin as a dot, larger for more pairs, and the model's as a line.

    :param source: The result of :func:`gpytorch_metric.diagnostics.variogram`, or its model or space.
    :param data: With a space, the points and the targets.
    :param ax: The axes to draw on; by default a new figure's.
    :param title: The title of the axes.
    :param options: Further arguments of that function, such as ``max_distance``.
    :return: The axes.
    :raises TypeError: For data or options beside a variogram that is already computed.
    """
    if not isinstance(source, diagnostics.Variogram):
        source = diagnostics.variogram(source, *data, **options)
    elif data or options:
        raise TypeError("This variogram is already computed. Pass data and options to diagnostics.variogram.")
    ax, distance, pairs = axes(ax, title), array(source.distance), array(source.pairs)
    sizes = 8 + 40 * (pairs / pairs.max()) ** 0.5
    handles = [ax.scatter(distance, array(source.semivariance), sizes, label="data", zorder=3)]
    if source.expected is not None:
        handles += ax.plot(
            distance, array(source.expected), color=handles[0].get_facecolor()[0], label="model"
        )
    handles.append(ax.axhline(source.variance, color="0.5", linestyle=":", label="variance of the residuals"))
    ax.update_datalim([(0, 0)])
    ax.autoscale_view()
    ax.set(xlabel="distance", ylabel="semivariance")
    ax.set_xlim(left=0, auto=True)
    ax.set_ylim(bottom=0, auto=True)
    legend(ax, handles)
    return ax
