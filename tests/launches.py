"""Count what a GPU stalls on: reads by the host, launches and, on a device, copies to and from it."""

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
    copies: int = 0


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


class DeviceOperations(Operations):
    """Counts only what touches a device."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, target = func.overloadpacket.__name__, (kwargs or {}).get("device")
        sides = {leaf.is_cpu for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)}
        sides |= set() if target is None else {torch.device(target).type == "cpu"}
        # A new tensor of given numbers reaches the dispatcher only once it is on the device.
        if (name in ("_to_copy", "copy_") and len(sides) == 2) or (name == "lift_fresh" and False in sides):
            self.counts.copies += 1
        elif False in sides:
            return super().__torch_dispatch__(func, types, args, kwargs)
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


@contextmanager
def counted_on_device():
    counts = Counts()
    with DeviceOperations(counts):
        yield counts
