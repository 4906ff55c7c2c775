"""How far a row may lie from its space, and still be a point of it."""

import torch
from torch import Tensor

#: Well above what rounding to five decimals does.
TOLERANCE = 1e-3
# A network's last layers, such as a normalisation, round several times.
_ROUNDINGS = 3


def tolerance(x: Tensor) -> Tensor:
    """The relative error ``(...)`` allowed in rows ``(..., D)``: more in those that came from half precision.

    Such a row is known by its digits, since it may have been cast or stored on its way here.
    """
    x = x.detach()
    allowed = torch.full(x.shape[:-1], TOLERANCE, dtype=torch.float32, device=x.device)
    for half in (torch.float16, torch.bfloat16):
        allowed = allowed.masked_fill((x.to(half) == x).all(-1), _ROUNDINGS * torch.finfo(half).eps)
    return allowed
