"""The marginal log-likelihood and its gradient: one training step."""

import gpytorch
import harness as h
import torch

import gpytorch_metric as gm


def measure(model, device):
    """The time of a step, and its log-likelihood and derivative in the lengthscale."""
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    raw = model.covar_module.base_kernel.raw_lengthscale

    def step():
        model.zero_grad()
        value = mll(model(*model.train_inputs), model.train_targets)
        value.backward()
        return value

    milliseconds = h.median_ms(step, device, budget=2)
    return milliseconds, (step().detach(), raw.grad / raw.detach().sigmoid())


def dense_reference(x, y):
    lengthscale = x.new_tensor(h.LENGTHSCALE, requires_grad=True)
    lower = torch.linalg.cholesky(h.dense_noisy_gram(x, lengthscale))
    value = torch.distributions.MultivariateNormal(torch.zeros_like(y), scale_tril=lower).log_prob(y) / len(y)
    return value.detach(), *torch.autograd.grad(value, lengthscale)


def main():
    options = h.arguments(__doc__, sizes=[200, 1000, 2000, 4000])
    device = options.device
    table = h.Table(
        "n",
        "stock Cholesky, ms",
        "MetricGP, ms",
        "subclass, ms",
        "subclass, stock kernel, ms",
        "floor, ms",
        "stock default, ms",
        "error: stock Cholesky",
        "ours",
        "stock default",
    )
    for n in options.sizes:
        x, y = h.sphere_data(n, device)
        expected = dense_reference(x, y)
        stock = h.build(h.StockGP, x, y, h.stock_kernel())
        forced = []
        for setting in (
            gpytorch.settings.max_cholesky_size(10**9),
            gpytorch.settings.fast_computations(*[False] * 3),
        ):
            with setting:
                forced.append(measure(stock, device))
        stock_ms, stock_result = min(forced, key=lambda run: run[0])
        default_ms, default_result = measure(stock, device)
        pairs = ((gm.MetricGP, h.our_kernel), (h.SubclassGP, h.our_kernel), (h.SubclassGP, h.stock_kernel))
        ours = [measure(h.build(kind, x, y, kernel()), device) for kind, kernel in pairs]
        gram = h.dense_noisy_gram(x)
        floor = h.median_ms(lambda: torch.cholesky_inverse(torch.linalg.cholesky(gram)), device)  # noqa: B023
        table.row(
            n,
            stock_ms,
            *(f"{h.cell_text(ms)} ({stock_ms / ms:.1f}x)" for ms, _ in ours),
            floor,
            default_ms,
            h.largest_error(stock_result, expected),
            max(h.largest_error(result, expected) for _, result in ours),
            h.largest_error(default_result, expected),
        )


if __name__ == "__main__":
    main()
