"""The CSV reader, the pictures and the examples."""

import pickle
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
        ("# " + PLAIN.replace(",", " "), {}),
        (PLAIN + "0,0,nan,NaN,nan\n1,0.1,,,\n", {}),
        (PLAIN.replace("z\n", "z\n,s,m,m,[m]\n"), {}),
        (PLAIN.replace("z\n", "z\n-,-,-,-,-\n"), {}),
        ("time (ms),x_cm,Y [m],z/m\n0,150,2,3\n0,400,-5.25,6\n100,700,8,9\n", {}),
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
        (b"time,x,y\n0,1,5,2,5\n", "Line 2 .* more cells"),
        (b"frame,time,x,y\n0,1.7E+09,1,2\n1,1.7E+09,1,2\n", "rounded the times"),
        (b"frame,time,x,y\n0,0,1,2\n1,1,1,2\n0,2,1,2\n", "frame numbers repeat"),
        (b"time,x,y\n01/02/2024,1,2\n", "Write all times"),
        (b"time,x,y\n2024-01-02T00:00:00,1,2\n2024-13-02T00:00:00,1,2\n", "Line 3 .* not a date"),
        (b"frame,time,x,y\n0,45292.5,1,2\n1,45292.5000012,1,2\n", r"time \(days\)"),
        (b"time,x,y\n45292.5,1,2\n45292.5007,1,2\n", "day numbers"),
        (b"time,x,y,z_mm\n0,1,2,3\n", "units"),
        pytest.param(b"time,x,y\n" + b"".join(b"%de-5,1,2\n" % k for k in range(30)), "frame", id="beams"),
        (PLAIN.encode("utf-16"), "encoding="),
    ],
)
def test_unreadable_files_name_the_cause(tmp_path, content, message):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_scans("a.csv")


def test_dates_further_columns_and_a_scan_without_returns(tmp_path):
    rows = [
        "2020-01-01T01:00:00.25+01:00,1,2,-3.5,car",
        "2020-01-01 00:00:00Z,,,,",
        "2020-01-01T00:00:00.25,3,4,,",
    ]
    (tmp_path / "a.csv").write_text("\n".join(["timestamp,x,y,Doppler,x_label", *rows]))
    recording = pickle.loads(pickle.dumps(read_scans("a.csv")))
    times, scans = recording
    assert times.tolist() == [1577836800, 1577836800.25]
    assert [scan.tolist() for scan in scans] == [[], [[1, 2], [3, 4]]]
    np.testing.assert_equal(recording.columns["Doppler"][1].numpy(), [-3.5, np.nan])
    assert recording.columns["x_label"][1].tolist() == ["car", ""]


def test_beams_with_stamps_of_their_own_are_grouped_at_the_pauses(tmp_path):
    rows = [(sweep / 10 + beam * 1e-5, 1, beam) for sweep in range(3) for beam in range(50)]
    np.savetxt("a.csv.gz", rows, delimiter=",", header="time,x,y")
    assert [len(scan) for scan in read_scans("a.csv.gz").scans] == [50, 50, 50]


def test_frames_may_share_a_time(tmp_path):
    (tmp_path / "a.csv").write_text("frame,time,x,y\n0,5,1,2\n1,5,3,4\n2,5.1,5,6\n")
    recording = read_scans("a.csv")
    assert [scan.tolist() for scan in recording.scans] == [[[1, 2]], [[3, 4]], [[5, 6]]]
    np.testing.assert_allclose(recording.dt, [0, 0, 0.1])


@pytest.mark.parametrize(("name", "step", "dt"), [("time (days)", 1e-5, 0.864), ("time", 0.1, 0.1)])
def test_day_numbers_with_their_unit_and_seconds_of_the_day(tmp_path, name, step, dt):
    (tmp_path / "a.csv").write_text(f"{name},x,y\n45292.5,1,2\n{45292.5 + step},3,4\n")
    assert read_scans("a.csv").dt[1] == pytest.approx(dt, rel=1e-5)


def test_an_empty_z_column_is_a_planar_scan(tmp_path):
    (tmp_path / "a.csv").write_text("time,x,y,z\n0,1,2,\n0,3,4\n")
    assert read_scans("a.csv").scans[0].tolist() == [[1, 2], [3, 4]]


def test_pictures_take_the_scans_that_trackers_take():
    scan = manoeuvre(scans=1)[0].points
    tracker = ContourTracker(NOISE, objects=2).step([[], scan])
    for points in ([[], scan], pd.DataFrame(scan, columns=["x", "y"]), scan.tolist()):
        np.testing.assert_allclose(gm.plot.contour(tracker, points).lines[-1].get_xydata(), scan)
    with pytest.raises(ValueError, match="2 columns"):
        gm.plot.contour(tracker, np.ones((4, 4)))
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
    monkeypatch.syspath_prepend(ROOT / "examples")
    return runpy.run_path(str(ROOT / "examples" / f"tracking_{name}.py"), run_name="__main__")


def test_contour_example(monkeypatch):
    assert np.abs(run_example("contour", monkeypatch)["error"]).mean() < 0.1
    with Image.open("contour_track.gif") as animation:
        assert animation.n_frames == 42


def test_surface_example(monkeypatch, tmp_path):
    names = run_example("surface", monkeypatch)
    np.testing.assert_allclose(names["tracker"].velocity, names["velocity"], atol=0.2)
    assert (tmp_path / "surface_track.png").exists()


def test_street_example_on_a_simulation_and_on_a_file(monkeypatch):
    simulated = run_example("street", monkeypatch, "--scans", "5")
    assert len(simulated["frames"][-1]) >= 7
    with Image.open("street.gif") as animation:
        assert animation.n_frames >= 4
    places = [sensor.position[None].numpy() for sensor in simulated["sensors"]]
    for name, scans in (("points", simulated["scans"]), ("sensor", places)):
        rows = np.concatenate([np.insert(scan, 0, k / 10, 1) for k, scan in enumerate(scans)])
        np.savetxt(f"{name}.csv", rows, delimiter=",", header="time,x,y,z")
    recorded = run_example("street", monkeypatch, "points.csv", "--sensor", "sensor.csv")
    direct = gm.tracking.MultiTracker.on_road(0.1**2)
    for k, (points, place) in enumerate(zip(simulated["scans"], places, strict=True)):
        direct.step(points, time=k / 10, sensor=place[0])
    assert list(recorded["frames"][-1]) == list(direct.tracks) != []


def test_lidar_example(monkeypatch, tmp_path):
    rows = [
        (i, i / 10, *point, 0)
        for i, frame in enumerate(manoeuvre(count=80, scans=15))
        for point in frame.points
    ]
    np.savetxt("van.csv", rows, delimiter=",", header="frame,time,x,y,z", comments="")
    names = run_example("lidar", monkeypatch, "van.csv")
    assert (names["length"], names["width"]) == pytest.approx((5, 2), abs=0.4)
    assert (tmp_path / "lidar_track.png").exists()
