"""Finite spaces, whose points are indices."""

from abc import abstractmethod
from dataclasses import fields
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...compute.transforms import host_values, refuse_trace
from ...inputs import as_floats, require_finite, require_rows
from ...validity import Validity
from ..base import BuiltinSpace
from .classification import DENSE_LIMIT, classify
from .distance_table import DistanceTable

# A set too large to classify is tested on this many points, which can only refute.
_SAMPLE_SIZE = 48
# Up to this size a search keeps its distances to every point, and so is never repeated.
_WHOLE_ROWS_LIMIT = 2**15


def require_indices(x: Tensor, count: int, name: str, noun: str) -> None:
    """Refuse rows that hold anything but whole numbers from 0 to ``count - 1``."""
    x = x.detach()
    exact = 2 / torch.finfo(x.dtype).eps
    good = (x == x.round()) & (x >= 0) & (x < min(count, exact))

    def describe(row: tuple[int, ...]) -> str:
        require_finite(x, name, row_dims=1)
        value = x[row][~good[row]][0].item()
        if value % 1:
            return (
                f"holds {value:.9g}, but {noun} must be a whole number. Do not scale or train these points: "
                "pass learn_inducing_locations=False, and pick their columns with active_dims."
            )
        if 0 <= value < count:
            return f"holds {value:.0f}, too large to be exact in {x.dtype}. Use float64 or integers."
        return f"holds {value:.0f}, out of range: {noun} runs from 0 to {count - 1}. Count from 0."

    require_rows(good.all(-1), name, describe)


def host_floats(values: Any, name: str) -> Tensor:
    """A private float64 copy on the CPU, for what defines a space."""
    return as_floats(values, name).detach().to("cpu", torch.float64, copy=True)


def host_indices(x: Tensor) -> np.ndarray:
    """Points ``(..., 1)`` as an integer array ``(...)``."""
    refuse_trace("this space's distances")
    return host_values(x[..., 0].long())


def _far(dtype: torch.dtype) -> float:
    """What kernels see for an infinite distance, whose product with a zero gradient would be NaN."""
    return torch.finfo(dtype).max ** 0.5 / 2


def _with_infinities(distances: Tensor) -> Tensor:
    return distances.masked_fill_(distances >= _far(distances.dtype), torch.inf)


class CachingSpace(BuiltinSpace):
    """A dataclass whose pickles hold its fields and none of its caches."""

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]

    def _define(self, **values: Any) -> None:
        vars(self).update(values)


class ComponentSpace(CachingSpace):
    """A space that may fall into components. Between them users get infinity, and kernels ``_far``."""

    def distance(self, x: Any, y: Any) -> Tensor:
        return _with_infinities(super().distance(x, y))

    def pairwise(self, x: Any, y: Any) -> Tensor:
        return _with_infinities(super().pairwise(x, y))


class IndexedSpace(ComponentSpace):
    """A point is one index, from 0 to ``size - 1``. Random points are uniform, with repeats."""

    #: The number of points.
    size: int

    size_class = "finite"

    @property
    def ids(self) -> Tensor | None:
        """The sorted numbers that are the points in place of the indices, if any are.

        :meta private:
        """
        return None

    @property
    def width(self) -> int:
        return 1

    def prepare(self, x: Tensor) -> Tensor:
        self._check_width(x, "A point is an index. ")
        if self.ids is None:
            require_indices(x, self.size, "the points", "an index")
            return x
        ids = self.ids.to(x.device)
        indices = torch.searchsorted(ids, x.detach().double().contiguous()).clamp_max(self.size - 1)
        exact = 2 / torch.finfo(x.dtype).eps

        def describe(row: tuple[int, ...]) -> str:
            if abs(value := x[row].item()) >= exact:
                return f"holds {value:.0f}, too large to be exact in {x.dtype}. Use float64 or integers."
            return f"holds {value:.16g}, which is not a node of {self!r}. Its points are the nodes' own ids."

        require_rows(((ids[indices] == x) & (x.abs() < exact))[..., 0], "the points", describe)
        return indices.to(x.dtype)

    def all_points(self) -> Tensor:
        """Every point in order.

        :return: ``(size, 1)``, in float64 on the CPU.
        """
        indices = torch.arange(self.size, dtype=torch.float64, device="cpu")
        return (indices if self.ids is None else self.ids.clone()).unsqueeze(-1)

    def random(self, n: int, *, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
        indices, dtype = torch.randint(self.size, (n, 1), **options), dtype or torch.get_default_dtype()
        if self.ids is None:
            return indices.to(dtype)
        exact = self.ids.abs().max() < 2 / torch.finfo(dtype).eps
        return self.ids.to(indices.device, dtype if exact else torch.float64)[indices]

    def _as_distances(self, values: Tensor, like: Tensor) -> Tensor:
        return values.to(like).clamp_max(_far(like.dtype))


class TabulatedSpace(IndexedSpace):
    """A finite space that keeps its whole matrix if it is small, and else only the distances asked for."""

    @abstractmethod
    def _search(self, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The distances from each of ``sources`` to each of ``targets``."""

    @property
    def _is_dense(self) -> bool:
        return self.size <= DENSE_LIMIT

    @property
    def _keeps_whole_rows(self) -> bool:
        return self.size <= _WHOLE_ROWS_LIMIT

    @cached_property
    def _matrix(self) -> np.ndarray:
        everything = np.arange(self.size)
        matrix = self._search(everything, everything)
        return np.minimum(matrix, matrix.T)

    @cached_property
    def _matrix_on(self) -> dict[torch.device, Tensor]:
        return {}

    @cached_property
    def _table(self) -> DistanceTable:
        table = DistanceTable(self.size, self._search)
        if self._keeps_whole_rows:
            table.announce(np.arange(self.size))
        return table

    def _classified(self) -> Validity:
        if self._is_dense:
            return classify(self._matrix)
        sample = np.unique(np.random.default_rng(0).integers(self.size, size=_SAMPLE_SIZE))
        refuted = classify(self._table.lookup(sample[:, None], sample)) == Validity.NEITHER
        return Validity.NEITHER if refuted else Validity.UNKNOWN

    def prepare(self, x: Tensor) -> Tensor:
        x = super().prepare(x)
        if not (self._is_dense or self._keeps_whole_rows):
            self._table.announce(host_indices(x))
        return x

    def prepared_distance(self, x: Tensor, y: Tensor) -> Tensor:
        if not self._is_dense:
            found = self._table.lookup(host_indices(x), host_indices(y))
            return self._as_distances(torch.from_numpy(np.asarray(found)), x)
        if x.device not in self._matrix_on:
            self._matrix_on[x.device] = torch.from_numpy(self._matrix).to(x.device)
        return self._as_distances(
            self._matrix_on[x.device].take((x.long() * self.size + y.long())[..., 0]), x
        )
