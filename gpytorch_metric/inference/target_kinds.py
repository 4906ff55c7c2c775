"""What this library's likelihoods tell a latent GP beyond their ``forward``."""

from gpytorch.likelihoods import Likelihood
from torch import Tensor


class TargetLikelihood(Likelihood):
    """A likelihood that knows which targets it takes, and roughly which latent values they stand for."""

    #: The columns of a target, unless it is one number.
    target_width: int | None = None

    def require_targets(self, y: Tensor) -> None:
        """Refuse targets that it cannot give, by their row. Missing ones pass.

        :param y: The targets.
        :meta private:
        """
        raise NotImplementedError

    def rough_latent(self, y: Tensor) -> Tensor:
        """Noisy readings of the latent function, from which a fit starts.

        :param y: The targets.
        :meta private:
        """
        raise NotImplementedError

    def open_sides(self, y: Tensor) -> Tensor:
        """-1 or 1 for a target that grows ever likelier as its latent value falls or rises, and else 0.

        :param y: The targets.
        :meta private:
        """
        return -(y == 0).to(y.dtype)

    def start_from(self, y: Tensor) -> None:
        """Bring the parameters that nobody has set to the targets' units.

        :param y: The targets.
        :meta private:
        """

    def log_given(self, latent: Tensor, y: Tensor) -> Tensor:
        """The log-probability of each target at some latent values.

        :param latent: ``(k, n)``.
        :param y: The ``n`` targets.
        :meta private:
        """
        return self.forward(latent).log_prob(y)

    def log_evidence(self, y: Tensor, mean: Tensor, variance: Tensor) -> Tensor | None:
        """The log-probability of each target under a normal latent value, if that has a closed form.

        :param y: The ``n`` targets.
        :param mean: The latent means ``(n,)``.
        :param variance: Their variances.
        :meta private:
        """
        return None


def target_width(likelihood: object) -> int | None:
    """The columns of a target of one latent function, unless it is one number."""
    return likelihood.target_width if isinstance(likelihood, TargetLikelihood) else None
