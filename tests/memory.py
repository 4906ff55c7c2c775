"""Count the bytes of the tensors that are alive, which is repeatable where a process's size is not."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class PeakMemory(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.alive, self.peak, self.known = 0, 0, set()

    def release(self, address, size):
        self.alive -= size
        self.known.discard(address)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        inputs = {
            leaf.untyped_storage().data_ptr() for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)
        }
        for storage in (
            leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)
        ):
            if storage.data_ptr() not in self.known | inputs:
                self.known.add(storage.data_ptr())
                self.alive += storage.nbytes()
                weakref.finalize(storage, self.release, storage.data_ptr(), storage.nbytes())
        self.peak = max(self.peak, self.alive)
        return result
