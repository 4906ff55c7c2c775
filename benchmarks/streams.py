"""An observation and a prediction, in predictions, on average over a stream that pays for its rebuilds."""

import time

import torch
from gpytorch.likelihoods import BernoulliLikelihood
from harness import Table, arguments, our_kernel, sphere_data

import gpytorch_metric as gm


def kernel(device):
    made = our_kernel().to(device, torch.float64)
    made.base_kernel.lengthscale = 0.3
    return made


def models(count):
    def gaussian(kind, mean=0.0, **options):
        return lambda x, y: kind(x, y, kernel(x.device), mean, 0.01, progress=False, **options)

    return {
        "LocalGP": gaussian(gm.LocalGP),
        "LocalGP, Trend": gaussian(gm.LocalGP, gm.Trend([0, 1])),
        "LocalGP, window": gaussian(gm.LocalGP, window=count),
        "VecchiaGP": gaussian(gm.VecchiaGP),
        "VecchiaGP, Trend and window": gaussian(gm.VecchiaGP, gm.Trend([0, 1]), window=count),
        "LatentGP": lambda x, y: gm.LatentGP(
            x, y, kernel(x.device), BernoulliLikelihood(), 0.0, progress=False
        ),
    }


def moments(model, x):
    prediction = model(x)
    return prediction.mean.cpu(), prediction.stddev.cpu()


def more(parser):
    parser.add_argument("--steps", type=int, default=1300, help="a rebuild comes after 1/16 of the size")
    parser.add_argument("--models", type=int, nargs="+", default=range(6), help="rows of the table")


if __name__ == "__main__":
    options = arguments(__doc__, sizes=[20_000], more=more)
    table = Table(
        "model",
        "points",
        "prediction, ms",
        "with an observation, ms",
        "ratio",
        "distance from a fresh model, sd",
    )
    for count in options.sizes:
        (x, y), queries = (
            sphere_data(count + options.steps, options.device),
            sphere_data(100, options.device, 1)[0],
        )
        for name, build in (list(models(count).items())[row] for row in options.models):
            targets = (y > 0).double() if name == "LatentGP" else y
            model = build(x[:count], targets[:count]).eval()
            moments(model, queries)
            start = time.process_time()
            for query in queries:
                moments(model, query)
            alone, start = (time.process_time() - start) / len(queries), time.process_time()
            for row in range(count, len(x)):
                moments(model.observe(x[row], targets[row]), queries[row % len(queries)])
            both = (time.process_time() - start) / options.steps
            fresh, deviation = moments(build(*model.train_inputs, model.train_targets).eval(), x[-100:])
            distance = ((moments(model, x[-100:])[0] - fresh) / deviation).square().mean().sqrt().item()
            table.row(name, count, 1e3 * alone, 1e3 * both, both / alone, distance)
