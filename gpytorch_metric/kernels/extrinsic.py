"""Kernels of the Euclidean distance after an embedding that the user gives, or that is learned."""

from collections.abc import Callable
from typing import Any

import torch
from gpytorch.constraints import Interval
from gpytorch.priors import Prior
from torch import Tensor, nn

from ..compute.norms import pairwise_l2, rowwise_l2
from ..inference.covariances import Covariance, Factors, Features
from ..inference.envelopes import Envelope, stretched_envelope
from ..inference.module_copies import independent_copy, snapshot
from ..profiles import Profile
from ..spaces import Euclidean, Space, as_space
from ..special.followed import require_followed
from ..special.jets import Jet, Tangents
from ..validity import CompactSupport, InvalidKernelError, Validity
from . import rules
from .metric import metric_covariance
from .smoothness import ProfileKernel


class Embedding(Space, nn.Module):
    """The points of ``domain``, with the distance between their images under ``function``."""

    validity = Validity.HILBERTIAN

    def __init__(self, function: Callable[[Tensor], Tensor], domain: Space | None, dim: int | None) -> None:
        nn.Module.__init__(self)
        self.function, self.domain, self.dim = function, domain, dim

    @property
    def is_proven(self) -> bool:
        return True

    @property
    def compact_support(self) -> CompactSupport | None:
        return None if self.dim is None else Euclidean(self.dim).compact_support

    def frozen(self, dtype: torch.dtype) -> tuple["Embedding", list[Tensor]]:
        """A copy, and its tensors, in which no dropout or batch statistics make a point's image vary."""
        copy, tensors = snapshot(self, dtype)
        return copy.eval(), tensors

    def coordinates(self, x: Tensor) -> Tensor:
        """The images of checked points that have this module's dtype."""
        rows = x.flatten(0, -2)
        images = self.function(rows)
        if images.dim() != 2 or images.shape[0] != rows.shape[0] or self.dim not in (None, images.shape[1]):
            raise ValueError(
                f"The embedding must turn points of shape {tuple(rows.shape)} into coordinates of shape "
                f"({len(rows)}, {self.dim or 'E'}), but gave {tuple(images.shape)}."
            )
        return images.to(x.dtype).reshape(*x.shape[:-1], images.shape[1])

    def embed(self, x: Tensor) -> Tensor:
        return self.frozen(x.dtype)[0].coordinates(self.prepare(torch.atleast_2d(x)))

    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        return rowwise_l2(self.embed(x), self.embed(y))

    def pairwise(self, x: Tensor, y: Tensor) -> Tensor:
        return pairwise_l2(self.embed(x), self.embed(y))

    def check_points(self, x: Tensor) -> None:
        if self.domain is None:
            super().check_points(x)
        else:
            self.domain.check_points(x)

    def random(self, n: int, **options: Any) -> Tensor:
        return super().random(n) if self.domain is None else self.domain.random(n, **options)

    def __repr__(self) -> str:
        return f"the embedding {getattr(self.function, '__name__', type(self.function).__name__)}"


