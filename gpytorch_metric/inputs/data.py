"""Bring a user's inputs, targets and noise into GPyTorch's shapes, or say what is wrong with them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..compute.batches import broadcast
from ..compute.transforms import is_readable
from .checks import require_finite, require_rows
from .columns import column_names as column_names
from .containers import as_floats, as_tensor
from .functionals import Average, Gradient
from .missing import HOW_TO_SKIP, masks_missing
from .schema import Schema, in_model_order

Inputs = tuple[Tensor, ...]

_SEVERAL_OUTPUTS = (
    " Several outputs go in rows, as y.T, with a kernel of that batch_shape; or in columns, with a "
    "MultitaskKernel."
)
_MATRICES = "If each point is a matrix, convert them with the space's from_matrix."

# Rounding may lose whole units up to this share of a column's range.
_COLUMN_ROUNDING = 1e-6
# It may lose anything up to this share of the widest range.
_EXTENT_ROUNDING = 1e-2
# Targets may always be rounded by this much, unless that is large against the range of all of them.
_SINGLE_ROUNDING = 1e-3
# A coordinate that is rounded by more than this is far from its origin.
_OFFSET_ROUNDING = 1e-4
# This many new targets do not lie close together by chance, so their range is a signal.
_TARGETS_WITH_A_RANGE = 8


def separate_inputs(inputs: Any, count: int | None) -> Sequence[Any]:
    """Tell a list of a model's ``count`` inputs from a list of rows."""
    several = (
        isinstance(inputs, (list, tuple)) and bool(inputs) and all(isinstance(x, Tensor) for x in inputs)
    )
    return inputs if several and count in (None, len(inputs)) else (inputs,)


def as_inputs(
    inputs: Sequence[Any],
    known: Sequence[Tensor] | None,
    device: torch.device | None,
    schema: Schema | None = None,
    are_observed: bool = False,
) -> Inputs:
    """Finite tensors of shape ``(..., n, D)``, with the widths of the ``known`` inputs.

    :param schema: What the model knows of its columns, by which tables, dates and text are read.
    :param are_observed: Whether these are new data, which may bring a level that was only declared.
    """
    for x in inputs:
        if isinstance(x, (Average, Gradient)):
            raise TypeError(
                f"Points are needed here, and not a {type(x).__name__}. MetricGP and ExactGP take one in a "
                "call, in observe and in get_fantasy_model; VecchiaGP predicts an Average."
            )
    if known is not None and len(inputs) != len(known):
        raise TypeError(f"The model takes {len(known)} input tensors, but got {len(inputs)}.")
    if schema is not None:
        width = None if known is None else known[0].shape[-1]
        inputs = [schema.read(x, width) for x in inputs]
    names = () if schema is None else schema.names
    tensors = tuple(
        _as_rows(as_tensor(x, "x", device), None if known is None else known[index], names)
        for index, x in enumerate(inputs)
    )
    if schema is not None and schema.levels:
        schema.require_levels(tensors[0], are_observed)
    if any(x.shape[-2] != tensors[0].shape[-2] for x in tensors[1:]):
        raise ValueError(f"The inputs have {[x.shape[-2] for x in tensors]} rows. Give each the same number.")
    return tensors


def _as_rows(x: Tensor, known: Tensor | None, names: Sequence[str]) -> Tensor:
    width = 1 if known is None else known.shape[-1]
    if x.dim() < 2:
        x = x.reshape(-1, width) if x.numel() in (0, width) else x.reshape(-1, 1)
    if known is not None:
        if x.shape[-1] != width == x.shape[-2] * x.shape[-1] and x.shape[-1] > 1:
            raise ValueError(
                f"x has shape {tuple(x.shape)}, but the model's points have {width} numbers. {_MATRICES}"
            )
        if x.shape[-1] != width:
            raise ValueError(
                f"Every row of x has {x.shape[-1]} numbers, but the model's points have {width}. Pass shape "
                f"(n, {width}), converted in the same way as the training points."
            )
        if x.device != known.device:
            raise ValueError(f"x is on {x.device} and the model on {known.device}. Move one with .to().")
    if x.is_floating_point():
        require_finite(x, "x", row_dims=1, columns=names)
    return x


def like_inputs(inputs: Inputs, known: Sequence[Tensor]) -> Inputs:
    """The inputs in the float types of the ``known`` ones."""
    return tuple(
        _like(x, old) if old.is_floating_point() else x for x, old in zip(inputs, known, strict=True)
    )


def _like(x: Tensor, old: Tensor) -> Tensor:
    if x.dtype == old.dtype:
        return x
    rounded = x.to(old.dtype)
    if x.element_size() > old.element_size() and is_readable(x) and x.numel():
        _require_sharp(x.detach().double(), rounded.detach(), old.detach())
    return rounded


