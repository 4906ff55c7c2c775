"""Peak memory of the largest jobs, each in a process of its own, and drift over a long stream."""

import multiprocessing
import time

import gpytorch
import harness as h
import torch

import gpytorch_metric as gm


def training_step(model, test):
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    mll(model(*model.train_inputs), model.train_targets).backward()


def prediction(model, test):
    return model.eval()(test).variance


def measure(job, n, m, device):
    """Seconds and the rise in peak memory, after a small run has loaded whatever the job needs."""
    for size, points in ((50, 50), (n, m)):
        model = h.build(gm.MetricGP, *h.sphere_data(size, device), h.our_kernel())
        test, before = h.sphere_data(points, device)[0], h.peak_bytes(device)
        seconds = h.seconds(lambda model=model, test=test: job(model, test), device)
    return seconds, h.peak_bytes(device) - before


@torch.no_grad()
def drift(device, n=5000):
    x, y = h.sphere_data(n + 100, device)
    model, start = h.build(gm.MetricGP, x[:0], y[:0], h.our_kernel()).eval(), time.perf_counter()
    for row in range(n):
        model.observe(x[row], y[row])
    seconds, found = time.perf_counter() - start, model(x[n:])
    error = h.largest_error((found.mean, found.variance), h.dense_posterior(x[:n], y[:n], x[n:]))
    print(f"\n{n:,} single updates from no data: {seconds:.1f} s, and within {error:.0e} of a dense refit")


def main():
    device = h.arguments(__doc__).device
    table = h.Table("job", "n", "test points", "seconds", "peak MB", "peak / n² floats")
    jobs = [
        (training_step, 8000, 0),
        (training_step, 20_000, 0),
        (prediction, 1000, 100_000),
        (prediction, 1000, 1_000_000),
    ]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for job, n, m in jobs:
            seconds, peak = pool.apply(measure, (job, n, m, device))
            table.row(job.__name__.replace("_", " "), n, m, seconds, peak / 1e6, peak / (8 * n**2))
    drift(device)


if __name__ == "__main__":
    main()
