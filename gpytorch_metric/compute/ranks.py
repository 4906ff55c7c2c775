"""Share work among the processes of ``torch.distributed``. Each holds all the data."""

import atexit
import os
import zlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, distributed


def _leave_group() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


class Ranks:
    """The default process group, or this process alone.

    :param shared: Whether to use the group. Under ``torchrun`` it is joined here if the user has not.
    """

    def __init__(self, shared: bool, device: torch.device) -> None:
        shared = shared and distributed.is_available()
        if shared and not distributed.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
            atexit.register(_leave_group)
        shared = shared and distributed.is_initialized()
        self.rank, self.size = (distributed.get_rank(), distributed.get_world_size()) if shared else (0, 1)
        self.device = device

    def share(self, count: int) -> slice:
        """This rank's part of ``count`` items."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def _exchange(self, collective: Callable[..., Any], *arguments: Any) -> None:
        try:
            collective(*arguments)
        except RuntimeError as error:
            raise RuntimeError(
                f"Rank {self.rank} lost contact with another rank, so there is no result. Look for that "
                "rank's own error, and make sure that every rank makes the same calls."
            ) from error

    def total(self, work: Callable[[], Tensor]) -> Tensor:
        """The sum of each rank's ``work()``. If that raises on one rank, it raises on all."""
        if self.size == 1:
            return work()
        failure: Exception | None = None
        try:
            result = work()
        except Exception as error:
            failure = error
        failed = torch.tensor([int(failure is not None)], device=self.device)
        self._exchange(distributed.all_reduce, failed)
        if failed.item():
            failures: list[Any] = [None] * self.size
            self._exchange(distributed.all_gather_object, failures, failure)
            # All must raise the same kind, as a fit recovers from some kinds only.
            first = next(rank for rank, error in enumerate(failures) if error is not None)
            raise failure if failure is not None and first == self.rank else failures[first]
        self._exchange(distributed.all_reduce, result)
        return result

    def require_same(self, tensors: Iterable[Tensor], settings: Any) -> None:
        """Refuse to go on unless every rank has these values."""
        if self.size == 1:
            return
        checksum = zlib.crc32(repr(settings).encode())
        for tensor in tensors:
            checksum = zlib.crc32(tensor.detach().cpu().contiguous().numpy().ravel().data, checksum)
        extremes = torch.tensor([checksum, -checksum], device=self.device)
        self._exchange(distributed.all_reduce, extremes, distributed.ReduceOp.MAX)
        if extremes.sum().item():
            raise ValueError(
                "The ranks differ in their data, queries, hyperparameters or settings. Give every rank all "
                "of them, from the same seed; to let each predict on its own, set distributed = False."
            )

    @torch.no_grad()
    def agree_on(self, tensors: Iterable[Tensor]) -> None:
        """Take the first rank's values, since machines can round differently."""
        for tensor in tensors if self.size > 1 else ():
            self._exchange(distributed.broadcast, tensor.detach(), 0)
