"""Whether the assumptions of Theorems 3 and 8 of Koepernik and Pfaff hold for a model."""

import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from gpytorch.means import ConstantMean, ZeroMean
from gpytorch.models import GP
from torch import Tensor

from ..compute.host import reads_in_float64
from ..inference.noise import training_noise
from ..inputs import device_of
from ..kernels import IntrinsicMaternKernel, InvariantKernel, MetricKernel, check_positive_definite
from ..kernels.base import SpaceKernel
from ..kernels.counterexamples import KernelUnderTest
from ..kernels.theorems import child_kernels, guarantees
from ..models import ExactGP, RecursiveGP
from ..models.base import Model
from ..models.likelihoods import FixedNoise, NoiseFunction
from ..models.means import FixedMean
from ..profiles import Profile
from ..spaces import Space, SquareRoot
from ..spaces.base import point_set
from ..spaces.discrete.indexed import IndexedSpace
from .covering import fill_distance
from .process import Process, as_points, observed_points, space_of
from .rkhs import centred_values, rkhs_norm

Status = Literal["holds", "fails", "cannot be checked"]
HOLDS: Status = "holds"
FAILS: Status = "fails"
OPEN: Status = "cannot be checked"

_EVIDENCE_POINTS = 2000


class Assumption(NamedTuple):
    """One premise of the theorems."""

    #: ``"holds"``, ``"fails"`` or ``"cannot be checked"``.
    status: Status
    #: The theorem or the evidence, in words.
    reason: str


FINITE = Assumption(HOLDS, "The space is finite")

_VARIANCE = (
    "exact posterior",
    "separable space",
    "positive definite kernel",
    "continuous kernel",
    "positive noise",
    "continuous noise",
    "recurrently dense samples",
)
_MEAN = (*_VARIANCE, "function in the RKHS")
_UNIFORM = (*_MEAN, "sigma-compact space", "continuous mean", "continuous function", "finite Dudley integral")


def _worst(statuses: Iterable[Status]) -> Status:
    return max(statuses, key=(HOLDS, OPEN, FAILS).index)


@dataclass(frozen=True)
class AssumptionReport:
    """Each assumption by name, and for each conclusion the worst of the assumptions that it needs.

    Where an assumption fails the theorem is silent; the posterior may converge all the same.
    """

    #: The verdict on each, by name.
    assumptions: dict[str, Assumption]

    def __getitem__(self, name: str) -> Assumption:
        return self.assumptions[name]

    def __bool__(self) -> bool:
        raise TypeError('A report has three outcomes. Compare one, as in report.variance == "holds".')

    @property
    def variance(self) -> Status:
        """Theorem 3: the variance falls to zero, uniformly on compact sets."""
        return _worst(self[name].status for name in _VARIANCE)

    @property
    def mean(self) -> Status:
        """Theorem 3: at each point, the mean converges to the function in mean square."""
        return _worst(self[name].status for name in _MEAN)

    @property
    def uniform(self) -> Status:
        """Theorem 8: the mean converges uniformly on compact sets."""
        return _worst(self[name].status for name in _UNIFORM)

    def __str__(self) -> str:
        lines = [
            f"Premise of Theorem 3 for the variance: {self.variance}.",
            f"Premise of Theorem 3 for the mean: {self.mean}.",
            f"Premise of Theorem 8 for uniform convergence: {self.uniform}.",
            *(f"- {name}: {status}. {reason}." for name, (status, reason) in self.assumptions.items()),
            "All of this is for hyperparameters that stay as they are now.",
        ]
        return "\n".join(textwrap.fill(line, 100, subsequent_indent="  ") for line in lines)


def _leaves(kernel: Kernel) -> list[Kernel]:
    """The basic kernels of which ``kernel`` is a multiple, sum or product."""
    children = [] if isinstance(kernel, InvariantKernel) else list(child_kernels(kernel))
    return [leaf for child in children for leaf in _leaves(child)] or [kernel]


def _underlying(space: Space) -> Space:
    """The space whose points these are, under whichever metric."""
    while isinstance(space, SquareRoot):
        space = space.space
    return point_set(space)


def _kind(leaf: Kernel) -> str:
    """Whether a basic kernel's space is ``finite``, ``finite-dimensional``, ``discretised`` or unknown."""
    if not isinstance(leaf, SpaceKernel):
        return (
            "finite-dimensional" if guarantees(leaf) and not isinstance(leaf, InvariantKernel) else "unknown"
        )
    return _underlying(leaf.space).size_class


