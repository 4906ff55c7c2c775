"""Fits and predictions on large data against the dense answer, on the problems of far_problems.py.

Defaults are chosen on even seeds, and the odd ones are held out. The reference shares no code with the
models, but for the moments of one target under expectation propagation.
"""

import json
import math
import time
import warnings
from functools import reduce
from pathlib import Path

import torch
from far_problems import KINDS, QUERIES, problem
from harness import Table, arguments
from scipy.linalg.lapack import dpotrf, dpotri, dtrtri

import gpytorch_metric as gm
from gpytorch_metric.solvers.propagation.evidence import log_evidence
from gpytorch_metric.solvers.propagation.sweeps import Normals, matching_sites

MOST_NATS, MOST_MEAN_ERROR, MOST_DEVIATION_ERROR = 2.0, 0.2, 0.15
ROWS = 32


def profile(r, nu):
    """A correlation, and its derivative in the logarithm of the lengthscale."""
    if nu == math.inf:
        value = r.square().div(-2).exp_()
        return value, r.square_().mul_(value)
    r = r.mul_(math.sqrt(2 * nu))
    decay = r.neg().exp_()
    if nu == 0.5:
        return decay, r.mul_(decay)
    if nu == 1.5:
        return (1 + r).mul_(decay), r.square_().mul_(decay)
    return (r.square() / 3).add_(r).add_(1).mul_(decay), (1 + r).mul_(r.square_()).mul_(decay).div_(3)


def factored(gram, noise):
    """The Cholesky factor of a lower triangle plus a diagonal, in its place."""
    gram.diagonal().add_(noise)
    if dpotrf(gram.numpy().T, overwrite_a=True)[1]:
        raise torch.linalg.LinAlgError("The reference's matrix is not positive definite.")
    return gram


