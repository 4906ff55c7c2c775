"""Turn what users pass into tensors, and say which row is at fault when it is wrong."""

import math
from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor


def as_tensor(values: Any, name: str, device: torch.device | None = None) -> Tensor:
    """A tensor as it is; an array, a pandas object, a list or a number as a new tensor on ``device``."""
    if isinstance(values, Tensor):
        return values
    if isinstance(values, (list, tuple)) and values and all(isinstance(row, Tensor) for row in values):
        return torch.stack(tuple(values))
    try:
        array = np.asarray(values)
        if array.dtype.kind in "USmMc":
            raise TypeError(f"its type is {array.dtype}")
        exact = array.dtype.kind in "iub" and not np.ma.is_masked(values)
        single = array.dtype.kind == "f" and array.dtype.itemsize <= 4
        # The copy also cures negative strides and the byte order of netCDF files.
        array = array.astype(np.int64 if exact else np.float32 if single else np.float64, order="C")
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must hold real numbers in rows of equal length, with none missing ({error}). "
            "Convert it to floats first."
        ) from error
    if np.ma.is_masked(values):
        array[np.ma.getmaskarray(values)] = np.nan
    return torch.from_numpy(array).to(device)


def as_floats(values: Any, name: str, device: torch.device | None = None) -> Tensor:
    """Like ``as_tensor``, with whole numbers as float64."""
    tensor = as_tensor(values, name, device)
    return tensor if tensor.is_floating_point() else tensor.double()


def as_matching_floats(**named: Any) -> list[Tensor]:
    """Several arguments as tensors of the widest float type among them, on the device of the tensors."""
    device = next((value.device for value in named.values() if isinstance(value, Tensor)), None)
    tensors = [as_tensor(value, name, device) for name, value in named.items()]
    # As in torch, a Python number takes the type of what it is combined with.
    types = {
        tensor.dtype
        for tensor, value in zip(tensors, named.values(), strict=True)
        if tensor.is_floating_point() and not isinstance(value, float)
    }
    dtype = torch.float32 if types and torch.float64 not in types else torch.float64
    if dtype == torch.float32 and any(map(_exceeds_float32, tensors)):
        dtype = torch.float64
    return [tensor.to(dtype) for tensor in tensors]


def _exceeds_float32(tensor: Tensor) -> bool:
    """Whether these are whole numbers, such as Unix times, that float32 would round."""
    return tensor.dtype in (torch.int32, torch.int64) and bool((tensor.abs() > 2**24).any())


def require_whole(value: Any, name: str, smallest: int = 1) -> None:
    """Refuse what is not a whole number of at least ``smallest``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < smallest:
        raise ValueError(f"{name} must be a whole number of at least {smallest}, not {value!r}.")


def require_rows(good: Tensor, name: str, describe: Callable[[tuple[int, ...]], str]) -> None:
    """Raise a ``ValueError`` that names the first row that is not ``good``.

    :param good: One truth value per row, after any batch dimensions.
    :param describe: Gives the cause and the remedy for the row at an index.
    """
    if good.all():
        return
    bad = (~good).nonzero()
    index = tuple(bad[0].tolist())
    place = f"Row {index[-1]} of {name}" if index else name
    batch = f" (batch {list(index[:-1])})" if len(index) > 1 else ""
    others = f" {len(bad):,} rows have this fault." if len(bad) > 1 else ""
    raise ValueError(f"{place}{batch} {describe(index)}{others}")


def require_finite(values: Tensor, name: str, row_dims: int = 0) -> None:
    """Refuse NaN and infinity. A row is made of the last ``row_dims`` dimensions."""
    # One sum is much cheaper than a mask, and is not finite if any term is not.
    if math.isfinite(values.sum().item()):
        return
    finite = values.isfinite()
    require_rows(
        finite.flatten(-row_dims).all(-1) if row_dims else finite,
        name,
        lambda index: f"is not finite: {values[index].tolist()}. Drop that row, or fill in its value.",
    )