def _is_hoelder(leaf: Kernel) -> bool:
    if isinstance(leaf, MetricKernel):
        return type(leaf.profile).__module__ == Profile.__module__
    is_ours = isinstance(leaf, (SpaceKernel, InvariantKernel))
    return isinstance(leaf, IntrinsicMaternKernel) or (not is_ours and guarantees(leaf) is not None)


def _of_geometry(kernel: Kernel | None) -> dict[str, Assumption]:
    """What the kernel's parts say of the space and of the kernel's regularity."""
    leaves = [] if kernel is None else _leaves(kernel)
    kinds = {_kind(leaf) for leaf in leaves} or {"unknown"}
    unaltered = kernel is not None and all(
        type(part).__module__.startswith(("gpytorch.", "gpytorch_metric."))
        for part in kernel.modules()
        if isinstance(part, Kernel)
    )
    if not unaltered:
        kinds = {"unknown"}
    if kinds == {"finite"}:
        names = ("separable space", "sigma-compact space", "continuous kernel", "finite Dudley integral")
        return dict.fromkeys(names, FINITE)
    if "unknown" in kinds:
        separable = compact = Assumption(OPEN, "Nothing is known of this space's topology")
    elif "discretised" in kinds:
        separable = Assumption(HOLDS, "Points with rational coordinates are dense")
        compact = Assumption(
            OPEN,
            "A whole space of functions or distributions is not. It holds if all points come from a family "
            "with finitely many parameters, such as the rows of this fixed length",
        )
    else:
        separable = compact = Assumption(HOLDS, "The space is made of finitely many real coordinates")
    if unaltered and all(_is_hoelder(leaf) or _kind(leaf) == "finite" for leaf in leaves):
        continuous = Assumption(HOLDS, "Each part of the kernel is locally Hoelder continuous in the metric")
    else:
        continuous = Assumption(OPEN, "The kernel runs code of your own, or of a kind that is not known here")
    if continuous.status == compact.status == HOLDS:
        reason = "A Hoelder kernel in finite dimension has polynomial covering numbers, as in Proposition 7"
        integral = Assumption(HOLDS, reason)
    else:
        reason = "Proposition 7 needs a Lipschitz kernel and a finite dimension; cover() estimates the latter"
        integral = Assumption(OPEN, reason)
    return {
        "separable space": separable,
        "sigma-compact space": compact,
        "continuous kernel": continuous,
        "finite Dudley integral": integral,
    }


def _of_inference(model: GP, every_point: Tensor | None) -> Assumption:
    if isinstance(model, RecursiveGP):
        if model.forgetting:
            return Assumption(FAILS, "The model forgets its observations")
        if every_point is not None and torch.isin(every_point, model.basis).all():
            return Assumption(HOLDS, "The basis holds every point of the space")
        return Assumption(FAILS, "A fixed basis leaves a variance between its points that no data removes")
    if not isinstance(model, ExactGP):
        return Assumption(OPEN, "The model is no gpytorch_metric.ExactGP, and may approximate the posterior")
    if model.window is not None:
        return Assumption(FAILS, f"The model keeps only the last {model.window:,} observations")
    return Assumption(HOLDS, "The model conditions exactly on all its observations")


def _of_definiteness(kernel: Kernel | None, sets: list[Tensor], whole: bool) -> Assumption:
    """:param sets: Sets of points to test. With ``whole``, the last is all points of the space."""
    if kernel is None:
        return Assumption(OPEN, "The model's prior is not its covar_module at the points themselves")
    report = check_positive_definite(kernel, sets[0] if sets else None)
    if report.status == "guaranteed":
        return Assumption(HOLDS, report.reason[0].upper() + report.reason[1:])
    # That check is of all lengthscales, but the theorems ask only for the present ones.
    subject, trial = KernelUnderTest(kernel), None
    for points in sets if report.points is None else [report.points, *sets]:
        subject.precision = max(torch.finfo(x.dtype).eps for x in (points, *sets))
        trial = subject.trial(points[:_EVIDENCE_POINTS].double())
        if trial is not None and trial.refutes:
            negative = -trial.eigenvalue > trial.rounding
            fault = f"has the eigenvalue {trial.eigenvalue:.3g}" if negative else "is not symmetric"
            return Assumption(FAILS, f"The Gram matrix of {len(trial.points):,} points {fault}")
    if whole and trial is not None and trial.eigenvalue > trial.rounding:
        return Assumption(HOLDS, f"The space is finite, and the least eigenvalue is {trial.eigenvalue:.3g}")
    return Assumption(OPEN, f"No fault was found at the present hyperparameters, but {report.reason}")


