"""Every interface against its stock equivalent with Cholesky forced, at several sizes, types and batches."""

import itertools
import statistics

import gpytorch
import harness as h
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel

import gpytorch_metric as gm

TEST_POINTS, INDUCING_POINTS = 1000, 100


class VariationalGP(gpytorch.models.ApproximateGP):
    def __init__(self, x, y, kernel):
        inducing = x[..., :INDUCING_POINTS, :]
        values = gpytorch.variational.CholeskyVariationalDistribution(inducing.shape[-2], x.shape[:-2])
        super().__init__(gpytorch.variational.VariationalStrategy(self, inducing, values, False))
        self.mean_module, self.covar_module = gpytorch.means.ConstantMean(), kernel
        self.likelihood = gpytorch.likelihoods.GaussianLikelihood()

    forward = h.StockGP.forward


def exact_step(model, x, y, test):
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    return lambda: mll(model(x), y).sum().backward()


def variational_step(model, x, y, test):
    elbo = gpytorch.mlls.VariationalELBO(model.likelihood, model, y.shape[-1])
    return lambda: elbo(model(x), y).sum().backward()


def prediction(model, x, y, test):
    @torch.no_grad()
    def work():
        found = model.eval()(test)
        return found.mean, found.variance

    return work


def single_prediction(model, x, y, test):
    return prediction(model, x, y, test[..., :1, :])


def slope(model, x, y, test):
    points = test[..., :10, :].clone().requires_grad_()

    def work():
        found = model.eval()(points)
        return torch.autograd.grad((found.mean + found.variance).sum(), points)

    return work


JOBS = {
    "training step, our base class": (exact_step, h.SubclassGP, h.StockGP),
    "training step, stock model": (exact_step, h.StockGP, h.StockGP),
    "training step, variational": (variational_step, VariationalGP, VariationalGP),
    "1,000 predictions, our base class": (prediction, h.SubclassGP, h.StockGP),
    "1,000 predictions, stock model": (prediction, h.StockGP, h.StockGP),
    "one prediction, our base class": (single_prediction, h.SubclassGP, h.StockGP),
    "one prediction, stock model": (single_prediction, h.StockGP, h.StockGP),
    "gradient at 10 points, our base class": (slope, h.SubclassGP, h.StockGP),
}


def ratio(job, n, dtype, batch, device, budget):
    make_work, *kinds = JOBS[job]
    x, y = (tensor.to(dtype).unflatten(0, (*batch, n)) for tensor in h.sphere_data(batch.numel() * n, device))
    test = h.sphere_data(TEST_POINTS, device, seed=1)[0].to(dtype)
    bases = (
        gm.ChordalKernel(h.SPHERE, gm.Matern(1.5), batch_shape=batch),
        MaternKernel(1.5, batch_shape=batch),
    )
    works = [
        make_work(h.build(kind, x, y, ScaleKernel(base, batch_shape=batch)), x, y, test)
        for kind, base in zip(kinds, bases, strict=True)
    ]
    # The two take turns, since the machine's speed drifts by more than most of these ratios differ from one.
    rounds = [[h.median_ms(work, device, budget) for work in works] for _ in range(5 if n <= 1000 else 1)]
    return f"{statistics.median(stock / ours for ours, stock in rounds):.2f}"


def main():
    options = h.arguments(__doc__, sizes=[30, 300, 3000])
    settings = [
        (torch.float64, torch.Size()),
        (torch.float32, torch.Size()),
        (torch.float64, torch.Size([4])),
    ]
    print("Stock's time over ours, in float64 / in float32 / for a batch of 4 (up to n = 1,000).\n")
    table = h.Table("job", *(f"n = {n:,}" for n in options.sizes))
    # With Cholesky, the cached root of `fast_pred_var` is exact, and is stock's fastest way to predict.
    with gpytorch.settings.fast_computations(False, False, False), gpytorch.settings.fast_pred_var():
        for job in JOBS:
            cells = (
                " / ".join(
                    ratio(job, n, *setting, options.device, budget=0.05)
                    for setting in itertools.islice(settings, 3 if n <= 1000 else 2)
                )
                for n in options.sizes
            )
            table.row(job, *cells)


if __name__ == "__main__":
    main()
