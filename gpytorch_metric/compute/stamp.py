"""The one rule for when a stored result may be used again: it was made from equal values."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import reduce

import torch
from torch import Tensor

from .batches import unexpand

# Tensors up to this size are compared in one piece, which saves calls.
_LARGEST_PACKED = 2**16


def _layout(tensor: Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return tensor.shape, tensor.dtype, tensor.device


def _packed(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The large tensors, and then one vector for all small ones of each type and device."""
    large, small = [], defaultdict(list)
    for tensor in tensors:
        if tensor.numel() > _LARGEST_PACKED:
            large.append(tensor)
        else:
            small[tensor.dtype, tensor.device].append(tensor)
    # This takes one call, where reshaping each tensor would take as long as comparing them one by one.
    return [*large, *map(torch._utils._flatten_dense_tensors, small.values())]


class Stamp:
    """The values that a result was made from. Versions and identities would miss a write through ``.data``.

    :param tensors: They are copied. A number that is repeated along a dimension is kept once.
    :param settings: Whatever else the result depends on, compared with ``==``.
    :param copy: False for tensors that nothing will write to.
    """

    def __init__(self, tensors: Iterable[Tensor], settings: object = None, copy: bool = True) -> None:
        self.settings, self.tensors = settings, [tensor.detach() for tensor in tensors]
        if copy:
            self.tensors = [unexpand(tensor, 0).clone().expand_as(tensor) for tensor in self.tensors]
        self._layouts, self._values = list(map(_layout, self.tensors)), _packed(self.tensors)

    def holds(self, tensors: Iterable[Tensor], settings: object = None) -> bool:
        """Whether these are the same values, in the same shapes and types and on the same devices."""
        tensors = list(tensors)
        if settings != self.settings or list(map(_layout, tensors)) != self._layouts:
            return False
        pairs = list(zip(self._values, _packed(tensors), strict=True))
        if len(pairs) <= 1:
            return all(old.equal(new) for old, new in pairs)
        # A card waits for each verdict that is read, so they are read together.
        return bool(
            reduce(torch.logical_and, ((unexpand(old, 0) == unexpand(new, 0)).all() for old, new in pairs))
        )
