"""Turn what users pass into tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .arrays import COMPLEX, as_array
from .axes import unlabelled


def device_of(owner: object) -> torch.device | None:
    """Where a model's data is, or else a module's hyperparameters."""
    if not isinstance(owner, nn.Module):
        return None
    tensors = getattr(owner, "train_inputs", None) or (*owner.parameters(), *owner.buffers())
    return next((tensor.device for tensor in tensors), None)


def as_tensor(values: Any, name: str, device: torch.device | None = None) -> Tensor:
    """A tensor as it is, without its labels; any other container, or a number, as a new tensor on ``device``.

    Masked and missing entries become NaN, and dates become days since 1970.

    :raises TypeError: If it holds anything but real numbers and dates, or rows of unequal length.
    """
    if isinstance(values, (list, tuple)) and values and all(isinstance(row, Tensor) for row in values):
        values = torch.stack(tuple(values))
    if isinstance(values, Tensor):
        if values.is_complex():
            raise TypeError(f"{name} must hold real numbers, but {COMPLEX}.")
        return unlabelled(values)
    try:
        array = as_array(values)
        single = array.dtype.kind == "f" and array.dtype.itemsize <= 4
        dtype = np.int64 if array.dtype.kind in "iub" else np.float32 if single else np.float64
        # The copy also cures negative strides and the byte order of netCDF files.
        return torch.from_numpy(array.astype(dtype, order="C")).to(device)
    except (TypeError, ValueError) as error:
        raise TypeError(
            f"{name} must hold real numbers in rows of equal length, but {str(error).rstrip('.')}."
        ) from error


def as_floats(values: Any, name: str, device: torch.device | None = None) -> Tensor:
    """Like ``as_tensor``, with whole numbers as float64, and half precision as float32."""
    tensor = as_tensor(values, name, device)
    if tensor.dtype in (torch.float16, torch.bfloat16):
        return tensor.float()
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
