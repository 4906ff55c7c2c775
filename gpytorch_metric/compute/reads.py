"""Bring several results to the host in one copy, since a card stalls on each."""

import numpy as np
import torch
from torch import Tensor


def read_together(*tensors: Tensor) -> list[np.ndarray]:
    """The values of some tensors, as arrays in float64."""
    if all(tensor.is_cpu for tensor in tensors):
        return [np.asarray(tensor.detach().numpy(), float) for tensor in tensors]
    flat = torch.cat([tensor.detach().double().flatten() for tensor in tensors]).cpu()
    parts = flat.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape).numpy() for part, tensor in zip(parts, tensors, strict=True)]
