"""Let BoTorch's pathwise samples, and so its Thompson sampling, take this library's kernels."""

import torch
from botorch.sampling.pathwise.features import FeatureMap
from botorch.sampling.pathwise.features.generators import GenKernelFeatures
from gpytorch.kernels import AdditiveKernel, Kernel, ProductKernel
from torch import Tensor

from ..inference.binding import bound_at
from ..inputs.columns import at_columns
from ..kernels.base import CovarianceKernel


class KernelFeatures(FeatureMap):
    """Random features of a kernel at its present hyperparameters, as BoTorch's samplers take them."""

    @torch.no_grad()
    def __init__(self, kernel: Kernel, *, num_inputs: int, num_outputs: int) -> None:
        super().__init__()
        self.batch_shape = kernel.batch_shape
        # BoTorch chains a ScaleKernel's transforms to these.
        self.input_transform, self.output_transform = torch.nn.Identity(), torch.nn.Identity()
        if kernel.active_dims is not None:
            # Inside a ScaleKernel, BoTorch counts only the active columns but passes all.
            num_inputs = int(kernel.active_dims.max()) + 1
        no_points = torch.empty(0, num_inputs, device=kernel.device)
        self.covariance, points, self.columns = bound_at(kernel, no_points, torch.float64)
        prepared = self.covariance.prepare(points)
        self.features = self.covariance.random_features(num_outputs, None, prepared)
        self.num_outputs = self.features(prepared).shape[-1]

    def forward(self, x: Tensor) -> Tensor:
        return self.features(self.covariance.prepare(at_columns(x, self.columns).double())).to(x.dtype)


# BoTorch has no features of its own for sums and products.
GenKernelFeatures.register((CovarianceKernel, AdditiveKernel, ProductKernel))(KernelFeatures)
