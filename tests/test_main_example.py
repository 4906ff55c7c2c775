import re

from .processes import ROOT, run_python


def test_sea_surface_temperature(tmp_path):
    printed = run_python(ROOT / "examples" / "sea_surface_temperature.py", cwd=tmp_path)
    before, after = (
        tuple(map(float, pair)) for pair in re.findall(r"RMSE ([\d.]+) C, 95% coverage ([\d.]+)%", printed)
    )
    assert after[0] < before[0] < 0.8
    assert 92 < after[1] < 98
    assert "ms per update" in printed
    assert (tmp_path / "sea_surface_temperature.png").stat().st_size > 50_000
