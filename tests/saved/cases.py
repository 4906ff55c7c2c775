"""Everything that a user can pickle or checkpoint, and the questions whose answers are stored with it.

A case keeps its name and its questions for good: old archives are checked against them.
"""

import dataclasses
from contextlib import suppress
from functools import partial

import gpytorch
import numpy as np
import pandas as pd
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel
from scipy.spatial import ConvexHull

import gpytorch_metric as gm

from . import own
from .case import Case, Roughly

CASES: dict[str, Case] = {}
SPHERE = gm.Sphere(2)


def sphere_data(count, dtype=torch.float64):
    x = SPHERE.random(count, dtype=dtype)
    return x, torch.sin(3 * x[:, 0]) + 0.1 * torch.randn(count, dtype=dtype)


def matern(space=SPHERE, **options):
    return ScaleKernel(gm.ChordalKernel(space, gm.Matern(1.5), **options), **options)


def trained(module):
    """Every parameter leaves its default, so that one that is lost shows."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.1 + 0.2 * torch.rand_like(parameter)
    return module


def points_of(space, count=5):
    with suppress(NotImplementedError):
        return space.random(count, dtype=torch.float64)
    return torch.randn(count, 3, dtype=torch.float64)


# Spaces


def ring(count=8):
    return gm.Graph.from_edges([(i, (i + 1) % count) for i in range(count)], lengths=1 + np.arange(count) / 4)


def mesh(**options):
    vertices = SPHERE.random(16, dtype=torch.float64).numpy()
    return gm.Mesh(vertices, ConvexHull(vertices).simplices, **options)


MANIFOLDS = {
    "Euclidean": lambda: gm.Euclidean(3),
    "Circle": lambda: gm.Circle(24.0),
    "Sphere": lambda: gm.Sphere(2, radius=3.0),
    "Torus": lambda: gm.Torus(2, period=(6.0, 4.0)),
    "ProjectiveSpace": lambda: gm.ProjectiveSpace(2),
    "SpecialOrthogonal": lambda: gm.SpecialOrthogonal(3),
    "SpecialOrthogonal 4": lambda: gm.SpecialOrthogonal(4),
    "Hyperbolic": lambda: gm.Hyperbolic(3, radius=2.0),
    "SpecialEuclidean": lambda: gm.SpecialEuclidean(3, rotation_weight=2.0),
    "SPD": lambda: gm.SPD(2),
    "LogEuclideanSPD": lambda: gm.LogEuclideanSPD(3),
    "LogCholeskySPD": lambda: gm.LogCholeskySPD(3),
    "BuresWassersteinSPD": lambda: gm.BuresWassersteinSPD(3),
    "Grassmann": lambda: gm.Grassmann(4, 2),
    "Stiefel": lambda: gm.Stiefel(4, 2),
    "Simplex": lambda: gm.Simplex(4),
}
SPACES = MANIFOLDS | {
    "SpecialUnitary": lambda: gm.SpecialUnitary(3),
    "SPD 3": lambda: gm.SPD(3),
    "SPD 4": lambda: gm.SPD(4),
    "Graph": ring,
    "Graph of weights": lambda: gm.Graph(weights=1 - np.eye(5)),
    "Mesh": mesh,
    "Graph with ids": lambda: gm.Graph.from_edges([(50, 70), (70, 90), (90, 11)], lengths=[1, 0, 2]),
    "Graph with labels": lambda: gm.Graph.from_edges(["ab", "bc", "cd"]),
    "GraphEdges": lambda: gm.GraphEdges(ring()),
    "MeshSurface": lambda: mesh().surface,
    "OperatorSpace": lambda: gm.OperatorSpace(6 * np.eye(5) - 1, np.arange(1, 6), dimension=1),
    "EigenSpace": lambda: gm.EigenSpace(*np.linalg.eigh(np.diag(np.arange(6, 11)) - 1)),
    "Mesh exact": lambda: mesh(exact=True),
    "Hypercube": lambda: gm.Hypercube(6),
    "Tanimoto": lambda: gm.Tanimoto(6),
    "HammingGraph": lambda: gm.HammingGraph(5, symbols=4),
    "Functions": lambda: gm.Functions(torch.linspace(1, 2, 12) ** 2, derivative={0: 1.0, 2: 0.1}),
    "Wasserstein1D": lambda: gm.Wasserstein1D(7, p=1),
    "SlicedWasserstein": lambda: gm.SlicedWasserstein(3, directions=6, quantiles=8),
    "GaussianWasserstein": lambda: gm.GaussianWasserstein(2),
    "DiagonalGaussianWasserstein": lambda: gm.DiagonalGaussianWasserstein(3),
    "MMD": lambda: gm.MMD(2, size=5, bandwidth=0.7, profile=gm.Matern(1.5)),
    "EnergyDistance": lambda: gm.EnergyDistance(2, size=5),
    "CramerVonMises": lambda: gm.CramerVonMises(2, size=5, max_width=0.7),
    "JensenShannon": lambda: gm.JensenShannon(4),
    "MetricSpace": lambda: gm.MetricSpace(own.manhattan, gm.Validity.NEGATIVE_TYPE, width=3),
    "MetricSpace of a module": lambda: gm.MetricSpace(own.WeightedManhattan(), gm.Validity.NEGATIVE_TYPE),
    "MetricSpace of a matrix": lambda: gm.MetricSpace.from_matrix([[0, 3, 4], [3, 0, 5], [4, 5, 0]]),
    "MetricSpace of objects": lambda: gm.MetricSpace.from_objects(
        ["chord", "cord", "card", "arc"], own.differing_letters, gm.Validity.NEGATIVE_TYPE
    ),
    "SquareRoot": lambda: gm.SquareRoot(SPHERE),
    "own space": own.Manhattan,
}


def used_space(build, chordal=False):
    space = build()
    x = points_of(space)
    space = space.chordal if chordal else space
    space.pairwise(x, x)
    return space, x


def ask_space(space, x):
    answers = {"distances": space.pairwise(x, x), "validity": space.validity.name}
    with suppress(NotImplementedError):
        answers["chordal distances"] = space.chordal.pairwise(x, x)
    return answers


for name, build in SPACES.items():
    CASES[name] = Case(partial(used_space, build), ask_space)
for name in (
    "Sphere",
    "Torus",
    "ProjectiveSpace",
    "SPD",
    "Grassmann",
    "Graph",
    "Mesh",
    "GaussianWasserstein",
):
    CASES[f"{name} chordal"] = Case(partial(used_space, SPACES[name], chordal=True), ask_space)


# Profiles and kernels

PROFILES = {
    "Gaussian": gm.Gaussian,
    "Exponential": gm.Exponential,
    "Matern": lambda: gm.Matern(2.5),
    "Matern of any order": lambda: gm.Matern(1.2),
    "PoweredExponential": lambda: gm.PoweredExponential(1.3),
    "RationalQuadratic": lambda: gm.RationalQuadratic(0.7),
    "Askey": gm.Askey,
    "Spherical": gm.Spherical,
    "Wendland": lambda: gm.Wendland(2),
    "own profile": own.Cauchy,
}


def ask_profile(profile, x):
    return {"gram": gm.ChordalKernel(SPHERE, profile).double()(x).to_dense()}


for name, build in PROFILES.items():
    CASES[name] = Case(lambda build=build: (build(), sphere_data(12)[0]), ask_profile)


def matern_of_learned_shape(space, **options):
    return gm.ChordalKernel(space, gm.Matern(1.5), learn_nu=True, **options)


# Each takes a space.
KERNELS = {
    "ChordalKernel": ("Sphere", lambda space: gm.ChordalKernel(space, gm.Matern(1.5))),
    "ChordalKernel anisotropic": (
        "Torus",
        lambda space: gm.ChordalKernel(space, gm.Matern(), ard_num_dims=4),
    ),
    "ChordalKernel in batches": ("SPD", partial(matern, batch_shape=torch.Size([2]))),
    "ChordalKernel on a graph": ("Graph", matern),
    "ChordalKernel on poses": ("SpecialEuclidean", matern),
    "ChordalKernel with a prior": (
        "Hyperbolic",
        lambda space: gm.ChordalKernel(
            space,
            gm.Gaussian(),
            lengthscale_prior=gpytorch.priors.GammaPrior(3.0, 6.0),
            lengthscale_constraint=gpytorch.constraints.Interval(0.1, 5.0),
        ),
    ),
    "ChordalKernel learned": ("Sphere", partial(matern_of_learned_shape, learn_anisotropy=True)),
    "ChordalKernel learned on poses": (
        "SpecialEuclidean",
        partial(matern_of_learned_shape, learn_rotation_weight=True),
    ),
    "GeodesicKernel": ("Sphere", lambda space: gm.GeodesicKernel(space, gm.Exponential())),
    "GeodesicKernel indefinite": (
        "Sphere",
        lambda space: gm.GeodesicKernel(space, gm.Gaussian(), allow_indefinite=True),
    ),
    "MetricKernel": ("MMD", lambda space: gm.MetricKernel(space, gm.RationalQuadratic(2.0))),
    "MetricKernel of a module": (
        "MetricSpace of a module",
        lambda space: gm.MetricKernel(space, gm.Exponential()),
    ),
    "ExtrinsicKernel": (
        "Sphere",
        lambda space: gm.ExtrinsicKernel(torch.nn.Linear(3, 2), gm.Matern(), domain=space),
    ),
    "ExtrinsicKernel of a function": (
        "Euclidean",
        lambda space: gm.ExtrinsicKernel(torch.sin, gm.Gaussian()),
    ),
    "InvariantKernel": (
        "Sphere",
        lambda space: gm.InvariantKernel(matern(space), torch.diag(torch.tensor([1.0, 1.0, -1.0]))),
    ),
    "InvariantKernel of a function": (
        "Circle",
        lambda space: gm.InvariantKernel(matern(space), torch.neg, isometric=True),
    ),
    "sum and product": (
        "Euclidean",
        lambda space: (
            gm.MetricKernel(gm.Euclidean(2), gm.Matern(), active_dims=[0, 1]) * RBFKernel(active_dims=[2])
            + matern(space)
        ),
    ),
    "IntrinsicMaternKernel learned": ("Sphere", partial(gm.IntrinsicMaternKernel, nu=1.5, learn_nu=True)),
    "IntrinsicMaternKernel heat": ("Sphere", partial(gm.IntrinsicMaternKernel, nu=float("inf"))),
    "IntrinsicMaternKernel truncated": (
        "Graph",
        partial(gm.IntrinsicMaternKernel, nu=2, eigenpairs=7, max_dropped_variance=1.0),
    ),
} | {
    f"IntrinsicMaternKernel on {name}": (name, partial(gm.IntrinsicMaternKernel, nu=1.5))
    for name in (
        *("Circle", "Sphere", "Torus", "ProjectiveSpace", "SpecialOrthogonal", "Hyperbolic"),
        *("Graph", "Mesh", "HammingGraph", "SpecialOrthogonal 4", "SpecialUnitary", "SPD 3", "SPD 4"),
    )
}


def used_kernel(space_name, build):
    space = SPACES[space_name]()
    kernel, x = trained(build(space).double()), points_of(space)
    kernel(x).to_dense()
    return kernel, x


def ask_kernel(kernel, x):
    gram = kernel(x).to_dense()
    gram.sum().backward()
    slopes = {name: value.grad for name, value in kernel.named_parameters() if value.grad is not None}
    return {"gram": gram, "diagonal": kernel(x, diag=True)} | {
        f"slope in {name}": Roughly(slope, 1e-5) for name, slope in slopes.items()
    }


for name, arguments in KERNELS.items():
    CASES[name] = Case(partial(used_kernel, *arguments), ask_kernel)


def ask_truncated(kernel, x):
    """The dropped variance, a twentieth here, now stays with each node."""
    return {"gram": Roughly(kernel(x).to_dense(), 0.1), "diagonal": Roughly(kernel(x, diag=True), 0.1)} | {
        name: Roughly(slope.value, 0.5) for name, slope in ask_kernel(kernel, x).items() if "slope" in name
    }


TRUNCATED = "IntrinsicMaternKernel truncated"
CASES[TRUNCATED] = CASES[TRUNCATED]._replace(ask=ask_truncated)


# The bridge to geoopt


def geoopt_manifolds():
    import geoopt

    return {
        "Euclidean": (geoopt.Euclidean(1), (3,)),
        "Sphere": (geoopt.Sphere(), (3,)),
        "PoincareBall": (geoopt.PoincareBall(c=0.5), (2,)),
        "PoincareBall learned": (geoopt.PoincareBall(c=0.5, learnable=True), (2,)),
        "Lorentz": (geoopt.Lorentz(), (3,)),
        "Scaled": (geoopt.Scaled(geoopt.Sphere(), 2.0), (3,)),
        "Scaled learned": (geoopt.Scaled(geoopt.Sphere(), 2.0, learnable=True), (3,)),
        "Stiefel": (geoopt.Stiefel(), (4, 2)),
        "SymmetricPositiveDefinite": (geoopt.SymmetricPositiveDefinite(), (2, 2)),
        "Product": (geoopt.ProductManifold((geoopt.Sphere(), 3), (geoopt.Euclidean(1), 2)), (5,)),
    }


def kernel_from_geoopt(name):
    manifold, shape = geoopt_manifolds()[name]
    x = 0.3 * torch.randn(5, *shape, dtype=torch.float64)
    x = manifold.projx(x @ x.mT + torch.eye(2) if shape == (2, 2) else x).detach().flatten(1)
    kernel = gm.ChordalKernel(gm.as_space(manifold, shape), gm.Matern(1.5)).double()
    kernel(x).to_dense()
    return kernel, x


def ask_manifold(manifold, x):
    step = manifold.proju(x, 0.1 * x.flip(0))
    return {"distances": manifold.dist(x[:1], x), "moved": manifold.retr(x, step)}


for name in (
    *("Euclidean", "Sphere", "PoincareBall", "PoincareBall learned", "Lorentz", "Scaled", "Scaled learned"),
    *("Stiefel", "SymmetricPositiveDefinite", "Product"),
):
    CASES[f"from geoopt's {name}"] = Case(partial(kernel_from_geoopt, name), ask_kernel)
for name in ("Sphere", "Simplex", "Hyperbolic", "SpecialOrthogonal", "SpecialEuclidean", "SPD", "Grassmann"):
    CASES[f"{name} to geoopt"] = Case(
        lambda build=SPACES[name]: (build().to_geoopt(), points_of(build())), ask_manifold
    )


# Models

MEANS = {
    "learned": lambda: None,
    "fixed": lambda: 0.3,
    "function": lambda: own.slope,
    "module": lambda: gpytorch.means.LinearMean(3),
}
NOISES = {
    "learned": lambda count: None,
    "fixed": lambda count: 0.05,
    "per-point": lambda count: 0.05 + torch.rand(count, dtype=torch.float64) / 10,
    "function": lambda count: own.uneven_noise,
}


def exact(count, mean="learned", noise="learned", dtype=torch.float64, **options):
    return gm.MetricGP(*sphere_data(count, dtype), matern(), MEANS[mean](), NOISES[noise](count), **options)


def local(count, mean="learned", noise="learned", **options):
    return gm.LocalGP(*sphere_data(count), matern(), MEANS[mean](), NOISES[noise](count), **options)


def recursive(count, mean="learned", noise="learned", **options):
    model = gm.RecursiveGP(matern(), sphere_data(count)[0], MEANS[mean](), NOISES[noise](count), **options)
    return model.double()


def used_model(build, count=14, observe=True, **noise):
    model = trained(build(count)).eval()
    x, y = sphere_data(6, next(model.parameters()).dtype)
    if observe:
        model(x)
        model.observe(x[:2], y[:2], **noise)
    model(x)
    return model, x[2:], y[2:], noise


def moments(prediction, prefix=""):
    return {f"{prefix}mean": prediction.mean, f"{prefix}variance": prediction.variance}


def ask_model(model, x, y, noise):
    answers = moments(model(x)) | {"noisy variance": model.likelihood(model(x), **noise).variance}
    if isinstance(model, gm.RecursiveGP):
        answers |= {"count": model.count, "log likelihood": model.log_likelihood}
        noise = noise | {"dt": 1.0}
    answers |= moments(model.observe(x[:1], y[..., :1], **noise)(x), "later ")
    if isinstance(model, gm.ExactGP):
        answers |= moments(model.leave_one_out(), "left-out ") | moments(model.forget(0)(x), "last ")
    return answers


def add_model(name, build, count=14, **options):
    CASES[name] = Case(partial(used_model, build, count, **options), ask_model, partial(build, 3))


for family, build in {"MetricGP": exact, "LocalGP": local, "RecursiveGP": recursive}.items():
    for mean in MEANS:
        add_model(f"{family}, {mean} mean", partial(build, mean=mean))
    for noise in ("fixed", "function"):
        add_model(f"{family}, {noise} noise", partial(build, noise=noise))
add_model("MetricGP, per-point noise", partial(exact, noise="per-point"), noise=0.07)
add_model("LocalGP, per-point noise", partial(local, noise="per-point"), noise=0.07)
add_model("MetricGP, trend", lambda n: gm.MetricGP(*sphere_data(n), matern(), gm.Trend([2])))
add_model(
    "MetricGP, known noise",
    lambda n: gm.MetricGP(*sphere_data(n), matern(), noise=gm.KnownNoise(torch.rand(n))),
    noise=0.07,
)


add_model("VecchiaGP", lambda n: gm.VecchiaGP(*sphere_data(n), matern(), gm.Trend([2])))


def latent(n):
    return gm.LatentGP(*sphere_data(n), matern(), gpytorch.likelihoods.StudentTLikelihood())


CASES["LatentGP"] = Case(
    lambda: (trained(latent(14)).eval(), *sphere_data(4)),
    lambda model, x, y: moments(model.observe(x[0], y[0])(x)),
    partial(latent, 3),
)


def counts(likelihood, n):
    x, y = sphere_data(n)
    return gm.LatentGP(x, (3 * y).abs().round(), matern(), likelihood(), gm.Trend(offset=2))


for count_likelihood in (gm.LogPoisson, gm.LogNegativeBinomial):
    CASES[count_likelihood.__name__] = Case(
        lambda own=count_likelihood: (trained(counts(own, 14)).eval(), sphere_data(4)[0]),
        lambda model, x: moments(model(x)),
        partial(counts, count_likelihood, 3),
    )


def of_kind(likelihood, n):
    x, y = sphere_data(n)
    pairs = torch.stack(((3 * y).abs().round(), torch.full_like(y, 5)), -1)
    return gm.LatentGP(x, pairs if likelihood.target_width else y.exp(), matern(), likelihood())


for target_likelihood in (gm.Binomial, gm.Censored, gm.LogGamma, gm.LogTweedie):
    CASES[target_likelihood.__name__] = Case(
        lambda kind=target_likelihood: (trained(of_kind(kind, 14)).eval(), sphere_data(4)[0]),
        lambda model, x: moments(model(x)) | moments(model.response(x), "response "),
        partial(of_kind, target_likelihood, 3),
    )


def varying(n):
    kernel = gm.NonstationaryKernel(gm.ChordalKernel(SPHERE, gm.Matern(1.5)), covariates=[2])
    return gm.MetricGP(*sphere_data(n), kernel, noise=gm.VaryingNoise())


def with_fields(model):
    for fields in (model.covar_module.fields, model.likelihood.fields):
        fields.place(model.train_inputs[0], model.covar_module, 4)
        fields.weights.normal_(0, 0.5)
    return model


CASES["NonstationaryKernel, VaryingNoise"] = Case(
    lambda: (with_fields(trained(varying(14))).eval(), sphere_data(4)[0]),
    lambda model, x: moments(model(x)) | moments(model.response(x), "response "),
    partial(varying, 3),
)
# Its draws follow the release's sampler, so the questions are those of the model within.
CASES["FullyBayesian"] = Case(
    lambda: (gm.FullyBayesian(trained(gm.MetricGP(*sphere_data(14), matern()))), sphere_data(4)[0]),
    lambda averaged, x: moments(averaged.model(x)) | {"shape": list(averaged(x).variance.shape)},
    lambda: gm.FullyBayesian(gm.MetricGP(*sphere_data(3), matern())),
)
CASES["LatentLeaveOneOut"] = Case(lambda: (latent(14).leave_one_out(),), moments)


def with_functionals(n):
    x, y = sphere_data(n)
    model = gm.MetricGP(x, y, matern())
    return (
        model.observe(gm.Gradient(x[:2]), x[:2].cross(x[2:4], -1)).observe(gm.Average(x), 0.1) if n else model
    )


add_model("MetricGP, gradients and averages", with_functionals)


def field_model(n):
    x = sphere_data(n)[0]
    return gm.MetricGP(x, x.cross(x.roll(1, 0), -1), gm.VectorFieldKernel(SPHERE, 1.5))


CASES["MetricGP, vector field"] = Case(
    lambda: (trained(field_model(14)).eval(), sphere_data(4)[0]),
    lambda model, x: moments(model.observe(x[0], x[0].cross(x[1], -1))(x)),
    partial(field_model, 3),
)


def pose_model(count):
    poses, time = gm.SpecialEuclidean(3), torch.linspace(0, 3, count, dtype=torch.float64)[:, None]
    path = torch.cat((time, time.sin(), time.cos()), -1) + 0.05 * torch.randn(count, 3)
    kernel = gpytorch.kernels.ScaleKernel(gm.ChordalKernel(gm.Euclidean(1), gm.Matern(2.5)))
    return gm.ManifoldValuedGP(time, poses.from_pose(path, poses.rotations.from_rotvec(path)), kernel, poses)


def fitted_pose_model():
    gm.fit(model := pose_model(20), progress=False)
    return model, torch.tensor([[0.4], [3.5]], dtype=torch.float64)


CASES["ManifoldValuedGP"] = Case(
    fitted_pose_model,
    lambda model, x: {"mean": model(x).mean, "covariance": model(x).covariance},
    partial(pose_model, 3),
)
add_model("MetricGP, window", partial(exact, window=12))
add_model("MetricGP, float32", partial(exact, dtype=torch.float32))
add_model("MetricGP, float32 solves", partial(exact, dtype=torch.float32, solve_dtype=torch.float32))
add_model("MetricGP, intrinsic", lambda n: gm.MetricGP(*sphere_data(n), gm.IntrinsicMaternKernel(SPHERE)))
add_model("RecursiveGP, forgetting", partial(recursive, forgetting=0.1))
add_model("RecursiveGP, empty", recursive, observe=False)
add_model("ExactGP", lambda n: own.OwnGP(*sphere_data(n), gpytorch.likelihoods.GaussianLikelihood()).double())
for search in ("nearest", "greedy", "max_distance", "features"):
    add_model(f"LocalGP, {search}", partial(local, size=8, search=search), 40)
add_model("LocalGP, local lengthscale", partial(local, size=20, local_lengthscale=True), 40)


def frame(x):
    return pd.DataFrame(x.numpy(), columns=["x", "y", "z"])


def on_frame(kind, count):
    x, y = sphere_data(count)
    return kind(frame(x), y, matern()).eval()


def ask_by_name(model, x):
    return moments(model(frame(x)[["z", "x", "y"]]))


for kind in (gm.MetricGP, gm.LocalGP):
    CASES[f"{kind.__name__}, data frame"] = Case(
        lambda kind=kind: (trained(on_frame(kind, 10)), sphere_data(3)[0]),
        ask_by_name,
        partial(on_frame, kind, 3),
    )


def diary(days):
    """Readings at noon in Oslo, on two kinds of soil."""
    time = pd.Timestamp("2024-03-20 12:00", tz="Europe/Oslo") + pd.to_timedelta(np.asarray(days), "D")
    return pd.DataFrame({"time": time, "soil": np.where(np.asarray(days) % 3, "clay", "sand")})


def on_diary(count):
    kernel = ScaleKernel(gm.ChordalKernel(gm.Euclidean(1), gm.Matern(1.5), active_dims=["time"]))
    return gm.MetricGP(diary(range(count)), torch.randn(count).double(), kernel, gm.Trend(["soil"])).eval()


CASES["MetricGP, dates and levels"] = Case(
    lambda: (trained(on_diary(12)), torch.tensor([13, 12, 4])),
    lambda model, days: moments(model(diary(days)[["soil", "time"]])),
    partial(on_diary, 4),
)


def ask_prediction(model, x):
    return moments(model.eval()(x))


def ask_growth(model, x, y):
    return ask_prediction(model, x) | moments(model.get_fantasy_model(x, y)(x), "fantasy ")


def used(model, *arguments):
    trained(model.double()).eval()(arguments[0])
    return model, *arguments


def fitted(build):
    model = build(30)
    gm.fit(model, progress=False)
    return model, *sphere_data(3), {}


def fantasy(*batch):
    model, x, _, _ = used_model(exact)
    return model.get_fantasy_model(x[:2], torch.randn(*batch, 2, dtype=x.dtype)), *sphere_data(3)


def batched(count):
    x, y = sphere_data(count)
    return gm.MetricGP(x, torch.stack((y, -y)), matern(batch_shape=torch.Size([2])))


def multitask(count):
    x, y = sphere_data(count)
    return own.MultitaskGP(x, torch.stack((y, x[:, 1]), -1)).double()


def on_graph(count):
    return gm.MetricGP(torch.arange(count), sphere_data(count)[1], gm.IntrinsicMaternKernel(ring(), nu=2))


def empty():
    return gm.MetricGP(None, None, matern()).double()


CASES |= {
    "MetricGP, fitted": Case(partial(fitted, exact), ask_model, partial(exact, 3)),
    "LocalGP, fitted": Case(partial(fitted, local), ask_model, partial(local, 3)),
    "MetricGP, never called": Case(lambda: (trained(exact(9)), *sphere_data(3)), ask_growth, empty),
    "MetricGP, empty": Case(lambda: (*used(empty(), *sphere_data(4)), {}), ask_model, empty),
    "MetricGP, batched": Case(
        lambda: used(batched(9), sphere_data(3)[0]), ask_prediction, partial(batched, 3)
    ),
    "MetricGP, graph": Case(
        lambda: used(on_graph(5), torch.arange(4, 8)), ask_prediction, partial(on_graph, 2)
    ),
    "ExactGP, multitask": Case(
        lambda: used(multitask(9), sphere_data(3)[0]), ask_prediction, partial(multitask, 3)
    ),
    "stock model": Case(lambda: used(own.StockGP(*sphere_data(9)), *sphere_data(3)), ask_growth),
    "fantasy": Case(fantasy, ask_growth, empty),
    "fantasy in batches": Case(lambda: fantasy(3)[:2], ask_prediction),
}


add_model("MetricGP, trend", lambda n: gm.MetricGP(*sphere_data(n + 2), matern(), gm.Trend([0, 2])))
add_model(
    "MetricGP, trend of a function", lambda n: gm.MetricGP(*sphere_data(n + 2), matern(), gm.Trend(torch.sin))
)
add_model("LocalGP, trend", lambda n: gm.LocalGP(*sphere_data(n), matern(), gm.Trend(), size=8), 40)
add_model(
    "MetricGP, known noise",
    lambda n: gm.MetricGP(*sphere_data(n), matern(), noise=gm.KnownNoise(NOISES["per-point"](n))),
    noise=0.07,
)


def estimator(kind, classes):
    x, y = (values.numpy() for values in sphere_data(24))
    return kind(matern(), optimize=False).fit(x, y > 0 if classes else y), sphere_data(4)[0]


CASES |= {
    "GPRegressor": Case(
        lambda: estimator(gm.sklearn.GPRegressor, False),
        lambda fitted, x: dict(
            zip(("mean", "deviation"), fitted.predict(x.numpy(), return_std=True), strict=True)
        ),
    ),
    "GPClassifier": Case(
        lambda: estimator(gm.sklearn.GPClassifier, True),
        lambda fitted, x: {"probabilities": fitted.predict_proba(x.numpy())},
    ),
}


# What models return


def from_model(call, build=exact):
    model, x, y, _ = used_model(build)
    with torch.no_grad():
        return call(model, x), x, y


def ask_watch(watch, x, y):
    answers = moments(watch)
    watch.model.observe(x[:1], y[:1])
    return answers | moments(watch, "later ")


def ask_normal(prediction, *_):
    return moments(prediction) | {"upper": prediction.confidence_region()[1]}


def ask_joint_normal(prediction, x, y):
    return ask_normal(prediction) | {
        "covariance": prediction.covariance_matrix,
        "density": prediction.log_prob(y),
    }


def ask_fields(result, *_):
    """Every field that holds numbers or text. Fields that a later release adds are not in the old answers."""
    names = (
        result._fields if isinstance(result, tuple) else [field.name for field in dataclasses.fields(result)]
    )
    values = {name: getattr(result, name, None) for name in names}
    assert repr(result)
    return {
        name: value for name, value in values.items() if isinstance(value, (torch.Tensor, str, int, float))
    }


def ask_also(*questions):
    def ask(result, *_):
        found = {question: getattr(result, question) for question in questions}
        return ask_fields(result) | {
            name: value() if callable(value) else value for name, value in found.items()
        }

    return ask


def paths(kernel):
    model = trained(gm.MetricGP(*sphere_data(10), kernel)).eval()
    return model.sample_paths(2, features=32), sphere_data(4)[0]


def result(call, ask=ask_fields, build=exact):
    return Case(partial(from_model, call, build), ask)


def grid():
    return sphere_data(40)[0]


CASES |= {
    "Watch": result(lambda model, x: model.watch(x), ask_watch),
    "FrozenGP": Case(
        lambda: (exact(20).freeze(), grid()), lambda frozen, x: {"moments": torch.stack(frozen(x))}
    ),
    "SamplePaths": Case(lambda: paths(matern()), lambda drawn, x: {"values": drawn(x)}),
    "SamplePaths intrinsic": Case(
        lambda: paths(gm.IntrinsicMaternKernel(SPHERE)), lambda drawn, x: {"values": drawn(x)}
    ),
    "prediction": result(lambda model, x: model(x), ask_joint_normal),
    "prediction with noise": result(lambda model, x: model.likelihood(model(x)), ask_joint_normal),
    "prediction of RecursiveGP": result(lambda model, x: model(x), ask_joint_normal, recursive),
    "MarginalNormal": result(lambda model, x: model(x), ask_normal, partial(local, size=6)),
    "LocalDesigns": result(lambda model, x: model.designs(x), build=partial(local, size=6)),
    "LeaveOneOut": result(lambda model, x: model.leave_one_out()),
    "FitResult": Case(lambda: (gm.fit(exact(20), progress=False),), ask_fields),
    "Selection": result(lambda model, x: gm.design.by_variance_reduction(model, grid(), 3)),
    "Validity": Case(lambda: (gm.Validity.NEGATIVE_TYPE,), lambda validity: {"name": validity.name}),
    "CompactSupport": Case(lambda: (SPHERE.compact_support,), ask_fields),
    "DefinitenessReport": Case(lambda: (gm.check_positive_definite(matern()),), ask_fields),
    "DefinitenessReport refuted": Case(
        lambda: (gm.check_positive_definite(KERNELS["GeodesicKernel indefinite"][1](SPHERE), grid()),),
        ask_fields,
    ),
    "AssumptionReport": result(
        lambda model, x: gm.diagnostics.check_assumptions(model), ask_also("mean", "variance", "uniform")
    ),
    "Assumption": result(lambda model, x: gm.diagnostics.check_assumptions(model)["function in the RKHS"]),
    "Band": result(lambda model, x: gm.diagnostics.credible_band(model, x), ask_also("lower", "upper")),
    "FixedFunctionBand": result(
        lambda model, x: gm.diagnostics.pointwise_bound(model, x, 2.0), ask_also("lower", "upper", "rmse")
    ),
    "UniformBounds": result(
        lambda model, x: gm.diagnostics.uniform_bounds(model, grid()), ask_also("bound", "expected")
    ),
    "Covering": result(lambda model, x: gm.diagnostics.cover(model, grid()), ask_also("dudley_integral")),
    "Bracket": result(lambda model, x: gm.diagnostics.cover(model, grid()).covering_number(0.5)),
    "Variogram": result(lambda model, x: gm.diagnostics.variogram(model, bins=3)),
    "Fill": result(lambda model, x: gm.diagnostics.fill_distance(SPHERE, x, grid())),
    "NormGrowth": result(lambda model, x: gm.diagnostics.rkhs_norm(matern(), grid(), own.slope)),
    "Study": Case(
        lambda: (gm.diagnostics.convergence_study(SPHERE, matern(), own.slope, n=12, runs=2, points=grid()),),
        ask_also("counts"),
    ),
}
for name in ("InvalidKernelError", "FactorizationError", "UnresolvedLengthscaleError", "ConvergenceWarning"):
    CASES[name] = Case(
        lambda name=name: (getattr(gm, name)("The cause. The remedy."),),
        lambda error, name=name: {"text": str(error), "is caught": isinstance(error, getattr(gm, name))},
    )


def with_given_noise(count):
    x, y = sphere_data(count)
    model = gm.MetricGP(frame(x), y, matern()).observe(x[:2], y[:2], noise=0.3)
    return model.observe(gm.Gradient(x[:2]), x[:2].cross(x[1:3], -1), noise=0.2).observe(
        gm.Average(x), 0.1, 0.4
    )


def with_tasks(kind, count):
    x, y = sphere_data(count)
    return kind(x, torch.stack((y, x[:, 1]), -1), gpytorch.kernels.MultitaskKernel(matern(), 2))


def with_classes(count):
    x, likelihood = sphere_data(count)[0], gpytorch.likelihoods.SoftmaxLikelihood
    return gm.LatentGP(x, torch.arange(count) % 3, matern(), likelihood(num_classes=3, mixing_weights=False))


def ask_roughly(prediction, *_):
    return {name: Roughly(value, 0.05) for name, value in moments(prediction).items()}


def predicted(build, count, query=lambda x: x):
    with torch.no_grad():
        return (trained(build(count).double()).eval()(query(sphere_data(4)[0])),)


def vecchia(count):
    return gm.VecchiaGP(*sphere_data(count), matern())


add_model("MetricGP, given noise", with_given_noise)
add_model("LocalGP, given noise", lambda n: local(n).observe(*sphere_data(2), noise=0.3))
for name, build in {
    "MetricGP, tasks": partial(with_tasks, gm.MetricGP),
    "LocalGP, tasks": partial(with_tasks, gm.LocalGP),
    "LatentGP, classes": with_classes,
}.items():
    CASES[name] = Case(
        lambda build=build: used(build(12), sphere_data(3)[0]), ask_prediction, partial(build, 3)
    )
for name, arguments in {
    "a trend": (lambda n: gm.MetricGP(*sphere_data(n), matern(), gm.Trend([2])), 12),
    "a gradient": (with_functionals, 12, gm.Gradient),
    "an average": (with_functionals, 12, gm.Average),
    "a vector field": (field_model, 12),
    "a grid": (exact, 12, lambda x: SPHERE.from_latlon(lat=x[:2, :1], lon=x[:1])),
    "many tasks": (partial(with_tasks, gm.MetricGP), 150),
    "a linear kernel": (lambda n: gm.MetricGP(*sphere_data(n), gpytorch.kernels.LinearKernel()), 300),
    "VecchiaGP": (vecchia, 12),
    "LatentGP": (latent, 12),
    "classes": (with_classes, 12),
}.items():
    CASES[f"prediction of {name}"] = Case(partial(predicted, *arguments), ask_normal)
CASES["prediction of a large VecchiaGP"] = Case(partial(predicted, vecchia, 1100), ask_roughly)


# Tracking


def scan(time, dim=2, objects=None):
    directions = gm.Sphere(dim - 1).random(30, dtype=torch.float64)
    points = directions * torch.tensor([2.0, 1.0, 1.0])[:dim] + 0.02 * torch.randn_like(directions)
    points[:, 0] += time
    return points if objects is None else [points + 10 * index for index in range(objects)]


def tracker(dim=2, scans=8, box=False, **options):
    kind = gm.tracking.ContourTracker if dim == 2 else gm.tracking.SurfaceTracker
    template = {"template": gm.tracking.box(4.0, 2.0), "orientation": 0.0} if box else {}
    made = kind(0.05**2, basis=12, **template, **options)
    for time in range(scans):
        made.step(scan(time, dim, options.get("objects")))
    return made, [scan(scans + later, dim, options.get("objects")) for later in range(2)]


def ask_estimate(estimate, *_):
    names = ("position", "rotation", "velocity", "angular_velocity", "centroid", "pose_covariance")
    # At a basis direction the width is the root of a difference that rounds otherwise on another torch.
    inner, outer = (Roughly(side, 1e-3) for side in estimate.band())
    return {name: getattr(estimate, name) for name in names} | {"inner": inner, "outer": outer}


def ask_tracker(made, scans):
    answers = {"noise": made.noise} | (ask_estimate(made) if torch.as_tensor(made.started).all() else {})
    for points in scans:
        made.step(points)
    return answers | {
        "later centroid": Roughly(made.centroid, 0.25),
        "later velocity": Roughly(made.velocity, 0.25),
    }


def ask_history(made, scans):
    return {"smoothed": Roughly(torch.stack([each.centroid for each in made.smooth()]), 0.1)} | ask_tracker(
        made, scans
    )


def on_road(kind):
    made = kind.on_road(0.2**2)
    for time in range(8):
        made.step(scan(time))
    return made, [scan(8), scan(9)]


def ask_tracks(made, scans):
    answers = ask_estimate(*made.tracks.values())
    for points in scans:
        made.step(points)
    ((identity, estimate),) = made.tracks.items()
    return answers | {"identity": identity, "later centroid": Roughly(estimate.centroid, 0.25)}


def with_sensor():
    made = gm.tracking.MultiTracker.on_road(0.2**2, history=True)
    sensor = gm.tracking.Sensor([0.0, -10.0], heading=1.5, field_of_view=2.0, max_range=50.0, name="side")
    for time in (0, 1, 2, 3, 4, 6):
        made.step(scan(time), time=100 + time / 10, sensor=sensor)
    return made, sensor, scan(5)


def ask_with_late_scan(made, sensor, points):
    answers = ask_estimate(*made.tracks.values())
    ((identity, estimate),) = made.step(points, time=100.5, sensor=sensor).smooth()[5].items()
    return answers | {"identity": identity, "smoothed centroid": Roughly(estimate.centroid, 0.25)}


def blank_tracker(dim=2):
    return (gm.tracking.ContourTracker if dim == 2 else gm.tracking.SurfaceTracker)(1.0)


CASES |= {
    "ContourTracker": Case(tracker, ask_tracker, blank_tracker),
    "ContourTracker, unused": Case(partial(tracker, scans=0), ask_tracker, blank_tracker),
    "ContourTracker, one scan": Case(partial(tracker, scans=1), ask_tracker, blank_tracker),
    "ContourTracker, history": Case(partial(tracker, scans=4, history=True), ask_history, blank_tracker),
    "ContourTracker, two objects": Case(partial(tracker, objects=2), ask_tracker, blank_tracker),
    "ContourTracker, car": Case(
        partial(tracker, box=True, symmetry="mirror", interior=0.2, motion="nose", forgetting=0.01),
        ask_tracker,
        blank_tracker,
    ),
    "SurfaceTracker": Case(partial(tracker, 3), ask_tracker, partial(blank_tracker, 3)),
    "ContourTracker, on the road": Case(
        partial(on_road, gm.tracking.ContourTracker), ask_tracker, blank_tracker
    ),
    "MultiTracker": Case(
        partial(on_road, gm.tracking.MultiTracker), ask_tracks, lambda: gm.tracking.MultiTracker(1.0)
    ),
    "MultiTracker, late": Case(with_sensor, ask_with_late_scan, lambda: gm.tracking.MultiTracker(1.0)),
    "Estimate": Case(lambda: (tracker()[0].estimate,), ask_estimate),
    "Estimate in 3-D": Case(lambda: (tracker(3)[0].estimate,), ask_estimate),
    "Recording": Case(
        lambda: (gm.tracking.Recording(torch.tensor([0.0, 0.5]), [scan(0), scan(1)]),),
        lambda recording: {"times": recording.times, "last scan": recording.scans[-1]},
    ),
    "box": Case(
        lambda: (gm.tracking.box(4.0, 2.0), gm.Sphere(1).random(5, dtype=torch.float64)),
        lambda template, directions: {"radii": template(directions)},
    ),
}