def _of_noise(model: GP, samples: Tensor | None, points: Tensor | None) -> tuple[Assumption, Assumption]:
    """Whether the noise variance is positive, and whether it is continuous."""
    likelihood = getattr(model, "likelihood", None)
    if isinstance(likelihood, NoiseFunction):
        values = [training_noise(likelihood, (x,)) for x in (samples, points) if x is not None]
    elif isinstance(likelihood, (GaussianLikelihood, FixedNoiseGaussianLikelihood, FixedNoise)):
        values = [likelihood.noise]
    else:
        values = []
    given = model.rows_with_given_noise() if isinstance(model, Model) else None
    values += [] if given is None else [model.noise_of_observations()]
    least = min((float(part.min()) for part in values if part.numel()), default=None)
    constant = given is None and isinstance(likelihood, (GaussianLikelihood, FixedNoise))
    known = Assumption(HOLDS, f"The variance is the constant {least:.3g}") if constant else None
    seen = "" if least is None else f"; the least that was seen is {least:.3g}"
    varying = Assumption(OPEN, f"The variance is known only at finitely many points{seen}")
    zero = Assumption(FAILS, "The noise variance is zero, at least at some points") if least == 0 else None
    return zero or known or varying, known or varying


def _of_sampling(
    space: Space | None, samples: Tensor | None, points: Tensor | None, dense: bool | None
) -> Assumption:
    status, reason = {
        True: (HOLDS, "You declared it; independent draws with full support are (Proposition 4)"),
        False: (FAILS, "You declared that some open set is sampled only finitely often"),
        None: (OPEN, "It is a property of the whole infinite sequence; declare it with recurrently_dense="),
    }[dense]
    if space is not None and samples is not None and points is not None and len(samples) > 1:
        once, twice = (fill_distance(space, samples, points, places=0, visits=k).distance for k in (1, 2))
        reason += (
            f". So far, each of {len(points):,} points is within {once:.3g} of a sample, and within "
            f"{twice:.3g} of two"
        )
    return Assumption(status, reason)


def _of_finite_membership(kernel: Kernel, points: Tensor, function: Any, mean: Any) -> Assumption | None:
    """The verdict from all points of the space, unless rounding leaves it open."""
    gram, space = Process(kernel, points).moments.covariance(), space_of(kernel)
    values, vectors = torch.linalg.eigh(gram)
    rounding = 16 * len(points) * torch.finfo(values.dtype).eps
    resolved = values > rounding * values[-1]
    if resolved.all():
        return Assumption(HOLDS, "The space is finite and the Gram matrix has full rank: all functions are")
    if function is None or space is None:
        return None
    gap, errors = centred_values(function, mean, points)
    # An eigenvalue that rounds to zero may be positive, as a smooth kernel's are. Only twins prove a zero.
    twins = (space.pairwise(points, points) == 0) & (gram == gram.diagonal()) & (gram == gram.diagonal()).mT
    split = (twins & ((gap.unsqueeze(-1) - gap).abs() > 16 * (errors.unsqueeze(-1) + errors))).nonzero()
    if len(split):
        first, second = split[0].tolist()
        return Assumption(
            FAILS, f"It differs between points {first} and {second}, which are at distance zero"
        )
    if (gap @ vectors[:, ~resolved]).norm() <= rounding * gap.norm() + 16 * errors.norm():
        return Assumption(HOLDS, "The space is finite and the function lies in the Gram matrix's range")
    return None


def _of_membership(kernel: Kernel, points: Tensor, whole: bool, function: Any, mean: Any) -> Assumption:
    """:param whole: Whether ``points`` are all points of the space."""
    if whole and (verdict := _of_finite_membership(kernel, points, function, mean)):
        return verdict
    if function is None:
        return Assumption(OPEN, "The function is unknown; pass function= for a lower bound on its norm")
    norm = rkhs_norm(kernel, points[:_EVIDENCE_POINTS], function, mean=mean)
    return Assumption(
        OPEN,
        f"Finitely many values bound the norm only from below: by {norm.lower_bound:.3g} on "
        f"{len(norm.bounds):,} points, {norm.growth:.3f} times the bound on half of them",
    )


