"""One of the two ranks that test_distributed.py starts. It saves what happened to it."""

import os
import sys

import torch

import gpytorch_metric as gm

from ..oracle import SPHERE, sphere_data


def results(distributed):
    torch.manual_seed(0)
    (x, y), queries = sphere_data(1500), sphere_data(101)[0]
    kernel = gm.ChordalKernel(SPHERE, gm.Matern(1.5))
    model = gm.LocalGP(x, y, kernel, size=10, fit_terms=301, fit_neighbours=10, distributed=distributed)
    found = {"likelihood": gm.fit(model).log_likelihood, "one": model(queries[0]).mean}
    for model.search in ("multiscale", "nearest", "greedy", "max_distance", "features"):
        prediction = model(queries)
        found[model.search] = prediction.mean, prediction.variance, model.designs(queries).indices
    joint = gm.VecchiaGP(
        x, y, kernel, gm.Trend(), 0.01, neighbours=8, fit_neighbours=8, distributed=distributed
    )
    prediction, average = joint(queries), joint(gm.Average(queries))
    found["joint"] = prediction.mean, prediction.variance, prediction.sample(), average.variance
    return model, queries, found


def error_of(work):
    try:
        work()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "none"


def main(path):
    rank = int(os.environ["RANK"])
    model, queries, found = results(distributed=True)
    errors = {"different": error_of(lambda: model(queries[rank:]))}

    # Only the last query, which is the second rank's, meets the duplicate.
    x, y = model.train_inputs[0], model.train_targets
    rows = [*range(500), 499]
    exact = gm.LocalGP(x[rows], y[rows], model.covar_module, noise=0.0, size=2, distributed=True)
    errors["one fails"] = error_of(lambda: exact(torch.stack((-x[499], x[499]))))

    if rank == 1:
        torch.save((found, errors), path)
        # It dies in the middle of its share.
        model.mean_module.forward = lambda _: os._exit(0)
    errors["one dies"] = error_of(lambda: model(queries))
    torch.save((found, errors), path)


if __name__ == "__main__":
    main(sys.argv[1])
