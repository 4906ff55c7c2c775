"""Kernels that are a profile of a distance."""

import math
from functools import cached_property, partial
from typing import Any

import torch
from gpytorch.constraints import Interval, Positive
from gpytorch.kernels import MaternKernel, RBFKernel
from gpytorch.priors import Prior
from torch import Tensor

from ..compute.batches import broadcast
from ..compute.mirrored import mirrored_pairs
from ..compute.recompute import hidden_sources, needing_gradients
from ..compute.transforms import is_transformed, may_differentiate
from ..inference.covariances import Covariance, Factors, Features
from ..inference.envelopes import Envelope, stretched_envelope
from ..inference.hyperparameters import set_checked
from ..inference.module_copies import snapshot
from ..inference.stock_derivatives import CLOSED_FORMS
from ..profiles import Exponential, Matern, Profile
from ..spaces import Euclidean, Space, SpecialEuclidean, Sphere, as_space
from ..spaces.base import BuiltinSpace, point_set
from ..spaces.euclidean import EmbeddedSpace
from ..spaces.pairing import ALL_PAIRS, MATCHING, Pairing
from ..special.jets import Jet, Runs, Tangents, autograd_jet, squared_chord_jet
from ..special.sampling import host_generator, plane_waves, wave_count
from ..special.squares import NoDerivativeError, Radial, once_differentiable, twice_differentiable
from . import rules
from .smoothness import LearnedMatern, ProfileKernel

# A Kalman filter of a smoother Matern loses digits to its many states.
_SMOOTHEST_MARKOV = 7.5


