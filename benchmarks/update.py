"""One new observation, then the mean and variance at one point."""

import contextlib
import itertools
import statistics
from functools import partial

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
    return h.median_ms(work, device, budget=0.5), work()


def observe_ms(model, x, y, test, device):
    def stream():
        copy = model.get_fantasy_model(x[:0], y[:0])
        rows = list(zip(x.split(1), y.split(1), strict=True))
        return h.seconds(lambda: [predict(copy.observe(*row), test) for row in rows], device) / len(rows)

    return 1e3 * statistics.median(stream() for _ in range(7))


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
    """The time, the result and the name of stock's best route, exact or not, at any of its four settings."""
    model = h.build(h.StockGP, *old, h.stock_kernel()).eval()

    def by_fantasy():
        return predict(model.get_fantasy_model(*new), test)

    def by_new_data():
        model.set_train_data(*(torch.cat(parts) for parts in zip(old, new, strict=True)), strict=False)
        return predict(model, test)

    def timed(route, setting, clock):
        with stock_settings(*setting):
            model.set_train_data(*old, strict=False)
            if route is by_fantasy:
                predict(model, test)
            return clock(route, device)

    routes = {by_fantasy: "fantasy", by_new_data: "set_train_data"}
    settings = itertools.product((True, False), repeat=2)
    # One run of each rules out the slow ones. The others get a median.
    trials = [(timed(route, setting, h.seconds), route, setting) for setting in settings for route in routes]
    least = min(seconds for seconds, _, _ in trials)
    runs = []
    for seconds, route, setting in trials:
        if seconds < 1.3 * least + 0.02:
            milliseconds = timed(route, setting, partial(h.median_ms, budget=0.5))
            runs.append((milliseconds, timed(route, setting, lambda work, _: work()), routes[route]))
    return min(runs, key=lambda run: run[0])


@torch.no_grad()
def main():
    options = h.arguments(__doc__, sizes=[200, 1000, 2000, 4000])
    device = options.device
    ours = [
        *(
            f"{kind} {call}"
            for kind in ("MetricGP", "subclass")
            for call in ("observe", "observe with autograd", "fantasy")
        ),
        "stock model, our kernel",
    ]
    table = h.Table(
        "n",
        "stock, ms",
        "its route",
        *(f"{name}, ms" for name in ours),
        "floor, ms",
        "stock error",
        "our error",
    )
    for n in options.sizes:
        x, y = h.sphere_data(n + STREAM + 1, device)
        old, new, test = (x[:n], y[:n]), (x[n : n + 1], y[n : n + 1]), x[-1:]
        expected = h.dense_posterior(x[: n + 1], y[: n + 1], test)

        stock_ms, stock_result, route = fastest_stock(old, new, test, device)

        times, errors = [], []
        for kind in (gm.MetricGP, h.SubclassGP, h.StockGP):
            model = h.build(kind, *old, h.our_kernel()).eval()
            milliseconds, result = fantasy(model, *new, test, device)
            errors.append(h.largest_error(result, expected))
            if kind is not h.StockGP:
                for tracking in (False, True):
                    with torch.set_grad_enabled(tracking):
                        times.append(observe_ms(model, x[n:-1], y[n:-1], test, device))
                errors.append(h.largest_error(predict(model.observe(*new), test), expected))
            times.append(milliseconds)

        floor = floor_ms(*old, device)
        cells = [f"{h.cell_text(ms)} ({stock_ms / ms:.1f}x)" for ms in times]
        table.row(n, stock_ms, route, *cells, floor, h.largest_error(stock_result, expected), max(errors))


if __name__ == "__main__":
    main()
