"""Prove that a kernel is positive definite, or refute it with a counterexample."""

import textwrap
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from ..inputs import as_floats, require_finite
from . import rules
from .counterexamples import KernelUnderTest, Trial
from .metric import MetricKernel
from .point_search import moved_trials
from .theorems import guarantees, parts_with_columns, rests_on_a_declaration

Lengthscale = float | tuple[float, ...] | None

_SCANNED_POINTS, _MOST_POINTS = 256, 2000


@dataclass(frozen=True, eq=False)
class DefinitenessReport:
    """What ``check_positive_definite`` found. Print it for an explanation.

    A lengthscale here is a number, a tuple in the order of ``kernel.modules()`` if the kernel has several,
    or ``None`` if it has none.
    """

    #: ``"guaranteed"`` by a theorem, ``"refuted"`` by a counterexample, or ``"unknown"``.
    status: Literal["guaranteed", "refuted", "unknown"]
    #: The theorem, or what was found, in words.
    reason: str
    #: The points ``(n, D)`` of the counterexample.
    points: Tensor | None = field(default=None, repr=False)
    #: That of the counterexample.
    lengthscale: Lengthscale = None
    #: The smallest eigenvalue of the counterexample's Gram matrix.
    min_eigenvalue: float | None = None
    #: The lengthscales at which the tested points showed no fault.
    passed: tuple[Lengthscale, ...] = ()
    #: The lengthscales at which a counterexample was found.
    failed: tuple[Lengthscale, ...] = ()
    #: Valid kernels that are close to this one.
    alternatives: tuple[str, ...] = ()

    def __str__(self) -> str:
        lines = [f"{self.status.capitalize()}: {self.reason}."]
        for title, values in (("Passed, which proves nothing,", self.passed), ("Failed", self.failed)):
            if values and values != (None,):
                lines.append(f"{title} at lengthscales {', '.join(map(_text, values))}.")
        if self.alternatives:
            lines += ["Valid alternatives:", *(f"- {kernel}" for kernel in self.alternatives)]
        return "\n".join(textwrap.fill(line, 100, subsequent_indent="  ") for line in lines)

    def __bool__(self) -> bool:
        raise TypeError(
            'A report has three outcomes. Compare its status, as in report.status == "guaranteed".'
        )


def _text(lengthscale: Lengthscale) -> str:
    if isinstance(lengthscale, tuple):
        return f"({', '.join(map(_text, lengthscale))})"
    return f"{lengthscale:.3g}"


def _values(trial: Trial) -> tuple[float, ...]:
    return tuple(value for tensor in trial.lengthscales for value in tensor.flatten().tolist())


def _lengthscale(values: tuple[float, ...]) -> Lengthscale:
    return values[0] if len(values) == 1 else values or None


def _alternatives(kernel: Kernel) -> tuple[str, ...]:
    found = [
        alternative
        for part, _ in parts_with_columns(kernel)
        if isinstance(part, MetricKernel) and part.why_definite() is None
        for alternative in rules.alternatives(part.space, part.profile)
    ]
    general = "ExtrinsicKernel(embedding, Matern(1.5)), with any embedding of the points in coordinates"
    return tuple(dict.fromkeys([*found, general]))


def _random_subset(points: Tensor, count: int, tested: KernelUnderTest) -> Tensor:
    chosen = torch.randperm(len(points), generator=tested.generator, device="cpu")[:count]
    return points[chosen.sort().values.to(points.device)]


def _search(tested: KernelUnderTest, given: Tensor | None, optimise: bool) -> list[Trial]:
    """The trials on the first set of points that refutes the kernel, or else all trials."""
    own_lengthscales, precision, trials = tested.lengthscales(), tested.precision, list[Trial]()
    start = None
    for points in (given, tested.random_points(_SCANNED_POINTS)):
        if points is None:
            continue
        tested.precision = precision if points is given else torch.finfo(torch.float64).eps
        tested.set_lengthscales(own_lengthscales)
        start = _random_subset(points, _SCANNED_POINTS, tested)
        found = [tested.trial(_random_subset(points, _MOST_POINTS, tested)), *tested.scan(start)]
        finished = [trial for trial in found if trial is not None]
        if any(trial.refutes for trial in finished):
            return finished
        trials += finished
    return (moved_trials(tested, start) if optimise and start is not None else []) or trials


