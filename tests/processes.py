import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
#: The module of the simulated device, which is a pytest plugin too. See docs/cuda.md.
SIMULATOR = "fake_device"


def run_python(*arguments, cwd=ROOT):
    """Run a fresh interpreter on this checkout, and return what it printed."""
    folders = [ROOT, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    path = os.pathsep.join(map(os.path.abspath, folders))
    environment = {**os.environ, "PYTHONPATH": path, "MPLBACKEND": "agg"}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_script_on(device, script, *options, cwd=ROOT):
    """Run a script with `--device`. A simulated device exists only once its module is imported."""
    options = ("--device", device, *options)
    if device.type in ("cpu", "cuda"):
        return run_python(script, *options, cwd=cwd)
    start = f"import {SIMULATOR}, runpy; runpy.run_path({str(script)!r}, run_name='__main__')"
    return run_python("-c", start, *options, cwd=cwd)
