"""Matern and heat kernels from the Laplacian of a space."""

import inspect
import math
from collections.abc import Callable
from functools import cached_property
from numbers import Real
from typing import Any

import torch
from gpytorch.constraints import GreaterThan, Interval
from gpytorch.priors import Prior
from torch import Tensor

from ..inference.covariances import Covariance, Factors, Features
from ..inference.envelopes import Envelope
from ..inference.hyperparameters import set_checked
from ..linalg.sparse.precision import SparsePrecision
from ..spaces import Space, as_space
from ..spaces.pairing import ALL_PAIRS, MATCHING
from ..spaces.spectra.base import Matern, MaternWeights, Spectrum, UnresolvedLengthscaleError
from ..spaces.spectra.radial import RadialMatern
from ..special.jets import Jet, Tangents
from ..special.sampling import host_generator
from . import rules
from .base import SpaceKernel

# From this smoothness on, the kernel differs from the heat kernel by less than its tables' error.
_HEAT_NU = 1e14


class IntrinsicCovariance(Covariance):
    """The Matern kernel of a spectrum. Its parameters are the tables that the hyperparameters give."""

    def __init__(
        self, spectrum: Spectrum, weights: MaternWeights, dtype: torch.dtype, tolerance: float
    ) -> None:
        self.spectrum, self.weights, self.tolerance = spectrum, weights.detached(), tolerance
        self.matern = spectrum.matern(weights, dtype)
        self.parameters = self.matern.sources
        self.features_are_draws = self.matern.features_are_draws
        self.definition = (spectrum, tolerance)
        self.batch_shape = weights.lengthscale.shape

    @cached_property
    def _resolved(self) -> Matern:
        """The kernel, refused only when its values are asked for: a model is built before it is fitted."""
        dropped = self.spectrum.dropped_variance(self.weights).max().item()
        if not dropped <= self.tolerance:
            raise UnresolvedLengthscaleError(
                f"At lengthscale {self.weights.lengthscale.min().item():.3g}, the eigenvectors left out "
                f"of {self.spectrum.space!r} hold {dropped:.1%} of the variance, and max_dropped_variance is "
                f"{self.tolerance:g}. {self._shortest_resolved()}pass a larger eigenpairs=, nu= or "
                "max_dropped_variance=."
            )
        return self.matern

    def _shortest_resolved(self) -> str:
        lengthscale, nu = self.weights
        trials = lengthscale.min() * 1.05 ** torch.arange(
            600, dtype=lengthscale.dtype, device=lengthscale.device
        )
        dropped = self.spectrum.dropped_variance(MaternWeights(trials, None if nu is None else nu.min()))
        resolved = trials[dropped <= self.tolerance]
        return f"Set a lengthscale of at least {resolved[0].item():.3g}, or " if len(resolved) else "Please "

    def prepare(self, points: Tensor) -> Tensor:
        return self.spectrum.prepare(points)

    def between(self, x: Tensor, y: Tensor) -> Tensor:
        return self._resolved.values(x, y, ALL_PAIRS)

    def along(self, x: Tensor, y: Tensor) -> Tensor:
        return self._resolved.values(x, y, MATCHING)

    def factors(self, columns: list[int]) -> Factors:
        return [(columns, self.spectrum.space)]

    def jet(self, x: Tangents, y: Tangents) -> Jet:
        return self._resolved.jet(x, y)

    def variance(self, x: Tensor) -> Tensor:
        return self._resolved.variance(x)

    def sparse_precision(self, observations: int | None) -> SparsePrecision | None:
        return self.matern.sparse_precision(observations)

    def multiplier(self, x: Tensor, y: Tensor, count: int) -> Callable[[Tensor], Tensor] | None:
        return self.matern.multiplier(x, y, count)

    def envelope(self) -> Envelope | None:
        matern, metric = self.matern, self.spectrum.search_metric()
        if metric is None or not isinstance(matern, RadialMatern):
            return None
        scale = matern.spectrum.radius / self.weights.lengthscale
        return Envelope(metric.key, matern.magnitude, scale, metric.embed, metric.distance)

    def random_features(
        self, count: int, generator: torch.Generator | None, prepared_like: Tensor
    ) -> Features:
        _ = self._resolved
        return self.spectrum.features(self.weights, count, host_generator(generator))


