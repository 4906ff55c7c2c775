"""What the estimators share: how they read points, and how searches reach the kernel's values."""

import copy
from typing import Any, Self

import numpy as np
import torch
from gpytorch.kernels import Kernel
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, check_is_fitted, check_X_y, validate_data
from torch import nn

from ..compute.host import HOST, float64_device
from ..inputs.arrays import as_array
from ..inputs.containers import device_of
from ..inputs.schema import Schema
from .arguments import default_kernel, unmasked


class GPEstimator(BaseEstimator):
    """An estimator with a ``kernel`` and a ``mean``, whose fit leaves a ``model_``."""

    kernel: Kernel | None
    mean: Any
    model_: Any

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The constructor's arguments.

        :param deep: Whether to add the kernel's parts and values, as ``kernel__base_kernel__lengthscale``.
        :return: A dictionary from names to values.
        """
        parameters = super().get_params(deep)
        if deep and isinstance(self.kernel, nn.Module):
            for name, (module, attribute) in _settings(self.kernel).items():
                value = getattr(module, attribute)
                parameters[name] = (
                    value if isinstance(value, Kernel) else value.detach().cpu().numpy().squeeze().tolist()
                )
        return parameters

    def set_params(self, **parameters: Any) -> Self:
        """Change arguments. The kernel's parts and values are set on a copy of it.

        :param parameters: By the names that ``get_params`` gives.
        :return: This estimator.
        :raises ValueError: For another name, or a value that the kernel refuses.
        """
        nested = {name: parameters.pop(name) for name in list(parameters) if name.startswith("kernel__")}
        if nested:
            kernel = parameters["kernel"] = copy.deepcopy(parameters.get("kernel", self.kernel))
            # A part is replaced before the values within it are set.
            for name in sorted(nested, key=len):
                settings = {} if kernel is None else _settings(kernel)
                if name not in settings:
                    raise ValueError(
                        f"Invalid parameter {name!r}: the kernel has {list(settings)}. "
                        "Pass a kernel= that has it."
                    )
                _assign(*settings[name], nested[name])
        return super().set_params(**parameters)

    def _training_data(self, X: Any, y: Any, **checks: Any) -> tuple[Any, np.ndarray, Kernel]:
        """Points for the model, the checked targets, and a kernel that a fit may change."""
        schema = Schema.of(X) if _is_table(X) else Schema()
        if schema.clocks or schema.levels:
            validate_data(self, X, skip_check_array=True)
            numbers, y = check_X_y(as_array(schema.read(X)), unmasked(y), dtype=np.float64, **checks)
        else:
            numbers, y = validate_data(self, unmasked(X), unmasked(y), dtype=np.float64, **checks)
        kernel = (
            default_kernel(numbers, schema, self.mean)
            if self.kernel is None
            else copy.deepcopy(self.kernel).cpu()
        )
        return X if schema.names or schema.clocks or schema.levels else numbers, y, kernel

    def _placed(self, model: Any) -> Any:
        """A model that was built from arrays, on the device of the user's kernel."""
        return model.to(float64_device(device_of(self.kernel) or HOST))

    def _query_points(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        schema = self.model_.column_names()
        if not (_is_table(X) and (schema.clocks or schema.levels or Schema.of(X).clocks)):
            return validate_data(self, unmasked(X), dtype=np.float64, reset=False)
        validate_data(self, X, skip_check_array=True, reset=False)
        return check_array(as_array(schema.read(X)), dtype=np.float64)


def _is_table(X: Any) -> bool:
    """Whether ``X`` has dense rows. scikit-learn has its own words for what is wrong with anything else."""
    if isinstance(X, (list, tuple)):
        return bool(X) and isinstance(X[0], (list, tuple, np.ndarray))
    return len(getattr(X, "shape", ())) == 2 and not hasattr(X, "nnz")


def _settings(kernel: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """From each name that a search may set to the module and the attribute that it stands for."""
    settings = {}
    for path, module in kernel.named_modules(prefix="kernel"):
        values = (name.removeprefix("raw_") for name, _ in module.named_parameters(recurse=False))
        parts = (name for name, child in module.named_children() if isinstance(child, Kernel))
        for name in (*parts, *(name for name in values if hasattr(module, name))):
            settings[f"{path}.{name}".replace(".", "__")] = module, name
    return settings


def _assign(module: nn.Module, name: str, value: Any) -> None:
    old = getattr(module, name)
    if isinstance(old, nn.Parameter):
        with torch.no_grad():
            old.copy_(torch.as_tensor(value))
    elif isinstance(old, nn.Module):
        setattr(module, name, copy.deepcopy(value))
    else:
        setattr(module, name, torch.as_tensor(value, dtype=old.dtype, device=old.device))
