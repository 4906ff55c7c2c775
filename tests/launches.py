"""Count, on the CPU, the two things that a GPU stalls on: reads by the host, and launches."""

from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Their result, or its size, has to reach the host.
READS = {"_local_scalar_dense", "equal", "is_nonzero", "nonzero", "masked_select", "_linalg_check_errors"}
READS |= {"_unique2", "unique_dim", "unique_consecutive", "bincount", "_linalg_eigh", "_linalg_svd"}


@dataclass
class Counts:
    reads: int = 0
    launches: int = 0


class Operations(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        indices = tree_leaves(args[1:2]) if name in ("index", "index_put", "index_put_") else []
        self.counts.reads += name in READS or any(
            getattr(index, "dtype", None) == torch.bool for index in indices
        )
        self.counts.launches += not (func.is_view or "empty" in name)
        return func(*args, **(kwargs or {}))


class Copies(TorchFunctionMode):
    """On the CPU these reach no dispatcher."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.counts.reads += func.__name__ in ("tolist", "numpy")
        return func(*args, **(kwargs or {}))


@contextmanager
def counted():
    counts = Counts()
    with Copies(counts), Operations(counts):
        yield counts
