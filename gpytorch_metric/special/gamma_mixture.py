"""Quadrature over the gamma distribution: a Matern kernel is a gamma mixture of heat kernels."""

import math

import torch
from torch import Tensor

# The logarithm of the probability that is left out in each tail.
_TAIL = 25.0
# Limits on the trapezoid rule's step: from the heat kernel, and as a share of the density's width.
_LONGEST_STEP, _STEP_PER_WIDTH = 0.33, 0.8


def gamma_nodes(
    shape: Tensor, extra_shape: float = 0.0, earlier: Tensor | float = 0.0, extension: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Nodes ``log u`` and unnormalised log-weights, ``(..., J)``, for a gamma variable ``u`` of mean one.

    Only the weights depend on ``shape`` differentiably.

    :param extra_shape: The integrand may grow as fast as ``u ** extra_shape``.
    :param earlier: How much further the nodes must reach towards zero, in ``log u``.
    :param extension: The same, by adding nodes and leaving the others where they are.
    """
    with torch.no_grad():
        steepest = shape + extra_shape
        first = -(_TAIL / shape + (2 * _TAIL / shape).sqrt()) - earlier
        last = (steepest / shape).log() + (_TAIL / steepest + (2 * _TAIL / steepest).sqrt()).log1p()
        steps_per_unit = (_LONGEST_STEP**-2 + steepest / _STEP_PER_WIDTH**2).sqrt()
        count = math.ceil(((last - first) * steps_per_unit).max().item()) + 1
        added = 0 if extension is None else math.ceil((extension / (last - first)).max().item() * count)
        shares = torch.arange(-added, count, dtype=shape.dtype, device=shape.device) / (count - 1)
        nodes = first.unsqueeze(-1) + (last - first).unsqueeze(-1) * shares
    return nodes, shape.unsqueeze(-1) * (nodes - nodes.expm1())
