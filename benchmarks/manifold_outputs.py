"""Errors of ManifoldValuedGP beside geodesic interpolation (slerp), and how often its 95% regions cover."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from gpytorch.kernels import ScaleKernel
from harness import Table, arguments

import gpytorch_metric as gm

ROTATIONS, TRAINING = gm.SpecialOrthogonal(3), 200
#: Each space with the size of its simulated curves, and the noise along each direction.
SIMULATED = [
    (gm.Circle(), 2.0, 0.1),
    (gm.Torus(2, period=(360.0, 24.0)), 10.0, 1.0),
    (gm.Sphere(2), 1.0, 0.05),
    (gm.ProjectiveSpace(2), 0.7, 0.05),
    (ROTATIONS, 1.0, 0.05),
    (gm.SpecialEuclidean(3), 1.0, 0.05),
    (gm.SPD(3), 0.4, 0.1),
    (gm.LogEuclideanSPD(3), 0.2, 0.02),
    (gm.LogCholeskySPD(3), 0.3, 0.05),
    (gm.BuresWassersteinSPD(3), 0.05, 0.01),
]


def moved(space, points, components):
    return space.exp(points, space.tangent_frame(points).vectors(components))


def with_noise(space, points, deviation):
    shape = space.tangent_frame(points).axes.shape[:-1]
    return moved(space, points, deviation * torch.randn(shape, dtype=torch.float64).to(points))


def matern(inputs, nu, **options):
    return ScaleKernel(gm.ChordalKernel(inputs, gm.Matern(nu), **options))


KERNELS = {
    "two-scales": lambda inputs: matern(inputs, 2.5) + matern(inputs, 0.5),
    "learned-nu": lambda inputs: matern(inputs, 1.5, learn_nu=True),
    "matern-1.5": lambda inputs: matern(inputs, 1.5),
}


def fitted(x, y, space, kernel):
    model = gm.ManifoldValuedGP(x, y, KERNELS[kernel](gm.Euclidean(x.shape[-1])), space)
    gm.fit(model, progress=False)
    return model.requires_grad_(False)


def slerp(space, times, points, queries):
    after = torch.searchsorted(times, queries).clamp(1, len(times) - 1)
    shares = ((queries - times[after - 1]) / (times[after] - times[after - 1])).clamp(0, 1)
    return space.exp(points[after - 1], shares[:, None] * space.log(points[after - 1], points[after]))


def scores(space, times, truth, train, noise, kernel):
    """The two mean squared errors; and the coverage of the truth, and of new readings."""
    readings = with_noise(space, truth, noise)
    model, test = fitted(times[train, None], readings[train], space, kernel), times[~train]
    prediction = model(test[:, None])
    guesses = prediction.mean, slerp(space, times[train], readings[train], test)
    errors = [space.distance(guess, truth[~train]).square() for guess in guesses]
    covered = prediction.contains(truth[~train]), model.response(test[:, None]).contains(readings[~train])
    return [values.double().mean().item() for values in (*errors, *covered)]


def some_rows(count, chosen, device):
    return (torch.randperm(count) < chosen).to(device)


def read_recordings(options):
    """Names, times, quaternions with the scalar last, and the training rows if the file has a split."""
    desk = pd.read_csv(options.data / "se3_tum_desk.csv.gz")
    split = torch.tensor((desk.split == "train").to_numpy(), device=options.device)
    for name, train in (("TUM desk, its split", split), ("TUM desk, random rows", None)):
        yield name, desk.time_s.to_numpy(), desk[["qx", "qy", "qz", "qw"]].to_numpy(), train
    hand = pd.read_csv(options.data / "so3_broad21_magnetometer.csv")[:1000]
    yield (
        "BROAD 21, first 1,000 rows",
        hand.time_s.to_numpy(),
        hand[["qx", "qy", "qz", "qw"]].to_numpy(),
        None,
    )
    for path in options.trajectories:
        rows = np.loadtxt(path)
        rows = rows[:: -(-len(rows) // 4000)]
        yield path.stem, rows[:, 0] - rows[0, 0], rows[:, 4:], None


def recordings(options):
    table = Table("recording", "noise", "RMSE, degrees", "slerp", "covers the truth", "covers a reading")
    for name, times, quaternions, split in read_recordings(options):
        times = torch.tensor(times, device=options.device)
        truth = ROTATIONS.from_quaternion(quaternions, scalar_first=False).to(options.device)
        for degrees in (0, 3):
            runs = []
            for _ in range(options.repeats if degrees or split is None else 1):
                train = some_rows(len(times), TRAINING, options.device) if split is None else split
                runs.append(scores(ROTATIONS, times, truth, train, math.radians(degrees), options.kernel))
            ours, theirs, *coverage = np.mean(runs, 0).tolist()
            table.row(name, degrees, math.degrees(ours**0.5), math.degrees(theirs**0.5), *coverage)


def simulations(options):
    """Curves that the model does not assume: waves in one tangent space, of unequal size along each axis."""
    table = Table("space", "RMSE", "slerp", "covers the truth", "covers a reading")
    times = torch.linspace(0, 20, 500, dtype=torch.float64, device=options.device)
    for space, size, noise in SIMULATED:
        runs = []
        for _ in range(2 * options.repeats):
            start = space.random(1, dtype=torch.float64).to(options.device)
            dim = space.tangent_frame(start).axes.shape[-2]
            # Student's t with five degrees of freedom is the spectrum of a Matern 5/2.
            rates = torch.distributions.StudentT(5.0).sample((50, dim)).to(times) / 2
            waves = (times[:, None, None] * rates + 2 * math.pi * torch.rand(50, dim).to(times)).cos()
            truth = moved(space, start, size * (0.5 + torch.rand(dim).to(times)) * waves.sum(1) / 5)
            runs.append(
                scores(space, times, truth, some_rows(500, 100, options.device), noise, options.kernel)
            )
        ours, theirs, *coverage = np.mean(runs, 0).tolist()
        table.row(space, ours**0.5, theirs**0.5, *coverage)


def tensors(options):
    """Diffusion tensors at voxels, of which 30% are held out."""
    voxels, space = pd.read_csv(options.data / "spd_diffusion_tensors.csv.gz"), gm.SPD(3)
    y = torch.tensor(voxels[["xx", "xy", "xz", "xy", "yy", "yz", "xz", "yz", "zz"]].to_numpy())
    definite = torch.linalg.eigvalsh(y.view(-1, 3, 3))[:, 0] > 0
    x, y = (each[definite].to(options.device) for each in (torch.tensor(voxels[["i", "j", "k"]].values), y))
    train = some_rows(len(x), 0.7 * len(x), options.device)
    prediction = fitted(x[train].double(), y[train], space, options.kernel).response(x[~train].double())
    guesses = prediction.mean, y[train][torch.cdist(x[~train].double(), x[train].double()).argmin(-1)]
    smallest = torch.linalg.eigvalsh(prediction.sample((100,)).unflatten(-1, (3, 3)))[..., 0]
    Table("RMSE", "of the nearest voxel", "covers a reading", "positive definite samples").row(
        *(space.distance(guess, y[~train]).square().mean().sqrt().item() for guess in guesses),
        prediction.contains(y[~train]).double().mean().item(),
        f"{(smallest > 0).sum():,} of {smallest.numel():,}",
    )


def more(parser):
    parser.add_argument("--trajectories", type=Path, nargs="*", default=[], help="files in TUM's format")
    parser.add_argument("--kernel", choices=list(KERNELS), default="two-scales")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (recordings, simulations, tensors)}
    options = arguments(__doc__, data=True, parts=list(parts), more=more)
    for name in options.parts:
        torch.manual_seed(options.seed)
        parts[name](options)
        print()