def like_targets(y: Tensor, known: Tensor) -> Tensor:
    """Targets in the float type of the ``known`` ones, unless that would round away their signal."""
    if y.element_size() <= known.element_size() or not y.numel():
        return y.to(known.dtype)
    rounded = y.to(known.dtype)
    exact = y.detach().flatten()
    error = (rounded.detach().flatten() - exact).nan_to_num().abs().max().item()
    spread = _spread(exact)
    # The range of one new target may be that of its own rounding, as in a stream of equal readings.
    if error > (_SINGLE_ROUNDING if spread == 0 else spread * _EXTENT_ROUNDING):
        varies = spread > 1e-12 * exact.nan_to_num().abs().max()
        if not (varies and len(exact) >= _TARGETS_WITH_A_RANGE and error > _SINGLE_ROUNDING):
            spread = _spread(torch.cat((exact, known.detach().flatten().to(exact))))
        if error > spread * _EXTENT_ROUNDING:
            raise ValueError(
                f"The targets vary by {spread:g}, and {known.dtype} would round them by {error:g}. Keep the "
                "model in float64 with model.double(), or subtract an offset from the targets."
            )
    return rounded


def _spread(values: Tensor) -> float:
    present = values[~values.isnan()]
    return (present.max() - present.min()).item() if len(present) else 0.0


def _ranges(*points: Tensor) -> Tensor:
    low, high = torch.cat([side.flatten(0, -2) for side in points]).aminmax(dim=0)
    return high - low


def _require_sharp(x: Tensor, rounded: Tensor, old: Tensor) -> None:
    """Refuse rounding that is large against the distances between points, as with Unix times."""
    errors, spreads = (rounded - x).abs(), _ranges(x)
    extent = spreads.max()
    # Copies of one point have no distances to blur.
    distinct = extent > 1e-12 * x.abs().max()
    # A column far from its origin, such as a date, has a scale of its own, however wide the others are.
    offset = (errors > _OFFSET_ROUNDING) & (spreads > 1e-12 * x.abs())
    # The old points only widen the ranges, so ordinary input needs no pass over them.
    suspect = distinct & (errors > extent * _EXTENT_ROUNDING) | offset & (errors > spreads * _EXTENT_ROUNDING)
    if not ((errors > 0.5) | suspect).any():
        return
    ranges = _ranges(old.to(x.device), x)
    blurred = errors > (ranges * _COLUMN_ROUNDING).clamp_min(0.5)
    blurred |= distinct & (errors > ranges.max() * _EXTENT_ROUNDING)
    blurred |= offset & (errors > ranges * _EXTENT_ROUNDING)
    require_rows(
        ~blurred.any(-1),
        "x",
        lambda index: (
            f"is {x[index].tolist()}, which the model's {old.dtype} would round by "
            f"{errors[index].max().item():g}. Call model.double(), or subtract an origin from such a column."
        ),
    )


def points_for(model: Any, points: Any, name: str, device: torch.device | None = None) -> Tensor:
    """A user's points as floats, with the columns of a table in the order of the ``model``'s."""
    return as_floats(in_model_order(points, model), name, device)


def as_targets(
    targets: Any,
    x: Tensor,
    name: str = "y",
    tasks: int | None = None,
    allow_missing: bool = False,
    batch_of_one: bool = False,
    allow_infinite: bool = False,
) -> Tensor:
    """Finite floats, one for each row of ``x``, or one row of ``tasks`` for each.

    :param batch_of_one: Whether a tensor of shape ``(1, 1)`` is a batch of one target, and not a column.
    """
    y, count = as_floats(targets, name, x.device), x.shape[-2]
    y = y if y.dim() else y.unsqueeze(0)
    one_row_table = y.dim() == x.dim() and not (batch_of_one and isinstance(targets, Tensor))
    if tasks is None and y.shape[-2:] == (count, 1) and (count != 1 or one_row_table):
        y = y.squeeze(-1)
    if tasks is not None and count == 1 and y.shape == (tasks,):
        y = y.unsqueeze(0)
    event = (count,) if tasks is None else (count, tasks)
    if y.shape[-len(event) :] != event:
        if x.dim() > 2 and y.shape[:1] == x.shape[:1] and y.numel() == len(x) * (tasks or 1):
            raise ValueError(
                f"x has shape {tuple(x.shape)}, which is a batch of sets of {count} points, but {name} has "
                f"shape {tuple(y.shape)}. {_MATRICES}"
            )
        first = min(count, y.shape[-1] if y.dim() == 1 else count)
        missing = f", so row {first} has no partner" if y.dim() == 1 and tasks is None else ""
        columns = tasks is None and y.dim() > 1 and y.shape[-2] == count
        several = _SEVERAL_OUTPUTS if columns else ""
        each = "successes and trials, or a lower and an upper bound," if allow_infinite else "one value"
        if tasks is None and y.dim() > 1 and y.numel() == count:
            several = f" Flatten a gridded {name} in the order of the points, or pass x as a grid too."
        raise ValueError(
            f"x has {count} rows, but {name} has shape {tuple(y.shape)}{missing}. Pass shape {event}: {each} "
            f"for each point.{several}"
        )
    if y.device != x.device:
        raise ValueError(f"{name} is on {y.device} and x on {x.device}. Move one with .to().")
    missing_allowed = allow_missing or (name == "y" and masks_missing())
    try:
        known = y.masked_fill(y.isinf(), 0) if allow_infinite else y
        require_finite(
            known.masked_fill(y.isnan(), 0) if missing_allowed else known, name, row_dims=len(event) - 1
        )
    except ValueError as error:
        if name != "y" or missing_allowed or not y.isnan().any():
            raise
        bounds = " An open bound is -inf or inf." if allow_infinite else ""
        raise ValueError(f"{error}{bounds} {HOW_TO_SKIP}") from None
    return y


