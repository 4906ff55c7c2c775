"""scikit-learn estimators, for its pipelines, searches and cross-validation."""

try:
    import sklearn  # noqa: F401
except ImportError as error:
    raise ImportError(
        'The estimators need scikit-learn. Install it with pip install "gpytorch_metric[sklearn]".'
    ) from error

from .classifier import GPClassifier
from .regressor import GPRegressor

__all__ = ["GPClassifier", "GPRegressor"]
