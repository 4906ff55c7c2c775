"""Gram matrices of intrinsic kernels on groups and positive definite matrices, against GeometricKernels."""

import logging

import numpy as np
import torch
from harness import Table, arguments, seconds

import gpytorch_metric as gm

NU, LENGTHSCALE = 1.5, 1.0


def peer_routes(space, x):
    """Its Gram matrix on NumPy and on torch. On SPD matrices its unit of length is twice the distance's."""
    import geometric_kernels.torch  # noqa: F401
    from geometric_kernels import spaces
    from geometric_kernels.kernels import MaternGeometricKernel

    is_positive = isinstance(space, gm.SPD)
    theirs = getattr(spaces, "SymmetricPositiveDefiniteMatrices" if is_positive else type(space).__name__)
    theirs, matrices = theirs(space.n), space.to_matrix(x)
    values = {"nu": x.new_tensor([NU]), "lengthscale": x.new_tensor([LENGTHSCALE / (1 + is_positive)])}
    on_torch = MaternGeometricKernel(theirs, key=torch.Generator(x.device).manual_seed(0))
    on_numpy = MaternGeometricKernel(theirs, key=np.random.RandomState(1))
    arrays = {name: value.cpu().numpy() for name, value in values.items()}
    return (
        lambda: on_torch.K(values, matrices),
        lambda: torch.as_tensor(on_numpy.K(arrays, matrices.cpu().numpy()), device=x.device),
    )


def compare(table, space, n, device):
    x = space.random(n, dtype=torch.float64, device=device)
    kernel = gm.IntrinsicMaternKernel(space, NU).to(x)

    def gram():
        return kernel(x).to_dense()

    # Another lengthscale each time, so that the tables are mixed afresh as they are in a fit.
    own = []
    for index in range(20):
        kernel.lengthscale = LENGTHSCALE + 1e-12 * index
        own.append(seconds(gram, device))
    first, fast, grams, times = own[0], 1e3 * np.median(own).item(), [], []
    for route in peer_routes(space, x):
        times += [seconds(lambda route=route: grams.append(route()), device) for _ in range(2)]
    slow = 1e3 * min(times)
    errors = ((a - b).abs().max().item() for a, b in ((grams[0], gram()), (grams[0], grams[-1])))
    table.row(space, n, first, fast, slow, slow / fast, *errors)


if __name__ == "__main__":
    options = arguments(__doc__)
    logging.disable(logging.INFO)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    timings = ("first call, s", "ours, ms", "GeometricKernels, ms", "speed-up")
    table = Table("space", "n", *timings, "its distance from ours", "between two of its seeds")
    for space, n in (
        (gm.SpecialUnitary(2), 200),
        (gm.SpecialUnitary(2), 500),
        (gm.SpecialOrthogonal(4), 100),
        (gm.SpecialOrthogonal(4), 400),
        (gm.SpecialUnitary(3), 100),
        (gm.SpecialUnitary(3), 400),
        (gm.SPD(2), 200),
        (gm.SPD(3), 200),
        (gm.SPD(4), 200),
    ):
        compare(table, space, n, options.device)
