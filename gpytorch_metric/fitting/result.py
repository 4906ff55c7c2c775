"""What ``fit`` returns. Pickles name this module."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Estimate(NamedTuple):
    """A fitted number, in the units of the data."""

    value: float
    #: Infinite where the data does not determine the value. NaN on a bound, and where none was computed.
    standard_error: float


@dataclass(frozen=True)
class FitResult:
    """How a fit ended, and what it found. Printed, it is a table of the estimates."""

    #: Whether the search reached an optimum.
    converged: bool
    #: The log marginal likelihood of all the data, plus the log-density of any priors.
    log_likelihood: float
    #: The steps from the start that led to the result.
    iterations: int
    #: The evaluations of the likelihood that is reported.
    evaluations: int
    #: Trial steps at which the covariance could not be factored; the search backed off from them.
    failed_evaluations: int
    #: How the search ended, and which parameters are on a bound or are not determined by the data.
    message: str
    #: From a readable name to ``(value, standard_error)``.
    estimates: dict[str, Estimate] = field(default_factory=dict, hash=False, repr=False)
    #: Akaike's criterion: twice the number of parameters, less twice the log-likelihood without priors.
    aic: float = math.nan
    #: The evaluations of cheaper approximations, on which the search ran.
    surrogate_evaluations: int = 0
    #: The solver of the last step, such as ``"dense"``, ``"sparse"`` or ``"neighbours"``; and ``"gpytorch"``
    #: for a model that takes GPyTorch's own path.
    solver: str = ""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"estimates": {}} | state)

    def __str__(self) -> str:
        rows = [("parameter", "estimate", "std. error")]
        for name, (value, error) in self.estimates.items():
            # A name may be that of a user's column, which must not break the table's lines.
            label = name if name.isprintable() else repr(name)
            rows.append((label, f"{value:.6g}", "-" if math.isnan(error) else f"{error:.3g}"))
        first, second, third = (max(map(len, column)) for column in zip(*rows, strict=True))
        lines = [f"{name:<{first}}  {value:>{second}}  {error:>{third}}" for name, value, error in rows]
        summary = f"log-likelihood {self.log_likelihood:.3f}, aic {self.aic:.3f}"
        return "\n".join([*(lines if self.estimates else []), summary, self.message])


class ConvergenceWarning(UserWarning):
    """``fit`` stopped before it reached an optimum."""
