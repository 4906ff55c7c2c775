"""Sliding windows, watched points and the recursive GP, against doing the work again."""

import itertools

import harness as h
import psutil
import torch

import gpytorch_metric as gm


def windowed(x, y, size):
    model = h.build(gm.MetricGP, x[:size], y[:size], h.our_kernel()).eval()
    model.window = size
    return model


def moments(found):
    return found.mean, found.variance


def window(table, device, n=2000):
    x, y = h.sphere_data(n + 2000, device)
    model, rows, test = windowed(x, y, n), itertools.count(n), x[-1:]

    def step():
        row = next(rows)
        return moments(model.observe(x[row], y[row])(test))

    def own_refit():
        return moments(h.build(gm.MetricGP, x[:n], y[:n], h.our_kernel()).eval()(test))

    ours = h.median_ms(step, device)
    error = h.largest_error(step(), h.dense_posterior(*model.train_inputs, model.train_targets, test))
    plain = h.median_ms(lambda: torch.linalg.cholesky(h.dense_noisy_gram(x[:n])), device)
    for name, refit in (
        ("Gram matrix + Cholesky in torch", plain),
        ("our own refit", h.median_ms(own_refit, device)),
    ):
        table.row(f"window of {n:,}: drop, add, predict", ours, name, refit, f"{refit / ours:.1f}x", error)


def watched(table, device, n=2000, m=10_000):
    (x, y), points = h.sphere_data(n + 400, device), h.sphere_data(m, device, seed=1)[0]
    model, rows = h.build(gm.MetricGP, x[:n], y[:n], h.our_kernel()).eval(), itertools.count(n)
    again = h.median_ms(lambda: moments(model(points)), device)
    handle = model.watch(points)

    def step():
        row = next(rows)
        model.observe(x[row], y[row])
        return moments(handle)

    ours = h.median_ms(step, device, budget=0.3)
    error = h.largest_error(step(), h.dense_posterior(*model.train_inputs, model.train_targets, points))
    table.row(
        f"{m:,} watched points, n = {n:,}",
        ours,
        "predicting them again",
        again,
        f"{again / ours:.1f}x",
        error,
    )


def long_window(device, size=500, steps=20_000):
    x, y = h.sphere_data(size + steps, device)
    model, sizes = windowed(x, y, size), []
    for row in range(size, size + steps):
        model.observe(x[row], y[row])
        if (row - size + 1) % (steps // 4) == 0:
            sizes.append(round(psutil.Process().memory_info().rss / 1e6))
    error = h.largest_error(moments(model(x[:100])), h.dense_posterior(x[-size:], y[-size:], x[:100]))
    print(f"\nWindow of {size}, {steps:,} steps: error {error:.0e}; process size at each quarter {sizes} MB")


def recursive(device, basis=200, total=1_000_000, block=1000):
    x, y = h.sphere_data(total, device)
    model = gm.RecursiveGP(h.our_kernel(), x[:basis], noise=h.NOISE)
    print(f"\nRecursiveGP on {basis} basis points, fed in blocks of {block:,}:\n")
    table = h.Table("observations so far", "µs per observation in a block", "µs for one alone")
    for points, targets in zip(x.chunk(4), y.chunk(4), strict=True):
        blocks = list(zip(points.split(block), targets.split(block), strict=True))
        seconds = h.seconds(lambda blocks=blocks: [model.observe(*pair) for pair in blocks], device)
        count, spare = model.count, model.get_fantasy_model(x[:0], y[:0])
        alone = h.median_ms(lambda spare=spare: spare.observe(x[0], y[0]), device, 0.2)
        table.row(count, 1e6 * seconds / len(points), 1e3 * alone)


@torch.no_grad()
def main():
    options = h.arguments(__doc__, parts=["ratios", "long-window", "recursive"])
    if "ratios" in options.parts:
        table = h.Table("job", "ours, ms", "against", "ms", "ratio", "our error")
        window(table, options.device)
        watched(table, options.device)
    if "long-window" in options.parts:
        long_window(options.device)
    if "recursive" in options.parts:
        recursive(options.device)


if __name__ == "__main__":
    main()
