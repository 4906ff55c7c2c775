"""A Gram matrix and its gradient: time, peak memory and accuracy against geoopt and stock GPyTorch."""

from functools import partial

import gpytorch
import mpmath
import torch
from harness import Table, arguments, median_ms

import gpytorch_metric as gm

# isort: split
import geoopt

mpmath.mp.dps = 50
CHECKED = 6


class BroadcastKernel(gpytorch.kernels.Kernel):
    """The exponential kernel as it is usually written on a geoopt manifold."""

    has_lengthscale = True

    def __init__(self, manifold, shape):
        super().__init__()
        self.manifold, self.shape = manifold, shape

    def forward(self, x1, x2, **_):
        rows, columns = x1.unflatten(-1, self.shape), x2.unflatten(-1, self.shape)
        return torch.exp(-self.manifold.dist(rows[:, None], columns[None]) / self.lengthscale)


def dot(x, y):
    return (x.T * y)[0]


def sphere_distance(x, y):
    return 2 * mpmath.asin(mpmath.norm(x / mpmath.norm(x) - y / mpmath.norm(y)) / 2)


def lorentz_distance(x, y):
    x, y = x[1:, 0], y[1:, 0]
    return mpmath.acosh(max(mpmath.sqrt((1 + dot(x, x)) * (1 + dot(y, y))) - dot(x, y), 1))


def poincare_distance(x, y):
    return mpmath.acosh(1 + 2 * dot(x - y, x - y) / ((1 - dot(x, x)) * (1 - dot(y, y))))


def spd_distance(x, y):
    a, b = (mpmath.matrix([list(side[3 * row : 3 * row + 3, 0]) for row in range(3)]) for side in (x, y))
    inverse = mpmath.cholesky(a) ** -1
    return mpmath.norm(mpmath.eigsy(inverse * b * inverse.T, eigvals_only=True).apply(mpmath.log))


def exponentials(distance, x):
    """The kernel between the first few points, which includes equal ones, from 50 digits."""
    points = [mpmath.matrix(row) for row in x[:CHECKED].tolist()]
    return x.new_tensor([[float(mpmath.exp(-distance(a, b))) for b in points] for a in points])


def materns(x):
    r = 3**0.5 * (x[:CHECKED, None] - x[:CHECKED]).norm(dim=-1)
    return (1 + r) * torch.exp(-r)


def gram_and_gradient(kernel, x, weights):
    gram = kernel(x).to_dense()
    sources = [tensor for tensor in (x, *kernel.parameters()) if tensor.requires_grad]
    torch.autograd.grad(gram, sources, weights)


def peak_bytes(work, device):
    """The most memory that tensors made by ``work`` hold at once."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item()


def compare(table, name, ours, theirs, exact, x, their_x):
    """One row. The matrix's gradient is given, and is not counted as memory."""
    weights = torch.randn(len(x), len(x), dtype=x.dtype, device=x.device)
    sides = [(kernel.to(x), points.detach().clone()) for kernel, points in ((ours, x), (theirs, their_x))]
    times, peaks, errors = [], [], []
    for kernel, points in sides:
        kernel.lengthscale = x.new_tensor(1.0)
        errors.append((kernel(points).to_dense()[:CHECKED, :CHECKED] - exact).abs().max().item())
    for in_points in (False, True):
        for kernel, points in sides:
            work = partial(gram_and_gradient, kernel, points.requires_grad_(in_points), weights)
            times.append(median_ms(work, x.device, budget=0.2))
            peaks.append(peak_bytes(work, x.device) / weights.nbytes)
    speeds = [f"{a:,.0f} / {b:,.0f} ({b / a:.1f}x)" for a, b in (times[:2], times[2:])]
    memory = f"{max(peaks[::2]):.1f} / {max(peaks[1::2]):.1f}"
    table.row(name, len(x), *speeds, memory, "{:.0e} / {:.0e}".format(*errors))


def new_table(peer):
    print(f"\nEach cell is ours / {peer}, in float64.\n")
    return Table("Space", "n", "ms, lengthscale", "ms, also points", "Peak, Gram matrices", "Error")


def against_geoopt(n, device):
    # Broadcasting takes tens of gigabytes for 2,000 points in 100 dimensions.
    small = n // 4
    cases = [
        (geoopt.Sphere(), (3,), n, sphere_distance),
        (geoopt.Lorentz(), (4,), n, lorentz_distance),
        (geoopt.PoincareBall(), (3,), n, poincare_distance),
        (geoopt.SymmetricPositiveDefinite(), (3, 3), small, spd_distance),
        (geoopt.Sphere(), (100,), small, sphere_distance),
        (geoopt.Lorentz(), (100,), small, lorentz_distance),
    ]
    table = new_table("broadcasting geoopt's `dist`, with the exponential profile")
    for manifold, shape, size, distance in cases:
        x = gm.as_space(manifold, shape).random(size, dtype=torch.float64, device=device)
        ours = gm.GeodesicKernel(manifold, gm.Exponential(), allow_indefinite=len(shape) == 2)
        name = f"{manifold.name} {' x '.join(map(str, shape))}"
        compare(table, name, ours, BroadcastKernel(manifold, shape), exponentials(distance, x), x, x)


def against_stock(n, device):
    spaces = [gm.Sphere(2), gm.Sphere(99), gm.Torus(2), gm.SpecialOrthogonal(3), gm.SPD(3), gm.Simplex(100)]
    table = new_table("stock `MaternKernel(1.5)` on an embedding computed beforehand")
    for space in spaces:
        x = space.random(n, dtype=torch.float64, device=device)
        ours, embedded = gm.ChordalKernel(space, gm.Matern(1.5)), space.embed(x)
        compare(table, repr(space), ours, gpytorch.kernels.MaternKernel(1.5), materns(embedded), x, embedded)


def in_many_dimensions(n, device):
    print("\nOur exponential kernel on the geodesic distance, with the gradient in the points too.\n")
    table = Table("Space", "n", "ms", "Peak, Gram matrices")
    for space in (gm.Sphere(99), gm.Hyperbolic(100), gm.ProjectiveSpace(99), gm.Simplex(100), gm.SPD(3)):
        x = space.random(n, dtype=torch.float64, device=device).requires_grad_()
        kernel = gm.GeodesicKernel(space, gm.Exponential(), allow_indefinite=True).to(x)
        work = partial(gram_and_gradient, kernel, x, weights := x.new_ones(n, n))
        table.row(
            repr(space), n, median_ms(work, device, budget=0.2), peak_bytes(work, device) / weights.nbytes
        )


def main():
    options = arguments(__doc__, sizes=[2000])
    torch.manual_seed(0)
    for n in options.sizes:
        against_geoopt(n, options.device)
        against_stock(n, options.device)
        in_many_dimensions(n, options.device)


if __name__ == "__main__":
    main()
