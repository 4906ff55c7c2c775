"""Use no more threads than there are free cores.

Torch's threads wait for each other after every operation, by spinning. While another process holds one of
their cores, each wait lasts a time slice of the scheduler, and a call takes several times as long as it
would on one thread.
"""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import NamedTuple, ParamSpec, TypeVar

import psutil
import torch
from torch.distributions import MultivariateNormal

from .workers import thread_limit

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# The system counts time in ticks of 10 ms, so a shorter window would be mostly rounding.
_WINDOW_SECONDS = 0.1
# A core counts as taken once others use this share of it.
_TAKEN_SHARE = 0.5

_backward = threading.local()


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


def _lower_limit() -> int | None:
    """The free cores, if they are fewer than the calling thread would use."""
    threads = torch.get_num_threads()
    if threads == 1 or (free := free_cores()) >= threads or torch.are_deterministic_algorithms_enabled():
        return None
    return int(free)


@contextmanager
def _backward_limit(count: int) -> Iterator[None]:
    _backward.is_limited = True
    try:
        with thread_limit(count):
            yield
    finally:
        _backward.is_limited = False


def _limit_rest_of_backward(_: object) -> None:
    # Callbacks run in the order they came, so a second one would put back the first one's limit for good.
    if getattr(_backward, "is_limited", False):
        return
    # With a card in use, the pass could end in another thread than this one.
    if (count := _lower_limit()) is not None and not torch.cuda.is_initialized():
        limit = ExitStack()
        limit.enter_context(_backward_limit(count))
        # A pass that fails drops its callbacks, and that too ends the limit.
        torch.autograd.Variable._execution_engine.queue_callback(limit.close)


def on_free_cores(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Keep the calling thread to the free cores in ``function``, and in a backward pass through its result.

    The number of threads changes rounding, so ``torch.use_deterministic_algorithms`` switches this off.
    """

    @wraps(function)
    def limited(*arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
        if (count := _lower_limit()) is None:
            return function(*arguments, **named)
        with thread_limit(count):
            result = function(*arguments, **named)
        values = result.loc if isinstance(result, MultivariateNormal) else result
        if isinstance(values, torch.Tensor) and values.is_cpu and values.grad_fn is not None:
            values.grad_fn.register_prehook(_limit_rest_of_backward)
        return result

    return limited
