"""What trackers of one object and of many share: hyperparameters that a track fixes, and saving."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Self

import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from ..models import checkpoints
from .files.saving import Saved
from .filter.model import Progress
from .filter.options import Hyperparameters
from .filter.stepping import Setup


class Filter(ABC):
    """A setup, and the progress that scans have made."""

    _setup: Setup
    _progress: Progress
    #: Each parameter, and the value that the track was made with.
    _frozen: list[tuple[Tensor, Tensor]]

    @property
    @abstractmethod
    def _kind(self) -> str:
        """The name that tells checkpoints apart."""

    @abstractmethod
    def _contents(self) -> dict[str, Any]:
        """A checkpoint without its header."""

    @abstractmethod
    def _restore(self, hyperparameters: Hyperparameters, saved: Saved, device: torch.device) -> None:
        """Set every attribute from a checkpoint."""

    @property
    def hyperparameters(self) -> Hyperparameters:
        """A module with ``kernel``, ``log_noise``, ``log_acceleration`` and ``log_angular_acceleration``."""
        return self._setup.hyperparameters

    def parameters(self) -> Iterator[nn.Parameter]:
        """What ``fit`` learns.

        :return: The parameters of ``hyperparameters``.
        """
        return self.hyperparameters.parameters()

    @property
    def kernel(self) -> Kernel:
        """The tracker's own copy of the kernel."""
        return self.hyperparameters.kernel

    @property
    def noise(self) -> float:
        """The variance of each coordinate of a point."""
        return self.hyperparameters.log_noise.exp().item()

    @property
    def time(self) -> float:
        """The sum of every ``dt`` so far."""
        return self._progress.time

    def checkpoint(self) -> dict[str, Any]:
        """The options, the hyperparameters and all that scans have changed.

        :return: Plain tensors and numbers, for ``torch.save`` and ``torch.load(weights_only=True)``.
        :raises RuntimeError: If a hyperparameter has changed since the first scan.
        """
        self._require_unchanged()
        return checkpoints.sealed(
            {**checkpoints.header(self._kind, self.hyperparameters), **self._contents()}
        )

    def load_checkpoint(self, state: Saved) -> Self:
        """Take over a ``checkpoint``, with its options.

        :param state: The checkpoint, on any device. The tracker stays on its own.
        :return: The tracker.
        :raises ValueError: If it is damaged, or of another kernel or kind of tracker. Nothing changes then.
        """
        device = self._device() or torch.device("cpu")

        def apply(hyperparameters: Hyperparameters) -> None:
            target = self if hyperparameters is self.hyperparameters else self.__copy__()
            target._restore(hyperparameters, state, device)

        checkpoints.load_whole(self.hyperparameters, state, self._kind, apply)
        return self

    def to(self, device: torch.device | str) -> Self:
        """Move a running track. A tracker starts on the device of its first scan.

        :param device: The new device.
        :return: The tracker.
        :raises RuntimeError: If a hyperparameter has changed since the first scan.
        """
        self._restore(self.hyperparameters, self.checkpoint(), torch.device(device))
        return self

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(
            {name: list(value) if isinstance(value, list) else value for name, value in vars(self).items()}
        )
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return {
            "kernel": self.kernel,
            "checkpoint": self.checkpoint(),
            "device": str(self._device() or "cpu"),
            "learned": [parameter.requires_grad for parameter in self.parameters()],
        }

    def __setstate__(self, state: Saved) -> None:
        hyperparameters = Hyperparameters(state["kernel"].cpu(), (1.0, 1.0, 1.0))
        for parameter, learned in zip(hyperparameters.parameters(), state["learned"], strict=True):
            parameter.requires_grad_(learned)
        device = torch.device(state["device"] if torch.cuda.is_available() else "cpu")
        self._restore(hyperparameters, state["checkpoint"], device)

    def _device(self) -> torch.device | None:
        return None if self._progress.model is None else self._progress.model.table.device

    def _freeze(self) -> None:
        self._frozen = [(parameter, parameter.detach().clone()) for parameter in self.parameters()]

    def _unchanged(self) -> bool:
        return all(torch.equal(*pair) for pair in self._frozen)

    def _require_unchanged(self) -> None:
        if self._progress.model is not None and not self._unchanged():
            raise RuntimeError(
                "A hyperparameter has changed, and a tracker keeps no scans to apply that to. Set it back, "
                "or call reset() and give the scans again."
            )

    def _without_gradients(self) -> torch.no_grad | torch.inference_mode:
        # A kernel may cache tensors while the table is built, and those must stay usable by autograd.
        return torch.no_grad() if self._progress.model is None else torch.inference_mode()