def _as_points(points: Any, tested: KernelUnderTest) -> Tensor:
    points = as_floats(points, "points", tested.device).detach()
    points = points.unsqueeze(-1) if points.dim() == 1 else points
    if points.dim() < 2 or points.numel() == 0:
        raise ValueError(f"points must hold at least one row, but has shape {tuple(points.shape)}.")
    require_finite(points, "points", row_dims=1)
    tested.precision, tested.device = torch.finfo(points.dtype).eps, points.device
    return points.flatten(0, -2).double()


@torch.no_grad()
def check_positive_definite(kernel: Kernel, points: Any = None) -> DefinitenessReport:
    """Find out whether ``kernel`` is positive definite at every lengthscale that training can reach.

    A theorem decides first. Failing that, the check looks for a Gram matrix, in float64 and without noise,
    with an eigenvalue further below zero than rounding explains: at many lengthscales, on ``points``, on
    random points of the kernel's space, and on points that it moves along the manifold. The class that a
    user's own space declares is tested too. The kernel and the global random state are left as they are.

    >>> kernel = gm.GeodesicKernel(gm.Sphere(2), gm.Gaussian(), allow_indefinite=True)
    >>> gm.check_positive_definite(kernel).status
    'refuted'

    :param kernel: Any GPyTorch kernel.
    :param points: Points ``(n, D)`` to test; needed where the kernel has no space with random points.
    :return: A :class:`DefinitenessReport`, whose ``status`` is the verdict.
    :raises TypeError: If ``kernel`` is not a GPyTorch kernel.
    """
    if not isinstance(kernel, Kernel):
        raise TypeError(f"Expected a kernel such as MetricKernel(space, profile), but got {kernel!r}.")
    theorems = guarantees(kernel)
    proof = "; ".join(dict.fromkeys(theorems or ()))
    if theorems and not rests_on_a_declaration(kernel):
        return DefinitenessReport("guaranteed", proof)

    tested = KernelUnderTest(kernel)
    trials = _search(tested, None if points is None else _as_points(points, tested), optimise=not theorems)
    refuting = [trial for trial in trials if trial.refutes]
    failures = set(map(_values, refuting))
    failed, passed = (
        tuple(map(_lengthscale, sorted(values)))
        for values in (failures, set(map(_values, trials)) - failures)
    )
    if theorems and not refuting:
        return DefinitenessReport("guaranteed", f"{proof}. That rests on what you declared", passed=passed)
    if not refuting:
        outcome = (
            "the search found no counterexample" if trials else "there are no points to test, so pass some"
        )
        reason = f"no theorem covers this kernel, and {outcome}"
        return DefinitenessReport("unknown", reason, passed=passed, alternatives=_alternatives(kernel))

    counterexample = tested.fewer_points(min(refuting, key=lambda trial: trial.eigenvalue))
    lengthscale = _lengthscale(_values(counterexample))
    fault = (
        f"has the eigenvalue {counterexample.eigenvalue:.3g}"
        if -counterexample.eigenvalue > counterexample.rounding
        else f"differs from its transpose by {counterexample.asymmetry:.3g}"
    )
    reason = (
        ("" if lengthscale is None else f"at lengthscale {_text(lengthscale)}, ")
        + f"the Gram matrix of {len(counterexample.points)} points {fault}, where rounding explains "
        + f"{counterexample.rounding:.0e}"
        + (". What the space, the profile or the symmetry declares is wrong" if theorems else "")
    )
    return DefinitenessReport(
        "refuted",
        reason,
        counterexample.points,
        lengthscale,
        counterexample.eigenvalue,
        passed,
        failed,
        _alternatives(kernel),
    )
