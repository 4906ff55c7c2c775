"""Sampling points that are known only roughly: to first order, their error is more noise in the targets."""

from functools import partial
from typing import Any

import torch
from gpytorch.models import GP
from torch import Tensor

from ..compute.host import reads_in_float64, writes_in_float64
from ..compute.sizes import chunk_entries, spans
from ..inference.module_copies import independent_copy
from ..inference.noise import require_variances
from ..inputs import require_rows, require_whole
from ..inputs.labels import aligned
from ..inputs.pairs import axes_of_points
from ..linalg.batched import in_batches
from ..models import MetricGP
from ..models.predictions import predict
from ..spaces import Space, as_space
from .process import as_points, observed_points, space_of, values_on

# A step in the manifold's own scale. Central differences make its error about its square.
_STEP = 1e-4
_PROBED_POINTS = 16


def _tangent_basis(manifold: Any, x: Tensor) -> Tensor:
    """Vectors ``(N, d, D)`` that are orthonormal for geoopt, whose metric need not be the space's."""
    width = x.shape[-1]
    axes = torch.eye(width, dtype=x.dtype, device=x.device).expand(len(x), -1, -1)
    x = x.unsqueeze(1)
    # The singular values of a projection are zero, or at least one.
    _, values, vectors = torch.linalg.svd(manifold.proju(x.expand_as(axes), axes).nan_to_num(0, 0, 0))
    basis = vectors[:, : int((values > 0.5).sum(-1).max())]
    x = x.expand_as(basis)
    gram = torch.stack([manifold.inner(x, basis, row.expand_as(basis)) for row in basis.split(1, 1)], -1)
    lower, failed = torch.linalg.cholesky_ex(gram)
    fault = "lies on the boundary of the space, where there is no gradient along it. Move it inside."
    require_rows((failed == 0) & gram.isfinite().all(-1).all(-1), "the points", lambda _: fault)
    return torch.linalg.solve_triangular(lower, basis, upper=False)


def _squared_slopes(space: Space, manifold: Any, x: Tensor, gradient: Tensor) -> Tensor:
    """The squared length of the gradient along the manifold, per unit of the space's distance."""
    x = manifold.projx(x)
    basis = _tangent_basis(manifold, x)
    start = x.unsqueeze(1).expand_as(basis)

    def squared_lengths(vectors: Tensor) -> Tensor:
        ends = (manifold.retr(start, vectors * step) for step in (_STEP, -_STEP))
        return (space.distance(*ends) / (2 * _STEP)).square()

    rows = [squared_lengths(basis + row) - squared_lengths(basis - row) for row in basis.split(1, 1)]
    along = basis @ gradient.unsqueeze(-1)
    # Some directions, such as a change of basis within a subspace, do not move the point.
    inverse = in_batches(partial(torch.linalg.pinv, rtol=1e-12, hermitian=True), torch.stack(rows, -1) / 4)
    return (along.mT @ inverse @ along).flatten()


def _gradient(values: Tensor, x: Tensor) -> Tensor | None:
    return torch.autograd.grad(values.sum(), x, allow_unused=True)[0] if values.requires_grad else None


@torch.inference_mode(False)
@torch.enable_grad()
def _mean_gradient(model: GP, x: Tensor) -> Tensor:
    """The gradient of the posterior mean in the coordinates, whatever autograd's mode is."""
    moving = x.clone().requires_grad_()
    gradient = _gradient(predict(model, moving).mean, moving)
    # Autograd takes a part that it cannot follow for a flat one.
    like = next(model.parameters(), x)
    parts = {
        "prior mean": model.forward(moving.to(like)).mean,
        "kernel": model.forward(moving[:_PROBED_POINTS].to(like)).covariance_matrix,
    }
    for name, values in parts.items():
        if values.min() < values.max() and _gradient(values, moving) is None:
            raise ValueError(
                f"The {name} changes with the points, but has no gradient in them. Write it with torch "
                "operations, without detach() or NumPy."
            )
    return torch.zeros_like(x) if gradient is None else gradient


@reads_in_float64
def input_noise(model: GP, variance: Any, points: Any = None, *, space: Any = None) -> Tensor:
    """The variance that an error in a point's position adds to its target, to first order.

    It is ``variance`` times the squared gradient of the posterior mean along the manifold.

    :param model: A model with one output, in evaluation mode.
    :param variance: That of the position, in each direction, in the squared units of the space's distance:
        a number, one for each point, or a function of the points.
    :param points: Points ``(N, D)``; by default the model's own.
    :param space: The manifold; by default that of the model's kernel.
    :return: Variances ``(N,)``.
    :raises ValueError: If neither the kernel nor ``space`` names one manifold, or the mean has no gradient in
        the points.
    """
    if points is None and not getattr(model, "train_inputs", None):
        raise ValueError("The model holds no points. Pass points=.")
    x = as_points(model.train_inputs[0] if points is None else points, model)
    space = space_of(model) if space is None else as_space(space)
    if space is None:
        raise ValueError("The model's kernel is not on one space. Pass the manifold of its points as space=.")
    variances = values_on(aligned(variance, axes_of_points(points), "variance"), x, "variance")
    require_variances(variances, "variance")
    flat = space.is_flat
    manifold = None if flat else space.to_geoopt()
    gradient = _mean_gradient(model, x)
    if flat:
        return gradient.square().sum(-1) * variances.to(x)
    with torch.no_grad():
        slopes = [
            _squared_slopes(space, manifold, x[rows].double(), gradient[rows].double())
            for rows in spans(0, len(x), chunk_entries(x.device) // x.shape[-1] ** 2)
        ]
    return (torch.cat(slopes) * variances).to(x)


@writes_in_float64
def with_uncertain_points(
    model: MetricGP, variance: Any, *, space: Any = None, iterations: int = 3
) -> MetricGP:
    """A new model in which each observation's noise has grown by its :func:`input_noise`.

    The model's own noise is taken to be that of the targets alone. Its hyperparameters are copied.

    :param model: A ``MetricGP`` with data.
    :param variance: That of the position in each direction, as for :func:`input_noise`.
    :param space: The manifold; by default that of the model's kernel.
    :param iterations: How often the gradient is taken, each time from the latest posterior.
    :return: A ``MetricGP`` with a noise variance for each point.
    :raises TypeError: For another model than a ``MetricGP`` with data, or one that holds gradients or
        averages.
    """
    if getattr(type(model), "forward", None) is not MetricGP.forward or observed_points(model) is None:
        raise TypeError(
            "Pass a MetricGP with data. For another model, add input_noise to its noise yourself."
        )
    if model.train_functionals is not None:
        raise TypeError("This is for a model of values alone. Observe its gradients and averages afterwards.")
    require_whole(iterations, "iterations")
    (x,), result = model.train_inputs or (), model
    of_targets = model.noise_of_observations().detach()
    kernel, mean = independent_copy(model.covar_module), independent_copy(model.mean_module)
    options: dict[str, Any] = {"window": model.window, "solve_dtype": model.solve_dtype}
    for _ in range(iterations):
        noise = of_targets + input_noise(result, variance, space=space)
        result = MetricGP(x, model.train_targets, kernel, mean, noise, **options).named_like(model).eval()
    return result
