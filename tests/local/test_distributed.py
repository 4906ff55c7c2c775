"""Two ranks on the loopback interface."""

import os
import socket
import subprocess
import sys

import pytest
import torch

from ..processes import ROOT, run_python
from .rank import results

EXAMPLE = ROOT / "examples" / "million_points.py"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    shared = {
        **os.environ,
        **LOOPBACK,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
        "WORLD_SIZE": "2",
    }
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.local.rank", folder / rank], cwd=ROOT, env={**shared, "RANK": rank}
        )
        for rank in "01"
    ]
    try:
        assert [process.wait(timeout=120) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    return [torch.load(folder / rank) for rank in "01"]


def test_two_ranks_equal_one_process(outcomes):
    expected = results(distributed=False)[2]
    for found, _ in outcomes:
        torch.testing.assert_close(found, expected, rtol=1e-8, atol=1e-8)


def test_ranks_with_different_queries_are_refused(outcomes):
    assert all(errors["different"].startswith("ValueError: The ranks differ") for _, errors in outcomes)


def test_an_error_on_one_rank_is_raised_on_both(outcomes):
    assert all(errors["one fails"].startswith("FactorizationError") for _, errors in outcomes)


def test_a_rank_that_dies_gives_an_error(outcomes):
    assert outcomes[0][1]["one dies"].startswith("RuntimeError: Rank 0 lost contact")


def test_the_example_runs_alone_and_under_torchrun(tmp_path, monkeypatch):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    example = EXAMPLE, "--points", 1500
    torchrun = "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()
    alone = run_python(*example, cwd=tmp_path)
    assert "RMSE" in alone and (tmp_path / "million_points.png").exists()
    assert run_python("-m", "torch.distributed.run", *torchrun, *example, cwd=tmp_path) == alone
