"""From what scikit-learn hands an estimator to what a model takes."""

import math
from typing import Any

import numpy as np
import torch
from gpytorch.kernels import Kernel, ScaleKernel
from gpytorch.priors import NormalPrior
from torch import Tensor

from ..inputs.arrays import as_array
from ..inputs.schema import Schema
from ..kernels import ChordalKernel
from ..models.means import Trend, mean_for
from ..profiles import Matern
from ..spaces import Euclidean

# With this many rows for each column, the logarithms of the default lengthscales have a prior spread of one.
_ROWS_PER_COLUMN = 16


def _log_ratios(kernel: Kernel) -> Tensor:
    """The logarithm of each lengthscale over their geometric mean."""
    logs = kernel.lengthscale.log()
    return logs - logs.mean()


def default_kernel(points: np.ndarray, schema: Schema, mean: Any) -> Kernel:
    """A Matern 3/2 with one lengthscale for each column, apart from those whose levels a trend reads.

    Free lengthscales fit the noise of a small table, and its intervals then come out too narrow. So a prior
    draws them to one multiple of the columns' spreads, the more so the fewer rows there are for each column.
    """
    factors = mean_for(mean).with_columns(schema).factors() if isinstance(mean, Trend) else []
    columns = [place for place in range(points.shape[1]) if place not in factors]
    if not columns:
        raise ValueError(
            "Every column of X is a categorical one of the trend. Add one for the kernel to read."
        )
    points = points[:, columns]
    count, width = points.shape
    base = ChordalKernel(
        Euclidean(width), Matern(1.5), ard_num_dims=width, active_dims=columns if factors else None
    )
    if width > 1:
        logs = torch.from_numpy(np.log(np.where(np.ptp(points, axis=0) > 0, points.std(0), 1.0)))
        prior = NormalPrior(logs - logs.mean(), math.sqrt(count / (_ROWS_PER_COLUMN * width)))
        base.register_prior("ratio_prior", prior, _log_ratios)
    return ScaleKernel(base)


def unmasked(values: Any) -> Any:
    """With NaN for masked entries. scikit-learn would read the numbers under the mask."""
    return as_array(values) if np.ma.isMaskedArray(values) else values
