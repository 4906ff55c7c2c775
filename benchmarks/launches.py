"""Host reads and launches of each main job, counted at two sizes; and the time to import the package.

With `--device`, it counts the launches, reads and copies of the large jobs on that device instead.
"""

import subprocess
import sys
from pathlib import Path

import gpytorch
import harness as h
import torch

import gpytorch_metric as gm

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.launches import counted, counted_on_device
from tests.test_gpu_readiness import JOBS

IMPORT = "import time; {}; start = time.perf_counter(); import {}; print(time.perf_counter() - start)"


def import_seconds(module, loaded="pass"):
    command = [sys.executable, "-c", IMPORT.format(loaded, module)]
    return min(float(subprocess.run(command, capture_output=True, check=True).stdout) for _ in range(3))


def device_jobs(device, scale):
    """Each job's name and work, in an order in which the later ones use what the earlier have left."""
    for n in (200, int(2000 * scale)):
        exact = gm.MetricGP(*h.sphere_data(n, device), h.our_kernel())
        yield f"fit, n = {n:,}", lambda exact=exact: gm.fit(exact, progress=False)
    n, queries = int(20_000 * scale), h.sphere_data(5000, device, seed=1)[0]
    vecchia = gm.VecchiaGP(*h.sphere_data(n, device), h.our_kernel(), progress=False)
    yield f"VecchiaGP: fit, n = {n:,}", lambda: gm.fit(vecchia, progress=False)
    yield "VecchiaGP: 5,000 queries", lambda: vecchia(queries).variance
    yield "VecchiaGP: 24 samples", lambda: vecchia(queries).sample(torch.Size([24]))
    x, y = h.sphere_data(n := int(3000 * scale), device)
    labels, likelihood = (y > 0).double(), gpytorch.likelihoods.BernoulliLikelihood()
    latent = gm.LatentGP(x, labels, h.our_kernel(), likelihood, progress=False)
    yield f"LatentGP: fit, n = {n:,}", lambda: gm.fit(latent, progress=False)
    angles = torch.linspace(0, 6.2, 30, dtype=torch.float64)
    rings = torch.cat([torch.stack((angles.cos() + 5 * i, angles.sin()), -1) for i in range(10)]).to(device)
    tracker = gm.tracking.MultiTracker(0.01)
    for _ in range(4):
        tracker.step(rings)
    yield "MultiTracker: step, 10 tracks", lambda: [t.position for t in tracker.step(rings).tracks.values()]


def count_on_device(device, scale):
    table = h.Table("job", "launches", "reads", "copies")
    for name, work in device_jobs(device, scale):
        with torch.no_grad(), counted_on_device() as counts:
            work()
        table.row(name, counts.launches, counts.reads, counts.copies)


def main():
    options = h.arguments(__doc__, sizes=[500, 2000], scale=True)
    if options.device.type != "cpu":
        count_on_device(options.device, options.scale)
        return
    sizes = options.sizes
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
