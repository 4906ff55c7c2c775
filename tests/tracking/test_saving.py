import copy
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import gpytorch_metric as gm
from gpytorch_metric.tracking import ContourTracker, SurfaceTracker

from .scenes import NOISE, manoeuvre, tumble

SAVED = Path(__file__).parent.parent / "saved"


def ellipse(scan):
    angles = np.arange(12) * np.pi / 6 + scan
    return np.c_[2 * np.cos(angles) + scan, np.sin(angles)]


def through_file(tracker, folder):
    torch.save(tracker.checkpoint(), folder / "track.pt")
    return type(tracker)(1.0).load_checkpoint(torch.load(folder / "track.pt", weights_only=True))


COPIES = {
    "checkpoint": through_file,
    "pickle": lambda tracker, _: pickle.loads(pickle.dumps(tracker)),
    "deepcopy": lambda tracker, _: copy.deepcopy(tracker),
}


@pytest.mark.parametrize("how", COPIES)
@pytest.mark.parametrize(("dim", "stop"), [(2, 0), (2, 1), (2, 4), (3, 4)])
def test_a_copy_resumes_exactly(how, dim, stop, tmp_path):
    kind, frames = (ContourTracker, manoeuvre(scans=6)) if dim == 2 else (SurfaceTracker, tumble(30, scans=6))
    tracker = kind(NOISE, objects=2, basis=20, history=True, motion="nose", forgetting=0.01)
    scans = [[frame.points, frame.points[:2]] for frame in frames]
    for scan in scans[:stop]:
        tracker.step(scan, 0.5)
    twin = COPIES[how](tracker, tmp_path)
    for scan in scans[stop:]:
        tracker.step(scan, 0.7), twin.step(scan, 0.7)
    torch.testing.assert_close(twin.log_likelihood, tracker.log_likelihood)
    for ours, theirs in zip(tracker.smooth(), twin.smooth(), strict=True):
        torch.testing.assert_close(theirs.band(), pickle.loads(pickle.dumps(ours)).band())


def test_a_function_as_template_is_saved_by_value(device):
    tracker = ContourTracker(NOISE, template=lambda u: 1 + u[:, 0] ** 2).step(ellipse(0))
    torch.testing.assert_close(
        pickle.loads(pickle.dumps(tracker)).to(device).outline().cpu(), tracker.outline()
    )


def test_a_checkpoint_loads_from_any_device(device, tmp_path):
    tracker = ContourTracker.on_road(NOISE, (4, 2), 0.0, history=True).step(ellipse(0)).step(ellipse(1))
    torch.save(tracker.checkpoint(), tmp_path / "track.pt")
    twin = ContourTracker(1.0).load_checkpoint(torch.load(tmp_path / "track.pt", map_location=device))
    assert twin.step(ellipse(2)).smooth()[0].outline().equal(tracker.step(ellipse(2)).smooth()[0].outline())


def test_wrong_checkpoints_are_refused_whole():
    good = ContourTracker(0.5).step(ellipse(5)).checkpoint()
    smooth = type(ContourTracker(NOISE).kernel)(gm.ChordalKernel(gm.Circle(), gm.Gaussian()))
    short = {**good["track"], "state": {**good["track"]["state"], "mean": torch.zeros(1, 3)}}
    tracker = ContourTracker(NOISE).step(ellipse(0))
    for state, message in (
        ({}, "not a checkpoint"),
        ({**good, "format_version": 99}, "Upgrade"),
        ({**good, "elapsed": 2.0}, "damaged"),
        ({**good, "track": short}, "its mean has another shape"),
        ({name: value for name, value in good.items() if name != "history"}, "lacks 'history'"),
        (SurfaceTracker(NOISE, basis=5).checkpoint(), "3-D"),
        (ContourTracker(NOISE, smooth).step(ellipse(0)).checkpoint(), "kernel has other values"),
    ):
        with pytest.raises(ValueError, match=message):
            tracker.load_checkpoint(state)
    assert (
        tracker.step(ellipse(1))
        .outline()
        .equal(ContourTracker(NOISE).step(ellipse(0)).step(ellipse(1)).outline())
    )


@pytest.mark.parametrize("name", ["track_format_1.pt", "track_format_1.pickle"])
def test_files_of_format_1_resume(name):
    """Each holds a tracker with basis=12 after the scans `ellipse(0)` to `ellipse(9)`."""
    if name.endswith(".pt"):
        tracker = ContourTracker(1.0).load_checkpoint(torch.load(SAVED / name, weights_only=True))
    else:
        tracker = pickle.loads((SAVED / name).read_bytes())
    assert tracker.noise == pytest.approx(NOISE)
    np.testing.assert_allclose(tracker.velocity, [1, 0], atol=0.05)
    x, y = tracker.step(ellipse(10)).outline().T
    np.testing.assert_allclose(np.hypot((x.numpy() - 10) / 2, y.numpy()), 1, atol=0.1)
