"""What ``fit`` returns. Pickles name this module."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FitResult:
    """How a fit ended."""

    converged: bool
    #: The log marginal likelihood of all the data, plus the log-density of any priors.
    log_likelihood: float
    iterations: int
    evaluations: int
    #: Trial steps at which the covariance could not be factored; the search backed off from them.
    failed_evaluations: int
    message: str
