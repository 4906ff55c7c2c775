"""The names that users have for nodes: numbers with gaps, numbers of any size, or any other labels."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...inputs import require_rows
from .indexed import host_floats, require_indices

#: Whole numbers below this are exact in float64, and so can be points.
LARGEST_ID = 2**53

#: Sorted whole numbers that are points themselves, or any other labels in the order of their nodes.
Labels = np.ndarray | tuple[Hashable, ...]


def listed(values: Any) -> list[Any]:
    """Python's own objects, which hold any integer exactly, from a column, an array or an iterable."""
    return values.tolist() if hasattr(values, "tolist") else list(values)


def _is_id(label: Any) -> bool:
    return bool(
        isinstance(label, int | float | np.integer | np.floating)
        and -LARGEST_ID < label < LARGEST_ID
        and label % 1 == 0
    )


def _is_missing(label: Any) -> bool:
    # pandas marks that by NaN, or by an object whose comparisons are missing too.
    same = label == label
    return label is None or not (isinstance(same, bool | np.bool_) and same)


def as_labels(nodes: Iterable[Hashable]) -> Labels:
    """Each of ``nodes`` once."""
    labels = tuple(dict.fromkeys(nodes))
    if not labels:
        raise ValueError("A graph needs at least one node.")
    return np.sort(np.array(labels, np.int64)) if all(map(_is_id, labels)) else labels


def numbers_of(
    labels: Sequence[Any], numbers: Mapping[Hashable, int], name: str, width: int = 1
) -> np.ndarray:
    """The number of each label, ``(n, width)``, or an error that names the row of an unknown one."""
    found = np.array([numbers.get(label, -1) for label in labels], np.int64).reshape(-1, width)

    def describe(row: tuple[int, ...]) -> str:
        label = labels[row[0] * width + found[row].argmin()]
        return f"holds {label!r}, which is not a node of the graph. Check its spelling and its type."

    require_rows(torch.from_numpy((found >= 0).all(1)), name, describe)
    return found


def numbering(labels: Iterable[Hashable]) -> dict[Hashable, int]:
    return {label: number for number, label in enumerate(listed(labels))}


def _label_pairs(edges: Any) -> list[Any] | None:
    """The ends of the edges in turn, unless they are numbers that float64 holds."""
    if isinstance(edges, Tensor):
        edges = edges.detach().cpu().numpy()
    if hasattr(edges, "__array__"):
        table = np.asarray(edges)
        if table.dtype.kind in "fb" or (table.dtype.kind in "iu" and abs(table).max(initial=0) < LARGEST_ID):
            return None
        edges = table.tolist()
    if not all(hasattr(row, "__len__") and len(row) == 2 for row in edges):
        raise ValueError("edges must have shape (E, 2), a pair of nodes in each row. Pass weights by name.")
    ends = [label for row in edges for label in listed(row)]
    numeric = all(_is_id(label) if isinstance(label, Integral) else isinstance(label, Real) for label in ends)
    return None if numeric else ends


def read_edges(edges: Any, nodes: Any, size: int | None) -> tuple[np.ndarray, int, Labels | None]:
    """The edges as pairs of numbers, the number of nodes, and their labels unless they count from zero."""
    edges = edges if hasattr(edges, "__array__") else list(edges)
    ends = _label_pairs(edges)
    if size is not None and (nodes is not None or ends is not None):
        raise ValueError(
            "size= is for nodes that are numbered from 0. Leave it out, and list them as nodes=."
        )
    if ends is None:
        pairs = host_floats(edges, "edges")
        pairs = pairs if pairs.numel() else pairs.reshape(0, 2)
        if pairs.dim() != 2 or pairs.shape[1] != 2:
            raise ValueError(
                f"edges must have shape (E, 2), a pair of nodes in each row, not {tuple(pairs.shape)}."
            )
        if nodes is None:
            require_indices(pairs, 2**63 if size is None else size, "edges", "a node")
            ids, numbers = np.unique(pairs.long().numpy(), return_inverse=True)
            if size is None and len(ids) and ids[-1] >= 2 * len(ids):
                return numbers.reshape(-1, 2), len(ids), ids
            return pairs.long().numpy(), int(ids.max(initial=0)) + 1 if size is None else size, None
        ends = [int(label) if label % 1 == 0 else label for label in pairs.flatten().tolist()]
    present = torch.tensor([not _is_missing(label) for label in ends], dtype=torch.bool, device="cpu")
    require_rows(present.reshape(-1, 2).all(1), "edges", lambda _: "lacks a node. Drop that edge.")
    labels = as_labels(ends if nodes is None else listed(nodes))
    from_zero = isinstance(labels, np.ndarray) and np.array_equal(labels, np.arange(len(labels)))
    return numbers_of(ends, numbering(labels), "edges", 2), len(labels), None if from_zero else labels