def as_noise(noise: Any, x: Tensor, components: int | None = None) -> Tensor:
    """One variance for each row of ``x``; a single number stands for all.

    :param components: Where each row has several outputs, how many variances it may have instead. They come
        as ``(n, components)``, and are given back as one vector.
    """
    noise, count = as_floats(noise, "noise", x.device), x.shape[-2]
    if components and noise.dim() == 2 - (count == noise.dim() == 1) and noise.shape[-1] > 1:
        if noise.numel() == count * components and noise.shape[-1] == components:
            require_finite(noise, "noise")
            return noise.flatten()
        if noise.shape[-1] != count or noise.shape == x.shape:
            each = f", or ({count}, {components}) for each component, which on the globe are east and north"
            raise ValueError(
                f"noise has shape {tuple(noise.shape)}. Pass ({count},) for one variance at each point"
                f"{each if components > 1 else ''}."
            )
    return as_targets(noise.expand(count) if noise.dim() == 0 else noise, x, "noise")


def common_batch(*shapes: Sequence[int]) -> torch.Size:
    """The batch shape of old and new data together."""
    try:
        return broadcast(*shapes)
    except ValueError:
        raise ValueError(
            f"The batch shapes of the data, {[tuple(shape) for shape in shapes]}, do not broadcast. Put new "
            "batch dimensions in front of the model's."
        ) from None


def in_output_rows(values: Any, x: Tensor, outputs: Callable[[], torch.Size], name: str) -> Any:
    """One point may come with one number for each output of a batch. Any other ``values`` stay as given."""
    if x.shape[:-1] != (1,):
        return values
    each = as_tensor(values, name, x.device)
    return each.unsqueeze(-1) if each.numel() > 1 and each.shape == outputs() else values


def as_observations(
    x: Any,
    y: Any,
    known: Sequence[Tensor] | None,
    device: torch.device | None,
    tasks: int | None = None,
    count: int | None = 1,
    batch_of_one: bool = False,
    schema: Schema | None = None,
    outputs: Callable[[], torch.Size] = torch.Size,
    allow_infinite: bool = False,
) -> tuple[Inputs, Tensor]:
    """New inputs and targets for a model that holds the ``known`` inputs, or else takes ``count``.

    :param outputs: Gives the batch shape of the model's kernel.
    """
    inputs = as_inputs(
        separate_inputs(x, count if known is None else len(known)), known, device, schema, True
    )
    if known is None and inputs[0].shape[-1] == 1 and as_tensor(y, "y").numel() == (tasks or 1):
        # With nothing to compare it with, a flat x beside a single target is a single point.
        inputs = tuple(column.mT for column in inputs)
    y = in_output_rows(y, inputs[0], outputs, "y") if tasks is None else y
    return inputs, as_targets(
        y, inputs[0], tasks=tasks, batch_of_one=batch_of_one, allow_infinite=allow_infinite
    )


def values_at(function: Callable[[Tensor], Any], x: Tensor, name: str) -> Tensor:
    """Call a user's function that gives one finite number for each row of ``x``, or one for all."""
    values = as_floats(function(x), f"the result of {name}", x.device)
    if values.shape == (*x.shape[:-1], 1):
        values = values.squeeze(-1)
    if values.dim() and values.shape[1 - x.dim() :] != x.shape[:-1]:
        raise ValueError(
            f"For points of shape {tuple(x.shape)}, {name} returned shape {tuple(values.shape)}. It must "
            "return one number for each row; pick columns as x[..., 0]."
        )
    require_finite(values, f"the result of {name}")
    return torch.atleast_1d(values)
