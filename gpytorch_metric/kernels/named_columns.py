"""``active_dims`` by name: a kernel gets the numbers of its columns when it meets a table."""

from collections.abc import Iterator, Sequence

import torch
from gpytorch.kernels import Kernel, ScaleKernel
from torch import nn

from ..inputs.columns import places_by_name


def place_columns(module: nn.Module, names: Sequence[str]) -> None:
    """Have the kernels in ``module`` that name their columns read points whose columns have these ``names``.

    :raises ValueError: If one of their columns is missing. Nothing has then changed.
    """
    for kernel, given, places in list(_placements(module, tuple(names))):
        vars(kernel)["table_names"] = given
        if kernel.active_dims.tolist() != places:
            with torch.inference_mode(False):
                kernel.active_dims = kernel.active_dims.new_tensor(places)


def is_placed_otherwise(module: nn.Module, names: Sequence[str]) -> bool:
    """Whether a kernel in ``module`` already reads a table that has its columns in other places."""
    return any(
        places != places_by_name(_named(kernel), kernel.table_names)
        for kernel, _, places in _placements(module, tuple(names))
        if hasattr(kernel, "table_names")
    )


def _named(module: nn.Module) -> tuple[str, ...]:
    """The names of the columns that calling a kernel selects. A ``ScaleKernel`` selects those of its base."""
    return (
        _named(module.base_kernel)
        if isinstance(module, ScaleKernel)
        else vars(module).get("active_names", ())
    )


def _placements(
    module: nn.Module, names: tuple[str, ...]
) -> Iterator[tuple[Kernel, tuple[str, ...], list[int]]]:
    """Each kernel that names its columns, with the names that its points have and its places in them."""
    selected = names
    if wanted := _named(module):
        places = places_by_name(wanted, names)
        if None in places:
            raise ValueError(
                f"The kernel reads the column {wanted[places.index(None)]!r}, but its points have "
                f"{list(names)}. Add it, or change active_dims."
            )
        yield module, names, [place for place in places if place is not None]
        selected = wanted
    elif isinstance(module, Kernel) and module.active_dims is not None:
        selected = tuple(names[place] for place in module.active_dims.tolist() if place < len(names))
    for child in module.children():
        yield from _placements(child, names if isinstance(module, ScaleKernel) else selected)
