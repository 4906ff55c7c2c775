"""Each kind of model through each of its calls, on many spaces and designs.

Cells are milliseconds of processor time on one thread; on a GPU, of the clock. Each feature has a process of
its own, and the peak is the rise in its size. A call that passes the cap ends its feature.
"""

import functools
import io
import multiprocessing
import os
import signal
import time
import warnings

import gpytorch
import harness as h
import numpy as np
import torch
from gpytorch import likelihoods
from gpytorch.kernels import ScaleKernel

import gpytorch_metric as gm

CALLS = ["construct", "fit", "predict", "observe", "forget", "leave one out", "sample", "checkpoint"]
QUERIES, DRAWN, GROUP = 1000, 200, 10
SPHERE, TORUS, ROTATIONS, PLANE = gm.Sphere(2), gm.Torus(2), gm.SpecialOrthogonal(3), gm.Hyperbolic(2)


def even(space, n):
    return space.random(n, dtype=torch.float64)


def repeated(space, n):
    """Stations with ten readings each, on average."""
    return even(space, n // GROUP)[torch.randint(n // GROUP, (n,))]


def clustered(space, n):
    """Twenty clusters, whose widths differ by a factor of a hundred."""
    cluster = torch.randint(20, (n,))
    x = (
        even(space, 20)[cluster]
        + torch.logspace(-2.5, -0.5, 20)[cluster, None] * torch.randn(n, 3)[:, : even(space, 1).shape[-1]]
    )
    return x / x.norm(dim=-1, keepdim=True) if space is SPHERE else x


def field(x):
    """A fixed sum of waves of unit variance. It has the torus's period."""
    generator = torch.Generator().manual_seed(1)
    waves = (
        torch.randn(x.shape[-1], 16, generator=generator) * torch.linspace(0.5, 4, 16) / x.shape[-1] ** 0.5
    )
    return (x @ waves.round().to(x) + torch.arange(16).to(x)).sin().sum(-1) / 8**0.5


def noisy(values):
    return values + 0.2 * torch.randn_like(values)


def chordal(space, nu=1.5, **options):
    return ScaleKernel(gm.ChordalKernel(space, gm.Matern(nu), **options))


def intrinsic(space, nu=1.5):
    return ScaleKernel(gm.IntrinsicMaternKernel(space, nu))


def space_time():
    time = gm.ChordalKernel(gm.Euclidean(1), gm.Matern(1.5), active_dims=[3])
    return ScaleKernel(gm.ChordalKernel(SPHERE, gm.Matern(1.5), active_dims=[0, 1, 2]) * time)


def stations(n):
    return torch.cat((repeated(SPHERE, n), 3 * torch.rand(n, 1)), -1)


def slopes(x):
    return torch.func.grad(lambda own: field(own).sum())(x)


def winds(x):
    return torch.linalg.cross(x, noisy(slopes(x)))


def tasks(x):
    return noisy(torch.stack((field(x), field(x) + x[:, 0], 2 * x[:, 1] - field(x)), -1))


def cover(n):
    """A bumpy sheet of about n vertices: its places and its triangles."""
    from scipy.spatial import Delaunay

    flat = 3 * torch.rand(n, 2, dtype=torch.float64)
    return torch.cat((flat, 0.3 * field(flat)[:, None]), -1), Delaunay(flat).simplices


def calls(device, build, x, y, wrap=lambda x: x, drawn=True, grouped=True, extra=lambda x: {}):
    """Does the next of ``CALLS`` at each step. ``observe`` and ``forget`` include one prediction."""
    x, y, n = x.to(device), y.to(device), len(x) - QUERIES
    first, last = slice(n), slice(n, n + 1)
    yield

    def predict(model, rows):
        found = model(wrap(x[rows]))
        return found.mean, found.variance

    yield (model := build(wrap(x[first]), y[first], **extra(x[first])))
    yield gm.fit(model, progress=False)
    torch.set_grad_enabled(False)
    yield predict(model, slice(n, None))
    yield model.observe(wrap(x[last]), y[last], **extra(x[last])), predict(model, slice(-1, None))
    yield model.forget([0]), predict(model, slice(-1, None))
    groups = {"groups": torch.arange(len(model.train_targets), device=device) // GROUP} if grouped else {}
    yield model.leave_one_out(**groups)
    yield model(wrap(x[n : n + DRAWN])).sample(torch.Size([10])) if drawn else None
    torch.save(model.checkpoint(), file := io.BytesIO())
    yield model.load_checkpoint(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


def model(kind, kernel, points, targets=lambda x: noisy(field(x)), likelihood=None, mean=None, **options):
    def steps(n, device):
        def build(x, y, noise=None):
            given = {"noise": gm.KnownNoise(noise)} if noise is not None else {}
            return kind(
                x, y, kernel(), *([likelihood()] if likelihood else []), mean=mean and mean(), **given
            )

        x = points(n + QUERIES)
        grouped = kind is not gm.LatentGP
        return calls(device, build, x, targets(x), drawn=kind is not gm.LocalGP, grouped=grouped, **options)

    return steps


def on(space, design=even):
    return functools.partial(design, space)


def error_bars(x):
    return {"noise": 0.01 + 0.04 * torch.rand_like(x[:, 0])}


def averages(n, device):
    x = even(TORUS, n + QUERIES)[:, None] + 0.2 * torch.rand(4, 2)
    build = lambda x, y: gm.MetricGP(x, y, chordal(TORUS))  # noqa: E731
    return calls(device, build, x, noisy(field(x).mean(-1)), gm.Average)


def discrete(make, nu):
    """n readings on ten times as many nodes."""

    def steps(n, device):
        places, faces = cover(10 * n)
        nodes = torch.randint(10 * n, (n + QUERIES,))
        build = lambda x, y: gm.MetricGP(x, y, intrinsic(make(places, faces), nu))  # noqa: E731
        return calls(device, build, nodes[:, None].double(), noisy(field(places)[nodes]))

    return steps


def network(places, faces):
    return gm.Graph.from_edges(np.unique(np.sort(faces[:, :2]), axis=0), size=len(places))


def estimator(ours, classes):
    """Five columns, with a lengthscale for each."""

    def steps(n, device):
        from sklearn import gaussian_process as peer

        x = torch.rand(n + QUERIES, 5, dtype=torch.float64)
        x, y = x.numpy(), noisy(field(2 * x[:, :3])).numpy()
        y, kernel = y > np.median(y) if classes else y, 1.0 * peer.kernels.Matern(np.ones(5))
        if ours:
            own = gm.sklearn.GPClassifier() if classes else gm.sklearn.GPRegressor()
        elif classes:
            own = peer.GaussianProcessClassifier(kernel)
        else:
            own = peer.GaussianProcessRegressor(kernel + peer.kernels.WhiteKernel(), normalize_y=True)
        yield from (None, None)
        yield own.fit(x[:n], y[:n])
        yield own.predict_proba(x[n:]) if classes else own.predict(x[n:], return_std=True)
        yield from (None, None, None)
        yield None if classes else own.sample_y(x[n : n + DRAWN], 10)

    return steps


def variogram(n, device):
    x = clustered(SPHERE, n).to(device)
    yield from (None, None)
    yield gm.diagnostics.variogram(SPHERE, x, noisy(field(x)))


def acquisition(n, device):
    """The prediction is one call of ``optimize_acqf``."""
    from botorch.acquisition import LogExpectedImprovement

    x = even(ROTATIONS, n).to(device)
    yield
    yield (own := gm.botorch.SingleTaskGP(x, y := noisy(field(x)), covar_module=chordal(ROTATIONS, 2.5)))
    yield gm.fit(own, progress=False)
    yield gm.botorch.optimize_acqf(LogExpectedImprovement(own, best_f=y.max()), ROTATIONS)


def exact(make, space, design=even, **options):
    return model(gm.MetricGP, lambda: make(space), on(space, design), **options)


def large(kind, space, design=even, **options):
    return model(kind, lambda: chordal(space), on(space, design), **options)


def with_options(**options):
    return functools.partial(chordal, **options)


def multitask(space):
    return gpytorch.kernels.MultitaskKernel(gm.ChordalKernel(space, gm.Matern(1.5)), num_tasks=3)


def labels(count):
    return lambda x: torch.bucketize(
        noisy(field(x)), torch.linspace(-1, 1, count + 1)[1:-1].double()
    ).double()


SMALL = {
    "plain": exact(chordal, SPHERE, clustered),
    "trend": exact(chordal, gm.SPD(3), mean=lambda: gm.Trend([0, 4])),
    "known-noise": exact(chordal, PLANE, repeated, extra=error_bars),
    "learned-nu": exact(with_options(learn_nu=True), ROTATIONS),
    "anisotropy": exact(with_options(learn_anisotropy=True), SPHERE, clustered),
    "product": model(gm.MetricGP, space_time, stations),
    "gradient": exact(with_options(nu=2.5), TORUS, targets=lambda x: noisy(slopes(x)), wrap=gm.Gradient),
    "average": averages,
    "vector-field": exact(gm.VectorFieldKernel, SPHERE, clustered, targets=winds),
    "multitask": exact(multitask, ROTATIONS, targets=tasks),
    "SU(3)": exact(intrinsic, gm.SpecialUnitary(3)),
    "SO(4)": exact(intrinsic, gm.SpecialOrthogonal(4)),
    "SPD(3)": exact(intrinsic, gm.SPD(3)),
    "graph": discrete(network, 2),
    "mesh": discrete(gm.Mesh, 1),
    "mesh-3/2": discrete(gm.Mesh, 1.5),
    "regressor": estimator(ours=True, classes=False),
    "its-regressor": estimator(ours=False, classes=False),
    "classifier": estimator(ours=True, classes=True),
    "its-classifier": estimator(ours=False, classes=True),
    "acquisition": acquisition,
}
#: These also run at ten times the largest size.
LARGE = {
    "variogram": variogram,
    "local": large(gm.LocalGP, TORUS, clustered),
    "local-trend": large(gm.LocalGP, ROTATIONS, repeated, mean=lambda: gm.Trend([0, 4])),
    "local-hyperbolic": large(gm.LocalGP, PLANE),
    "local-product": model(gm.LocalGP, space_time, stations),
    "local-vectors": model(gm.LocalGP, lambda: gm.VectorFieldKernel(SPHERE), on(SPHERE), winds),
    "vecchia": large(gm.VecchiaGP, SPHERE, clustered),
    "vecchia-SPD": large(gm.VecchiaGP, gm.SPD(2)),
    "bernoulli": large(
        gm.LatentGP, TORUS, clustered, targets=labels(2), likelihood=likelihoods.BernoulliLikelihood
    ),
    "softmax": large(
        gm.LatentGP,
        ROTATIONS,
        targets=labels(3),
        likelihood=lambda: likelihoods.SoftmaxLikelihood(num_classes=3, mixing_weights=False),
    ),
    "student": large(gm.LatentGP, SPHERE, repeated, likelihood=likelihoods.StudentTLikelihood),
}
FEATURES = SMALL | LARGE


def stop(*_):
    raise TimeoutError


def timed(name, n, device, cap):
    """The cells of one row, and whether they all kept to the cap."""
    torch.manual_seed(n)
    torch.set_grad_enabled(True)
    signal.signal(signal.SIGPROF, stop)
    # While the cap's timer runs, the process's own clock moves only in whole ticks.
    clock = time.perf_counter if device.type == "cuda" else time.thread_time
    steps, cells = FEATURES[name](n, device), []
    next(steps)
    try:
        signal.setitimer(signal.ITIMER_PROF, cap)
        start = clock()
        for result in steps:
            h.wait_for(device)
            cells.append("" if result is None else 1e3 * (clock() - start))
            signal.setitimer(signal.ITIMER_PROF, cap)
            start = clock()
    except TimeoutError:
        return [*cells, f"over {1e3 * cap:,.0f}"], False
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return cells, True


def measure(name, sizes, device, cap):
    """Prints a feature's rows, after a small run has loaded whatever it needs."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    timed(name, 20, device, cap)
    before = h.peak_bytes(device)
    for n in sizes:
        cells, finished = timed(name, n, device, cap)
        h.Table.row(
            name, n, *cells, *[""] * (len(CALLS) - len(cells)), (h.peak_bytes(device) - before) // 10**6
        )
        if not finished:
            break


def main():
    options = h.arguments(
        __doc__,
        sizes=[30, 300, 3000],
        parts=list(FEATURES),
        more=lambda parser: parser.add_argument("--cap", type=float, default=60, help="seconds for a call"),
    )
    os.environ["TQDM_DISABLE"] = "1"
    h.Table("feature", "n", *CALLS, "peak MB")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["gpytorch_metric", "sklearn.gaussian_process"])
    for name in options.parts:
        sizes = options.sizes + [10 * max(options.sizes)] * (name in LARGE)
        process = context.Process(target=measure, args=(name, sizes, options.device, options.cap))
        process.start()
        process.join()


if __name__ == "__main__":
    main()
