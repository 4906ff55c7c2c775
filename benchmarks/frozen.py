"""A frozen model against stock GPyTorch with ``fast_pred_var``, in the calls of a control loop."""

import gpytorch
import harness as h
import torch
from gpytorch.kernels import ScaleKernel

import gpytorch_metric as gm

SPACES = {"sphere": h.SPHERE, "flat": gm.Euclidean(6), "poses": gm.SpecialEuclidean(3)}
HORIZON = 20


def with_jacobians(mean, points):
    """Each mean depends on its own point alone, so one backward pass gives all Jacobians."""
    points = points.clone().requires_grad_()
    values = mean(points)
    return values.detach(), torch.autograd.grad(values.sum(), points)[0]


def compare(name, space, n, device):
    x = space.random(n + HORIZON, generator=torch.Generator().manual_seed(0), dtype=torch.float64).to(device)
    x, y, queries = x[:n], (3 * x[:n, 0]).sin() * x[:n, -1], x[n:]
    kernel = ScaleKernel(gm.ChordalKernel(space, gm.Matern(1.5)))
    model = h.build(gm.MetricGP, x, y, kernel).eval()
    frozen = model.freeze()
    # Stock is handed embedded points, and has no gradient in its hyperparameters to keep track of.
    stock = h.build(h.StockGP, space.embed(x), y, h.stock_kernel()).eval().requires_grad_(False)
    embedded = space.embed(queries)
    one, one_embedded = queries[:1], embedded[:1]

    def moments(gp, points):
        prediction = gp(points)
        return prediction.mean, prediction.variance

    def stock_mean(points):
        with gpytorch.settings.skip_posterior_variances():
            return stock(points).mean

    jobs = {
        "one mean and variance": (lambda: moments(stock, one_embedded), lambda: frozen(one)),
        "one mean": (lambda: stock_mean(one_embedded), lambda: frozen.mean(one)),
        f"{HORIZON} means and Jacobians": (
            lambda: with_jacobians(stock_mean, embedded),
            lambda: with_jacobians(frozen.mean, queries),
        ),
    }
    exact = moments(model, queries)
    errors = [h.largest_error(found, exact) for found in (moments(stock, embedded), frozen(queries))]
    for job, works in jobs.items():
        theirs, ours = (1e3 * h.median_ms(work, device, budget=0.3) for work in works)
        h.Table.row(name, n, job, theirs, ours, theirs / ours, *errors)


if __name__ == "__main__":
    options = h.arguments(__doc__, sizes=[200, 1000], parts=list(SPACES))
    h.Table("Space", "n", "Job", "Stock, us", "Frozen, us", "Ratio", "Stock's error", "Frozen error")
    with gpytorch.settings.fast_pred_var(), gpytorch.settings.debug(False):
        for name in options.parts:
            for n in options.sizes:
                compare(name, SPACES[name], n, options.device)
