"""Slow, plain versions of what a local GP does."""

import torch

import gpytorch_metric as gm

from ..oracle import our_kernel


def local_gp(x, y, noise=0.01, lengthscale=0.5, **settings):
    return gm.LocalGP(x, y, our_kernel(lengthscale), noise=noise, **settings)


def with_lengthscale(kernel, lengthscale):
    kernel.double().lengthscale = torch.tensor(lengthscale, dtype=torch.float64)
    return kernel


@torch.no_grad()
def dense(kernel, x, z):
    return kernel(x, z).to_dense()


def gains(kernel, x, noise, query, design):
    """What each point would take off the query's variance after ``design``, by a dense solve."""
    both = torch.cat((x, query[None]))
    cross = dense(kernel, x[design], both) if design else both.new_zeros(0, len(both))
    solved = torch.linalg.solve(cross[:, design] + torch.diag(noise[design]), cross)
    covariance = dense(kernel, query[None], x)[0] - cross[:, -1] @ solved[:, :-1]
    variance = kernel(x, diag=True).detach() - (cross * solved).sum(0)[:-1]
    values = covariance.square() / (variance + noise)
    values[design] = -1
    return values


def greedy_design(kernel, x, noise, query, size):
    design = []
    for _ in range(size):
        design.append(int(gains(kernel, x, noise, query, design).argmax()))
    return design


def assert_most_correlated(model, queries):
    """The designs have distinct rows, and the largest correlations that there are."""
    kernel, x = model.covar_module, model.train_inputs[0]
    correlations = dense(kernel, queries, x).abs() / kernel(x, diag=True).detach().sqrt()
    rows = model.designs(queries).indices
    assert (rows.sort().values.diff() > 0).all()
    torch.testing.assert_close(correlations.gather(-1, rows), correlations.topk(model.size).values)
