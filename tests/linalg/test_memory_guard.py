"""The guard knows the limits of a container and of the process."""

import sys

import psutil
import pytest
import torch

import gpytorch_metric as gm
from gpytorch_metric.compute import memory, sizes
from gpytorch_metric.linalg.cholesky import require_factor_memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these limits are Linux's")

VERSION_2 = {
    "proc/self/cgroup": "0::/jobs/ours\n",
    "sys/fs/cgroup/jobs/ours/memory.max": "max\n",
    "sys/fs/cgroup/jobs/memory.max": "1000\n",
    "sys/fs/cgroup/jobs/memory.current": "700\n",
    "sys/fs/cgroup/jobs/memory.stat": "anon 500\ninactive_file 150\nactive_file 50\n",
}
# Inside Docker the group is mounted at the top, and not under the path that is listed.
VERSION_1 = {
    "proc/self/cgroup": "5:cpu:/other\n4:memory:/docker/abc\n0::/\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "700\n",
    "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 200\n",
}


@pytest.mark.parametrize(("files", "room"), [(VERSION_1, 500), (VERSION_2, 500), ({}, float("inf"))])
def test_the_room_in_a_container(tmp_path, files, room):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory._free_in_container(tmp_path) == room


def test_a_model_too_large_for_its_container_is_refused(monkeypatch):
    monkeypatch.setattr(memory, "_free_in_container", lambda: 1e8)
    with pytest.raises(MemoryError, match=r"0.10 GB are free within the container's limit"):
        gm.Euclidean(1).pairwise(torch.arange(6000.0), torch.arange(6000.0))


def test_a_small_job_on_a_card_is_not_charged_for_whole_tiles(monkeypatch):
    # Any device but the CPU has a card's tiles.
    like = torch.empty(0, dtype=torch.float64, device="meta")
    monkeypatch.setattr(sizes, "free_bytes", lambda _: (4e8, "on the card"))
    require_factor_memory(1400, torch.Size(), like, triangles=2)
    with pytest.raises(MemoryError, match="on the card"):
        require_factor_memory(5000, torch.Size(), like, triangles=2)


def test_a_job_of_many_tiles_fits_on_a_card_with_a_gigabyte(monkeypatch):
    monkeypatch.setattr(sizes, "free_bytes", lambda _: (1e9, "on the card"))
    sizes.require_memory(6000 * 3000, torch.empty(0, dtype=torch.float64, device="meta"), "A matrix", "")


@pytest.mark.parametrize(("limit", "used"), [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_ulimit_is_respected(limit, used):
    process, limit, x = psutil.Process(), getattr(psutil, limit), torch.arange(20_000.0)
    before = process.rlimit(limit)
    process.rlimit(limit, (getattr(process.memory_info(), used) + 2**29, before[1]))
    try:
        with pytest.raises(MemoryError, match="under ulimit"):
            gm.Euclidean(1).pairwise(x, x)
    finally:
        process.rlimit(limit, before)
