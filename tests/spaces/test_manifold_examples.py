import re
import runpy

import pytest

from ..processes import ROOT


@pytest.fixture
def run(capsys):
    def errors(name):
        variables = runpy.run_path(str(ROOT / "examples" / name))
        return variables, [float(error) for error in re.findall(r"RMSE ([\d.]+)", capsys.readouterr().out)]

    return errors


def test_poses(run):
    variables, (manifold, euler) = run("poses.py")
    assert manifold < min(euler, variables["NOISE"])


def test_covariance_matrices(run):
    _, (log_euclidean, _, _, flat) = run("covariance_matrices.py")
    assert log_euclidean < 0.5 * flat


def test_variational(run):
    variables, (fixed, learned) = run("variational.py")
    assert learned < 0.6 * fixed
    assert variables["drift"] < 1e-12


def test_orientation(run):
    variables, (ours, slerp) = run("orientation.py")
    assert ours < 0.9 * slerp
    assert 0.9 < variables["coverage"] < 0.99
