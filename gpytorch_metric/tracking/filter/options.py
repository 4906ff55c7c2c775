"""A tracker's numbers and given start, checked."""

import math
from collections.abc import Sequence

import torch
from gpytorch.kernels import Kernel
from numpy.typing import ArrayLike
from torch import Tensor, nn

from ...inputs import require_rows
from .geometry import BodyAxes
from .scans import per_object
from .state import Given


class Hyperparameters(nn.Module):
    """What ``fit`` learns: the kernel, and the logarithms of the noise and of the two accelerations."""

    def __init__(self, kernel: Kernel, scales: Sequence[float]) -> None:
        super().__init__()
        self.kernel = kernel
        self.log_noise, self.log_acceleration, self.log_angular_acceleration = (
            nn.Parameter(torch.tensor(math.log(scale), dtype=torch.float64, device="cpu")) for scale in scales
        )

    def scales(self) -> Tensor:
        return torch.stack((self.log_noise, self.log_acceleration, self.log_angular_acceleration)).exp()


def as_given(
    axes: BodyAxes,
    objects: int,
    position: ArrayLike | None,
    orientation: ArrayLike | None,
    velocity: ArrayLike | None,
    spin: ArrayLike | None,
    size: ArrayLike | None,
    covariance: ArrayLike | None,
) -> Given:
    """The start that the user gave, checked, with a row for each object."""
    dim = axes.dim

    def each(values: ArrayLike | None, shape: tuple[int, ...], name: str) -> Tensor | None:
        return (
            None
            if values is None
            else per_object(values, shape or (), objects, name).view(objects, *(shape or (1,)))
        )

    sizes = each(size, (), "size")
    if sizes is not None:
        require_rows(sizes[:, 0] > 0, "size", lambda _: "is not above zero. Give a typical radius.")
    root = each(covariance, (2 * (dim + axes.angles),) * 2, "covariance")
    if root is not None:
        symmetric = torch.isclose(root, root.mT).flatten(1).all(1)
        root, failed_at = torch.linalg.cholesky_ex(root)
        if not (symmetric & (failed_at == 0)).all():
            raise ValueError(
                "covariance must be symmetric and positive definite. Give what is known a small variance."
            )
    rotation = None if orientation is None else axes.as_rotation(orientation)
    return Given(
        each(position, (dim,), "position"),
        each(rotation, (dim, dim), "The orientation's matrix"),
        each(velocity, (dim,), "velocity"),
        each(spin, () if dim == 2 else (3,), "angular_velocity"),
        sizes,
        root,
    )
