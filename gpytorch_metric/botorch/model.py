"""BoTorch's standard model on this library's exact inference."""

from functools import cache
from typing import Any, Self

import botorch
import torch
from botorch.models.transforms import Standardize
from gpytorch.kernels import Kernel
from gpytorch.mlls import ExactMarginalLogLikelihood
from numpy.polynomial.hermite_e import hermegauss
from torch import Tensor

from ..compute.host import writes_in_float64
from ..fitting import fit
from ..inference.module_copies import independent_copy
from ..inference.moments import ConditionalMoments
from ..inputs import as_floats, as_matching_floats, data, paired
from ..inputs.columns import column_names, in_column_order, in_order_if_named, in_order_of_targets
from ..inputs.pairs import paired_vectors
from ..inputs.rows import row_labels
from ..inputs.schema import Schema
from ..models import ExactGP
from ..models.dataset import Dataset
from ..models.metric_gp import check_training_points
from ..models.transaction import change_data
from ..predictions.response import Cdf, NormalResponse, Response

_QUADRATURE_NODES = 48
_quadrature = cache(hermegauss)


class SingleTaskGP(botorch.models.SingleTaskGP, ExactGP):
    """``botorch.models.SingleTaskGP``, with the predictions, likelihood and fantasies of ``gm.ExactGP``.

    >>> x = gm.Sphere(2).random(15, dtype=torch.float64)
    >>> kernel = ScaleKernel(gm.ChordalKernel(gm.Sphere(2), gm.Matern(2.5)))
    >>> model = gm.botorch.SingleTaskGP(x, x[:, 2], covar_module=kernel)
    >>> model.posterior(x[:5]).mean.shape
    torch.Size([5, 1])

    :param train_X: Points ``(..., n, D)``.
    :param train_Y: Outcomes ``(..., n, outputs)``; for one output, ``(n,)`` will do.
    :param train_Yvar: Their noise variances, if they are known.
    :param covar_module: The kernel. BoTorch's default is for the unit cube, so there is none here.
    :param options: BoTorch's other arguments. As there, outcomes are standardised by default.
    :raises ValueError: For data that is not finite, or whose shapes differ.
    """

    _original_train_inputs: Any

    @writes_in_float64
    def __init__(
        self, train_X: Any, train_Y: Any, train_Yvar: Any = None, *, covar_module: Kernel, **options: Any
    ) -> None:
        tables = train_X, train_Y
        train_X, train_Y, train_Yvar = paired(train_X, train_Y, in_order_of_targets(train_Yvar, train_Y))
        named = {"train_X": train_X, "train_Y": train_Y} | (
            {} if train_Yvar is None else {"train_Yvar": train_Yvar}
        )
        x, *outcomes = as_matching_floats(**named)
        x = data.as_inputs((x,), None, None)[0]
        outcomes = [values.unsqueeze(-1) if values.dim() < x.dim() else values for values in outcomes]
        data.as_targets(outcomes[0], x, "train_Y", tasks=outcomes[0].shape[-1])
        super().__init__(x, *outcomes, covar_module=covar_module, **options)
        self._columns = Schema.of(train_X)
        if options.get("input_transform") is None:
            check_training_points(self.covar_module, x, self.solve_dtype)
        self._assign(labels=row_labels(*tables, x.shape[-2]))
        if self.num_outputs > 1:
            self._target_columns = column_names(train_Y)

    def observe(self, x: Any, y: Any, noise: Any = None, **options: Any) -> Any:
        """``condition_on_observations`` in place. Like that method, it leaves the model in evaluation mode.

        :param x: One point, or points ``(..., m, D)``.
        :param y: Their outcomes ``(..., m, outputs)``, in your own units; for one output, ``(m,)`` will do.
        :param noise: Their noise variances in those units, if the model was built with ``train_Yvar``.
        :param options: Further arguments of ``condition_on_observations``.
        :return: This model.
        :raises ValueError: For data that the constructor would refuse. Nothing has then changed.
        """
        return change_data(self, self._condition_in_place, x, y, noise, options)

    def _condition_in_place(self, x: Any, y: Any, noise: Any, options: dict[str, Any]) -> Any:
        tables, names = (x, y), self._target_columns
        y, noise = in_column_order(y, names, "y"), in_order_if_named(noise, names)
        x, y, noise = (paired_vectors if names else paired)(x, y, noise)
        (points,) = self._read_queries((x,))[1]
        outcomes, known = self._as_outcomes(y, points, "y"), {}
        model = independent_copy(self).eval()
        with torch.no_grad():
            if noise is not None:
                variances = as_floats(noise, "noise", points.device)
                variances = variances.expand_as(outcomes) if variances.dim() == 0 else variances
                known["noise"] = self._as_outcomes(variances, points, "noise")
                if hasattr(model, "outcome_transform"):
                    known["noise"] = model.outcome_transform(outcomes, known["noise"], X=points)[1]
            grown = model.condition_on_observations(points, outcomes, **known, **options)
        self.eval()
        old, whole = self._dataset(), grown._dataset()
        new = Dataset((points,), outcomes, None, None, labels=row_labels(*tables, points.shape[-2]))
        labels = old and old.labels_with(new)
        self._store(whole._replace(labels=None if labels is None else labels[-whole.size :]))
        carried = ("_cache", "_fork", "_original_train_inputs")
        self.__dict__.update({name: vars(grown)[name] for name in carried if name in vars(grown)})
        return self

    def custom_fit(self, mll: Any, **options: Any) -> Any:
        """What ``fit_gpytorch_mll`` calls. BoTorch's own search starts and steps as for the unit cube.

        :param mll: The marginal likelihood of this model.
        :param options: BoTorch's; with any of them, its own search runs.
        :meta private:
        """
        if type(mll) is not ExactMarginalLogLikelihood or any(
            value is not None for value in options.values()
        ):
            return botorch.fit._fit_fallback(mll, **options)
        fit(self)
        return mll.eval()

    def train(self, mode: bool = True) -> Self:
        """As in BoTorch, which swaps the points for their transforms or back. The rows keep their labels.

        :meta private:
        """
        labels = self._held_data.labels
        super().train(mode)
        self._assign(labels=labels)
        return self

    def eval(self) -> Self:
        """``train(False)``.

        :meta private:
        """
        return self.train(False)

    def marginals_at(
        self, inputs: Any, options: dict[str, Any], earlier: ConditionalMoments | None
    ) -> tuple[Tensor, Tensor, ConditionalMoments | None]:
        if self.training and hasattr(self, "input_transform"):
            # In training mode a transform would learn its bounds from the queries.
            twin = self._twin().eval()
            return twin.marginals_at(twin.model_inputs(inputs), options, None)
        return super().marginals_at(inputs, options, earlier)

    def model_inputs(self, inputs: Any) -> Any:
        # In training mode `forward` transforms them.
        return inputs if self.training else [self.transform_inputs(x) for x in self.read_points(*inputs)]

    def user_outputs(self, mean: Tensor, variance: Tensor | None = None) -> tuple[Tensor, Any]:
        if not hasattr(self, "outcome_transform"):
            return mean, variance
        if variance is None:
            return self._untransformed(mean), None
        # Quadrature gives the moments under any transform. Two nodes are exact for a linear one.
        count = 2 if isinstance(self.outcome_transform, Standardize) else _QUADRATURE_NODES
        nodes, weights = (
            torch.as_tensor(part, device=mean.device).view(-1, *[1] * mean.dim())
            for part in _quadrature(count)
        )
        values, weights = self._untransformed(mean + nodes * variance.sqrt()), weights / weights.sum()
        centre = (weights * values).sum(0)
        return centre.to(mean.dtype), (weights * (values - centre).square()).sum(0).to(mean.dtype)

    def _response_to(self, latent: Any, noise: Any = None) -> Response:
        if not hasattr(self, "outcome_transform"):
            return super()._response_to(latent, noise)
        if noise is not None:
            given = as_floats(noise, "noise", latent.mean.device).to(latent.mean.dtype).expand_as(latent.mean)
            noise = self._transformed(self._untransformed(latent.mean), given)[1]
        mean, variance = self._noisy_moments(latent, noise)
        expected, spread = (part.double() for part in self.user_outputs(mean, variance))
        if isinstance(self.outcome_transform, Standardize):
            return NormalResponse(expected, spread)
        if self.num_outputs > 1:
            raise NotImplementedError("Under this outcome transform, build one model for each output.")
        normal = torch.distributions.Normal(mean.flatten().double(), variance.flatten().double().sqrt())

        def cdf_of(rows: slice) -> Cdf:
            centre, deviation = normal.loc[rows], normal.scale[rows]
            # Below its domain, as at a negative number for a logarithm, a transform gives NaN.
            return lambda t: torch.special.ndtr((self._transformed(t)[0] - centre) / deviation).nan_to_num(0)

        return Response(expected, spread, cdf_of, lambda count: self._untransformed(normal.sample([count])))

    def _transformed(self, values: Tensor, noise: Any = None) -> tuple[Any, Any]:
        """The inverse of ``_untransformed``, for values with any noise variances."""
        several = self.num_outputs > 1
        parts = (
            part if part is None else part.mT if several else part.unsqueeze(-1) for part in (values, noise)
        )
        found = self.outcome_transform(*parts)
        first, second = (part if part is None else part.mT if several else part.squeeze(-1) for part in found)
        return first, second

    def _untransformed(self, values: Tensor) -> Tensor:
        # Here outputs are the last batch dimension, and in the transform the last dimension of all.
        if self.num_outputs > 1:
            return self.outcome_transform.untransform(values.mT)[0].mT
        return self.outcome_transform.untransform(values.unsqueeze(-1))[0].squeeze(-1)

    def _as_outcomes(self, values: Any, points: Tensor, name: str) -> Tensor:
        if self.num_outputs == 1:
            return data.as_targets(values, points, name).to(points.dtype).unsqueeze(-1)
        return data.as_targets(values, points, name, tasks=self.num_outputs).to(points.dtype)

    def _drop(self, dataset: Dataset, rows: list[int]) -> None:
        super()._drop(dataset, rows)
        if self._has_transformed_inputs:
            kept = sorted(set(range(dataset.size)) - set(rows))
            self._original_train_inputs = self._original_train_inputs[..., kept, :]

    def _saved_state(self) -> dict[str, Any]:
        # Only in training mode are the inputs untransformed.
        return ExactGP._saved_state(independent_copy(self).train())

    def _fingerprint_inputs(self) -> Any:
        return independent_copy(self).eval().train_inputs if self._has_data() else None
