"""Find, without a GPU, the tensors that would be created on the wrong device."""

from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class RejectMixedDevices(TorchDispatchMode):
    """CPU kernels accept many mixtures with meta tensors that CUDA kernels would refuse."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        devices = {tensor.device.type for tensor in tensors}
        assert len(devices) <= 1, f"{func} mixes {devices}"
        return func(*args, **(kwargs or {}))


@contextmanager
def strict_devices():
    """Inside, a tensor that does not take its device from the data lands on `meta`, and is caught."""
    with torch.device("meta"), RejectMixedDevices():
        yield


def run_custom_backwards(output):
    """Call each Python backward function behind `output`: autograd's engine would leave the modes behind."""
    pending, seen, names = [output.grad_fn], set(), set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        pending += [parent for parent, _ in node.next_functions]
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            gradients = [
                torch.ones(m.shape, dtype=m.dtype, device=output.device) for m in node._input_metadata
            ]
            with torch.no_grad():
                node.apply(*gradients)
            names.add(node.name())
    return names


def skip_on_the_simulator(device, what):
    """It crashes on torch's lazy tensors: conjugates, and the zeros in the second derivative of `abs`."""
    if device.type not in ("cpu", "cuda"):
        pytest.skip(f"the simulated device cannot compute {what}")
