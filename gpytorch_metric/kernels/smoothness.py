"""A Matern profile whose smoothness is learned."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from gpytorch.constraints import Interval
from gpytorch.priors import Prior
from torch import Tensor

from ..compute.recompute import needing_gradients
from ..compute.transforms import kept_constants
from ..inference.hyperparameters import set_checked
from ..profiles import Matern, Profile
from ..special.matern_mixture import GRID, LARGEST_NU, SMALLEST_NU, mixture_table, mixture_weights
from ..special.sampling import directions, tail_shares
from ..special.spectral_laws import matern_lengths
from ..special.spline import look_up
from ..special.squares import Radial
from ..validity import InvalidKernelError, Validity
from .base import SpaceKernel

# Below this range the kernel is hard to tell from noise, and above it from the Gaussian.
_DEFAULT_RANGE = 0.1, 10.0
# A parameter on its bound could never leave it.
_MARGIN = 1.02


@dataclass(frozen=True, repr=False)
class LearnedMatern(Profile):
    """The Matern at the present value of a tensor ``nu``. With batches it takes ``r`` of ``(..., N, M)``."""

    nu: Tensor = field(compare=False)
    #: The table of the values, and the weights from which those of the derivatives are mixed.
    tables: tuple[Tensor, Tensor] = field(compare=False)

    is_builtin = True

    @classmethod
    def at(cls, nu: Tensor, dtype: torch.dtype) -> LearnedMatern:
        weights = mixture_weights(nu)
        # Tiles are differentiated in both tensors, so neither may be computed from the other.
        return cls(nu.detach(), (mixture_table(weights).to(dtype), weights.clone()))

    def __call__(self, r: Tensor) -> Tensor:
        return look_up(r, self.tables[0], GRID)

    def of_square(self, tensors: Sequence[Tensor] = ()) -> Radial:
        return Radial(self, partial(self._derivative, 1) if self.nu.min() > 1 else None, self.tables, True)

    def _derivative(self, order: int) -> Radial:
        weights = self.tables[1]
        # A table with a graph is mixed in each pass, since a backward pass frees that graph.
        fixed = None if weights.requires_grad else mixture_table(weights, order)

        def function(r: Tensor) -> Tensor:
            return look_up(r, (mixture_table(weights, order) if fixed is None else fixed).to(r.dtype), GRID)

        smooth = self.nu.min() > order + 1
        derivative = partial(self._derivative, order + 1) if smooth else None
        return Radial(function, derivative, self.tables[1:], True)

    def waves(self, count: int, dim: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        tails, amplitudes = tail_shares(count, rng)
        lengths = np.reshape(
            [matern_lengths(nu, tails, dim) for nu in self.nu.flatten().tolist()], (*self.nu.shape, 1, -1)
        )
        return (directions(count, dim, rng).T * lengths).T, amplitudes

    def __repr__(self) -> str:
        return f"Matern with the learned nu = {self.nu.min().item():.3g}"


@kept_constants(8)
def _remembered(
    values: tuple[float, ...], shape: torch.Size, device: torch.device, dtype: torch.dtype
) -> Profile:
    """Between fits ``nu`` rests, and mixing its table would be much of a small update."""
    return LearnedMatern.at(torch.tensor(values, dtype=torch.float64, device=device).view(shape), dtype)


class ProfileKernel(SpaceKernel):
    """A kernel that is a ``profile`` of a distance, and can learn the smoothness of a Matern."""

    learn_nu = False
    allow_indefinite = False

    def _learn_smoothness(self, learn_nu: bool, prior: Prior | None, constraint: Interval | None) -> None:
        if not learn_nu:
            if prior is not None or constraint is not None:
                raise ValueError("A prior or a constraint on nu needs learn_nu=True.")
            return
        if type(self.profile) is not Matern or self.profile.nu == math.inf:
            raise ValueError(
                f"learn_nu starts from a Matern of finite nu, such as Matern(1.5), not {self.profile!r}."
            )
        start = self.profile.nu
        if constraint is None:
            low, high = _DEFAULT_RANGE
            constraint = Interval(low, min(high, self._largest_nu))
        low, high = constraint.lower_bound.max().item(), constraint.upper_bound.min().item()
        self._register_positive("nu", min(max(start, low * _MARGIN), high / _MARGIN), constraint, prior)
        self.learn_nu = True

    @property
    def _largest_nu(self) -> float:
        return LARGEST_NU if self.allow_indefinite or self.space.validity == Validity.HILBERTIAN else 0.5

    def register_constraint(self, param_name: str, constraint: Interval, replace: bool = True) -> None:
        if param_name == "raw_nu" and replace:
            low, high = constraint.lower_bound.min().item(), constraint.upper_bound.max().item()
            if not (constraint.enforced and low >= SMALLEST_NU * (1 - 1e-6) and high <= self._largest_nu):
                invalid = self._largest_nu < LARGEST_NU
                raise (InvalidKernelError if invalid else ValueError)(
                    f"nu_constraint must be an Interval within {SMALLEST_NU:g} to {self._largest_nu:g}, "
                    f"but is {constraint}." + " A smoother Matern is valid only in a ChordalKernel." * invalid
                )
        super().register_constraint(param_name, constraint, replace)

    @property
    def nu(self) -> Tensor | float:
        """The smoothness of a Matern: a tensor of the batch shape if it is learned, and else a number."""
        return self.raw_nu_constraint.transform(self.raw_nu) if self.learn_nu else self.profile.nu

    @nu.setter
    def nu(self, value: Any) -> None:
        if not self.learn_nu:
            raise AttributeError("The smoothness is fixed. Build the kernel with learn_nu=True to change it.")
        set_checked(self, "nu", value)

    def _present_profile(self, dtype: torch.dtype) -> Profile:
        if not self.learn_nu:
            return self.profile
        nu = self.raw_nu_constraint.transform(self.raw_nu)
        if needing_gradients([nu]):
            return LearnedMatern.at(nu, dtype)
        return _remembered(tuple(nu.flatten().tolist()), nu.shape, nu.device, dtype)

    def _smoothest_profile(self) -> Profile:
        """Of the profiles that training can reach, the one that asks most of the metric."""
        return Matern(self.raw_nu_constraint.upper_bound.max().item()) if self.learn_nu else self.profile

    def _profile_repr(self) -> str:
        return "Matern(nu=learned)" if self.learn_nu else repr(self.profile)