class ExtrinsicCovariance(Covariance):
    """A covariance of embedded points. Each tile embeds its own, as ``prepare`` may use no weights."""

    opaque = True
    _is_followed = False

    def __init__(self, embedding: Embedding, profile: Profile, lengthscale: Tensor) -> None:
        self.embedding, weights = embedding.frozen(lengthscale.dtype)
        self.flat = metric_covariance(Euclidean(int(lengthscale.shape[-1])), profile, lengthscale)
        self.parameters = [*self.flat.parameters, *weights]
        self.definition = ("extrinsic", self.flat.definition)
        self.batch_shape = self.flat.batch_shape

    def prepare(self, points: Tensor) -> Tensor:
        return self.embedding.prepare(points)

    def _images(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        images = self.embedding.coordinates(x)
        return images, images if y is x else self.embedding.coordinates(y)

    def between(self, x: Tensor, y: Tensor) -> Tensor:
        return self.flat.between(*self._images(x, y))

    def along(self, x: Tensor, y: Tensor) -> Tensor:
        return self.flat.along(*self._images(x, y))

    def matrix(self, x: Tensor, y: Tensor) -> Tensor:
        return self.flat.matrix(*self._images(x, y))

    def factors(self, columns: list[int]) -> Factors:
        return [] if self.embedding.domain is None else [(columns, self.embedding.domain)]

    def jet(self, x: Tangents, y: Tangents) -> Jet:
        for side in (x, y):
            self._is_followed = self._is_followed or require_followed(
                self.embedding.coordinates, side, repr(self.embedding)
            )
        return self.flat.jet(x.pushed(self.embedding.coordinates), y.pushed(self.embedding.coordinates))

    def variance(self, x: Tensor) -> Tensor:
        return self.flat.variance(self.embedding.coordinates(x)) if self.flat.opaque else x.new_ones(1)

    def envelope(self) -> Envelope | None:
        profile, scales = self.flat.profile, self.flat.inverse_lengthscale
        if not profile.is_builtin:
            return None
        return stretched_envelope(profile, scales, self.embedding.coordinates, self.parameters)

    def random_features(
        self, count: int, generator: torch.Generator | None, prepared_like: Tensor
    ) -> Features:
        """Random Fourier features of the embedded points, at the embedding's present weights."""
        embedding = independent_copy(self.embedding)
        for tensor in (*embedding.parameters(), *embedding.buffers()):
            tensor.detach_()
        flat = self.flat.random_features(count, generator, embedding.coordinates(prepared_like[..., :1, :]))
        return lambda x: flat(embedding.coordinates(x))


class ExtrinsicKernel(ProfileKernel):
    r"""A profile of the distance after an embedding of your own, which may be learned.

    .. math:: k(x, y) = \operatorname{profile}(\lVert e(x) - e(y) \rVert / \ell)

    It is valid for any embedding :math:`e`: this is the warping of section 4.2.3 of `Rasmussen and Williams
    (2006) <https://gaussianprocess.org/gpml/>`__.

    >>> network = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Tanh())
    >>> kernel = gm.ExtrinsicKernel(network, gm.Matern(2.5), domain=gm.Sphere(2))
    >>> kernel(gm.Sphere(2).random(5)).shape
    torch.Size([5, 5])

    :param embedding: A function or a ``torch.nn.Module`` from points ``(N, D)`` to coordinates ``(N, E)``.
        A module is trained with the kernel, and always runs in evaluation mode.
    :param profile: The correlation as a function of scaled distance.
    :param domain: The space of the points, to check them against.
    :param dim: ``E``. Compactly supported profiles need it.
    :param learn_nu: Train the smoothness of a ``Matern``, as in :class:`MetricKernel`.
    :param nu_prior: A GPyTorch prior on the learned smoothness.
    :param nu_constraint: Another ``Interval`` for it, within 0.05 to 30.
    :param options: As for ``MetricKernel``; ``ard_num_dims=E`` scales each coordinate on its own.
    :raises TypeError: If ``embedding`` cannot be called.
    :raises InvalidKernelError: If the profile is not known to be valid in ``dim`` dimensions.
    :raises ValueError: If ``ard_num_dims`` is not ``dim``.
    """

    def __init__(
        self,
        embedding: Callable[[Tensor], Tensor],
        profile: Profile,
        *,
        domain: Any = None,
        dim: int | None = None,
        learn_nu: bool = False,
        nu_prior: Prior | None = None,
        nu_constraint: Interval | None = None,
        **options: Any,
    ) -> None:
        if not callable(embedding):
            raise TypeError(f"Expected a function or a torch.nn.Module as the embedding, not {embedding!r}.")
        rules.require_profile(profile)
        if (count := options.get("ard_num_dims")) not in (None, 1):
            if dim not in (None, count):
                raise ValueError(f"ard_num_dims must be dim, which is {dim}, not {count}.")
            dim = count
        space = Embedding(embedding, None if domain is None else as_space(domain), dim)
        if not rules.is_valid(space, profile):
            raise InvalidKernelError(
                f"{profile!r} is not known to be positive definite in {dim or 'any number of'} dimensions. "
                "Use Matern, or give a compactly supported profile dim= and a max_dimension of at least that."
            )
        super().__init__(**options)
        self.space, self.profile = space, profile
        self._allow_ard_on_embedding(None)
        self._learn_smoothness(learn_nu, nu_prior, nu_constraint)

    def covariance(self, dtype: torch.dtype) -> Covariance:
        return ExtrinsicCovariance(self.space, self._present_profile(dtype), self.lengthscale.to(dtype))

    def why_definite(self) -> str | None:
        return rules.theorem(self.space, self._smoothest_profile(), self.raw_lengthscale_constraint)

    def extra_repr(self) -> str:
        return self._profile_repr()
