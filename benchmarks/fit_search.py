"""How often `gm.fit` ends worse than an independent optimiser with many starts, on seeded problems.

The search was tuned on the even seeds. The other optimiser shares only the distances with the library.
"""

import argparse
import json
import math
import time
import warnings
from dataclasses import dataclass
from pathlib import Path

import harness as h
import numpy as np
import torch
from gpytorch.kernels import Kernel, MaternKernel, ScaleKernel
from scipy.linalg import lapack
from scipy.optimize import minimize

import gpytorch_metric as gm

SPACES = ("line", "plane", "sphere", "torus", "rotations", "hyperbolic")
STRUCTURES = ("single", "sum", "product")
# The least noise as a share of the prior variance, as in the library.
LEAST_NOISE = 1e-9


@dataclass
class Problem:
    label: str
    structure: str
    x: torch.Tensor
    y: np.ndarray
    kernel: Kernel
    #: For each part of the kernel.
    distances: list[np.ndarray]
    smoothness: list[float]


def matern(r, nu):
    """The correlation, and its derivative in the logarithm of the lengthscale."""
    if nu == math.inf:
        value = np.exp(-np.minimum(r * r / 2, 300))
        return value, r * r * value
    z = math.sqrt(2 * nu) * r
    decay = np.exp(-np.minimum(z, 300))
    if nu == 0.5:
        return decay, z * decay
    if nu == 1.5:
        return (1 + z) * decay, z * z * decay
    return (1 + z + z * z / 3) * decay, z * z * (1 + z) * decay / 3


def scatter(rng, count, width, clustered):
    if not clustered:
        return rng.uniform(-1, 1, (count, width))
    centres = rng.uniform(-1, 1, (rng.integers(2, 9), width))
    return rng.choice(centres, count) + 10 ** rng.uniform(-4, -1.5) * rng.normal(size=(count, width))


def points_on(name, rng, count, clustered, unit):
    """The metric space, and points of it."""
    width = {"line": 1, "sphere": 3, "rotations": 3}.get(name, 2)
    flat = torch.tensor(scatter(rng, count, width, clustered))
    if name in ("line", "plane"):
        return gm.Euclidean(width), unit * (flat + 3)
    if name == "sphere":
        return gm.Sphere(2, radius=unit).chordal, flat / flat.norm(dim=-1, keepdim=True)
    if name == "torus":
        return gm.Torus(2).chordal, math.pi * flat
    if name == "rotations":
        skew = torch.linalg.cross(1.7 * flat[:, None], torch.eye(3, dtype=flat.dtype)[None])
        return gm.SpecialOrthogonal(3).chordal, torch.linalg.matrix_exp(skew).flatten(1)
    return gm.Hyperbolic(2), torch.cat(((1 + 9 * flat.square().sum(-1, keepdim=True)).sqrt(), 3 * flat), -1)


def scale_range(distances):
    positive = distances[distances > 0]
    return np.log(np.quantile(positive, 1 / len(distances))), np.log(positive.max())


def problem(seed):
    rng = np.random.default_rng(seed)
    name, structure = rng.choice(SPACES), rng.choice(STRUCTURES)
    count, clustered = round(5 * 100 ** rng.uniform()), rng.uniform() < 0.5
    x_unit, y_unit, time_unit = 10 ** rng.uniform(-6, 9, 3)
    space, x = points_on(name, rng, count, clustered, x_unit)
    smoothness = rng.choice([0.5, 1.5, 2.5, math.inf], 1 + (structure != "single")).tolist()
    if name == "hyperbolic":
        smoothness = [0.5, smoothness[1]] if structure == "product" else [0.5] * len(smoothness)
    stock = name == "plane" and not clustered and math.inf not in smoothness
    columns = list(range(x.shape[-1]))

    def part(nu):
        if stock:
            return MaternKernel(nu, active_dims=columns)
        return gm.MetricKernel(space, gm.Matern(nu), active_dims=columns)

    distances = [space.pairwise(x, x).numpy()] * len(smoothness)
    if structure == "product":
        daily = rng.uniform() < 0.5
        times = rng.permutation(count) % rng.integers(2, 12) if daily else scatter(rng, count, 1, clustered)
        times = time_unit * times.reshape(-1, 1)
        x, distances[1] = torch.cat((x, torch.tensor(times)), -1), np.abs(times - times.T)
        clock = gm.MetricKernel(gm.Euclidean(1), gm.Matern(smoothness[1]), active_dims=[len(columns)])
        kernel = ScaleKernel(part(smoothness[0]) * clock)
    elif structure == "sum":
        kernel = ScaleKernel(part(smoothness[0])) + ScaleKernel(part(smoothness[1]))
    else:
        kernel = ScaleKernel(part(smoothness[0]))

    # In half of the problems the truth is rougher or smoother than the model.
    true = smoothness if name == "hyperbolic" or rng.uniform() < 0.5 else rng.choice([0.5, 1.5, 2.5], 2)
    grams = [
        matern(own / np.exp(rng.uniform(*scale_range(own)) + 0.5), nu)[0]
        for own, nu in zip(distances, true, strict=False)
    ]
    gram = math.prod(grams) if structure == "product" else sum(10 ** rng.uniform(-1, 0) * g for g in grams)
    gram = gram + 10 ** rng.uniform(-4, 0.3) * np.eye(count)
    y = y_unit * (np.linalg.cholesky(gram) @ rng.normal(size=count) + rng.choice([0, 300]))
    label = f"{name}, {'clustered' if clustered else 'even'}, {structure}, n = {count}"
    return Problem(label, structure, x, y, kernel, distances, smoothness)


