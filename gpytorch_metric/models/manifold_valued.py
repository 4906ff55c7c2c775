"""Regression whose outputs are points of a manifold."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn, Self

import numpy as np
import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from ..compute.host import reads_in_float64, writes_in_float64
from ..inference.module_copies import independent_copy
from ..inputs import as_floats, as_tensor, device_of
from ..inputs.columns import column_names, in_column_order
from ..inputs.missing import HOW_TO_SKIP, masks_missing
from ..inputs.pairs import axes_of_points, paired_vectors
from ..predictions.on_manifold import ManifoldNormal, PredictedPart, coordinate_scale
from ..spaces import as_space
from ..spaces.base import point_set
from ..spaces.output_coordinates import OutputCoordinates, output_coordinates
from . import checkpoints
from .means import Trend
from .metric_gp import MetricGP
from .outputs import output_count
from .transaction import change_data, change_hyperparameters, lock_of

_KIND = "manifold-valued"


class ManifoldValuedGP(nn.Module):
    r"""An exact GP whose outputs are angles, directions, rotations, poses or positive definite matrices.

    The outputs' coordinates :math:`\phi(y)`, such as a rotation's nine entries or a matrix's logarithm, share
    one kernel. The prediction is the point nearest their posterior mean :math:`\mu`. The errors of
    :math:`E` coordinates, each of variance :math:`v`, lie in the :math:`d` tangent directions, so the mean
    variance along those is

    .. math:: \frac{E}{d} \, \frac{v}{\rho^2}.

    On a compact space :math:`\rho` is the length of :math:`\mu` along the prediction, as a share of the
    whole; elsewhere it is one. ``fit`` also learns how that variance is shared among the directions.

    >>> rotations, time = gm.SpecialOrthogonal(3), torch.linspace(0, 10, 60)
    >>> turns = rotations.from_rotvec(time[:, None] * torch.tensor([0.0, 0.6, 0.8]) + torch.randn(60, 3) / 50)
    >>> smooth, rough = (ScaleKernel(gm.ChordalKernel(gm.Euclidean(1), gm.Matern(nu))) for nu in (2.5, 0.5))
    >>> model = gm.ManifoldValuedGP(time, turns, smooth + rough, rotations)
    >>> result = gm.fit(model)
    >>> model([2.5, 7.5]).mean.shape
    torch.Size([2, 9])

    :param x: Inputs ``(n, D)``, as for :class:`MetricGP`; ``None`` to start without data.
    :param y: Points ``(n, D)`` of ``space``.
    :param kernel: A kernel of the inputs, with one output and no batch.
    :param space: The space of the outputs.
    :param noise: As for :class:`MetricGP`: the *variance* along each tangent direction, in the units of the
        space's distance. For matrices, that of their logarithms.
    :param window: The most observations to keep.
    :raises ValueError: For an output off its space, or data that :class:`MetricGP` refuses.
    :raises TypeError: For a space whose points cannot be outputs, or a kernel with a batch or tasks.
    """

    @writes_in_float64
    def __init__(
        self, x: Any, y: Any, kernel: Kernel, space: Any, noise: Any = None, *, window: int | None = None
    ) -> None:
        super().__init__()
        self.space = point_set(as_space(space))
        if isinstance(kernel, Kernel) and (kernel.batch_shape or output_count(kernel) is not None):
            raise TypeError(
                "The coordinates of an output share one kernel of the inputs. Pass one without a batch_shape "
                "or tasks, such as ScaleKernel(ChordalKernel(Euclidean(1), Matern(1.5)))."
            )
        self._target_columns = column_names(y)
        x, targets, noise = (x, None, noise) if y is None else self._read(x, y, noise)
        #: A ``MetricGP`` for each angle of a torus, for a pose's position and its rotation, or else for all.
        #: The first has the given kernel, and the others have copies.
        self.parts: Any = nn.ModuleList()
        for index, coordinates in enumerate(self._coordinates):
            if index:
                kernel = independent_copy(kernel)
            part = MetricGP(x, targets and targets[index], kernel, Trend(), noise, window=window)
            self.parts.append(part)
            like = next(part.parameters(), torch.empty(0, device=part.data_device()))
            identity = torch.eye(coordinates.count, dtype=like.dtype, device=like.device)
            self.register_buffer(f"error_shape_{index}", identity)
        self.eval()

    @reads_in_float64
    def forward(self, x: Any) -> ManifoldNormal:
        """The posterior of the function.

        :param x: Inputs ``(..., m, D)``.
        :return: The prediction.
        :raises ValueError: For an input off its space, one that is not finite, or a wrong width.
        """
        return self._predict(x, lambda part, rows: part(rows))

    @reads_in_float64
    def response(self, x: Any, noise: Any = None) -> ManifoldNormal:
        """The distribution of a new reading: the posterior with the noise.

        :param x: Inputs ``(..., m, D)``.
        :param noise: Their noise variances ``(m,)``, for a model that has one for each point.
        :return: The prediction.
        :raises ValueError: For an input off its space, one that is not finite, or a wrong width.
        """
        options = {} if noise is None else {"noise": noise}
        return self._predict(x, lambda part, rows: part.likelihood(part(rows), **options))

    @writes_in_float64
    def observe(self, x: Any, y: Any, noise: Any = None) -> Self:
        """Add observations in place, without a refit.

        :param x: One input, or inputs ``(m, D)``.
        :param y: Their outputs ``(m, D)``.
        :param noise: Their noise variances, in place of the model's.
        :return: This model.
        :raises ValueError: For data that the constructor would refuse. Nothing has then changed.
        """
        with lock_of(self):
            x, targets, noise = self._read(x, y, noise)
            pairs = zip(self.parts, targets, strict=True)
            self._change_all([partial(part.observe, x, values, noise) for part, values in pairs])
            self._target_columns = self._target_columns or column_names(y)
        return self

    @writes_in_float64
    def forget(self, indices: Any) -> Self:
        """Drop observations in place, without a refit.

        :param indices: Their current rows: a number, a list, a slice or a mask.
        :return: This model.
        :raises IndexError: If there is no such row.
        """
        with lock_of(self):
            self._change_all([partial(part.forget, indices) for part in self.parts])
        return self

    def checkpoint(self) -> dict[str, Any]:
        """The hyperparameters and the data, for ``torch.save`` and ``torch.load(weights_only=True)``.

        :return: A dictionary of tensors on the CPU, lists and numbers.
        """
        with lock_of(self):
            state = {
                "format_version": checkpoints.FORMAT_VERSION,
                "kind": _KIND,
                "space": self._description(),
                "target_columns": self._target_columns,
                "parts": [part.checkpoint() for part in self.parts],
                "error_shapes": [checkpoints.stored(shape) for shape in self.buffers(recurse=False)],
            }
        return checkpoints.sealed(state)

    def load_checkpoint(self, state: Mapping[str, Any]) -> Self:
        """Take over a ``checkpoint`` of a model that was built alike, whatever data this one holds.

        :param state: The checkpoint, on any device. The model keeps its own, and takes its float type.
        :return: This model.
        :raises ValueError: If the checkpoint is damaged or of another model. Nothing has then changed.
        """

        def load() -> None:
            if state["space"] != self._description():
                raise ValueError(f"its outputs are on {state['space']}, not on {self.space!r}")
            for part, saved in zip(self.parts, state["parts"], strict=True):
                part.load_checkpoint(saved)
            self.set_error_shapes(state["error_shapes"])
            self._target_columns, self.training = state["target_columns"], self.parts[0].training

        change_hyperparameters(self, lambda: checkpoints.load_checked(state, _KIND, load))
        return self

    def freeze(self) -> NoReturn:
        """Refuse: the nearest point comes from a decomposition, which an export cannot hold.

        :return: Never.
        :raises TypeError: Always.
        """
        raise TypeError(
            "A ManifoldValuedGP cannot be frozen. Exact models can, such as a MetricGP of the entries."
        )

    def set_error_shapes(self, shapes: Sequence[Tensor]) -> None:
        """Replace the covariance of each part's coordinates, which counts only up to a factor.

        :param shapes: A matrix ``(count, count)`` for each part.
        :meta private:
        """
        for (name, old), shape in zip(list(self.named_buffers(recurse=False)), shapes, strict=True):
            setattr(self, name, shape.to(old.device, copy=True))

    def __copy__(self) -> Self:
        """A model with these very hyperparameters and its own data."""
        return copy.deepcopy(self, {id(parameter): parameter for parameter in self.parameters()})

    @property
    def _coordinates(self) -> list[OutputCoordinates]:
        return output_coordinates(self.space)

    def _description(self) -> list[Any]:
        return [type(self.space).__name__, *np.hstack(list(vars(self.space).values())).tolist()]

    def _read(self, x: Any, y: Any, noise: Any) -> tuple[Any, list[Tensor], Any]:
        """The inputs, each part's targets ``(count, n)``, and the noise, in one order."""
        x, y, noise = paired_vectors(x, in_column_order(y, self._target_columns, "y"), noise)
        points = as_floats(y, "y", x.device if isinstance(x, Tensor) else device_of(self)).detach()
        points = (
            points.reshape(-1, 1) if self.space.width == 1 and points.dim() < 2 else torch.atleast_2d(points)
        )
        missing = points.isnan().any(-1)
        if skips := masks_missing() and bool(missing.any()):
            # Any point stands in, so that errors name the rows as they were given.
            generator = torch.Generator().manual_seed(0)
            stand_in = self.space.random(1, generator=generator, dtype=points.dtype).to(points.device)
            points = torch.where(missing.unsqueeze(-1), stand_in, points)
        try:
            self.space.check_points(points)
        except ValueError as error:
            hint = f" {HOW_TO_SKIP}" if not skips and missing.any() else ""
            raise ValueError(f"y must hold points of {self.space!r}. {error}{hint}") from None
        shape = (len(x),) if isinstance(x, (list, tuple)) else tuple(getattr(x, "shape", ()))
        is_one_point = len(shape) < 2 and len(points) == 1
        if points.dim() > 2 or len(shape) > 2 or not (is_one_point or shape[:1] == points.shape[:1]):
            raise ValueError(
                f"x has shape {shape}, and y has shape {tuple(points.shape)}. Pass one row of y for each "
                "input, with no batch."
            )
        parts = self._coordinates
        columns = self.space.geodesics().project(points.double()).split([part.width for part in parts], -1)
        targets = [
            part.embed(rows) * coordinate_scale(part) for part, rows in zip(parts, columns, strict=True)
        ]
        if skips:
            targets = [values.masked_fill(missing.unsqueeze(-1), torch.nan) for values in targets]
        return x, [values.mT.to(points.dtype).contiguous() for values in targets], noise

    def _change_all(self, changes: Sequence[Callable[[], object]]) -> None:
        """Make one change to the data of each part: all, or none."""

        def from_part(index: int) -> None:
            changes[index]()
            if index + 1 < len(changes):
                change_data(self.parts[index + 1], partial(from_part, index + 1))

        change_data(self.parts[0], partial(from_part, 0))

    def _predict(self, x: Any, ask: Callable[[MetricGP, Any], Any]) -> ManifoldNormal:
        axes = axes_of_points(x)
        # The parts' batch is that of the coordinates, so the inputs go to them as one list.
        rows = tuple(x.shape[:-1]) if getattr(x, "ndim", 0) > 2 else None
        x = x if rows is None else as_tensor(x, "x", device_of(self)).flatten(0, -2)
        with lock_of(self):
            parts = [
                PredictedPart(
                    coordinates, ask(part, x), shape.to(part.data_device(), torch.float64, copy=True)
                )
                for coordinates, part, shape in zip(
                    self._coordinates, self.parts, self.buffers(recurse=False), strict=True
                )
            ]
        if parts[0].normal.mean.dim() < 2:
            raise ValueError(
                "A ManifoldValuedGP has no prior mean to predict from. Give it data with observe, and call "
                "it in evaluation mode."
            )
        shape = torch.Size(rows or parts[0].normal.event_shape)
        return ManifoldNormal(self.space, parts, shape).with_labels(axes, self._target_columns)
