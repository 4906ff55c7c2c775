"""Timing, tables and the problem that the benchmarks share."""

import argparse
import platform
import resource
import statistics
import time
from pathlib import Path

import gpytorch
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel

import gpytorch_metric as gm
from gpytorch_metric.compute.sizes import keep_freed_tiles

LENGTHSCALE, OUTPUTSCALE, NOISE = 0.5, 1.0, 0.01
SPHERE = gm.Sphere(2)


def arguments(description, sizes=None, data=False, parts=None, device="cpu", scale=False, more=None):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default=device, type=torch.device)
    if scale:
        parser.add_argument("--scale", type=float, default=1.0, help="a factor on every size")
    if sizes:
        parser.add_argument("--sizes", type=int, nargs="+", default=sizes)
    if parts:
        parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    if data:
        parser.add_argument("--data", type=Path, required=True, help="the folder with the data files")
    if more:
        more(parser)
    options = parser.parse_args()
    if options.device.type == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device; pass --device cpu")
    # The library does this at its first large job. A peer that is timed before that must gain from it too.
    keep_freed_tiles()
    print(f"{machine(options.device)}; torch {torch.__version__}, GPyTorch {gpytorch.__version__}\n")
    return options


def machine(device):
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"


def wait_for(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def peak_bytes(device):
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def seconds(work, device):
    start = time.perf_counter()
    work()
    wait_for(device)
    return time.perf_counter() - start


def median_ms(work, device, budget=1.5):
    """The median time over at least three runs after a warm-up, and as many as fit in the budget."""
    seconds(work, device)
    times = []
    while len(times) < 3 or sum(times) < budget:
        times.append(seconds(work, device))
    return 1e3 * statistics.median(times)


class Table:
    """Prints Markdown, a row at a time."""

    def __init__(self, *headings):
        self.row(*headings)
        self.row(*["---"] * len(headings))

    @staticmethod
    def row(*cells):
        print("| " + " | ".join(map(cell_text, cells)) + " |", flush=True)


def cell_text(value):
    if isinstance(value, float):
        size = abs(value)
        return f"{value:,.0f}" if size >= 100 else f"{value:.3g}" if size >= 1e-3 else f"{value:.0e}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def sphere_data(n, device, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = SPHERE.random(n, generator=generator, dtype=torch.float64)
    noise = torch.randn(n, generator=generator, dtype=torch.float64) * NOISE**0.5
    return x.to(device), (torch.sin(3 * x[:, 0]) * x[:, 1] + noise).to(device)


def our_kernel():
    return ScaleKernel(gm.ChordalKernel(SPHERE, gm.Matern(1.5)))


def stock_kernel():
    return ScaleKernel(MaternKernel(1.5))


def model_class(base):
    class Model(base):
        def __init__(self, x, y, kernel):
            super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
            self.mean_module, self.covar_module = gpytorch.means.ConstantMean(), kernel

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))

    return Model


StockGP, SubclassGP = model_class(gpytorch.models.ExactGP), model_class(gm.ExactGP)


def build(kind, x, y, kernel):
    model = kind(x, y, kernel).to(x)
    kernel.base_kernel.lengthscale = x.new_tensor(LENGTHSCALE)
    kernel.outputscale = x.new_tensor(OUTPUTSCALE)
    model.likelihood.noise = x.new_tensor(NOISE)
    return model


def dense_gram(x, z, lengthscale=LENGTHSCALE):
    r = torch.cdist(x, z, compute_mode="donot_use_mm_for_euclid_dist") * 3**0.5 / lengthscale
    return OUTPUTSCALE * (1 + r) * torch.exp(-r)


def dense_noisy_gram(x, lengthscale=LENGTHSCALE):
    return dense_gram(x, x, lengthscale) + NOISE * torch.eye(len(x), dtype=x.dtype, device=x.device)


def dense_posterior(x, y, test):
    """The mean and variance by a plain Cholesky factorisation: the reference for every error."""
    lower = torch.linalg.cholesky(dense_noisy_gram(x))
    cross = dense_gram(x, test)
    solved = torch.cholesky_solve(cross, lower)
    return solved.mT @ y, OUTPUTSCALE - (cross * solved).sum(0)


def largest_error(found, expected):
    return max((a - b).abs().max().item() for a, b in zip(found, expected, strict=True))
