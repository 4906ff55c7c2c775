"""Strings, trees, molecules and other points that are not tensors."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...compute.memo import PairMemo
from ...inputs import keeps_labels
from ...validity import Validity
from ..base import Space
from ..discrete.classification import DENSE_LIMIT
from ..discrete.indexed import IndexedSpace, host_indices
from .matrix import DistanceMatrix
from .square_root import hilbertian_form


@dataclass(frozen=True, eq=False, init=False, repr=False)
class ObjectSpace(IndexedSpace):
    """A list of objects, by index. See :meth:`MetricSpace.from_objects`.

    The list can only grow, so the distance between two indices never changes.
    """

    objects: list[Any]
    function: Callable[[Any, Any], float]
    #: All the distances, unless the validity was declared.
    matrix: DistanceMatrix | None
    declared: Validity | None

    def __init__(
        self, objects: Iterable[Any], function: Callable[[Any, Any], float], validity: Validity | None
    ) -> None:
        self._define(objects=list(objects), function=function, matrix=None, declared=validity)
        if validity is None:
            if not 0 < self.size <= DENSE_LIMIT:
                raise ValueError(
                    f"Classifying takes all pairs, of 1 to {DENSE_LIMIT:,} objects, not {self.size:,}. "
                    "Declare validity= to compute only the pairs in use, or use MetricSpace.from_matrix."
                )
            everything = np.arange(self.size)
            self._define(matrix=DistanceMatrix(self._measure(everything[:, None], everything)))

    @property
    def size(self) -> int:  # type: ignore[override]
        return len(self.objects)

    @property
    def validity(self) -> Validity:  # type: ignore[override]
        return Validity(self.declared or 0) if self.matrix is None else self.matrix.validity

    @property
    def is_proven(self) -> bool:
        return self.declared is None

    @property
    def chordal(self) -> Space:
        return hilbertian_form(self)

    @keeps_labels
    def indices(self, objects: Iterable[Any]) -> Tensor:
        """The points ``(n, 1)`` of ``objects``. New ones join the space, if its validity was declared."""
        found = []
        for row, item in enumerate([objects] if isinstance(objects, str) else objects):
            if (key := _key(item)) not in self._places:
                if self.matrix is not None:
                    raise ValueError(
                        f"Row {row} of the objects, {item!r}, is not among those whose distances were "
                        "classified. List it in from_objects, or declare validity= to add objects later."
                    )
                self._places[key] = self.size
                self.objects.append(item)
            found.append(self._places[key])
        return torch.tensor(found, dtype=torch.float64).reshape(-1, 1)

    @cached_property
    def _places(self) -> dict[Any, int]:
        return {_key(item): index for index, item in reversed(list(enumerate(self.objects)))}

    @cached_property
    def _memo(self) -> PairMemo:
        return PairMemo()

    def _measure(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The distances between arrays of indices, with one call for each different pair."""
        size = self.size
        pairs, places = np.unique(np.minimum(x, y) * size + np.maximum(x, y), return_inverse=True)
        distances = np.zeros(len(pairs))
        for slot, pair in enumerate(pairs.tolist()):
            i, j = divmod(pair, size)
            if i != j:
                distances[slot] = value = float(self.function(self.objects[i], self.objects[j]))
                if not 0 <= value < math.inf:
                    raise ValueError(
                        f"The distance between rows {i} and {j} of the objects is {value}, but must be "
                        "finite and not negative."
                    )
        return np.asarray(distances[places.reshape(np.broadcast_shapes(x.shape, y.shape))])

    def prepared_distance(self, x: Tensor, y: Tensor) -> Tensor:
        if self.matrix is not None:
            return self.matrix.prepared_distance(x, y)
        return torch.from_numpy(self._measure(host_indices(x), host_indices(y))).to(x)

    def prepared_pairwise(self, x: Tensor, y: Tensor) -> Tensor:
        pairs = super().prepared_pairwise
        return pairs(x, y) if self.matrix is not None else self._memo(pairs, x.detach(), y.detach())

    def __repr__(self) -> str:
        return f"MetricSpace.from_objects(<{self.size:,} objects>)"


def _key(item: Any) -> Any:
    """Arrays, containers and all that can be hashed are found by value, and other objects by identity."""
    if isinstance(item, (Tensor, np.ndarray)):
        return _key(item.tolist())
    if isinstance(item, (list, tuple)):
        return tuple(map(_key, item))
    if isinstance(item, dict):
        return dict, frozenset((name, _key(value)) for name, value in item.items())
    if isinstance(item, set):
        return frozenset(item)
    try:
        hash(item)
    except TypeError:
        return ObjectSpace, id(item)
    return item
