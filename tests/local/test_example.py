import re

from ..processes import ROOT, run_script


def test_the_ocean_mean_is_within_its_error_bar(tmp_path):
    printed = run_script(ROOT / "examples" / "ship_tracks.py", cwd=tmp_path)
    _, mean, error, truth, right = map(float, re.findall(r"\d+\.\d+", printed))
    assert abs(mean - truth) < 3 * error < 0.6 and right > 93
    assert (tmp_path / "ship_tracks.png").exists()
