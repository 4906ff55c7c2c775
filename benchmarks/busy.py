"""Public calls on the default threads and on one, while other processes keep half the cores busy."""

import contextlib
import subprocess
import sys

import harness as h
import sweep
import torch

import gpytorch_metric as gm


@contextlib.contextmanager
def busy_cores(count):
    spinners = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()


def update(model, x, y, test):
    predict = sweep.single_prediction(model, x, y, test)
    model.window = len(x)
    return lambda: (model.observe(test[0], 0.0), predict())


def fit(model, x, y, test):
    return lambda: gm.fit(gm.MetricGP(x, y, h.our_kernel()), progress=False)


def gram(model, x, y, test):
    return lambda: model.covar_module(x).to_dense().sum().backward()


def own_gram(model, x, y, test):
    weights = x.new_ones(len(x), len(x))
    return lambda: model.covar_module.base_kernel(x).to_dense().backward(weights)


def leave_one_out(model, x, y, test):
    return model.leave_one_out


def samples(model, x, y, test):
    return torch.no_grad()(lambda: model.eval()(test).sample())


def paths(model, x, y, test):
    return torch.no_grad()(lambda: model.sample_paths(8, features=1024)(test))


def design(model, x, y, test):
    return lambda: gm.design.by_variance_reduction(model.eval(), test, 10)


def local_predictions(model, x, y, test):
    local = gm.LocalGP(*h.sphere_data(20 * len(x), x.device), model.covar_module, noise=h.NOISE)
    return lambda: local(test)


JOBS = {
    "training step": sweep.exact_step,
    "1,000 predictions": sweep.prediction,
    "gradient at 10 points": sweep.slope,
    "a window's step": update,
    "Gram matrix": own_gram,
    "scaled Gram matrix, summed": gram,
    "leave-one-out": leave_one_out,
    "joint sample": samples,
    "function samples": paths,
    "design": design,
    "fit": fit,
    "local predictions": local_predictions,
}


def mean_ms(work, device, threads):
    """The mean, since stalls are rare and long. The first half is dropped: load is noticed within 0.2 s."""
    torch.set_num_threads(threads)
    for _ in range(2):
        times = [h.seconds(work, device)]
        while sum(times) < 0.2:
            times.append(h.seconds(work, device))
    return 1e3 * sum(times) / len(times)


def main():
    options = h.arguments(__doc__, sizes=[300, 2000], parts=list(JOBS))
    device, threads = options.device, torch.get_num_threads()
    print("Time on the default threads over that on one: on an idle machine / on a busy one.\n")
    table = h.Table("job", *(f"n = {n:,}" for n in options.sizes))
    for job in options.parts:
        cells = []
        for n in options.sizes:
            (x, y), test = h.sphere_data(n, device), h.sphere_data(1000, device, seed=1)[0]
            work, ratios = JOBS[job](h.build(gm.MetricGP, x, y, h.our_kernel()), x, y, test), []
            for count in (0, max(threads // 2, 1)):
                with busy_cores(count):
                    ratios.append(mean_ms(work, device, threads) / mean_ms(work, device, 1))
            cells.append(" / ".join(f"{ratio:.2f}" for ratio in ratios))
        table.row(job, *cells)


if __name__ == "__main__":
    main()