def _spectrum_of(space: Space, options: dict[str, Any]) -> Spectrum:
    try:
        if not hasattr(space, "spectrum"):
            raise NotImplementedError("it has no Laplacian that this library knows")
        if unknown := set(options) - set(inspect.signature(space.spectrum).parameters):
            raise ValueError(f"{' and '.join(sorted(unknown))} does not apply to {space!r}. Leave it out.")
        return space.spectrum(**options)
    except NotImplementedError as error:
        raise ValueError(
            f"There is no intrinsic kernel on {space!r}: {error}. Use {rules.smooth_alternative(space)}. "
            "Intrinsic kernels exist on Circle, Torus, Sphere, ProjectiveSpace, SpecialOrthogonal, "
            "SpecialUnitary, SPD, Hyperbolic, Graph, GraphEdges, HammingGraph, Hypercube and Mesh. Multiply "
            "kernels for a product of spaces; give your own Laplacian to OperatorSpace or EigenSpace."
        ) from None


def _get_nu(kernel: "IntrinsicMaternKernel") -> Tensor | float:
    return kernel.nu


def _set_nu(kernel: "IntrinsicMaternKernel", value: Tensor) -> None:
    kernel.nu = value


class IntrinsicMaternKernel(SpaceKernel):
    r"""The Matern and heat kernels of a space's Laplacian, which are valid at every smoothness.

    With eigenvalues :math:`\lambda_i` and eigenfunctions :math:`\phi_i` in :math:`d` dimensions,

    .. math:: k(x, y) \propto \sum_i (2 \nu / \ell^2 + \lambda_i)^{-(\nu + d / 2)} \phi_i(x) \phi_i(y),

    as in `Borovitskiy et al. (2020) <https://arxiv.org/abs/2006.10160>`__. Its variance is one: on average,
    on a graph or a mesh.

    >>> ring = gm.Graph.from_edges([(node, (node + 1) % 10) for node in range(10)])
    >>> kernel = gm.IntrinsicMaternKernel(ring, nu=2)
    >>> kernel(ring.all_points()).shape
    torch.Size([10, 10])

    :param space: A space with a known Laplacian, such as a sphere, a torus, rotations, a graph or a mesh.
    :param nu: The smoothness; ``math.inf`` gives the heat kernel, ``exp(-l^2 eigenvalue / 2)``.
    :param learn_nu: Train ``nu``, from that value on.
    :param nu_prior: A GPyTorch prior on the learned smoothness.
    :param nu_constraint: A GPyTorch constraint on the learned smoothness.
    :param normalized: Whether a graph's Laplacian is normalised. By default only a Hamming graph's is.
    :param eigenpairs: How many eigenvectors of a graph or a mesh to keep, with the variance of the others
        as independent noise at each node. By default nothing is truncated.
    :param max_dropped_variance: Refuse lengthscales at which the other eigenvectors hold a larger share.
    :param options: GPyTorch's ``batch_shape``, ``active_dims``, ``lengthscale_prior`` and
        ``lengthscale_constraint``.
    :raises ValueError: If no Laplacian of the space is known, or an argument does not apply to it.
    :raises UnresolvedLengthscaleError: In a call, at a lengthscale where it cannot be accurate.
    """

    # In float32, rounding a point onto its manifold would change the kernel by 1e-5 at short lengthscales.
    working_dtype = torch.float64

    def __init__(
        self,
        space: Any,
        nu: float = 2.5,
        *,
        learn_nu: bool = False,
        nu_prior: Prior | None = None,
        nu_constraint: Interval | None = None,
        normalized: bool | None = None,
        eigenpairs: int | None = None,
        max_dropped_variance: float = 0.05,
        **options: Any,
    ) -> None:
        space = as_space(space)
        chosen = {"normalized": normalized, "eigenpairs": eigenpairs}
        chosen = {name: value for name, value in chosen.items() if value is not None}
        smallest = _spectrum_of(space, chosen).smallest_nu
        if options.get("ard_num_dims") not in (None, 1):
            raise ValueError("An intrinsic kernel has one lengthscale. For ard_num_dims, use ChordalKernel.")
        if not 0 <= max_dropped_variance <= 1:
            raise ValueError(f"max_dropped_variance is a share from 0 to 1, not {max_dropped_variance!r}.")
        super().__init__(**options)
        self.space, self.spectrum_options, self.max_dropped_variance = space, chosen, max_dropped_variance
        self.learn_nu, self.smallest_nu = False, smallest
        self.nu = nu
        if learn_nu:
            self._register_nu(nu_prior, nu_constraint)
        elif nu_prior is not None or nu_constraint is not None:
            raise ValueError("A prior or a constraint on nu needs learn_nu=True.")

    def _register_nu(self, prior: Prior | None, constraint: Interval | None) -> None:
        start = self.fixed_nu
        if start == math.inf:
            raise ValueError("nu cannot be learned from infinity. Start from a finite value, such as 2.5.")
        if constraint is None:
            constraint = GreaterThan(self.smallest_nu)
            # A parameter on its bound could never leave it.
            start = max(start, self.smallest_nu * 1.02)
        elif not (constraint.enforced and (constraint.lower_bound >= self.smallest_nu).all()):
            raise ValueError(f"nu_constraint must keep nu above {self.smallest_nu:g}, but is {constraint}.")
        self.register_parameter(
            "raw_nu", torch.nn.Parameter(self.raw_lengthscale.new_zeros(self.batch_shape))
        )
        self.register_constraint("raw_nu", constraint)
        self.learn_nu = True
        self.nu = start
        if prior is not None:
            self.register_prior("nu_prior", prior, _get_nu, _set_nu)

    @property
    def nu(self) -> Tensor | float:
        """The smoothness: a tensor of the batch shape if it is learned, and else a number."""
        return self.raw_nu_constraint.transform(self.raw_nu) if self.learn_nu else self.fixed_nu

    @nu.setter
    def nu(self, value: Any) -> None:
        if self.learn_nu:
            set_checked(self, "nu", value)
        elif isinstance(value, Real) and value > 0 and value >= self.smallest_nu:  # type: ignore[operator]
            self.fixed_nu = float(value)
        else:
            lowest = f"of at least {self.smallest_nu:g}" if self.smallest_nu else "above 0"
            raise ValueError(
                f"nu must be a number {lowest}, such as 1.5, or math.inf for the heat kernel; not {value!r}. "
                "For rougher functions use ChordalKernel with Matern(nu) or PoweredExponential(power)."
            )

    @property
    def spectrum(self) -> Spectrum:
        """The Laplacian of the space.

        :meta private:
        """
        return self.space.spectrum(**self.spectrum_options)

    @property
    def dropped_variance(self) -> Tensor:
        """The estimated share of the variance in the eigenvectors that are left out, in the batch shape."""
        return self.spectrum.dropped_variance(self._weights().detached())

    def _weights(self) -> MaternWeights:
        lengthscale, nu = self.lengthscale[..., 0, 0].double(), self.nu
        if isinstance(nu, Tensor):
            return MaternWeights(lengthscale, nu.double().clamp_max(_HEAT_NU).expand_as(lengthscale))
        return MaternWeights(lengthscale, None if nu >= _HEAT_NU else torch.full_like(lengthscale, nu))

    def covariance(self, dtype: torch.dtype) -> Covariance:
        return IntrinsicCovariance(self.spectrum, self._weights(), dtype, self.max_dropped_variance)

    def distances(self, points: Tensor) -> Tensor:
        return self.spectrum.distances(points)

    def why_definite(self) -> str:
        return f"an intrinsic kernel gives every eigenfunction of {self.space!r} a positive variance"

    def extra_repr(self) -> str:
        return f"{self.space!r}, nu={'learned' if self.learn_nu else self.nu}"
