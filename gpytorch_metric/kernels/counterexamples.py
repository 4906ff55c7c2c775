"""The search for lengthscales at which a kernel's Gram matrix has a negative eigenvalue."""

from typing import Any, NamedTuple

import gpytorch
import torch
from gpytorch.kernels import Kernel
from linear_operator import to_dense
from linear_operator.utils.errors import NotPSDError
from torch import Tensor

from ..compute.norms import pairwise_l2
from ..inference.module_copies import independent_copy
from ..inputs.columns import at_columns
from .base import SpaceKernel
from .theorems import parts_with_columns

#: Multiples of the median distance. Most invalid kernels fail only at long lengthscales.
LENGTHSCALE_FACTORS = tuple(2.0**power for power in range(-5, 9))
_ROUNDING_MARGIN = 16


class Trial(NamedTuple):
    """The smallest eigenvalue of one Gram matrix, and how far below zero rounding could put it."""

    points: Tensor
    lengthscales: list[Tensor]
    eigenvalue: float
    rounding: float
    #: The largest difference between the matrix and its transpose.
    asymmetry: float

    @property
    def refutes(self) -> bool:
        return max(-self.eigenvalue, self.asymmetry) > self.rounding


class KernelUnderTest:
    """A float64 copy of a kernel, whose lengthscales the search may change."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = independent_copy(kernel).double().eval().requires_grad_(False)
        self.parts = list(parts_with_columns(self.kernel))
        self.scaled = [(part, columns) for part, columns in self.parts if part.has_lengthscale]
        self.generator = torch.Generator().manual_seed(0)
        self.device = next(kernel.parameters(), torch.empty(0)).device
        #: The relative precision to which points lie on their space.
        self.precision = torch.finfo(torch.float64).eps

    def lengthscales(self) -> list[Tensor]:
        return [part.lengthscale.clone() for part, _ in self.scaled]

    def set_lengthscales(self, values: list[Tensor]) -> None:
        """Take the nearest values that the constraints, and so training, can reach."""
        for (part, _), value in zip(self.scaled, values, strict=True):
            constraint = part.raw_lengthscale_constraint
            if constraint.enforced:
                value = value.clamp(constraint.lower_bound * (1 + 1e-6), constraint.upper_bound * (1 - 1e-6))
            part.raw_lengthscale.data = constraint.inverse_transform(value.detach())

    def typical_lengthscales(self, points: Tensor) -> list[Tensor]:
        """The median distance that each lengthscale divides, keeping the ratios within one kernel."""
        found = []
        for part, columns in self.scaled:
            part_points = at_columns(points, columns)
            distances = (
                part.distances(part_points)
                if isinstance(part, SpaceKernel)
                else pairwise_l2(part_points, part_points)
            )
            usable = distances[(distances > 0) & distances.isfinite()]
            ratios = part.lengthscale / part.lengthscale.mean(-1, keepdim=True)
            found.append(ratios * (usable.median() if usable.numel() else 1))
        return found

    def random_points(self, count: int) -> Tensor | None:
        """Points of the spaces within the kernel, with normal numbers in the other columns."""
        spaces = [(part.space, columns) for part, columns in self.parts if isinstance(part, SpaceKernel)]
        options: dict[str, Any] = {"generator": self.generator, "dtype": torch.float64, "device": "cpu"}
        try:
            drawn = [(space.random(count, **options), columns) for space, columns in spaces]
        except NotImplementedError:
            return None
        if not drawn:
            return None
        widths = [part_points.shape[1] for part_points, columns in drawn if columns is None]
        widths += [max(columns) + 1 for _, columns in self.parts if columns is not None]
        points = torch.randn(count, max(widths), **options)
        for part_points, columns in drawn:
            points[:, slice(None) if columns is None else columns] = part_points
        return points.to(self.device)

    def gram(self, points: Tensor) -> Tensor:
        with gpytorch.settings.lazily_evaluate_kernels(False):
            return to_dense(self.kernel(points)).double()

    def trial(self, points: Tensor) -> Trial | None:
        """Test the points at the current lengthscales; ``None`` if the kernel refuses those."""
        try:
            gram = self.gram(points)
        except NotPSDError:
            return None
        if not gram.isfinite().all():
            row, column = (~gram.isfinite()).nonzero()[0, -2:].tolist()
            raise ValueError(
                f"The kernel is not finite between the points {points[row].tolist()} and "
                f"{points[column].tolist()}. Look for a root or an arccosine of a rounded value."
            )
        eigenvalues = torch.linalg.eigvalsh((gram + gram.mT) / 2)
        single = torch.finfo(torch.float32).eps if gram.float().double().equal(gram) else 0
        precision = max(single, torch.finfo(torch.float64).eps)
        rounding = _ROUNDING_MARGIN * precision * len(points) * gram.abs().max().item()
        found = Trial(
            points,
            self.lengthscales(),
            eigenvalues.min().item(),
            rounding,
            (gram - gram.mT).abs().max().item(),
        )
        if not found.refutes:
            return found
        return found._replace(
            rounding=rounding + self._sensitivity(points, gram, max(precision, self.precision))
        )

    def _sensitivity(self, points: Tensor, gram: Tensor, precision: float) -> float:
        """How far eigenvalues move when the points are rounded differently, as through an arccosine."""
        noise = torch.randn(points.shape, generator=self.generator, dtype=points.dtype, device="cpu")
        # Whole numbers may be indices, and carry no rounding.
        noise = noise.to(points.device) * (points != points.round())
        change = self.gram(points * (1 + 2 * precision * noise)) - gram
        return 4 * torch.linalg.matrix_norm(change.nan_to_num(0, 0, 0)).max().item()

    def scan(self, points: Tensor, factors: tuple[float, ...] = LENGTHSCALE_FACTORS) -> list[Trial]:
        """Trials at multiples of the typical lengthscales."""
        typical, trials = self.typical_lengthscales(points), list[Trial]()
        for factor in factors if typical else factors[:1]:
            self.set_lengthscales([value * factor for value in typical])
            if trials and all(map(torch.equal, trials[-1].lengthscales, self.lengthscales())):
                continue
            if (trial := self.trial(points)) is not None:
                trials.append(trial)
        return trials

    def fewer_points(self, counterexample: Trial) -> Trial:
        """Drop the points that weigh least in the eigenvector, while a clear counterexample remains."""
        self.set_lengthscales(counterexample.lengthscales)
        while len(counterexample.points) > 4:
            values, vectors = torch.linalg.eigh(self.gram(counterexample.points))
            size = vectors.shape[-1]
            weights = vectors[..., 0].reshape(-1, size)[values[..., 0].argmin()].abs()
            # A multi-output kernel has several rows for each point.
            order = weights.reshape(len(counterexample.points), -1).sum(1).argsort(descending=True)
            smaller = self.trial(counterexample.points[order[: len(order) * 3 // 4].sort().values])
            if smaller is None or -smaller.eigenvalue < max(
                1e3 * smaller.rounding, -counterexample.eigenvalue / 100
            ):
                break
            counterexample = smaller._replace(lengthscales=counterexample.lengthscales)
        return counterexample
