import importlib.util
import re

import pytest

from .processes import ROOT, run_script, run_script_on

EXAMPLES = ROOT / "examples"


def test_designed_sites_beat_random_ones(tmp_path):
    printed = run_script(EXAMPLES / "active_sampling.py", cwd=tmp_path)
    designed, random = map(float, re.findall(r"RMSE ([\d.]+)", printed))
    assert designed < 0.8 * random
    assert (tmp_path / "active_sampling.png").exists()


@pytest.mark.skipif(importlib.util.find_spec("botorch") is None, reason="needs the botorch extra")
def test_the_rotation_is_found():
    found, random = map(float, re.findall(r"([\d.]+) degrees", run_script(EXAMPLES / "optimize_rotation.py")))
    assert found < 5 < random


def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path, device):
    def run(name, steps, batches):
        options = ["--points", 200, "--steps", steps, "--batches", batches, "--checkpoint", name]
        return run_script_on(device, EXAMPLES / "train_cuda.py", *options, cwd=tmp_path).splitlines()

    run("broken.pt", 7, 0)
    resumed = run("broken.pt", 20, 3)
    assert resumed[0] == "Resumed after 7 steps and 0 batches"
    assert resumed[1:] == run("whole.pt", 20, 3)
