import threading

import pytest
import torch
from threadpoolctl import ThreadpoolController

from gpytorch_metric.compute import workers
from gpytorch_metric.compute.workers import one_blas_thread, one_thread, share, worker_count

from .interruptions import press_ctrl_c, run_until

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


def test_workers_have_one_thread_each_and_change_no_other_thread():
    both, seen = threading.Barrier(2, timeout=20), []

    def work(part):
        both.wait()
        other = threading.Thread(target=lambda: seen.append(torch.get_num_threads()))
        other.start()
        other.join()
        return part, torch.get_num_threads(), worker_count(), torch.is_grad_enabled()

    with torch.no_grad(), one_thread():
        assert torch.get_num_threads() == 1
        assert list(share(work, range(20), CPU)) == [(part, 1, 1, False) for part in range(20)]
    assert set(seen) == {2} and torch.get_num_threads() == 2


def test_an_error_ends_the_work():
    begun = []

    def work(part):
        begun.append(part)
        return 1 / part

    with pytest.raises(ZeroDivisionError):
        list(share(work, range(1000), CPU))
    assert len(begun) < 20 and torch.get_num_threads() == 2


def test_code_that_is_not_thread_safe_stays_in_the_calling_thread():
    assert set(share(lambda _: threading.get_ident(), range(9), CPU, False)) == {threading.get_ident()}


def test_the_openmp_of_another_package_is_left_alone():
    pytest.importorskip("sklearn")
    loaded = ThreadpoolController().select(user_api="openmp")
    foreign = loaded.select(
        filepath=[row["filepath"] for row in loaded.info() if "scikit" in row["filepath"]]
    )
    if not foreign.info():
        pytest.skip("scikit-learn shares torch's OpenMP here")
    workers._setters.cache_clear()
    with foreign.limit(limits=2), one_thread():
        assert torch.get_num_threads() == 1 and foreign.info()[0]["num_threads"] == 2


def test_limits_on_the_blas_that_overlap_leave_it_as_it_was():
    blas = ThreadpoolController().select(user_api="blas")
    with blas.limit(limits=2):
        before, first, second = blas.info(), one_blas_thread(), one_blas_thread()
        # As in two threads, of which the one that began first ends first.
        first.__enter__()
        with second:
            first.__exit__(None, None, None)
        assert blas.info() == before


def test_ctrl_c_at_any_line_leaves_the_threads_as_they_were():
    def action():
        with one_thread():
            list(share(abs, range(2), CPU, False))
        list(share(abs, range(2), CPU, False))

    action()
    before = torch.__config__.parallel_info()
    for stop in range(1, run_until(action) + 1):
        with pytest.raises(KeyboardInterrupt):
            run_until(action, stop, press_ctrl_c)
        assert torch.__config__.parallel_info() == before and worker_count() == 2
