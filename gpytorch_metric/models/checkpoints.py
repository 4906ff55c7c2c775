"""A model's hyperparameters and data as plain values. docs/reference/checkpoints.md has the format."""

import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from gpytorch.models import GP
from torch import Tensor, nn

from ..inference.functionals import Terms
from ..inference.module_copies import independent_copy
from ..inference.noise import per_point_noise, training_noise
from ..inference.rows import Functionals
from ..inputs.data import Inputs
from ..inputs.plain_labels import labels_from, plain_labels
from ..saved.first_release import has_doubled_faces, keep_variances, revert_kernels
from ..saved.models import one_noise_column
from .dataset import Dataset
from .likelihoods import target_columns, targets_for, task_count
from .means import Trend

FORMAT_VERSION = 1
# The kernel is compared between the first points and their partners, and the rest at rows spread over all.
_FIRST_POINTS, _PARTNERS, _SPREAD_ROWS = 16, 100_000, 8192
# Far above what another device or release rounds differently, and far below any other kernel.
_TOLERANCE = 1e-4
# What the order of gluing doubled faces may change in a kernel of version 0.1.
_GLUING_TOLERANCE = 0.02
# A mean may differ by this share of the prior's spread, plus this many roundings of its size.
_MEAN_TOLERANCE, _MEAN_ROUNDINGS = 1e-3, 32
# Correlations below this make no difference to a prediction.
_LEAST_CORRELATION = 1e-6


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


def stored_data(dataset: Dataset | None, likelihood: nn.Module) -> dict[str, Any]:
    """The keys that hold a model's observations."""
    if dataset is None:
        return {"inputs": None, "targets": None, "noise": None}
    inputs, targets, noise, _, rows, *_ = dataset.mapped(stored)
    state = {"inputs": list(inputs), "targets": targets, "noise": noise}
    if noise is not None and per_point_noise(likelihood) is None:
        state |= {"noise": None, "given_noise": noise}
    if dataset.labels is not None:
        state["labels"] = plain_labels(dataset.labels)
    return (
        state if rows is None else state | {"functionals": rows._asdict() | {"terms": rows.terms._asdict()}}
    )


def loaded_data(
    state: Mapping[str, Any], likelihood: nn.Module, device: torch.device | None
) -> Dataset | None:
    """The observations of a checkpoint, in tensors of their own."""
    if state["inputs"] is None:
        return None
    noise, rows, tasks = state["noise"], state.get("functionals"), target_columns(likelihood)
    if (per_point_noise(likelihood) is None) != (noise is None):
        raise ValueError(
            "one of the two has a noise variance for each point, as noise=[] gives an empty model, "
            "and the other has not"
        )
    if noise is None:
        noise = one_noise_column(state.get("given_noise"), rows and rows.get("noise"))
    rows = rows and Functionals(rows["velocities"], rows["kinds"], Terms(**rows["terms"]))
    inputs, targets = tuple(state["inputs"]), state["targets"]
    targets_for(likelihood, targets, inputs[0], allow_missing=True)
    if noise is not None and noise.shape[-1] not in [
        inputs[0].shape[-2] * each for each in range(1, (tasks or 1) + 1)
    ]:
        raise ValueError(f"it holds {noise.shape[-1]} noise variances for {inputs[0].shape[-2]} points")
    labels = labels_from(state["labels"]) if "labels" in state else None
    dataset = Dataset(inputs, targets, noise, tasks, rows, labels, bool(targets.isnan().any()))
    return dataset.mapped(lambda tensor: tensor.to(device, copy=True))


def _checksum(value: Any, start: int = 0) -> int:
    if isinstance(value, Tensor):
        content = value.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
        return zlib.crc32(content.view(torch.uint8).numpy().data, start)
    if not isinstance(value, (Mapping, list, tuple)):
        return zlib.crc32(repr(value).encode(), start)
    for item in value.items() if isinstance(value, Mapping) else value:
        start = _checksum(item, start)
    return start


def sealed(state: dict[str, Any]) -> dict[str, Any]:
    """The checkpoint with a checksum of each entry, since ``torch.load`` verifies none."""
    return {**state, "checksums": {name: _checksum(value) for name, value in state.items()}}


def load_checked(state: Any, kind: str, load: Callable[[], None]) -> None:
    """Run ``load`` if ``state`` is a checkpoint of that kind. Any failure, or damage, is a ``ValueError``."""
    if not isinstance(state, Mapping) or "format_version" not in state:
        raise ValueError("This is not a checkpoint. For a state_dict, use load_state_dict.")
    if state["format_version"] != FORMAT_VERSION:
        raise ValueError(
            f"The checkpoint has format {state['format_version']!r}, and this release reads format "
            f"{FORMAT_VERSION}. Upgrade gpytorch_metric."
        )
    sums = state.get("checksums", {})
    changed = [name for name, value in sums.items() if name in state and _checksum(state[name]) != value]
    damage = (
        f"The checkpoint is damaged: {', '.join(map(repr, changed))} changed after it was made. Use another "
        "copy of the file; if you edited it on purpose, delete its key 'checksums'."
    )
    try:
        if state["kind"] != kind:
            raise ValueError(f"it was saved by a model of kind {state['kind']!r}, not {kind!r}")
        load()
    except (KeyError, RuntimeError, TypeError, ValueError, IndexError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).strip().rstrip(".")
        remedy = damage if changed else "Build the model as the saved one was built."
        raise ValueError(f"The checkpoint does not match this model: {cause}. {remedy}") from error
    if changed:
        raise ValueError(damage)


