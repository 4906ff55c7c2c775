"""The one rule for when a stored result may be used again: it was made from equal values."""

from collections.abc import Iterable
from functools import reduce

import torch
from torch import Tensor

from .batches import unexpand


def _layout(tensor: Tensor) -> tuple[torch.Size, torch.dtype, torch.device]:
    return tensor.shape, tensor.dtype, tensor.device


class Stamp:
    """The values that a result was made from. Versions and identities would miss a write through ``.data``.

    :param tensors: They are copied. A number that is repeated along a dimension is kept once.
    :param settings: Whatever else the result depends on, compared with ``==``.
    :param copy: False for tensors that nothing will write to.
    """

    def __init__(self, tensors: Iterable[Tensor], settings: object = None, copy: bool = True) -> None:
        self.settings = settings
        self.tensors = [
            unexpand(tensor.detach(), 0).clone().expand_as(tensor) if copy else tensor.detach()
            for tensor in tensors
        ]
        self._layouts = list(map(_layout, self.tensors))

    def holds(self, tensors: Iterable[Tensor], settings: object = None) -> bool:
        """Whether these are the same values, in the same shapes and types and on the same devices."""
        tensors = list(tensors)
        if settings != self.settings or list(map(_layout, tensors)) != self._layouts:
            return False
        if all(tensor.is_cpu for tensor in tensors):
            return all(map(torch.equal, self.tensors, tensors))
        # Each verdict that is read from a card waits for it, so they are read together.
        verdicts = ((old == new).all() for old, new in zip(self.tensors, tensors, strict=True))
        return bool(reduce(torch.logical_and, verdicts))
