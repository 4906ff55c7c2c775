"""Share chunks of work among workers of one thread each.

Torch splits each operation among its threads. On batches of small matrices that gains little, and every
operation stalls while another process holds a core. Workers that take whole chunks, as they become free, do
neither. ``torch.set_num_threads`` would also change threads that start later, so only the limits that OpenMP
and MKL keep for each thread are used for torch.
"""

import ctypes
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TypeVar

import torch
from threadpoolctl import ThreadpoolController  # type: ignore[import-untyped]

Part = TypeVar("Part")
Result = TypeVar("Result")

# Chunks that are handed out ahead, for each worker. It bounds the results that wait for a slow chunk.
_CHUNKS_AHEAD = 4

_thread_state = threading.local()
_blas_lock = threading.Lock()


@cache
def _setters() -> list[Callable[[int], object]]:
    """The functions that set the calling thread's limit in torch's OpenMP, and in its MKL if it has one.

    Other packages bring an OpenMP of their own, and Microsoft's has one limit for the whole process.
    """
    loaded = ThreadpoolController().select(user_api="openmp").lib_controllers
    package = Path(torch.__file__).resolve().parent
    folders = package / "lib", package.with_suffix(".libs")
    bundled = [library for library in loaded if Path(library.filepath).parent in folders]
    # A torch that is not from a wheel uses the OpenMP of its environment.
    openmp = bundled or [library for library in loaded if library.prefix != "vcomp"]
    mkl = getattr(ctypes.CDLL(torch._C.__file__), "MKL_Set_Num_Threads_Local", None)
    return [library.set_num_threads for library in openmp] + ([] if mkl is None else [mkl])


def _set_limits(threads: int, workers: int | None) -> None:
    _thread_state.workers = workers
    for setter in _setters():
        setter(threads)


def worker_count() -> int:
    """How many workers the calling thread may use: torch's number of threads, and one inside a worker."""
    return getattr(_thread_state, "workers", None) or torch.get_num_threads()


@contextmanager
def one_thread() -> Iterator[None]:
    """Keep the calling thread's own operations to one core. ``share`` still uses all the workers."""
    # Torch sets a thread's limits when they are first read, which would undo ours.
    threads, outer_workers = torch.get_num_threads(), getattr(_thread_state, "workers", None)
    if threads == 1:
        yield
        return
    try:
        _set_limits(1, worker_count())
        yield
        _set_limits(threads, outer_workers)
    except BaseException:
        # Unlike a `finally`, this also covers a Ctrl-C that strikes while the limits are put back.
        _set_limits(threads, outer_workers)
        raise


@cache
def _blas(prefix: str | None) -> ThreadpoolController:
    loaded = ThreadpoolController().select(user_api="blas")
    return loaded if prefix is None else loaded.select(prefix=prefix)


@contextmanager
def one_blas_thread(prefix: str | None = None) -> Iterator[None]:
    """Keep each BLAS, or those of this ``prefix``, from spinning on the cores that workers or torch need.

    OpenBLAS has one limit for the whole process. So only one caller at a time sets it: a second would find
    the limit at one, and leave it there.
    """
    if not _blas_lock.acquire(blocking=False):
        yield
        return
    try:
        with _blas(prefix).limit(limits=1):
            yield
    finally:
        _blas_lock.release()


def share(
    work: Callable[[Part], Result], parts: Iterable[Part], device: torch.device, thread_safe: bool = True
) -> Iterator[Result]:
    """``map(work, parts)``, in that order and in the caller's autograd mode, on all workers.

    The results do not depend on the number of workers. The first error is raised once the chunks that have
    begun are finished, and the others are dropped.

    :param device: Where the work runs. Off the CPU, the chunks run in turn in the calling thread.
    :param thread_safe: False runs them in turn too: for a user's own code, and for GPyTorch's kernels, whose
        settings are global. That is ``not covariance.opaque``.
    """
    parts = list(parts)
    workers = min(worker_count(), len(parts)) if thread_safe and device.type == "cpu" else 1
    if workers <= 1:
        for part in parts:
            with one_thread():
                result = work(part)
            yield result
        return
    tracked, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    def in_worker(part: Part) -> Result:
        with one_thread(), torch.inference_mode(inference), torch.set_grad_enabled(tracked):
            _thread_state.workers = 1
            return work(part)

    pool = ThreadPoolExecutor(workers, "gpytorch_metric")
    pending: deque[Future[Result]] = deque()
    try:
        for part in parts:
            pending.append(pool.submit(in_worker, part))
            if len(pending) >= _CHUNKS_AHEAD * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
