"""GP classification as a scikit-learn estimator."""

import copy
from typing import Any, Self

import numpy as np
import torch
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import BernoulliLikelihood, SoftmaxLikelihood
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets

from ..fitting import fit
from ..models import LatentGP
from .base import GPEstimator


class GPClassifier(ClassifierMixin, GPEstimator):
    """A :class:`~gpytorch_metric.LatentGP`: with a probit link for two classes, and a softmax for more.

    >>> x = gm.Sphere(2).random(40).numpy()
    >>> kernel = ScaleKernel(gm.ChordalKernel(gm.Sphere(2), gm.Matern(1.5)))
    >>> classifier = gm.sklearn.GPClassifier(kernel, optimize=False).fit(x, x[:, 2] > 0)
    >>> classifier.predict_proba(x[:5]).shape
    (5, 2)

    :param kernel: Any pointwise GPyTorch kernel, of which a copy is fitted. By default, a Matern 3/2 on the
        columns, with a lengthscale for each. A prior draws these to one multiple of the columns' spreads.
    :param mean: That of the latent function, as for ``LatentGP``.
    :param optimize: Whether to fit the hyperparameters, or to keep those of ``kernel``.
    :ivar classes_: The labels, sorted.
    :ivar model_: The fitted model, whose targets are places in ``classes_``.
    :ivar kernel_: Its kernel.
    :ivar result_: What ``gm.fit`` returned, or ``None`` without ``optimize``.
    """

    def __init__(self, kernel: Kernel | None = None, mean: Any = None, *, optimize: bool = True) -> None:
        self.kernel, self.mean, self.optimize = kernel, mean, optimize

    def fit(self, X: Any, y: Any) -> Self:
        """Condition on the data. As everywhere in scikit-learn, rows are paired by position.

        :param X: Points ``(n, D)``.
        :param y: Labels ``(n,)``, of any type.
        :return: This estimator.
        :raises ValueError: For points that are not finite or not on the kernel's space, or one class only.
        """
        points, y, kernel = self._training_data(X, y)
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(
                f"Every label is {classes.tolist()[0]!r}, so there is only one class. Pass at least two."
            )
        likelihood = (
            BernoulliLikelihood()
            if len(classes) == 2
            else SoftmaxLikelihood(num_classes=len(classes), mixing_weights=False)
        )
        model = LatentGP(
            points, labels.astype(np.float64), kernel, likelihood, copy.deepcopy(self.mean), progress=False
        )
        self._placed(model)
        self.result_ = fit(model, progress=False) if self.optimize else None
        self.classes_, self.model_, self.kernel_ = classes, model, model.covar_module
        return self

    @torch.no_grad()
    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each class.

        :param X: Points ``(m, D)``.
        :return: An array ``(m, C)``, with columns in the order of ``classes_``.
        :raises ValueError: For points that are not finite or not on the kernel's space.
        """
        points = self._query_points(X)
        return self.model_.probabilities(points).cpu().numpy()

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class.

        :param X: Points ``(m, D)``.
        :return: Labels ``(m,)``.
        :raises ValueError: For points that are not finite or not on the kernel's space.
        """
        places = self.predict_proba(X).argmax(-1)
        return self.classes_[places]
