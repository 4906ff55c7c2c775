import gc
import os
from pathlib import Path

import pytest
import torch
from threadpoolctl import threadpool_limits

import gpytorch_metric  # noqa: F401  From torch 2.16 on, geoopt loads only after it.
from gpytorch_metric.compute import sizes

NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

if "PYTEST_XDIST_WORKER" in os.environ:
    # Each worker, and each process that it starts, keeps to one core.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    threadpool_limits(1)


def pytest_collection_finish():
    # Every full collection would walk through all of torch and all the tests again.
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[NEEDS_CUDA, pytest.mark.cuda])])
def device(request, monkeypatch):
    # The fits of tests are small, and would otherwise leave the device.
    monkeypatch.setattr(sizes, "MOST_HOST_ROWS", 0)
    return torch.empty(0, device=request.param).device


@pytest.fixture(params=[torch.float64, torch.float32], ids=["float64", "float32"])
def dtype(request):
    return request.param


@pytest.fixture
def data_folder():
    """The folder of reference data sets, which are not part of the repository."""
    folder = os.environ.get("GPYTORCH_METRIC_DATA")
    if not folder:
        pytest.skip("set GPYTORCH_METRIC_DATA to the folder of reference data sets")
    return Path(folder)
