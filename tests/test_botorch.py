import importlib.util
import sys

import pytest
import torch

from .processes import ROOT, SIMULATOR, run_python

pytestmark = pytest.mark.skipif(importlib.util.find_spec("botorch") is None, reason="needs the botorch extra")


@pytest.mark.parametrize("names", ["cases.py derived.py", "optimiser.py"])
def test_cases_in_their_own_process(names):
    files = [ROOT / "tests" / "with_botorch" / name for name in names.split()]
    assert " passed" in run_python("-m", "pytest", "-q", "-m", "not cuda", *files)


@pytest.mark.cuda
def test_device_cases_in_their_own_process():
    plugin = ["-p", SIMULATOR] if SIMULATOR in sys.modules else []
    if not (plugin or torch.cuda.is_available()):
        pytest.skip("needs a CUDA device")
    cases = ROOT / "tests" / "with_botorch" / "optimiser.py"
    assert " passed" in run_python("-m", "pytest", "-q", *plugin, "-m", "cuda", cases)