def _prior_parts(model: GP, example: Tensor | None) -> tuple[Kernel | None, Any]:
    """The model's ``covar_module`` and ``mean_module``, each if the prior is nothing but that."""
    kernel, mean = getattr(model, "covar_module", None), getattr(model, "mean_module", None)
    if type(model).forward.__module__.startswith("gpytorch_metric."):
        return kernel, mean
    if example is None or kernel is None or mean is None:
        return None, None
    x = example[:16]
    prior = model.forward(x)
    try:
        same = torch.allclose(prior.covariance_matrix, kernel(x).to_dense(), atol=0)
        return kernel if same else None, mean if torch.allclose(prior.mean, mean(x), atol=0) else None
    except (RuntimeError, ValueError):
        # The modules take features that `forward` computes.
        return None, None


def _evidence_points(model: GP, space: Space | None) -> tuple[Tensor | None, bool]:
    """Points that stand for the space, and whether they are all of it."""
    options: dict[str, Any] = {"dtype": torch.float64, "device": "cpu"}
    indexed = None if space is None else _underlying(space)
    if isinstance(indexed, IndexedSpace) and indexed.size <= _EVIDENCE_POINTS:
        return indexed.all_points().to(device_of(model)), True
    if space is not None:
        try:
            drawn = space.random(_EVIDENCE_POINTS // 2, generator=torch.Generator().manual_seed(0), **options)
            return drawn.to(device_of(model)), False
        except NotImplementedError:
            pass
    return None, False


@torch.no_grad()
@reads_in_float64
def check_assumptions(
    model: GP, points: Any = None, *, function: Any = None, recurrently_dense: bool | None = None
) -> AssumptionReport:
    """Say of each assumption of Theorems 3 and 8 whether it holds, fails or cannot be checked, and why.

    Only a theorem, or your own declaration, makes one hold. What finitely many points show is in the reason.

    The numbers of theorems and definitions in this module are those of `Koepernik and Pfaff (2021), JMLR
    22(244) <https://jmlr.org/papers/v22/>`__.

    :param model: A model with one output, in evaluation mode.
    :param points: Points that stand for the whole space; by default random ones of the kernel's space.
    :param function: The true function of the points, if it is known, as in a simulation.
    :param recurrently_dense: Whether your sampling scheme visits every open set infinitely often.
    :return: An :class:`AssumptionReport`. Print it for the reasons.
    :raises TypeError: If ``model`` is not a GP, or ``function`` cannot be called.
    :raises ValueError: For points off its space, or another ``recurrently_dense`` than ``True``, ``False`` or
        ``None``.
    """
    if not isinstance(model, GP):
        raise TypeError(f"Expected a GP model such as MetricGP(x, y, kernel), but got {model!r}.")
    if recurrently_dense not in (True, False, None):
        raise ValueError(f"recurrently_dense must be True, False or None, not {recurrently_dense!r}.")
    if function is not None and not callable(function):
        raise TypeError("function must be a function of the points. For values, use rkhs_norm.")
    held = observed_points(model)
    samples = None if held is None else as_points(held, model, "the model's x")
    given = None if points is None else as_points(points, model)
    kernel, mean = _prior_parts(model, given if samples is None else samples)
    space = space_of(kernel)
    training, whole = _evidence_points(model, space)
    evidence = training if given is None else given
    found = _of_geometry(kernel)
    finite = found["separable space"] is FINITE

    positive, continuous_noise = _of_noise(model, samples, evidence)
    definite = _of_definiteness(kernel, [x for x in (given, samples, training) if x is not None], whole)
    tested = training if whole else samples if evidence is None else evidence
    if kernel is None or tested is None or definite.status == FAILS:
        member = Assumption(OPEN, "That needs a positive definite kernel, and points")
    else:
        like = next(model.parameters(), tested)
        member = _of_membership(kernel, tested, whole, function, lambda x: model.forward(x.to(like)).mean)
    plain_mean = type(mean) in (ConstantMean, ZeroMean, FixedMean)
    continuous_mean = Assumption(HOLDS, "It is a constant") if plain_mean else None
    found |= {
        "exact posterior": _of_inference(model, training if whole else None),
        "positive definite kernel": definite,
        "positive noise": positive,
        "continuous noise": FINITE
        if finite and isinstance(model.likelihood, NoiseFunction)
        else continuous_noise,
        "recurrently dense samples": _of_sampling(space, samples, evidence, recurrently_dense),
        "function in the RKHS": member,
        "continuous mean": FINITE if finite else continuous_mean or Assumption(OPEN, "It is not a constant"),
        "continuous function": FINITE
        if finite
        else Assumption(OPEN, "It follows if the mean and kernel are, and the function is in the RKHS"),
    }
    return AssumptionReport({name: found[name] for name in _UNIFORM})
