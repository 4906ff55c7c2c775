import re

import pandas as pd

from .processes import ROOT, run_script

EXAMPLES = ROOT / "examples"


def test_a_vector_field_beats_separate_components_on_real_wind(tmp_path, data_folder):
    printed = run_script(EXAMPLES / "wind.py", data_folder / "sphere_ncep_wind200.csv.gz", cwd=tmp_path)
    field, separate = map(float, re.findall(r"RMSE ([\d.]+)", printed))
    assert field < 0.7 * separate
    assert 90 < float(re.findall(r"coverage ([\d.]+)%", printed)[0]) < 98
    assert (tmp_path / "wind.png").exists()


def test_forces_cut_the_error(tmp_path):
    printed = run_script(EXAMPLES / "energies_and_forces.py", cwd=tmp_path)
    energies, forces = map(float, re.findall(r"RMSE ([\d.]+)", printed))
    assert forces < energies / 3


def test_stations_are_filled_and_forecast(tmp_path):
    printed = run_script(EXAMPLES / "stations.py", cwd=tmp_path)
    assert "state-space" in printed and 93 < float(re.findall(r"cover ([\d.]+)%", printed)[0]) < 97
    filled = pd.read_csv(tmp_path / "stations_filled.csv")
    assert len(filled) == 30 * (96 + 12) and filled["mean"].notna().all()
    future = filled.time >= "2018"
    gaps = filled.value.isna() & ~future
    assert filled.stddev[gaps].mean() < filled.stddev[future].mean() / 2
