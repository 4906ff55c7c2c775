"""One new observation, then the mean and variance at one point."""

import contextlib
import itertools
import statistics

import gpytorch
import harness as h
import torch

import gpytorch_metric as gm

# Successive updates of one model, so that merging the factor's panels is paid for.
STREAM = 32


def predict(model, test):
    posterior = model(test)
    return posterior.mean, posterior.variance


def fantasy(model, x, y, test, device):
    def work():
        return predict(model.get_fantasy_model(x, y), test)

    predict(model, test)
    return h.median_ms(work, device), work()


def observe_ms(model, x, y, test, device):
    def stream():
        copy = model.get_fantasy_model(x[:0], y[:0])
        rows = list(zip(x.split(1), y.split(1), strict=True))
        return h.seconds(lambda: [predict(copy.observe(*row), test) for row in rows], device) / len(rows)

    return 1e3 * statistics.median(stream() for _ in range(15))


def floor_ms(x, y, device):
    """Two triangular solves: one for the factor's new row, one for the test point."""
    lower, column = torch.linalg.cholesky(h.dense_noisy_gram(x)), y.unsqueeze(-1)
    return 2 * h.median_ms(lambda: torch.linalg.solve_triangular(lower, column, upper=False), device, 0.3)


@contextlib.contextmanager
def stock_settings(cholesky, fast_variances):
    with (
        gpytorch.settings.max_cholesky_size(10**9 if cholesky else 800),
        gpytorch.settings.fast_pred_var(fast_variances),
        gpytorch.settings.debug(False),
    ):
        yield


def fastest_stock(old, new, test, device):
    """The time and the result of the best of stock's four settings, exact or not."""
    runs = []
    for setting in itertools.product((True, False), repeat=2):
        with stock_settings(*setting):
            runs.append(fantasy(h.build(h.StockGP, *old, h.stock_kernel()).eval(), *new, test, device))
    return min(runs, key=lambda run: run[0])


@torch.no_grad()
def main():
    options = h.arguments(__doc__, sizes=[200, 1000, 2000, 4000])
    device = options.device
    ours = [
        "MetricGP observe",
        "MetricGP fantasy",
        "subclass observe",
        "subclass fantasy",
        "stock model, our kernel",
    ]
    table = h.Table(
        "n", "stock, ms", *(f"{name}, ms" for name in ours), "floor, ms", "stock error", "our error"
    )
    for n in options.sizes:
        x, y = h.sphere_data(n + STREAM + 1, device)
        old, new, test = (x[:n], y[:n]), (x[n : n + 1], y[n : n + 1]), x[-1:]
        expected = h.dense_posterior(x[: n + 1], y[: n + 1], test)

        stock_ms, stock_result = fastest_stock(old, new, test, device)

        times, errors = [], []
        for kind in (gm.MetricGP, h.SubclassGP, h.StockGP):
            model = h.build(kind, *old, h.our_kernel()).eval()
            milliseconds, result = fantasy(model, *new, test, device)
            errors.append(h.largest_error(result, expected))
            if kind is not h.StockGP:
                times.append(observe_ms(model, x[n:-1], y[n:-1], test, device))
                errors.append(h.largest_error(predict(model.observe(*new), test), expected))
            times.append(milliseconds)

        floor = floor_ms(*old, device)
        cells = [f"{h.cell_text(ms)} ({stock_ms / ms:.1f}x)" for ms in times]
        table.row(n, stock_ms, *cells, floor, h.largest_error(stock_result, expected), max(errors))


if __name__ == "__main__":
    main()
