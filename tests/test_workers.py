import threading

import pytest
import torch

from gpytorch_metric.compute.workers import one_thread, share, worker_count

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
