"""From what scikit-learn hands an estimator to what a model takes."""

import copy
from typing import Any

import numpy as np
from gpytorch.kernels import Kernel, ScaleKernel

from ..inputs.arrays import as_array
from ..kernels import ChordalKernel
from ..profiles import Matern
from ..spaces import Euclidean


def own_kernel(kernel: Kernel | None, width: int) -> Kernel:
    """A copy that a fit may change; by default a Matern 3/2 with one lengthscale for each column."""
    if kernel is None:
        return ScaleKernel(ChordalKernel(Euclidean(width), Matern(1.5), ard_num_dims=width))
    return copy.deepcopy(kernel)


def unmasked(values: Any) -> Any:
    """With NaN for masked entries. scikit-learn would read the numbers under the mask."""
    return as_array(values) if np.ma.isMaskedArray(values) else values
