"""Keep reduced-precision matrix products, which users switch on for their networks, out of our numerics."""

from collections.abc import Callable

import torch
from torch import Tensor


def safe_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """``dtype``, or float64 where products in it would keep only three digits.

    Widening covers the backward pass too, and changes no setting, as a context manager would have to.
    """
    if dtype == torch.float64:
        return dtype
    backend = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    reduced = backend.matmul.fp32_precision not in ("none", "ieee")
    autocast = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.float64 if reduced or autocast or dtype != torch.float32 else dtype


def in_safe_dtype(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """``function`` of tensors of one type, computed in its :func:`safe_dtype` and rounded back."""
    dtype = tensors[0].dtype
    working = safe_dtype(dtype, tensors[0].device)
    if working == dtype:
        return function(*tensors)
    return function(*(tensor.to(working) for tensor in tensors)).to(dtype)
