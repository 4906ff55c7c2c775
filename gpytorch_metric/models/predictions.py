"""Ask any GP for a prediction, whether it is this library's or GPyTorch's own."""

from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.models import GP
from torch import Tensor

from ..inference.gpytorch_internals import is_gaussian
from ..inference.moments import Moments
from ..predictions.distribution import ExactNormal


def require_evaluation_mode(model: GP) -> None:
    """Refuse a model whose call would give its prior."""
    if model.training:
        raise RuntimeError("The model is in training mode. Call model.eval() first.")


def require_gaussian_noise(model: GP, remedy: str) -> None:
    """Refuse a model whose targets have no noise variance, such as classes or counts."""
    likelihood = getattr(model, "likelihood", None)
    if likelihood is not None and not is_gaussian(likelihood):
        raise ValueError(f"The targets of this model are not its function plus Gaussian noise. {remedy}")


def predict(model: GP, points: Tensor) -> MultivariateNormal:
    """The posterior of one model with one output."""
    if not isinstance(model, GP):
        raise TypeError(
            f"Expected a GP model such as MetricGP(x, y, kernel), but got a {type(model).__name__}."
        )
    require_evaluation_mode(model)
    if not hasattr(model, "observe"):
        # GPyTorch's own models take nothing but their own float type.
        points = points.to(next(model.parameters(), points).dtype)
    posterior = model(points)
    if posterior.batch_shape or isinstance(posterior, MultitaskMultivariateNormal):
        raise ValueError("This is for one model with one output. Pass a model without batches or tasks.")
    return posterior


def moments_of(prediction: MultivariateNormal) -> Moments:
    """Its second moments, in the precision of the solve."""
    return ExactNormal(prediction.mean, prediction.lazy_covariance_matrix).lazy_covariance_matrix.moments
