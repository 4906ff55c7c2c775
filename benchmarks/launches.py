"""Host reads and launches of each main job, counted at two sizes; and the time to import the package."""

import subprocess
import sys
from pathlib import Path

import harness as h

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.launches import counted
from tests.test_gpu_readiness import JOBS

IMPORT = "import time; {}; start = time.perf_counter(); import {}; print(time.perf_counter() - start)"


def import_seconds(module, loaded="pass"):
    command = [sys.executable, "-c", IMPORT.format(loaded, module)]
    return min(float(subprocess.run(command, capture_output=True, check=True).stdout) for _ in range(3))


def main():
    sizes = h.arguments(__doc__, sizes=[500, 2000]).sizes
    table = h.Table("job", *(f"{what}, n = {n:,}" for n in sizes for what in ("reads", "launches")))
    for job in JOBS:
        cells = []
        for n in sizes:
            work = job(n)
            with counted() as counts:
                work()
            cells += [counts.reads, counts.launches]
        table.row(job.__name__.replace("_", " "), *cells)
    stock, ours = import_seconds("gpytorch"), import_seconds("gpytorch_metric", loaded="import gpytorch")
    print(f"\nImporting GPyTorch takes {stock:.2f} s, and this package {ours:.2f} s more")


if __name__ == "__main__":
    main()