def load_whole(model: nn.Module, state: Any, kind: str, apply: Callable[[Any], None]) -> None:
    """Run ``apply`` on a copy of the model first, as in ``load_checked``, and then on the model."""
    load_checked(state, kind, lambda: apply(independent_copy(model)))
    apply(model)


def load_hyperparameters(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Take over the values, in their float type."""
    saved = state["state_dict"]
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if name in saved and tensor.is_floating_point():
            tensor.data, tensor.grad = tensor.data.to(saved[name].dtype), None
    model.load_state_dict(saved)


def _require_close(name: str, expected: Tensor, values: Tensor | None, allowed: Tensor | float) -> None:
    if values is None or values.shape != expected.shape or not ((values - expected).abs() <= allowed).all():
        raise ValueError(f"with the saved hyperparameters, its {name} has other values")


def require_same_values(
    saved: Mapping[str, Tensor], found: Mapping[str, Tensor], tolerance: float = _TOLERANCE
) -> None:
    """Refuse a model that computes something else from the same hyperparameters."""
    for name, values in saved.items():
        expected = values.cpu()
        _require_close(name, expected, found.get(name), expected.numel() and tolerance * expected.abs().max())


@torch.no_grad()
def fingerprint(model: GP, inputs: Inputs | None) -> dict[str, dict[str, Tensor]]:
    """Values that tell kernels, means and noise functions apart, which no state_dict does."""
    if inputs is None:
        return {"witness": {}, "samples": {}}
    # In evaluation mode, so that saving draws no dropout and moves no running statistics.
    quiet = independent_copy(model, shared=inputs)
    for module in quiet.modules():
        module.training = False
    first, partners, spread = (
        tuple(x[..., rows, :] for x in inputs)
        for rows in (
            slice(_FIRST_POINTS),
            slice(_PARTNERS),
            slice(0, None, -(-inputs[0].shape[-2] // _SPREAD_ROWS)),
        )
    )
    few = quiet.forward(*first)
    covariances = quiet.forward(*partners).lazy_covariance_matrix[..., : few.loc.shape[-1], :]
    covariances = covariances.to_dense().double().abs()
    variances = covariances.diagonal(dim1=-2, dim2=-1)
    # At a short lengthscale only a point's nearest neighbours, wherever they are, show the kernel's shape.
    others = covariances.diagonal_scatter(variances * _LEAST_CORRELATION, 0, -2, -1).sum(-1)
    witness = {"mean": few.mean, "variance": variances, "kernel": others}
    samples = {"mean": quiet.forward(*spread).mean}
    likelihood, trend = quiet.likelihood, getattr(quiet, "mean_module", None)
    if (
        hasattr(likelihood, "noise_covar")
        and per_point_noise(likelihood) is None
        and not task_count(likelihood)
    ):
        witness["noise"], samples["noise"] = (training_noise(likelihood, rows) for rows in (first, spread))
    if isinstance(trend, Trend):
        samples["trend"] = trend.with_columns(model.column_names()).features(spread[0])
    return {
        "witness": {name: stored(value).double() for name, value in witness.items()},
        "samples": {name: stored(value) for name, value in samples.items()},
    }


def require_same_fingerprint(state: Mapping[str, Any], model: GP, inputs: Inputs | None) -> None:
    """Refuse a model whose ``fingerprint`` is not the checkpoint's."""
    found = fingerprint(model, inputs)
    try:
        require_same_values(state["witness"], found["witness"])
    except ValueError:
        # Only version 0.1 saved no samples, and some of its kernels had other values.
        if "samples" in state or inputs is None:
            raise
        former = independent_copy(model, shared=inputs)
        variances = revert_kernels(former)
        tolerance = _GLUING_TOLERANCE if has_doubled_faces(model) else _TOLERANCE
        require_same_values(state["witness"], fingerprint(former, inputs)["witness"], tolerance)
        keep_variances(model, variances)
    if "trend" in found["samples"] and "trend" not in state.get("samples", ()):
        raise ValueError("its mean is no trend")
    for name, saved in state.get("samples", {}).items():
        expected = saved.cpu()
        allowed = _TOLERANCE * expected.abs()
        if name == "mean":
            rounding = _MEAN_ROUNDINGS * torch.finfo(expected.dtype).eps * expected.abs()
            allowed = rounding + _MEAN_TOLERANCE * found["witness"]["variance"].max().sqrt()
        elif name == "trend":
            allowed = _TOLERANCE * (expected.amax(-2, keepdim=True) - expected.amin(-2, keepdim=True))
        _require_close(name, expected, found["samples"].get(name), allowed)
