"""What trackers of one object and of many share: hyperparameters that a track fixes, time, and saving."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, Self

import torch
from gpytorch.kernels import Kernel
from numpy.typing import ArrayLike
from torch import nn

from ..compute.stamp import Stamp
from ..models import checkpoints
from ..models.transaction import lock_of
from . import timeline
from .files import saving
from .files.saving import Saved
from .filter import stepping
from .filter.model import Progress
from .filter.numbers import Time, as_number, as_time
from .filter.options import Hyperparameters
from .filter.scans import PerObject, Sensing
from .filter.sensors import coverage_of
from .filter.state import Moment, State
from .filter.stepping import Setup
from .timeline import Arrival, Known, Past, Step, Timeline


class Filter(ABC):
    """A setup, and the progress that scans have made."""

    _setup: Setup
    _timeline: Timeline

    @property
    @abstractmethod
    def _kind(self) -> str:
        """The name that tells checkpoints apart."""

    @abstractmethod
    def _advanced(self, known: Known, dt: float, arrival: Arrival) -> tuple[Known, State | None]:
        """What is known after ``dt`` and a scan; and the state that was moved on, for the smoother."""

    @abstractmethod
    def _restore(self, hyperparameters: Hyperparameters, saved: Saved, device: torch.device) -> None:
        """Set every attribute from a checkpoint."""

    def _contents(self) -> dict[str, Any]:
        """A checkpoint without its header."""
        return saving.plain_setup(self._setup) | saving.plain_timeline(self._timeline)

    @property
    def _progress(self) -> Progress:
        return self._timeline.present.progress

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
        """The time of the latest scan, or the sum of every ``dt`` so far."""
        return self._progress.time

    def checkpoint(self) -> dict[str, Any]:
        """The options, the hyperparameters and all that scans have changed.

        :return: Plain tensors and numbers, for ``torch.save`` and ``torch.load(weights_only=True)``.
        :raises RuntimeError: If a hyperparameter has changed since the first scan.
        """
        with lock_of(self.hyperparameters):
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

        with lock_of(self.hyperparameters):
            checkpoints.load_whole(self.hyperparameters, state, self._kind, apply)
        return self

    def to(self, device: torch.device | str) -> Self:
        """Move a running track. A tracker starts on the device of its first scan.

        :param device: The new device.
        :return: The tracker.
        :raises RuntimeError: If a hyperparameter has changed since the first scan.
        """
        with lock_of(self.hyperparameters):
            self._restore(self.hyperparameters, self.checkpoint(), torch.device(device))
        return self

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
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
        return None if self._progress.model is None else self._progress.device

    def _load_timeline(self, saved: Saved, device: torch.device) -> None:
        loaded = saving.restored_timeline(self._setup, saved, self._setup.working_device(device))
        self._timeline = loaded._replace(
            present=loaded.present._replace(progress=loaded.present.progress._replace(device=device)),
            stamp=None if loaded.present.progress.model is None else Stamp(self.parameters()),
        )

    def _clear(self) -> None:
        with lock_of(self.hyperparameters):
            self._timeline = Timeline(history=None if self._timeline.history is None else ())

    def _require_unchanged(self) -> None:
        if self._timeline.stamp is not None and not self._timeline.stamp.holds(self.parameters()):
            raise RuntimeError(
                "A hyperparameter has changed, and a tracker keeps no scans to apply that to. Set it back, "
                "or call reset() and give the scans again."
            )

    def _take(
        self,
        dt: float | None,
        time: Time | None,
        points: PerObject,
        sensing: Sensing | None,
        labels: ArrayLike | None = None,
    ) -> Self:
        """Take a scan at its place in time, and any later ones again. One assignment makes the change."""
        if dt is not None and time is not None:
            raise ValueError("A scan has either dt or time. Give one of the two.")
        passed = as_number(1.0 if dt is None else dt, "dt", zero=True)
        with lock_of(self.hyperparameters):
            self._require_unchanged()
            line, lateness = self._timeline, self._setup.settings.lateness
            moment = self.time + passed if time is None else as_time(time)
            known, later = timeline.rewound(line, moment, lateness)
            keeps_steps = time is not None or lateness is not None or bool(line.steps)
            # A kernel may cache tensors while the table is built, and those must stay usable by autograd.
            with torch.no_grad() if known.progress.model is None else torch.inference_mode():
                read, scan = self._progress, None
                if sensing is not None:
                    read, scan = stepping.read(self._setup, read, points, sensing, labels)
                arrival = Arrival(
                    moment,
                    scan.copy() if scan and keeps_steps else scan,
                    coverage_of(sensing and sensing.sensor),
                )
                known = known._replace(
                    progress=known.progress._replace(
                        dtype=read.dtype, columns=read.columns, device=read.device
                    )
                )
                self._timeline = self._retaken(
                    line, known, later, arrival, passed if time is None else None, keeps_steps
                )
        return self

    def _retaken(
        self, line: Timeline, known: Known, later: int, arrival: Arrival, dt: float | None, keeps_steps: bool
    ) -> Timeline:
        """The timeline with an arrival before its last ``later`` steps, from what was ``known`` then."""
        steps, again = line.steps[: len(line.steps) - later], line.steps[len(line.steps) - later :]
        # An identity that has been given out is never used again.
        known = known._replace(scene=known.scene._replace(births=line.present.scene.births))
        arrivals, chain, moments = [arrival, *(step.arrival for step in again)], [known], []
        for each in arrivals:
            before = chain[-1].progress
            if dt is None and chain[-1].is_blank:
                before = before._replace(time=each.time, start_time=each.time)
            passed = each.time - before.time if dt is None else dt
            after, start = self._advanced(chain[-1]._replace(progress=before), passed, each)
            chain.append(after)
            moments.append(Moment(start, passed, before.time, before.scanned, before.last_seen))
        if again:
            chain[1:] = self._reconciled([*(step.before for step in again[1:]), line.present], chain[1:])
        history, stamp = line.history, line.stamp
        if history is not None:
            registers = (each.scene.register for each in chain)
            history = (*history[: len(history) - later], *map(Past, moments, registers))
        if keeps_steps:
            steps = timeline.recent((*steps, *map(Step, chain, arrivals)), self._setup.settings.lateness)
        if stamp is None and chain[-1].progress.model is not None:
            stamp = Stamp(self.parameters())
        return Timeline(chain[-1], steps, history, stamp, min(later, len(steps)))

    def _reconciled(self, before: list[Known], after: list[Known]) -> list[Known]:
        """What is known ``after`` a late scan and each later one, given what had been reported ``before``."""
        return after