class Dense:
    """The exact GP, as a function of the logarithms of the variances, the lengthscales and any noise."""

    def __init__(self, case):
        self.case, (self.x, self.queries) = case, case.x.split([len(case.x) - QUERIES, QUERIES])
        values = [(term.variance, *(factor.lengthscale for factor in term.factors)) for term in case.terms]
        self.truth = self.x.new_tensor([*sum(values, ()), *([] if case.likelihood else [case.noise])]).log()

    def parts(self, logs, x, z):
        """The kernel matrix, and its derivatives."""
        values, total, slopes = iter(logs.exp().tolist()), 0, []
        for term in self.case.terms:
            variance, each = next(values), []
            for columns, nu, _ in term.factors:
                distances = torch.cdist(
                    x[:, columns], z[:, columns], compute_mode="donot_use_mm_for_euclid_dist"
                )
                each.append(profile(distances.div_(next(values)), nu))
            slopes.append(reduce(torch.mul, [value for value, _ in each], variance))
            total = total + slopes[-1]
            for place, (_, slope) in enumerate(each):
                slopes.append(
                    reduce(torch.mul, [v for at, (v, _) in enumerate(each) if at != place], slope * variance)
                )
        return total, slopes

    def lower_rows(self, logs):
        """The kernel matrix and its derivatives up to the diagonal, a few rows at a time."""
        for start in range(0, len(self.x), ROWS):
            rows, columns = slice(start, start + ROWS), slice(start + ROWS)
            yield rows, columns, *self.parts(logs, self.x[rows], self.x[columns])

    def gram(self, logs):
        """Its lower triangle."""
        gram = self.x.new_zeros(len(self.x), len(self.x))
        for rows, columns, values, _ in self.lower_rows(logs):
            gram[rows, columns] = values
        return gram

    def draw(self, seed):
        """Draw the targets. For Gaussian ones, the same factor gives the log-likelihood at the truth."""
        white = torch.randn(len(self.x), dtype=torch.float64, generator=torch.manual_seed(seed))
        self.lower = factored(self.gram(self.truth), self.case.noise or 1e-8)
        self.y = self.lower @ white + self.case.mean
        if not self.case.likelihood:
            return self.density(self.y, None)
        self.likelihood = self.case.likelihood()
        self.y = self.likelihood.forward(self.y).sample().double()
        return None

    def density(self, y, mean):
        """The log-density under the last factor, at the best mean unless one is given."""
        white = torch.linalg.solve_triangular(self.lower, torch.stack((y**0, y), -1), upper=False)
        self.mean = white[:, 0] @ white[:, 1] / white[:, 0].square().sum() if mean is None else mean
        errors = white[:, 1:] - self.mean * white[:, :1]
        self.weights = torch.linalg.solve_triangular(self.lower.T, errors, upper=True)[:, 0]
        squares = errors.square().sum() + len(y) * math.log(2 * math.pi)
        return float(-squares / 2 - self.lower.diagonal().log().sum())

    def solve(self, logs, mean, sites=None):
        """The log-likelihood, at the best mean unless one is given. It keeps what the other methods need."""
        gram = self.gram(logs)
        if sites is None:
            self.lower = factored(gram, logs[-1].exp())
            return self.density(self.y, mean)
        while True:
            y, noise = (part[:, 0] for part in sites)
            self.lower = factored(gram.clone(), noise)
            value = self.density(y, mean)
            root = torch.from_numpy(dtrtri(self.lower.numpy().T)[0])
            left_out = torch.linalg.vector_norm(root, dim=1) ** -2
            cavities = Normals((y - self.weights * left_out)[:, None], (left_out - noise)[:, None])
            self.sites = matching_sites(self.likelihood, self.y, cavities)
            old, new = cavities.times(sites), cavities.times(self.sites)
            if ((old.mean - new.mean).square() / new.variance).sum() < 1e-2:
                extra = (self.weights.square() * left_out + (2 * math.pi * left_out).log()).sum() / 2
                return value + float(extra + log_evidence(self.likelihood, self.y, *cavities).sum())
            sites = self.sites

    def posterior(self, logs):
        cross = self.parts(logs, self.x, self.queries)[0]
        prior = self.parts(logs, self.queries[:1], self.queries[:1])[0][0]
        explained = torch.linalg.solve_triangular(self.lower, cross, upper=False).square().sum(0)
        return self.mean + self.weights @ cross, (prior - explained).sqrt()

    def newton(self, logs):
        """A step by the average information, of at most one in any logarithm, and the nats it promises."""
        inverse, weights = torch.from_numpy(dpotri(self.lower.numpy().T)[0].T), self.weights
        # With half of the diagonal, a lower triangle and its transpose add up to the whole.
        inverse.diagonal().div_(2)
        pushed, traces = weights.new_zeros(len(logs), len(weights)), torch.zeros_like(logs)
        for rows, columns, _, slopes in self.lower_rows(logs):
            for place, slope in enumerate(slopes):
                pushed[place, rows] += slope @ weights[columns]
                pushed[place, : rows.start] += weights[rows] @ slope[:, : rows.start]
                traces[place] += 2 * (slope * inverse[rows, columns]).sum()
        if not self.case.likelihood:
            pushed[-1], traces[-1] = logs[-1].exp() * weights, 2 * logs[-1].exp() * inverse.trace()
        half = pushed @ inverse @ pushed.T
        gradient, information = (pushed @ weights - traces) / 2, (half + half.T) / 2
        damping = 1e-3
        while (
            step := torch.linalg.solve(information + damping * torch.eye(len(logs)).to(logs), gradient)
        ).abs().max() > 1:
            damping *= 2
        return step, float(step @ (gradient - information @ step / 2))

    def climb(self, logs, value):
        """The highest log-likelihood that Newton's steps reach from the last solve."""
        for _ in range(8):
            step, promise = self.newton(logs)
            if promise < 0.2:
                return value + promise
            for length in (1, 0.3):
                trial = self.solve(logs + length * step, None, getattr(self, "sites", None))
                if trial > value:
                    break
            else:
                return value
            logs, value = logs + length * step, trial
        return value


def fitted(kind, dense, kernel, device):
    data, likelihood = (part.to(device) for part in (dense.x, dense.y, kernel)), dense.case.likelihood
    model = gm.LatentGP(*data, likelihood(), progress=False) if likelihood else kind(*data, progress=False)
    return model, gm.fit(model, progress=False)


