"""The CSV reader, the pictures and the examples."""

import runpy
import sys

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import gpytorch_metric as gm
from gpytorch_metric.tracking import ContourTracker, read_scans

from ..processes import ROOT
from .scenes import NOISE, manoeuvre

PLAIN = "frame,time,x,y,z\n0,0.0,1.5,2,3\n1,0.1,7,8,9\n0,0.0,4,-5.25,6\n"


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (PLAIN, {}),
        (PLAIN.replace("-", "\N{MINUS SIGN}"), {}),
        ("\ufeff" + PLAIN.replace("\n", "\r\n"), {}),
        (PLAIN.replace(",", "\t"), {"encoding": "utf-16"}),
        (PLAIN.replace(",", ";").replace(".", ","), {"decimal": ","}),
        ("Van,,,,\n,,,,\n" + PLAIN.upper().replace(",", ", ").replace("\n", ",,\n\n"), {}),
        ('z,"y",note,x,time\n9,8,"a, b",7,1E-1\n3,2,,1.5,0\n6,-5.25,,4,0\n', {}),
    ],
)
def test_forms_of_one_file(tmp_path, text, options):
    (tmp_path / "a.csv").write_bytes(text.encode(options.get("encoding", "utf-8")))
    recording = read_scans("a.csv", **options)
    assert [scan.tolist() for scan in recording.scans] == [[[1.5, 2, 3], [4, -5.25, 6]], [[7, 8, 9]]]
    assert recording.dt.tolist() == [0, 0.1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no header"),
        (b"time,x,y\n", "no points"),
        pytest.param(b'time,x,y\n"' + b"0,1,2\n" * 30_000, "quote", id="open quote"),
        (b"time,x,y,x\n0,1,2,3\n", "more than one column named x"),
        (b"time,x,y\n0,1,2\n0,,2\n", "Line 3 .* x is ''"),
        (b"time,x,y\n0,1,nan\n", "Line 2 .* y is 'nan'"),
        (b"time;x;y\n0;1,234;2\n", "decimal"),
        (b"time,x,y\n0,1,5,2,5\n", "5 cells"),
        (b"frame,time,x,y\n0,1.7E+09,1,2\n1,1.7E+09,1,2\n", "rounded the times"),
        (b"frame,time,x,y\n0,0,1,2\n1,1,1,2\n0,2,1,2\n", "frame numbers repeat"),
        (PLAIN.encode("utf-16"), "encoding="),
    ],
)
def test_unreadable_files_name_the_cause(tmp_path, content, message):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_scans("a.csv")


def test_an_empty_z_column_is_a_planar_scan(tmp_path):
    (tmp_path / "a.csv").write_text("time,x,y,z\n0,1,2,\n0,3,4\n")
    assert read_scans("a.csv").scans[0].tolist() == [[1, 2], [3, 4]]


def test_pictures_take_the_scans_that_trackers_take():
    scan = manoeuvre(scans=1)[0].points
    tracker = ContourTracker(NOISE, objects=2).step([[], scan])
    for points in ([[], scan], pd.DataFrame(scan, columns=["x", "y"]), scan.tolist()):
        np.testing.assert_allclose(gm.plot.contour(tracker, points).lines[-1].get_xydata(), scan)
    with pytest.raises(ValueError, match="2 columns"):
        gm.plot.contour(tracker, np.ones((4, 3)))
    with pytest.raises(ValueError, match="one scan for each"):
        gm.plot.track([tracker.estimate], [[], scan])


def test_contour_draws_each_object_of_a_batch():
    scans = [manoeuvre(count=count, scans=1)[0].points for count in (20, 9)]
    tracker = ContourTracker(NOISE, objects=2).step(scans)
    ax = gm.plot.contour(tracker, scans)
    assert len(ax.patches) == 2
    np.testing.assert_allclose(ax.lines[1].get_xydata()[:-1], tracker.outline(180)[1])
    np.testing.assert_allclose(ax.lines[-1].get_xydata(), scans[1])
    with pytest.raises(ValueError, match="surface"):
        gm.plot.surface(tracker)


def run_example(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    return runpy.run_path(str(ROOT / "examples" / f"tracking_{name}.py"), run_name="__main__")


def test_contour_example(monkeypatch):
    assert np.abs(run_example("contour", monkeypatch)["error"]).mean() < 0.1
    with Image.open("contour_track.gif") as animation:
        assert animation.n_frames == 42


def test_surface_example(monkeypatch, tmp_path):
    names = run_example("surface", monkeypatch)
    np.testing.assert_allclose(names["tracker"].velocity, names["velocity"], atol=0.2)
    assert (tmp_path / "surface_track.png").exists()


def test_lidar_example(monkeypatch, tmp_path):
    rows = [
        (i, i, *point, 0) for i, frame in enumerate(manoeuvre(count=80, scans=30)) for point in frame.points
    ]
    np.savetxt("van.csv", rows, delimiter=",", header="frame,time,x,y,z", comments="")
    names = run_example("lidar", monkeypatch, "van.csv")
    assert (names["length"], names["width"]) == pytest.approx((5, 2), abs=0.4)
    assert (tmp_path / "lidar_track.png").exists()
