"""The Matern correlation at any smoothness, from a table: torch has no Bessel function of general order."""

import math

import numpy as np
import torch
from torch import Tensor

from ..compute.transforms import kept_constants
from .gamma_mixture import gamma_nodes
from .spline import STEP, Grid, b_spline_weights, correlation_table, look_up

# Beyond this order the Bessel function overflows near zero.
_LARGEST_BESSEL_ORDER = 20.0


def _correlation(nu: float, r: np.ndarray) -> np.ndarray:
    from scipy.special import kve

    if nu > _LARGEST_BESSEL_ORDER:
        nodes, log_weights = gamma_nodes(torch.tensor(nu, dtype=torch.float64, device="cpu"))
        return np.exp(-(r[:, None] ** 2) / (2 * nodes.exp().numpy())) @ log_weights.softmax(-1).numpy()
    z = r * math.sqrt(2 * nu)
    return 2 * (z / 2) ** nu * kve(nu, z) * np.exp(-z) / math.gamma(nu)


@kept_constants(32)
def _table(nu: float, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Grid]:
    # The correlation falls like r^(2 nu), and the first cell must be so short that it hardly does.
    offset = min(max(1e-10 ** (1 / (2 * min(nu, 1.5))) / STEP, 1e-30), 0.1)
    grid = Grid(offset, 42 / math.sqrt(2 * nu) + 9)
    with np.errstate(under="ignore"):
        values = np.append(1, _correlation(nu, grid.knots()[1:]))
        table = correlation_table(torch.as_tensor(b_spline_weights(values), device=device))
        table[:, -1] = 0
        return table.to(dtype), grid


def matern_correlation(nu: float, r: Tensor) -> Tensor:
    """``2^(1 - nu) z^nu K_nu(z) / Gamma(nu)`` with ``z = sqrt(2 nu) r``, to about 1e-10."""
    return look_up(r, *_table(float(nu), r.dtype, r.device))
