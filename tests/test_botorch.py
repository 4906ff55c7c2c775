import importlib.util

import pytest

from .processes import ROOT, run_python

pytestmark = pytest.mark.skipif(importlib.util.find_spec("botorch") is None, reason="needs the botorch extra")


def test_cases_in_their_own_process():
    assert " passed" in run_python("-m", "pytest", "-q", ROOT / "tests" / "with_botorch" / "cases.py")
