"""The labelled dimensions of points, and the tensor that carries them through casts, moves and slices."""

import copy
from collections.abc import Callable, Hashable
from functools import wraps
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn


class Axis(NamedTuple):
    """One dimension of a container."""

    name: Hashable | None
    #: A pandas index; or an array, for coordinates that were read off the points themselves; or ``None``.
    labels: Any
    #: Whether the points were written to since they got these labels, so that their rows may have moved.
    is_doubtful: bool = False


Axes = tuple[Axis, ...]


def _keeping_axes(method: Callable[..., Any]) -> Any:
    @wraps(method)
    def call(self: "LabelledPoints", *arguments: Any, **options: Any) -> Any:
        result = method(self, *arguments, **options)
        return labelled(result, self.axes) if type(result) is Tensor else result

    return call


def _splitting_axes(method: Callable[..., Any]) -> Any:
    @wraps(method)
    def call(self: "LabelledPoints", *arguments: Any, **options: Any) -> tuple[Tensor, ...]:
        parts = method(self, *arguments, **options)
        dim = (arguments[1] if len(arguments) > 1 else options.get("dim", 0)) % self.dim()
        ends = pairwise(accumulate((part.shape[dim] for part in parts), initial=0))
        return tuple(self[(*[slice(None)] * dim, slice(*rows))] for rows in ends)

    return call


class LabelledPoints(Tensor):
    """Points whose casts, moves and slices keep their labels.

    Every other operation runs at a plain tensor's speed and gives a plain tensor, as copies and pickles do.
    """

    __torch_function__ = nn.Parameter.__torch_function__
    _axes: Axes = ()
    _labelled_version = 0

    @property
    def axes(self) -> Axes:
        """The dimensions before the last. Points that are trained, or reshaped in place, have none."""
        if isinstance(self, nn.Parameter) or len(self._axes) != self.dim() - 1:
            return ()
        if _version(self) == self._labelled_version:
            return self._axes
        return tuple(axis._replace(is_doubtful=True) for axis in self._axes)

    def __getitem__(self, key: Any) -> Tensor:
        return labelled(super().__getitem__(key), _selected(self.axes, key))

    def detach(self) -> Tensor:
        # `nn.Parameter` insists on this type even where there are no axes.
        points = super().detach()
        return points if isinstance(self, nn.Parameter) else _with_axes(points, self.axes)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self._plain_leaf(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain_leaf().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._plain_leaf())

    def _plain_leaf(self) -> Tensor:
        points = super().detach()
        if isinstance(self, nn.Parameter):
            return nn.Parameter(points, self.requires_grad)
        return points.requires_grad_(self.requires_grad)

    contiguous = _keeping_axes(Tensor.contiguous)
    cpu = _keeping_axes(Tensor.cpu)
    cuda = _keeping_axes(Tensor.cuda)
    double = _keeping_axes(Tensor.double)
    float = _keeping_axes(Tensor.float)
    to = _keeping_axes(Tensor.to)
    type = _keeping_axes(Tensor.type)
    type_as = _keeping_axes(Tensor.type_as)
    chunk = _splitting_axes(Tensor.chunk)
    split = _splitting_axes(Tensor.split)


def labelled(points: Tensor, axes: Axes) -> Tensor:
    """``points`` with these ``axes`` before their last dimension, if there are as many."""
    return _with_axes(points, axes) if axes and len(axes) == points.dim() - 1 else points


def unlabelled(points: Tensor) -> Tensor:
    """A plain tensor with the same memory and graph."""
    return points.as_subclass(Tensor) if type(points) is LabelledPoints else points


def _with_axes(points: Tensor, axes: Axes) -> Tensor:
    alias = points.as_subclass(LabelledPoints)
    alias._axes, alias._labelled_version = axes, _version(alias)
    return alias


def _version(points: Tensor) -> int:
    """Torch's count of writes in place, which it does not keep for tensors made in inference mode."""
    return 0 if points.is_inference() else points._version


def _selected(axes: Axes, key: Any) -> Axes:
    """The axes of ``points[key]``; none if the key adds or mixes dimensions, or picks one coordinate."""
    entries = [_as_entry(entry) for entry in (key if isinstance(key, tuple) else (key,))]
    arrays = [entry for entry in entries if isinstance(entry, np.ndarray)]
    if len(arrays) > 1 or any(entry is None for entry in entries) or not axes:
        return ()
    place = next((place for place, entry in enumerate(entries) if entry is ...), len(entries))
    before, after = entries[:place], entries[place + 1 :]
    *rows, coordinates = before + [slice(None)] * (len(axes) + 1 - len(before) - len(after)) + after
    if isinstance(coordinates, int):
        return ()
    return tuple(
        axis if axis.labels is None else axis._replace(labels=axis.labels[entry])
        for axis, entry in zip(axes, rows, strict=True)
        if not isinstance(entry, int)
    )


def _as_entry(entry: Any) -> Any:
    """One entry of a key as NumPy takes it, or ``None`` if it does not keep to one dimension."""
    if entry is None or entry is ... or isinstance(entry, slice):
        return entry
    if np.ndim(entry) > 1:
        return None
    if isinstance(entry, Tensor):
        # NumPy cannot read a tensor on a device, nor one inside `torch.func`. Torch takes bytes for a mask.
        entry = (entry.bool() if entry.dtype == torch.uint8 else entry).tolist()
    array = np.asarray(entry)
    if array.ndim == 0:
        return None if array.dtype == bool else int(array)
    return array if array.size else array.astype(int)
