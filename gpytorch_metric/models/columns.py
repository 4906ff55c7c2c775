"""Tell a model's kernels and trends what its columns are."""

from dataclasses import replace

from gpytorch.kernels import Kernel
from torch import nn

from ..inference.gpytorch_internals import replace_child
from ..inference.module_copies import independent_copy
from ..inputs.schema import Schema
from ..kernels.named_columns import is_placed_otherwise, place_columns
from ..kernels.nonstationary import NonstationaryKernel
from ..kernels.theorems import child_kernels, parts_with_columns
from .likelihoods import VaryingNoise
from .means import Trend


def introduce_columns(model: nn.Module, schema: Schema) -> Schema:
    """Have the model's modules read its points by name. Gives the schema with the factors of its trends."""
    if not (schema.names or schema.levels):
        _introduce_to_fields(model, schema)
        return schema
    if schema.names:
        for name, child in list(model.named_children()):
            if is_placed_otherwise(child, schema):
                # Another model may read its own table through this kernel.
                replace_child(model, name, independent_copy(child))
        place_columns(model, schema)
    trends = [module for module in model.modules() if isinstance(module, Trend)]
    factors = {place for trend in trends for place in trend.with_columns(schema).factors()}
    return replace(schema, factors=tuple(sorted(factors | _introduce_to_fields(model, schema))))


def _introduce_to_fields(model: nn.Module, schema: Schema) -> set[int]:
    """Tell all fields their spaces and columns. Gives the places of their covariates that have levels."""
    factors: set[int] = set()
    for module in model.modules():
        if isinstance(module, (NonstationaryKernel, VaryingNoise)):
            (fields := module.fields).with_columns(schema)
            if isinstance(module, VaryingNoise) and (kernel := next(child_kernels(model), None)) is not None:
                fields.on(kernel)
            if schema.levels:
                factors |= {
                    place for place in fields.chosen_places(len(schema.levels)) if schema.levels[place]
                }
    return factors


def require_no_text(kernel: Kernel, schema: Schema) -> None:
    """Refuse a kernel that would take the codes of a text column for coordinates."""
    for place in schema.texts:
        for part, columns in parts_with_columns(kernel):
            if (columns is None or place in columns) and not any(True for _ in child_kernels(part)):
                raise TypeError(
                    f"A kernel's points must hold real numbers, but column {schema.label(place)} holds text. "
                    "Give the kernel active_dims that leave it out."
                )
