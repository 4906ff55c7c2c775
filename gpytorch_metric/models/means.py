"""Prior means that are given as a number, a function or a trend."""

import math
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral
from typing import Any, Self

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import ConstantMean, Mean
from torch import Tensor

from ..inference.module_copies import independent_copy
from ..inputs import as_floats, require_finite
from ..inputs.covariates import chosen_columns, covariates_at, place_of
from ..inputs.data import values_at
from ..inputs.schema import Schema
from ..kernels import IntrinsicMaternKernel
from ..saved.models import as_schema
from ..spaces import GraphEdges


class FixedMean(Mean):
    """A constant that training leaves alone."""

    def __init__(self, constant: Tensor) -> None:
        super().__init__()
        self.register_buffer("constant", constant)

    def forward(self, x: Tensor) -> Tensor:
        return self.constant.expand(x.shape[:-1])


class FunctionMean(Mean):
    """A function of the points. If it is a module, it is trained too."""

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        values = values_at(self.function, x, "the mean function")
        return values.expand(torch.broadcast_shapes(values.shape, x.shape[:-1]))


class Trend(Mean):
    r"""An intercept plus linear terms, whose coefficients are solved for: universal kriging.

    The mean is :math:`\beta_0 + \sum_j \beta_j h_j(x)` with a flat prior on :math:`\beta`, so every
    prediction carries the uncertainty of the coefficients, and every new observation updates them. The
    likelihood is that at the best coefficients. ``Trend()`` is ordinary kriging.

    Pass it as ``mean=``, or make it the ``mean_module`` of a subclass of ``ExactGP``. There a call of it
    gives the offset alone, since the coefficients belong to the posterior; anywhere else a call raises
    ``TypeError``.

    See section 2.7 of `Rasmussen and Williams (2006) <https://gaussianprocess.org/gpml/>`__.

    >>> x = torch.cat((gm.Sphere(2).random(50), 3000 * torch.rand(50, 1)), -1)  # place and height
    >>> y = 15 - 0.0065 * x[:, 3] + x[:, 2] + 0.1 * torch.randn(50)
    >>> place = gm.ChordalKernel(gm.Sphere(2), gm.Matern(1.5), active_dims=[0, 1, 2])
    >>> model = gm.MetricGP(x, y, ScaleKernel(place), mean=gm.Trend([3]))
    >>> slope, error = gm.fit(model).estimates["column 3"]
    >>> round(slope, 4), error < 1e-4
    (-0.0065, True)

    :param features: A function from points ``(..., n, D)`` to covariates ``(..., n, p)``, or a list of
        the points' columns, by name or by number. A kernel that is not to read those columns takes
        ``active_dims``. A categorical or text column has an effect for each level, such as ``soil[sand]``,
        against its first level.
    :param offset: A term whose coefficient is one, such as the logarithm of a count's exposure: a column by
        name or by number, or a function from points to ``(..., n)``.
    :raises ValueError: At a prediction or a fit, if the covariates are collinear or not finite, or
        for a level that the data lacks.
    :raises TypeError: If ``features`` is neither a function nor a list of columns, or ``offset`` neither a
        function nor a column.
    """

    #: Whether no model has taken it on that solves for its coefficients.
    is_loose = False

    def __init__(
        self,
        features: Callable[[Tensor], Any] | Sequence[str | int] = (),
        *,
        offset: Callable[[Tensor], Any] | str | int | None = None,
    ) -> None:
        super().__init__()
        if not (offset is None or callable(offset) or isinstance(offset, (str, Integral))):
            raise TypeError(
                "A Trend's offset is the name or the number of a column, or a function of the points. To use "
                "its values, make them a column of x."
            )
        self.offset = offset
        self.is_loose = True
        self.function = features if callable(features) else None
        self.chosen = [] if callable(features) else chosen_columns(features, "Trend")
        self.columns = Schema()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"columns": as_schema(state["columns"])})
        # Older pickles have no offset.
        self.offset = getattr(self, "offset", None)

    def forward(self, x: Tensor) -> Tensor:
        """The offset, or else zeros, ``(..., n)``, for points ``x``."""
        if self.is_loose:
            raise TypeError(
                "Here a Trend would be a mean of zero. Pass it as mean=, or make it the mean_module of a "
                "subclass of gpytorch_metric.ExactGP."
            )
        return self.known_part(x)

    def known_part(self, x: Tensor) -> Tensor:
        """The offset, or else zeros, at points ``x``.

        :meta private:
        """
        if (offset := self.offset) is None:
            return x.new_zeros(()).expand(x.shape[:-1])
        if callable(offset):
            return values_at(offset, x, "the trend's offset").expand(x.shape[:-1])
        return x[..., self._place(offset if isinstance(offset, str) else int(offset), x.shape[-1])]

    def reads_columns_alone(self) -> bool:
        """Whether it calls no function of the user's, which might depend on the batch.

        :meta private:
        """
        return self.function is None and not callable(self.offset)

    def with_columns(self, columns: Schema) -> Self:
        """This trend, now for points with these ``columns``.

        :param columns: Their names and levels.
        :meta private:
        """
        self.__dict__["columns"] = columns
        return self

    def factors(self) -> list[int]:
        """The places of the covariates that have levels.

        :meta private:
        """
        width = len(self.columns.levels)
        if not width:
            return []
        places = (self._place(column, width) % width for column in self.chosen)
        return [place for place in places if self.columns.levels[place]]

    def _terms(self) -> Iterator[tuple[str, str | int, float]]:
        """The name of each covariate, its column, and the number of the level that it indicates, or NaN."""
        known = self.columns
        for column in self.chosen:
            name = (
                column
                if isinstance(column, str)
                else known[self._place(column, len(known))]
                if known
                else f"column {column}"
            )
            levels = known.levels[self._place(column, len(known.levels))] if known.levels else None
            if levels is None:
                yield name, column, math.nan
            else:
                yield from (
                    (f"{name}[{levels.names[row]}]", column, levels.numbers[row]) for row in levels.seen[1:]
                )

    def features(self, x: Tensor) -> Tensor:
        """A column of ones and then the covariates, ``(..., n, 1 + p)`` in float64, for points ``x``.

        :param x: Points ``(..., n, D)``.
        :meta private:
        """
        if self.function is None:
            terms = list(self._terms())
            values = x[..., [self._place(column, x.shape[-1]) for _, column, _ in terms]]
            if self.columns.levels:
                numbers = values.new_tensor([number for *_, number in terms])
                values = values.where(numbers.isnan(), values == numbers)
        else:
            values = covariates_at(self.function, x, "trend")
        return torch.nn.functional.pad(values.double(), (1, 0), value=1.0)

    def names(self, count: int) -> list[str]:
        """What tables and errors call the ``count`` columns of ``features``.

        :param count: The number of features, with the intercept.
        :meta private:
        """
        if self.function is not None:
            return ["intercept", *(f"covariate {place}" for place in range(count - 1))]
        return ["intercept", *(name for name, *_ in self._terms())]

    def _place(self, column: str | int, width: int) -> int:
        return place_of(column, self.columns, width, "trend")


def default_mean(kernel: Kernel) -> Mean:
    """A learned constant; or zero for a flow on edges, which changes its sign with the direction."""
    spaces = (part.space for part in kernel.modules() if isinstance(part, IntrinsicMaternKernel))
    is_flow = any(isinstance(space, GraphEdges) for space in spaces)
    return mean_for(0.0) if is_flow else ConstantMean(batch_shape=kernel.batch_shape)


def mean_for(mean: Any) -> Mean:
    """The module for a model's ``mean`` argument."""
    if isinstance(mean, Trend):
        # It learns the names of its model's columns.
        return independent_copy(mean, shared=(mean.function, mean.offset))
    if isinstance(mean, Mean):
        return mean
    if callable(mean):
        return FunctionMean(mean)
    constant = as_floats(mean, "mean")
    if constant.dim():
        raise ValueError("mean must be None, one number, a function of the points or a GPyTorch mean.")
    require_finite(constant, "mean")
    return FixedMean(constant.detach().clone())
