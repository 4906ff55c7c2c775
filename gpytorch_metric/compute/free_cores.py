"""Use no more threads than there are free cores.

Torch's threads wait for each other after every operation, by spinning. While another process holds one of
their cores, each wait lasts a time slice of the scheduler, and a call takes several times as long as it
would on one thread.
"""

import math
import os
import time
from collections.abc import Callable
from functools import wraps
from typing import NamedTuple, ParamSpec, TypeVar

import psutil
import torch

from .workers import thread_limit

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# The system counts time in ticks of 10 ms, so a shorter window would be mostly rounding.
_WINDOW_SECONDS = 0.1
# A core counts as taken once others use this share of it.
_TAKEN_SHARE = 0.5


class _Reading(NamedTuple):
    time: float
    #: The processor time that other processes have had on this one's cores.
    others: float
    free: float


def _read(last: _Reading | None) -> _Reading:
    now, times = time.monotonic(), psutil.cpu_times(percpu=True)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(times))
    cores = [own for core, own in enumerate(times) if core in allowed] or times
    others = sum(own.user + own.system + getattr(own, "nice", 0.0) for own in cores) - time.process_time()
    taken = 0 if last is None else math.floor((others - last.others) / (now - last.time) + 1 - _TAKEN_SHARE)
    return _Reading(now, others, max(len(cores) - taken, 1) if taken > 0 else math.inf)


_latest = _read(None)


def free_cores() -> float:
    """How many cores other processes have lately left to this one; infinity if they took none."""
    global _latest
    if time.monotonic() > _latest.time + _WINDOW_SECONDS:
        _latest = _read(_latest)
    return _latest.free


def on_free_cores(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Limit the calling thread's operations to the free cores while ``function`` runs.

    The number of threads changes rounding, so ``torch.use_deterministic_algorithms`` switches this off.
    """

    @wraps(function)
    def limited(*arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
        threads = torch.get_num_threads()
        if threads == 1 or (free := free_cores()) >= threads or torch.are_deterministic_algorithms_enabled():
            return function(*arguments, **named)
        with thread_limit(int(free)):
            return function(*arguments, **named)

    return limited
