import math
import os
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from gpytorch_metric.compute import free_cores
from gpytorch_metric.compute.workers import worker_count


@pytest.mark.parametrize(("others", "free"), [(0.2, math.inf), (0.7, 3), (2.1, 2), (4.0, 1)])
def test_other_processes_take_cores_and_this_one_does_not(monkeypatch, others, free):
    def at(seconds, last=None):
        own = SimpleNamespace(monotonic=lambda: seconds, process_time=lambda: 1.5 * seconds)
        core = SimpleNamespace(user=(others + 1.5) * seconds / 4, system=0.0)
        monkeypatch.setattr(free_cores, "time", own)
        monkeypatch.setattr(free_cores.psutil, "cpu_times", lambda percpu: [core] * 4)
        return free_cores._read(last)

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4), raising=False)
    assert at(2.0, at(1.0)).free == free


def test_the_limit_ends_with_the_call(monkeypatch):
    @free_cores.on_free_cores
    def fail():
        raise KeyError(torch.get_num_threads())

    monkeypatch.setattr(free_cores, "free_cores", lambda: 1)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with pytest.raises(KeyError, match="1"):
            fail()
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a backward pass is limited only without a card")
@pytest.mark.parametrize("fails", [False, True])
def test_the_limit_covers_a_backward_pass_and_ends_with_it(monkeypatch, fails):
    def note(_):
        seen.append(torch.get_num_threads())
        if fails:
            raise KeyError

    monkeypatch.setattr(free_cores, "free_cores", lambda: 1)
    before, seen, x = torch.get_num_threads(), [], torch.ones(3, requires_grad=True)
    x.register_hook(note)
    torch.set_num_threads(2)
    try:
        loss = free_cores.on_free_cores(torch.exp)(x).sum()
        with pytest.raises(KeyError) if fails else nullcontext():
            loss.backward()
        assert (seen, torch.get_num_threads()) == ([1], 2)
    finally:
        torch.set_num_threads(before)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a backward pass is limited only without a card")
def test_cores_that_are_taken_during_a_backward_pass_come_back(monkeypatch):
    free, before = [2], torch.get_num_threads()
    monkeypatch.setattr(free_cores, "free_cores", lambda: free[-1])
    exp = free_cores.on_free_cores(torch.exp)
    torch.set_num_threads(3)
    try:
        inner = 2 * exp(torch.ones(3, requires_grad=True))
        inner.register_hook(lambda _: free.append(1))
        exp(inner).sum().backward()
        assert (torch.get_num_threads(), worker_count()) == (3, 3)
    finally:
        torch.set_num_threads(before)
