"""A model's hyperparameters and data as plain tensors, lists and numbers. docs/saving.md has the format."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..inference.module_copies import independent_copy
from ..inference.noise import per_point_noise, training_noise
from ..inputs.data import Inputs
from .conditioned import ConditionedGP, task_count
from .dataset import Dataset

FORMAT_VERSION = 1
_WITNESS_POINTS = 16
# Far above what another device or release rounds differently, and far below any other kernel.
_WITNESS_TOLERANCE = 1e-4
# Correlations below this make no difference to a prediction.
_WITNESS_FLOOR = 1e-6


def stored(tensor: Tensor) -> Tensor:
    """A copy that later changes of the model do not reach, and that opens on any machine."""
    return tensor.detach().to("cpu", copy=True)


def header(kind: str, model: nn.Module) -> dict[str, Any]:
    """What every checkpoint holds."""
    state = {
        name: stored(value) if isinstance(value, Tensor) else value
        for name, value in model.state_dict().items()
    }
    return {"format_version": FORMAT_VERSION, "kind": kind, "state_dict": state, "training": model.training}


def load_whole(model: Any, state: Any, kind: str, apply: Callable[[Any], None]) -> None:
    """Check the header, and run ``apply`` on a copy of the model first and then on the model."""
    if not isinstance(state, Mapping) or "format_version" not in state:
        raise ValueError("This is not a checkpoint. For a state_dict, use load_state_dict.")
    if state["format_version"] != FORMAT_VERSION:
        raise ValueError(
            f"The checkpoint has format {state['format_version']!r}, and this release reads format "
            f"{FORMAT_VERSION}. Upgrade gpytorch_metric."
        )
    try:
        if state["kind"] != kind:
            raise ValueError(f"it was saved by a model of kind {state['kind']!r}, not {kind!r}")
        apply(independent_copy(model))
    except (KeyError, RuntimeError, TypeError, ValueError, IndexError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).strip().rstrip(".")
        raise ValueError(
            f"The checkpoint does not match this model: {cause}. Build the model as the saved one was built."
        ) from error
    apply(model)


def load_hyperparameters(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Take over the values, in their float type."""
    saved = state["state_dict"]
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if name in saved and tensor.is_floating_point():
            tensor.data, tensor.grad = tensor.data.to(saved[name].dtype), None
    model.load_state_dict(saved)


def require_same_noise(model: Any, state: Mapping[str, Any]) -> None:
    """Refuse a model that keeps a noise variance for each point if the saved one did not, and conversely."""
    per_point = per_point_noise(model.likelihood) is not None
    if state["inputs"] is not None and per_point != (state["noise"] is not None):
        raise ValueError(
            "one of the two has a noise variance for each point, as noise=[] gives an empty model, "
            "and the other has not"
        )


def require_same_values(saved: Mapping[str, Tensor], found: Mapping[str, Tensor]) -> None:
    """Refuse a model that computes something else from the same hyperparameters."""
    for name, expected in saved.items():
        values = found.get(name)
        if (
            values is None
            or values.shape != expected.shape
            or (
                expected.numel()
                and not (values - expected).abs().max() <= _WITNESS_TOLERANCE * expected.abs().max()
            )
        ):
            raise ValueError(f"with the saved hyperparameters, its {name} has other values")


@torch.no_grad()
def witness(model: Any, inputs: Inputs, prior_at: Callable[..., Any]) -> dict[str, Tensor]:
    """Values at a few points that tell kernels, means and noise functions apart, which no state_dict does."""
    rows = tuple(x[..., :_WITNESS_POINTS, :] for x in inputs)
    few, everywhere = prior_at(*rows), prior_at(*inputs).lazy_covariance_matrix
    covariances = everywhere[..., : few.loc.shape[-1], :].to_dense().double().abs()
    variances = covariances.diagonal(dim1=-2, dim2=-1)
    # At a short lengthscale only a point's nearest neighbours, wherever they are, show the kernel's shape.
    others = covariances.diagonal_scatter(variances * _WITNESS_FLOOR, 0, -2, -1).sum(-1)
    values = {"mean": few.mean, "variance": variances, "kernel": others}
    likelihood = model.likelihood
    if per_point_noise(likelihood) is None and task_count(likelihood) is None:
        values["noise"] = training_noise(likelihood, rows)
    return {name: stored(value).double() for name, value in values.items()}


def _exact_witness(model: ConditionedGP) -> dict[str, Tensor]:
    if not model._has_data():
        return {}
    # In evaluation mode, so that saving draws no dropout and moves no running statistics.
    quiet = independent_copy(model).eval()
    return witness(quiet, tuple(quiet.train_inputs or ()), quiet.forward)


def save(model: Any) -> dict[str, Any]:
    """See ``ExactGP.checkpoint``."""
    # BoTorch's models hold their inputs untransformed only in training mode.
    dataset = independent_copy(model).train()._dataset()
    return {
        **header("exact", model),
        "inputs": None if dataset is None else [stored(x) for x in dataset.inputs],
        "targets": None if dataset is None else stored(dataset.targets),
        "noise": None if dataset is None or dataset.noise is None else stored(dataset.noise),
        "window": model.window,
        "columns": model._columns,
        "witness": _exact_witness(model),
    }


def load(model: Any, state: Mapping[str, Any]) -> None:
    """See ``ExactGP.load_checkpoint``."""

    def apply(target: Any) -> None:
        device = target._device()
        per_point = per_point_noise(target.likelihood) is not None
        require_same_noise(target, state)
        if target.window not in (None, state["window"]):
            raise ValueError(f"its window is {state['window']}, and the model's {target.window}")
        load_hyperparameters(target.train(), state)
        target.__dict__.update(window=state["window"], _columns=state.get("columns"), _cache=None, _fork=None)
        if state["inputs"] is None:
            target.train_inputs = target.train_targets = None
            if per_point:
                target.likelihood.noise_covar.noise = target.likelihood.noise_covar.noise.new_empty(0)
        else:
            *inputs, targets = (
                tensor.to(device, copy=True) for tensor in (*state["inputs"], state["targets"])
            )
            noise = state["noise"].to(device, copy=True) if per_point else None
            target._store(Dataset(tuple(inputs), targets, noise, task_count(target.likelihood)))
            target._flat_targets(task_count(target.likelihood))
            if per_point:
                training_noise(target.likelihood, inputs)
        require_same_values(state["witness"], _exact_witness(target))
        target.train(state["training"])

    load_whole(model, state, "exact", apply)
