"""All Jaccard distances within one set of fingerprints or between two, against the fastest ways by hand."""

import torch
from harness import Table, arguments, median_ms

import gpytorch_metric as gm

WIDTH = 2048


def by_product(x, y):
    shared = x @ y.mT
    return 1 - shared / (x.sum(-1, keepdim=True) + y.sum(-1) - shared)


def by_differences(x, y):
    apart = torch.cdist(x, y, p=1)
    return 2 * apart / (x.sum(-1, keepdim=True) + y.sum(-1) + apart)


def compare(table, n, dtype, are_counts, is_gram, device):
    x, y = torch.poisson(torch.full((2, n, WIDTH), 0.05)).to(device, dtype)
    if not are_counts:
        x, y = x.clamp_max(1), y.clamp_max(1)
    y = x if is_gram else y
    routes = gm.Tanimoto(WIDTH).pairwise, by_differences if are_counts else by_product
    ours, theirs = (median_ms(lambda route=route: route(x, y), device, 0.3) for route in routes)
    error = (routes[0](x, y) - routes[1](x, y)).abs().max().item()
    table.row(
        "counts" if are_counts else "bits",
        "one" if is_gram else "two",
        dtype,
        n,
        ours,
        theirs,
        theirs / ours,
        error,
    )


if __name__ == "__main__":
    options = arguments(__doc__, sizes=[200, 1000])
    torch.manual_seed(0)
    table = Table("rows", "sets", "type", "n", "ours, ms", "by hand, ms", "speed-up", "largest difference")
    for n in options.sizes:
        for dtype, are_counts in ((torch.float64, False), (torch.float32, False), (torch.float64, True)):
            for is_gram in (True, False):
                compare(table, n, dtype, are_counts, is_gram, options.device)
