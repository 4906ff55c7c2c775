"""The attributes of models that releases 0.1 and 0.2 pickled, and the rows of their checkpoints."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ..inference.functionals import Terms
from ..inference.rows import Functionals
from ..inputs.schema import Schema


class FunctionalsWithNoise(NamedTuple):
    """``Functionals`` while they kept the variances of their rows, with NaN for none."""

    velocities: Tensor
    kinds: Tensor
    terms: Terms
    noise: Tensor


def one_noise_column(of_values: Tensor | None, of_functionals: Tensor | None) -> Tensor | None:
    """The variances that came with the rows, which values and functionals once kept apart."""
    if of_functionals is None or of_functionals.isnan().all():
        return of_values
    return of_functionals if of_values is None else of_values.where(of_functionals.isnan(), of_functionals)


def as_schema(columns: Schema | list[str] | None) -> Schema:
    """What a pickled model or trend knows of its columns. That was once their names alone."""
    return columns if isinstance(columns, Schema) else Schema(tuple(columns or ()))


def with_one_dataset(state: Mapping[str, Any]) -> dict[str, Any]:
    """A pickled model's attributes, with its data in the fields of one ``_held_data``."""
    state = dict(state)
    if "_held_data" in state:
        return state
    for cache in ("_cache", "_storage", "_fork", "_strategy_values"):
        state.pop(cache, None)
    rows, targets = state.pop("train_functionals", None), state.pop("_train_targets", None)
    targets = state.pop("train_targets", targets)
    state["_held_data"] = {
        "inputs": state.pop("train_inputs", None),
        "targets": targets,
        "noise": one_noise_column(state.pop("_given_noise", None), rows and rows.noise),
        "functionals": rows and Functionals(*rows[:3]),
        "labels": state.pop("_row_labels", None),
        "has_gaps": targets is not None and bool(targets.isnan().any()),
    }
    return state