class MetricCovariance(Covariance):
    """``profile(distance / lengthscale)``."""

    def __init__(self, space: Space, profile: Profile, lengthscale: Tensor) -> None:
        self.inverse_lengthscale = lengthscale.reciprocal()
        self.parameters = [self.inverse_lengthscale]
        self.definition = (type(space), type(profile))
        self.batch_shape = lengthscale.shape[:-2]
        self.opaque = not isinstance(space, BuiltinSpace) or not profile.is_builtin
        if not self.opaque:
            self.definition = (space, profile)
        self.is_light = isinstance(space, EmbeddedSpace) and not self.opaque
        self.space = self._fixed(space)
        self._first_of_profile = len(self.parameters)
        self.profile = self._fixed(profile)
        if isinstance(profile, LearnedMatern):
            self.parameters = [*self.parameters, *profile.tables]

    def _fixed(self, part: Any) -> Any:
        if isinstance(part, torch.nn.Module):
            part, tensors = snapshot(part, self.inverse_lengthscale.dtype)
            self.parameters = [*self.parameters, *tensors]
        return part

    def prepare(self, points: Tensor) -> Tensor:
        return self.space.prepare(points)

    def between(self, x: Tensor, y: Tensor) -> Tensor:
        return self._values(x, y, ALL_PAIRS)

    def along(self, x: Tensor, y: Tensor) -> Tensor:
        if y is x and not (self.opaque or x.requires_grad):
            return x.new_ones(*broadcast(self.batch_shape, x.shape[:-2]), x.shape[-2])
        if self.batch_shape and isinstance(self.profile, LearnedMatern):
            # Its tables need the batches before two dimensions.
            return super().along(x, y)
        return self._values(x, y, MATCHING)

    def _stretched(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Coordinates in units of the lengthscale. It is an affine map."""
        # Scaling rounds, which far from the origin would swamp the differences between points.
        origin = x[..., :1, :].detach() if x.shape[-2] else 0
        return self._stretch(x - origin), self._stretch(y - origin)

    def _stretch(self, steps: Tensor) -> Tensor:
        return steps * self.inverse_lengthscale

    def _rate(self, pairing: Pairing) -> Tensor:
        return self.inverse_lengthscale.squeeze(-1) if pairing is MATCHING else self.inverse_lengthscale

    def _distances(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        """Distances in units of the lengthscale."""
        return pairing.distance(self.space, x, y) * self._rate(pairing)

    def _smooth(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        """The values as a function of the squared distance."""
        if isinstance(self.space, EmbeddedSpace):
            return self.radial(pairing.squared_l2(*self._stretched(x, y)))
        return self.radial(pairing.squared(self.space, x, y) * self._rate(pairing).square())

    def _values(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        if is_transformed() and not self._why_rough:
            return self._smooth(x, y, pairing)
        distances = self._distances(x, y, pairing)
        values = self.profile(distances)
        if not needing_gradients((x, y)):
            return values
        if reason := self._why_rough:
            return once_differentiable(values, distances, x, y, pairing.l2, reason)
        sources = [*self.parameters[: self._first_of_profile], *self.radial.tables]
        return twice_differentiable(values, partial(self._smooth, pairing=pairing), x, y, sources)

    @cached_property
    def radial(self) -> Radial:
        tensors = list(self.parameters[self._first_of_profile :])
        if not self.profile.is_builtin:
            with torch.enable_grad():
                tensors += hidden_sources(self.profile(torch.ones_like(self.inverse_lengthscale)), tensors)
        return self.profile.of_square(tensors)

    @cached_property
    def _why_rough(self) -> str | None:
        """Why there are no derivatives at equal points, and the remedy, unless there are."""
        if not self.radial.is_smooth:
            hint = "" if self.profile.is_builtin else " If your profile is smooth, give it a `curvature`."
            return (
                f"{self.profile!r} is too rough to have derivatives. Use a smooth profile, such as "
                f"Matern(2.5) in a ChordalKernel.{hint}"
            )
        if not self.space.has_smooth_square:
            return (
                f"the distance on {self.space!r} has no known derivatives at equal points. Use ChordalKernel "
                "on a manifold, or ExtrinsicKernel with an embedding."
            )
        return None

    def factors(self, columns: list[int]) -> Factors:
        return [(columns, self.space)]

    def jet(self, x: Tangents, y: Tangents) -> Jet:
        if reason := self._why_rough:
            raise NoDerivativeError(f"A gradient was asked for, but {reason}")
        embedded = isinstance(self.space, EmbeddedSpace)
        runs = Runs.of(x.points, y.points, len(self.batch_shape)) if embedded else Runs()
        return self.squared_jet(*runs.apart(x, y)).then(self.radial).mapped(runs.joined)

    def squared_jet(self, x: Tangents, y: Tangents) -> Jet:
        """The jet of the squared distance, in units of the lengthscale."""
        if not isinstance(self.space, EmbeddedSpace):
            return autograd_jet(self.space.squared_distance, x, y).times(self.inverse_lengthscale.square())
        velocities = self._stretch(x.velocities), self._stretch(y.velocities)
        return squared_chord_jet(*map(Tangents, self._stretched(x.points, y.points), velocities))

    def _correlate(self, distances: Tensor) -> Tensor:
        return self.profile(distances * self.inverse_lengthscale)

    def matrix(self, x: Tensor, y: Tensor) -> Tensor:
        general = y is not x or may_differentiate(x) or self.opaque or type(self) is not MetricCovariance
        if general or self._keeps_graph(x, y):
            return super().matrix(x, y)
        distances = self.space.prepared_pairwise
        return mirrored_pairs(distances, x, self._correlate, self.batch_shape, self.parameters)

    def variance(self, x: Tensor) -> Tensor:
        return self.along(x, x) if self.opaque else x.new_ones(1)

    def markov_order(self) -> int | None:
        if self.opaque or not (isinstance(self.space, Euclidean) and self.space.dim == 1):
            return None
        nu = 0.5 if type(self.profile) is Exponential else type(self.profile) is Matern and self.profile.nu
        return round(nu + 0.5) if nu % 1 == 0.5 and nu <= _SMOOTHEST_MARKOV else None

    def inverse_range(self) -> Tensor:
        return self.inverse_lengthscale.reshape(())

    def envelope(self) -> Envelope | None:
        # Only the built-in profiles are known to fall with distance.
        if not self.profile.is_builtin or (metric := self.space.search_metric()) is None:
            return None
        scale, power = self.inverse_lengthscale.reshape(()), 2 if metric.is_root else 1
        return Envelope(
            metric.key,
            lambda distances: self.profile(distances**power * scale),
            scale ** (1 / power),
            metric.embed,
            metric.distance,
            metric.ranks,
            self.parameters[1 : self._first_of_profile],
        )

    def random_features(
        self, count: int, generator: torch.Generator | None, prepared_like: Tensor
    ) -> Features:
        """Random Fourier features of the embedded points."""
        if not isinstance(self.space, EmbeddedSpace):
            raise NotImplementedError(
                f"The distance on {self.space!r} is not that of finitely many coordinates, so there are no "
                "random features. Use IntrinsicMaternKernel, ExtrinsicKernel, or ChordalKernel on a space "
                "with a finite embedding; or sample at fixed points with model(x).sample()."
            )
        drawn = self.profile.waves(wave_count(count), prepared_like.shape[-1], host_generator(generator))
        frequencies, amplitudes = (torch.as_tensor(part.T, device=prepared_like.device) for part in drawn)
        return partial(plane_waves, frequencies * self.inverse_lengthscale.detach().mT, amplitudes)


class AnisotropicCovariance(MetricCovariance):
    """A metric covariance with one lengthscale for each coordinate of the embedding."""

    def envelope(self) -> Envelope | None:
        return stretched_envelope(self.profile, self.inverse_lengthscale) if self.profile.is_builtin else None

    def _distances(self, x: Tensor, y: Tensor, pairing: Pairing) -> Tensor:
        return pairing.l2(*self._stretched(x, y))


def metric_covariance(space: Space, profile: Profile, lengthscale: Tensor) -> MetricCovariance:
    """The covariance with one lengthscale, or with one for each coordinate."""
    kind = MetricCovariance if lengthscale.shape[-1] == 1 else AnisotropicCovariance
    return kind(space, profile, lengthscale)


def stock_covariance(kernel: MaternKernel | RBFKernel, width: int, dtype: torch.dtype) -> MetricCovariance:
    """GPyTorch's Matern or Gaussian kernel on points of this ``width``, in this library's form."""
    profile = Matern(getattr(kernel, "nu", math.inf))
    return metric_covariance(Euclidean(width), profile, kernel.lengthscale.to(dtype))


def _stock_jet(kernel: MaternKernel | RBFKernel, x: Tangents, y: Tangents) -> Jet:
    return stock_covariance(kernel, x.points.shape[-1], kernel.lengthscale.dtype).jet(x, y)


CLOSED_FORMS.update({MaternKernel: _stock_jet, RBFKernel: _stock_jet})


class MetricKernel(ProfileKernel):
    r"""A profile of the distance :math:`d` of any space, with unit variance.

    .. math:: k(x, y) = \operatorname{profile}(d(x, y) / \ell)

    The class of the metric, ``space.validity``, decides which profiles are positive definite at every
    lengthscale :math:`\ell`: see `Feragen, Lauze and Hauberg (2015) <https://arxiv.org/abs/1411.0296>`__. As
    with all kernels here, points ``(..., n, D)`` and ``(..., m, D)`` give a matrix ``(..., n, m)``.

    >>> curves = gm.Functions(torch.linspace(0, 1, 50))
    >>> kernel = gm.MetricKernel(curves, gm.Matern(2.5))
    >>> kernel(curves.random(5), curves.random(3)).shape
    torch.Size([5, 3])

    :param space: The set and its metric.
    :param profile: The correlation as a function of scaled distance.
    :param learn_nu: Train the smoothness of a ``Matern``, from its value on, as ``kernel.nu``. It stays
        within 0.1 to 10, and at most 1/2 where the metric is not Hilbertian.
    :param nu_prior: A GPyTorch prior on the learned smoothness.
    :param nu_constraint: Another ``Interval`` for it, within 0.05 to 30.
    :param allow_indefinite: Build the kernel even if no theorem makes it positive definite.
    :param options: GPyTorch's ``batch_shape``, ``active_dims`` (also by name), ``lengthscale_prior``,
        ``lengthscale_constraint``, and ``ard_num_dims`` where the metric is that of an embedding.
    :raises InvalidKernelError: If some lengthscale that training can reach might make it indefinite.
    """

    def __init__(
        self,
        space: Space,
        profile: Profile,
        *,
        learn_nu: bool = False,
        nu_prior: Prior | None = None,
        nu_constraint: Interval | None = None,
        allow_indefinite: bool = False,
        **options: Any,
    ) -> None:
        space = as_space(space)
        rules.require_profile(profile)
        if not allow_indefinite:
            rules.require_valid(space, profile)
        _check_anisotropy(space, options.get("ard_num_dims"))
        largest = math.inf if allow_indefinite else rules.largest_lengthscale(space, profile)
        if largest < math.inf and options.get("lengthscale_constraint") is None:
            options["lengthscale_constraint"] = rules.bounded_constraint(largest)
        # GPyTorch registers the constraint before a module can hold attributes.
        object.__setattr__(self, "largest_lengthscale", largest)
        super().__init__(**options)
        self.allow_indefinite = allow_indefinite
        self.space, self.profile = space, profile
        self._allow_ard_on_embedding(space.width)
        self._learn_smoothness(learn_nu, nu_prior, nu_constraint)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("space", "profile") and hasattr(self, name):
            raise AttributeError(
                f"The {name} decides whether the kernel is valid. Build a new kernel instead."
            )
        super().__setattr__(name, value)

    def register_constraint(self, param_name: str, constraint: Interval, replace: bool = True) -> None:
        if param_name == "raw_lengthscale" and replace:
            rules.require_within(constraint, self.largest_lengthscale)
        super().register_constraint(param_name, constraint, replace)

    @property
    def is_stationary(self) -> bool:
        """Whether the kernel is a function of ``x - y``."""
        return isinstance(self.space, Euclidean)

    def covariance(self, dtype: torch.dtype) -> Covariance:
        return metric_covariance(self.space, self._present_profile(dtype), self._lengthscales(dtype))

    def _lengthscales(self, dtype: torch.dtype) -> Tensor:
        return self.lengthscale.to(dtype)

    def why_definite(self) -> str | None:
        return rules.theorem(self.space, self._smoothest_profile(), self.raw_lengthscale_constraint)

    def extra_repr(self) -> str:
        return f"{self.space!r}, {self._profile_repr()}"


def _check_anisotropy(space: Space, count: int | None) -> None:
    if count in (None, 1):
        return
    if not isinstance(space, EmbeddedSpace):
        raise ValueError(
            f"The distance on {space!r} has no coordinates to scale one by one. Use ChordalKernel with "
            "ard_num_dims, or a product of kernels with active_dims."
        )
    if count != space.embedding_width:
        raise ValueError(
            f"{space!r} has {space.embedding_width} embedding coordinates, so ard_num_dims must be "
            f"{space.embedding_width}, not {count}."
        )


class GeodesicKernel(MetricKernel):
    r"""A profile of the distance :math:`d` along a manifold.

    .. math:: k(x, y) = \operatorname{profile}(d(x, y) / \ell)

    On a curved manifold no smooth profile of infinite support is valid at every lengthscale, and rough ones
    only if :math:`d` is of negative type: see `Feragen, Lauze and Hauberg (2015)
    <https://arxiv.org/abs/1411.0296>`__.

    >>> kernel = gm.GeodesicKernel(gm.Circle(period=24), gm.Exponential())
    >>> kernel.lengthscale = 2.0
    >>> round(kernel(torch.tensor([23.0]), torch.tensor([1.0])).to_dense().item(), 3)  # exp(-1)
    0.368

    :param manifold: A space, or a geoopt manifold.
    :param profile: The correlation as a function of scaled distance, such as ``Exponential()``.
    :param options: As for :class:`MetricKernel`.
    :raises InvalidKernelError: If the profile is too smooth for the metric. The message names valid kernels.
    """

    def __init__(self, manifold: Any, profile: Profile, **options: Any) -> None:
        super().__init__(as_space(manifold), profile, **options)


class ChordalKernel(MetricKernel):
    r"""A profile of the straight distance between embedded points. It is the kernel to start with.

    .. math:: k(x, y) = \operatorname{profile}(\lVert \operatorname{embed}(x) - \operatorname{embed}(y) \rVert
        / \ell)

    Smooth profiles are valid on every built-in manifold, which they are not with the geodesic distance: see
    `Feragen, Lauze and Hauberg (2015) <https://arxiv.org/abs/1411.0296>`__. The two learned weights below
    stretch some coordinates of the embedding, so the kernel stays positive definite at every weight.

    >>> earth = gm.Sphere(2, radius=6371.0)
    >>> kernel = gm.ChordalKernel(earth, gm.Matern(1.5), learn_nu=True, learn_anisotropy=True)
    >>> kernel.lengthscale = 800.0  # km
    >>> kernel(earth.random(5), earth.random(3)).shape
    torch.Size([5, 3])

    :param manifold: A space, or a geoopt manifold.
    :param profile: The correlation as a function of scaled distance.
    :param learn_anisotropy: On ``Sphere(2)``, train ``kernel.anisotropy``: how many times further
        correlation reaches east-west than north-south at the equator. ``lengthscale`` is the east-west range.
    :param learn_rotation_weight: On ``SpecialEuclidean``, train ``kernel.rotation_weight``, from the space's
        value on. ``lengthscale`` is the range in position.
    :param weight_prior: A GPyTorch prior on whichever of the two is learned.
    :param options: As for :class:`MetricKernel`, such as ``learn_nu``, ``ard_num_dims`` and ``active_dims``.
    :raises ValueError: If the space has no such weight, or ``ard_num_dims`` is given as well.
    """

    #: The name of the learned weight, the first coordinate that it stretches, and its value in the embedding.
    _weight: tuple[str, int, float] | None = None

    def __init__(
        self,
        manifold: Any,
        profile: Profile,
        *,
        learn_anisotropy: bool = False,
        learn_rotation_weight: bool = False,
        weight_prior: Prior | None = None,
        **options: Any,
    ) -> None:
        space = as_space(manifold)
        super().__init__(space.chordal, profile, **options)
        space = point_set(space)
        if learn_anisotropy:
            if not (isinstance(space, Sphere) and space.dim == 2):
                raise ValueError(f"East and north exist on Sphere(2), not on {space!r}. Try ard_num_dims.")
            self._weight = "anisotropy", 2, 1.0
        if learn_rotation_weight:
            if not isinstance(space, SpecialEuclidean):
                raise ValueError(f"rotation_weight belongs to SpecialEuclidean, not to {space!r}.")
            self._weight = "rotation_weight", space.n, space.rotation_weight
        if self._weight is not None:
            name, _, start = self._weight
            if self.lengthscale.shape[-1] > 1:
                raise ValueError(f"ard_num_dims already scales every coordinate. Leave out learn_{name}.")
            self._register_positive(name, start, Positive(), weight_prior)
        elif weight_prior is not None:
            raise ValueError("weight_prior needs learn_anisotropy=True or learn_rotation_weight=True.")

    def _learned(self, name: str) -> Tensor:
        return getattr(self, f"raw_{name}_constraint").transform(getattr(self, f"raw_{name}"))

    def _set_weight(self, name: str, value: Any) -> None:
        if not hasattr(self, f"raw_{name}"):
            raise AttributeError(f"This kernel has no {name} to set. Build it with learn_{name}=True.")
        set_checked(self, name, value)

    @property
    def anisotropy(self) -> Tensor:
        """The learned east-west range over the north-south range at the equator, in the batch shape."""
        return self._learned("anisotropy")

    @anisotropy.setter
    def anisotropy(self, value: Any) -> None:
        self._set_weight("anisotropy", value)

    @property
    def rotation_weight(self) -> Tensor:
        """The learned shift that counts as much as a turn of one radian, in the batch shape."""
        return self._learned("rotation_weight")

    @rotation_weight.setter
    def rotation_weight(self, value: Any) -> None:
        self._set_weight("rotation_weight", value)

    def _stretches(self, weight: Tensor) -> Tensor:
        """The factor on each coordinate of the embedding, ``(..., 1, E)``."""
        assert self._weight is not None and isinstance(self.space, EmbeddedSpace)
        _, first, unit = self._weight
        weighted = torch.arange(self.space.embedding_width, device=weight.device) >= first
        return (weight[..., None, None] / unit).where(weighted, 1)

    def _lengthscales(self, dtype: torch.dtype) -> Tensor:
        lengthscale = self.lengthscale.to(dtype)
        if self._weight is None:
            return lengthscale
        return lengthscale / self._stretches(self._learned(self._weight[0]).to(dtype))

    def natural_values(self, points: Tensor) -> dict[str, Tensor]:
        if self._weight is None:
            return {}
        name, first, unit = self._weight
        if name == "anisotropy":
            return {"raw_anisotropy": points.new_ones(())}
        # At this weight, positions and rotations spread equally far.
        variances = self.space.embed(points).var(-2, correction=0)
        ratio = (variances[:first].sum() / variances[first:].sum()).sqrt()
        return {"raw_rotation_weight": unit * ratio.where(ratio.isfinite() & (ratio > 0), 1)}

    def distances(self, points: Tensor) -> Tensor:
        if self._weight is None:
            return super().distances(points)
        (weight,) = self.natural_values(points).values()
        coordinates = self.space.embed(points) * self._stretches(weight)
        return ALL_PAIRS.l2(coordinates, coordinates)