def logarithms(model):
    values = []
    for module in model.covar_module.modules():
        values += [
            getattr(module, name) for name in ("outputscale", "lengthscale") if hasattr(module, f"raw_{name}")
        ]
    noise = [model.likelihood.noise] if hasattr(model.likelihood, "noise") else []
    return torch.cat([value.detach().flatten() for value in (*values, *noise)]).cpu().double().log()


def scores(seed, options):
    case = problem(seed)
    dense, kind = Dense(case), (gm.VecchiaGP, gm.LocalGP)[seed // (2 * len(KINDS)) % 2]
    at_truth = dense.draw(seed)
    start = time.process_time()
    model, result = fitted(kind, dense, case.kernel(), options.device)
    found = model(dense.queries.to(options.device))
    mean, deviation, seconds = found.mean.cpu(), found.stddev.cpu(), time.process_time() - start
    logs, sites = logarithms(model), None
    if case.likelihood:
        sites = matching_sites(
            dense.likelihood, dense.y, Normals(*(part[:, None].cpu() for part in model.leave_one_out()[:2]))
        )
    with torch.no_grad():
        value = dense.solve(logs, model.mean_module.constant.item(), sites)
        exact_mean, exact_deviation = dense.posterior(logs)
        best = dense.climb(logs, value)
        if case.likelihood:
            at_truth = dense.solve(dense.truth, None, dense.sites)
        # The best is expected half a nat above the truth for each parameter.
        if at_truth + len(logs) / 2 > best + MOST_NATS:
            dense.solve(dense.truth, None, getattr(dense, "sites", None))
            best = max(best, dense.climb(dense.truth, at_truth))
    fewer = (
        fitted(kind, dense, case.kernel(case.terms[:-1]), options.device)[1]
        if case.terms[1:] and options.nested
        else None
    )
    return {
        "seed": seed,
        "kind": case.kind,
        "points": len(dense.x),
        "nats": max(best, at_truth) - value,
        "mean": ((mean - exact_mean) / exact_deviation).square().mean().sqrt().item(),
        "deviation": (deviation / exact_deviation - 1).abs().max().item(),
        "lowered": None if fewer is None else fewer.log_likelihood - result.log_likelihood,
        "solver": getattr(result, "solver", ""),
        "converged": result.converged,
        "message": result.message,
        "seconds": seconds,
    }


def summary(rows):
    table = Table(
        "kind",
        "problems",
        "fit within 2 nats",
        "means within 0.2",
        "all deviations within 15%",
        "all three",
        "a term lowers the maximum",
        "fit ends dense",
        "median seconds",
    )
    for kind in (*KINDS, "all"):
        if not (chosen := [row for row in rows if kind in (row["kind"], "all")]):
            continue
        limits = ("nats", MOST_NATS), ("mean", MOST_MEAN_ERROR), ("deviation", MOST_DEVIATION_ERROR)
        passed = torch.tensor([[row[name] <= limit for name, limit in limits] for row in chosen])
        lowered = [row["lowered"] > 1 for row in chosen if row["lowered"] is not None]
        table.row(
            kind,
            len(chosen),
            *passed.sum(0).tolist(),
            int(passed.all(-1).sum()),
            f"{sum(lowered)} of {len(lowered)}",
            sum(row["solver"] == "dense" for row in chosen),
            torch.tensor([row["seconds"] for row in chosen]).median().item(),
        )


def more(parser):
    parser.add_argument(
        "--seeds", type=int, nargs="+", default=range(1, 200, 2), help="by default the held-out ones"
    )
    parser.add_argument(
        "--log", type=Path, help="a file of each problem's scores; those in it are not run again"
    )
    parser.add_argument(
        "--no-nested", dest="nested", action="store_false", help="fit no sum without its last term"
    )


if __name__ == "__main__":
    options = arguments(__doc__, more=more)
    warnings.simplefilter("ignore")
    known = options.log.read_text().splitlines() if options.log and options.log.exists() else []
    rows = {row["seed"]: row for row in map(json.loads, known)}
    for seed in (seed for seed in options.seeds if seed not in rows):
        rows[seed] = scores(seed, options)
        if options.log:
            with options.log.open("a") as log:
                print(json.dumps(rows[seed]), file=log)
    summary([rows[seed] for seed in options.seeds])
