"""The Matern correlation as a differentiable function of its smoothness.

It is the mean of ``exp(-r^2 / (2 u))`` over a gamma variable ``u`` of shape ``nu`` and mean one. On fixed
nodes only the weights depend on ``nu``, so a table is one product of the weights with the Gaussians' splines.
"""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..compute.transforms import kept_constants
from .spline import Grid, b_spline_weights, polynomial_table

#: The range in which the nodes give the correlation to about 1e-9.
SMALLEST_NU, LARGEST_NU = 0.05, 30.0
GRID = Grid(1e-8, 150.0)
# Steps in log u: the second is for u near one, where a large nu makes the density narrow.
_WIDE_STEP, _NARROW_STEP = 0.3, 0.12
# The nodes run from the narrowest Gaussian that the grid resolves to the tail of the smallest nu.
_FIRST_NODE, _LAST_NODE, _TURN = -125, 88, 3.0


@kept_constants(16)
def _gaussians(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The nodes ``log u``, the logarithms of their steps, and the spline weights of each one's Gaussian."""
    places = np.arange(_FIRST_NODE, _LAST_NODE) / _TURN
    narrowing = _WIDE_STEP - _NARROW_STEP
    nodes = _TURN * (_WIDE_STEP * places - narrowing * np.logaddexp(0, places)) - 3.5
    steps = _WIDE_STEP - narrowing / (1 + np.exp(-places))
    with np.errstate(under="ignore"):
        splines = b_spline_weights(np.exp(-(GRID.knots() ** 2) / (2 * np.exp(nodes)[:, None])))
    # Products with subnormal numbers are slow, and past the grid the correlation is to be zero.
    splines[abs(splines) < 1e-60] = splines[:, -4:] = 0
    on_device = partial(torch.as_tensor, device=device)
    return on_device(nodes), on_device(np.log(steps)), on_device(splines).contiguous()


def mixture_weights(nu: Tensor) -> Tensor:
    """The weight of each Gaussian, ``(..., J)``, in float64."""
    nodes, log_steps, _ = _gaussians(nu.device)
    nu = nu.double().unsqueeze(-1)
    log_weights = nu * (nodes - nodes.expm1()) + log_steps
    # The first node also stands for all narrower Gaussians, whose weights are a geometric series.
    first = log_weights[..., :1] - (-torch.expm1(-nu * _WIDE_STEP)).log()
    weights = torch.cat((first, log_weights[..., 1:]), -1).softmax(-1)
    return weights.masked_fill(weights < math.exp(-300), 0)


def mixture_table(weights: Tensor, order: int = 0) -> Tensor:
    """The spline of the mixture's derivative of that ``order`` in ``r^2``, for ``look_up`` on ``GRID``."""
    nodes, _, splines = _gaussians(weights.device)
    table = polynomial_table((weights * (-0.5 * (-nodes).exp()) ** order) @ splines)
    return table if order else table / table[..., :1, :1]
