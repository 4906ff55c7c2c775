import re

import numpy as np
import pandas as pd

from .processes import ROOT, run_script


def test_a_region_across_the_date_line(tmp_path):
    rng = np.random.default_rng(0)
    lat, lon, error = rng.uniform(-20, 10, 150), rng.uniform(160, 200, 150), rng.uniform(0.05, 0.2, 150)
    value = 0.3 * lat + np.sin(lon / 4) + error * rng.normal(size=150)
    table = pd.DataFrame({"lat": lat, "lon": (lon + 180) % 360 - 180, "$ value": value, "error": error})
    table.loc[3, "$ value"] = np.nan
    table.to_csv(tmp_path / "readings.csv", sep=";", decimal=",")
    options = "--value", "$ value", "--error", "error", "--separator", ";", "--decimal", ","
    printed = run_script(ROOT / "examples" / "kriging.py", "readings.csv", *options, cwd=tmp_path)
    errors = list(map(float, re.findall(r"(?:Stationary|Varying) +RMSE ([\d.]+)", printed)))
    single, blocked = max(errors[:2]), max(errors[2:])
    assert len(errors) == 4
    assert single < 0.2 and blocked < 0.25 and "149 rows" in printed and "blocks of 2.2 degrees" in printed
    assert abs(float(re.findall(r"covariate 0 +(\S+)", printed)[0]) - 0.3) < 0.05
    assert (tmp_path / "kriging.png").stat().st_size > 50_000