def loss(position, task, y):
    """Minus the log-likelihood at the best mean and scale, with its gradient.

    The position holds log-lengthscales, the log of the noise ratio, and for a sum the logit of a share.
    """
    parts, count = len(task.distances), len(y)
    sides = zip(task.distances, position, task.smoothness, strict=False)
    grams, slopes = zip(*(matern(own * math.exp(-at), nu) for own, at, nu in sides), strict=True)
    if task.structure == "sum":
        share = 1 / (1 + math.exp(-position[-1]))
        gram, factors = share * grams[0] + (1 - share) * grams[1], (share, 1 - share)
    else:
        gram, factors = (grams[0] * grams[1], grams[::-1]) if parts == 2 else (grams[0].copy(), (1,))
    noise = math.exp(position[parts])
    gram.flat[:: count + 1] += noise
    lower, failed = lapack.dpotrf(gram.T, lower=True, overwrite_a=True)
    if failed:
        return 1e10, np.zeros_like(position)
    ones, solved = lapack.dpotrs(lower, np.c_[np.ones(count), y], lower=True)[0].T
    mean = solved.sum() / ones.sum()
    solved = solved - mean * ones
    scale = solved @ (y - mean) / count
    value = count * (math.log(2 * math.pi * scale) + 1) / 2 + np.log(lower.diagonal()).sum()
    # Only a triangle of the inverse is filled, and every derivative but the noise's is zero on the diagonal.
    inverse = lapack.dpotri(lower, lower=True, overwrite_c=True)[0].T

    def along(change):
        return np.vdot(inverse, change) - solved @ change @ solved / (2 * scale)

    gradient = [along(slope * factor) for slope, factor in zip(slopes, factors, strict=True)]
    gradient.append(noise * (np.trace(inverse) - solved @ solved / scale) / 2)
    if task.structure == "sum":
        gradient.append(share * (1 - share) * along(grams[0] - grams[1]))
    return value, np.array(gradient)


def many_starts(task, seed):
    """The best log-likelihood of L-BFGS-B from a Latin hypercube of starts."""
    rng, y = np.random.default_rng([seed, 1]), (task.y - task.y.mean()) / task.y.std()
    ranges = [(low - 1, high + 1) for low, high in map(scale_range, task.distances)]
    bounds = [(low - 12, high + 12) for low, high in ranges] + [(math.log(LEAST_NOISE), 20)]
    ranges.append((-9, 2))
    if task.structure == "sum":
        ranges, bounds = [*ranges, (-3, 3)], [*bounds, (-25, 25)]
    count = (8 if task.structure == "single" else 16) * (2 if len(y) <= 150 else 1)
    starts = np.stack([rng.permutation(np.linspace(*ends, count)) for ends in ranges], -1)
    options = {"jac": True, "method": "L-BFGS-B", "bounds": bounds, "options": {"ftol": 1e-7, "maxfun": 80}}
    best = min(minimize(loss, start, (task, y), **options).fun for start in starts)
    return -best - len(y) * math.log(task.y.std())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", type=torch.device)
    parser.add_argument("--seeds", type=int, nargs=3, default=[0, 600, 1], help="start, stop and step")
    parser.add_argument("--cache", type=Path, help="a file that keeps the other optimiser's results")
    options = parser.parse_args()
    known = json.loads(options.cache.read_text()) if options.cache and options.cache.exists() else {}
    rows = []
    for seed in range(*options.seeds):
        task = problem(seed)
        if str(seed) not in known:
            known[str(seed)] = many_starts(task, seed)
            if options.cache:
                options.cache.write_text(json.dumps(known))
        model = gm.MetricGP(task.x.to(options.device), torch.tensor(task.y).to(options.device), task.kernel)
        start = time.process_time()
        with warnings.catch_warnings(action="ignore"):
            result = gm.fit(model, progress=False)
        seconds, gap = time.process_time() - start, known[str(seed)] - result.log_likelihood
        rows.append((seed % 2, gap, seconds, result.converged))
        if gap > 1:
            print(f"seed {seed} ({task.label}) is {gap:.2f} nats worse")
    table = h.Table(
        "seeds", "problems", "over 1 nat worse", "over 0.1", "over 1 nat better", "unconverged", "median s"
    )
    for parity in sorted({row[0] for row in rows}):
        _, gaps, seconds, converged = np.array([row for row in rows if row[0] == parity]).T
        counts = (int(each.sum()) for each in (gaps > 1, gaps > 0.1, gaps < -1, converged == 0))
        table.row(("even", "odd")[parity], len(gaps), *counts, float(np.median(seconds)))


if __name__ == "__main__":
    main()
