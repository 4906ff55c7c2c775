import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
#: The module of the simulated device, which is a pytest plugin too. See docs/cuda.md.
SIMULATOR = "fake_device"


def _environment():
    folders = [ROOT, *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, folders)), "MPLBACKEND": "agg"}


def run_python(*arguments, cwd=ROOT):
    """Run a fresh interpreter on this checkout, and return what it printed."""
    command, environment = [sys.executable, *map(str, arguments)], _environment()
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def _as_main(script, options, cwd, environment, printed):
    for stream, path in zip((sys.stdout, sys.stderr), printed, strict=True):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), stream.fileno())
    os.chdir(cwd)
    os.environ.update(environment)
    sys.argv, sys.path = [script, *options], [str(Path(script).parent), *sys.path]
    runpy.run_path(script, run_name="__main__")


def run_script(script, *options, cwd=ROOT):
    """As `run_python`, in a process that has imported the library already, which saves seconds."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return run_python(script, *options, cwd=cwd)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["gpytorch_metric", "pandas"])
    with tempfile.TemporaryDirectory() as folder:
        printed = Path(folder, "output"), Path(folder, "errors")
        arguments = str(script), [*map(str, options)], cwd, _environment(), printed
        process = context.Process(target=_as_main, args=arguments)
        process.start()
        process.join()
        output, errors = (path.read_text() for path in printed)
    assert process.exitcode == 0, output + errors
    return output


def run_script_on(device, script, *options, cwd=ROOT):
    """Run a script with `--device`. A simulated device exists only once its module is imported."""
    options = ("--device", device, *options)
    if device.type in ("cpu", "cuda"):
        return run_script(script, *options, cwd=cwd)
    start = f"import {SIMULATOR}, runpy; runpy.run_path({str(script)!r}, run_name='__main__')"
    return run_python("-c", start, *options, cwd=cwd)
