"""Derivatives of any GPyTorch kernel in its points, by autograd through its ``forward``."""

from collections.abc import Callable
from functools import partial
from typing import Any

import gpytorch
import torch
from gpytorch.kernels import Kernel
from linear_operator import to_dense
from torch import Tensor

from ..compute.batches import along_rows
from ..special.jets import Jet, Tangents, autograd_jet
from .module_copies import shallow_copy

# The variance of a slope may differ from its second difference by this share.
_TOLERANCE = 0.05
_CHECKED_ROWS = 16

#: The jets of stock kernels that equal one of this library's, by exact class. The kernels' layer fills it.
CLOSED_FORMS: dict[type, Callable[[Any, Tangents, Tangents], Jet]] = {}


def _smooth_distances(
    floor: float,
    x1: Tensor,
    x2: Tensor,
    diag: bool = False,
    last_dim_is_batch: bool = False,
    square_dist: bool = False,
    **_: Any,
) -> Tensor:
    """``Kernel.covar_dist``, whose own clamps have no second derivative at equal points."""
    if last_dim_is_batch:
        x1, x2 = x1.mT.unsqueeze(-1), x2.mT.unsqueeze(-1)
    squares = (x1 - x2 if diag else x1.unsqueeze(-2) - x2.unsqueeze(-3)).square().sum(-1)
    # A smooth kernel's derivatives in the square are continuous, so those just beside zero serve for it.
    return squares if square_dist else (squares + (floor**2 - squares.detach()).relu()).sqrt()


def with_smooth_distances(kernel: Kernel, floor: float) -> Kernel:
    """A copy with the same tensors, whose distances have every derivative and stay above the ``floor``."""
    kernel = shallow_copy(kernel)
    for part in kernel.modules():
        if isinstance(part, Kernel) and type(part).covar_dist is Kernel.covar_dist:
            vars(part)["covar_dist"] = partial(_smooth_distances, floor)
    return kernel


class StockJets:
    """The ``jet`` of a kernel that is known only by its ``forward``."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.checked = kernel, False

    def _between(self, x: Tensor, y: Tensor) -> Tensor:
        # Many kernels read only one side if the two are equal, which a second column prevents.
        columns = torch.cat((y, y), -2) if x.equal(y) else y
        with gpytorch.settings.lazily_evaluate_kernels(False):
            return to_dense(self.kernel.forward(x, columns, diag=False))[..., : y.shape[-2]].to(x.dtype)

    def _matching(self, x: Tensor, y: Tensor) -> Tensor:
        return along_rows(self._between, x, y, len(self.kernel.batch_shape))

    def __call__(self, x: Tangents, y: Tangents) -> Jet:
        if closed_form := CLOSED_FORMS.get(type(self.kernel)):
            return closed_form(self.kernel, x, y)
        if not self.checked:
            # Rounding costs eps / floor, and the floor costs its own square.
            self.kernel = with_smooth_distances(self.kernel, torch.finfo(x.points.dtype).eps ** (1 / 3))
            self.checked = self._require_smooth(x) or self._require_smooth(y)
        return autograd_jet(self._matching, x, y, self.kernel.batch_shape)

    @torch.no_grad()
    def _require_smooth(self, x: Tangents) -> bool:
        """Compare the variances of some slopes with differences. Returns whether there were any."""
        points, velocities = (part.flatten(0, -2) for part in x)
        moving = velocities.any(-1).nonzero().squeeze(-1)
        rows = moving[:: max(len(moving) // _CHECKED_ROWS, 1)]
        if not len(rows):
            return False
        some = Tangents(points[rows], velocities[rows])
        jet = autograd_jet(self._matching, some, some, self.kernel.batch_shape)
        variance, slope = (part.diagonal(dim1=-2, dim2=-1) for part in (jet.value, jet.both))
        step = torch.finfo(slope.dtype).eps ** 0.25
        length = (variance / slope).sqrt().nan_to_num(1, 1).where(variance > 0, 1)
        ahead, behind = (
            some.points + sign * step * length.unsqueeze(-1) * some.velocities for sign in (1, -1)
        )
        spread = self._matching(ahead, ahead) + self._matching(behind, behind)
        differences = (spread - 2 * self._matching(ahead, behind)) / (2 * step * length) ** 2
        if not ((differences - slope).abs() <= _TOLERANCE * slope + step * variance / length**2).all():
            raise ValueError(
                f"A gradient was asked for, but {type(self.kernel).__name__} is too rough to have "
                "derivatives, or autograd gets them wrong at equal points. Use a smooth kernel such as "
                "ChordalKernel(space, Matern(2.5)), or write yours without a root of the squared distance."
            )
        return True
