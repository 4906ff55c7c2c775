import itertools

import mpmath
import numpy as np
import pytest
import torch
from scipy import integrate, linalg, special, stats
from scipy.spatial import distance_matrix
from scipy.spatial.distance import jensenshannon

import gpytorch_metric as gm
from gpytorch_metric.compute import memo
from gpytorch_metric.spaces.functional.exponential_integral import ExponentialIntegral

SIZES = (1, 3, 4, 6, 12)


def clouds(dim, seed=0):
    rng = np.random.default_rng(seed)
    samples = [rng.normal(size=(n, dim)) + rng.normal(size=dim) for n in SIZES]
    return samples, [rng.integers(1, 5, size=n) for n in SIZES]


def assert_matches(space, samples, weights, oracle, tolerance=1e-9):
    points = space.from_samples(samples, weights)
    weights = [np.ones(len(s)) for s in samples] if weights is None else weights
    found, laws = (
        space.pairwise(points, points),
        [(s, w / w.sum()) for s, w in zip(samples, weights, strict=True)],
    )
    assert (found.diagonal() == 0).all()
    for i, j in itertools.combinations(range(len(laws)), 2):
        assert found[i, j].item() == pytest.approx(oracle(*laws[i], *laws[j]), rel=tolerance)


def quantile_distance(x, u, y, v):
    """Wasserstein-2 on the line, by repeating samples until both sides have as many, of equal weight."""
    count = np.lcm(*(next(n for n in range(1, 99) if np.allclose(w * n, np.round(w * n))) for w in (u, v)))
    x, y = (np.sort(np.repeat(s.ravel(), np.round(w * count).astype(int))) for s, w in ((x, u), (y, v)))
    return np.sqrt(np.mean((x - y) ** 2))


@pytest.mark.parametrize("seed", range(3))
def test_distances_on_the_line(seed):
    def from_scipy(function):
        return lambda x, u, y, v: function(x[:, 0], y[:, 0], u, v)

    laws = clouds(1, seed)
    assert_matches(gm.Wasserstein1D(12), *laws, quantile_distance)
    assert_matches(gm.Wasserstein1D(15, p=1), *laws, from_scipy(stats.wasserstein_distance))
    assert_matches(gm.EnergyDistance(1, 12), *laws, from_scipy(stats.energy_distance))
    assert_matches(gm.SlicedWasserstein(1, quantiles=4096), *laws, quantile_distance, 1e-3)


@pytest.mark.parametrize("dim", [1, 2, 5])
def test_sliced_wasserstein(dim):
    space, (samples, weights) = gm.SlicedWasserstein(dim, quantiles=24), clouds(dim)

    def oracle(x, u, y, v):
        return np.sqrt(
            np.mean([quantile_distance(x @ e, u, y @ e, v) ** 2 for e in space.directions.numpy()])
        )

    assert_matches(space, samples, None, oracle)
    shift = np.arange(dim) + 1e6
    x, y = (space.from_samples([s + offset for s in samples], weights) for offset in (0, shift))
    np.testing.assert_allclose(space.distance(x, y), np.linalg.norm(shift) / dim**0.5)


@pytest.mark.parametrize(
    ("profile", "kernel"), [(None, lambda r: np.exp(-(r**2) / 2)), (gm.Exponential(), lambda r: np.exp(-r))]
)
def test_mmd(profile, kernel):
    def oracle(x, u, y, v):
        both, signed = np.concatenate((x, y)), np.concatenate((u, -v))
        return np.sqrt(signed @ kernel(distance_matrix(both, both) / 0.7) @ signed)

    assert_matches(gm.MMD(3, 12, 0.7, profile), *clouds(3), oracle)


@pytest.mark.parametrize("dim", [1, 2])
def test_cramer_von_mises_equals_its_defining_integral(dim):
    x, y = np.array([[0, 0.0], [1, 0.5]])[:, :dim], np.array([[0.3, -0.4], [2, 1]])[:, :dim]
    both, signed = np.concatenate((x, y)), np.array([0.25, 0.75, -0.5, -0.5])

    def over_positions(b):
        axis = np.arange(-7 * b - 1, 7 * b + 2, b / 2)
        centres = np.stack(np.meshgrid(*[axis] * dim), -1).reshape(-1, dim)
        masses = np.exp(-(distance_matrix(centres, both) ** 2) / (2 * b * b)) @ signed
        return (masses**2).sum() * (b / 2) ** dim * b ** (1 - dim)

    # Narrow windows see one sample at a time.
    narrow = np.pi ** (dim / 2) * (signed**2).sum() * 0.03**2 / 2
    for width in (0.4, 5):
        space = gm.CramerVonMises(dim, 2, width)
        found = space.distance(*space.from_samples([x, y], [[1, 3], [1, 1]])).item() ** 2
        assert found == pytest.approx(narrow + integrate.quad(over_positions, 0.03, width)[0], rel=1e-7)


def test_exponential_integral(device):
    u = torch.logspace(-300, 300, 601, dtype=torch.float64)
    u = torch.cat((u, torch.linspace(0.01, 40, 2000, dtype=torch.float64)))
    np.testing.assert_allclose(
        ExponentialIntegral.apply(u.to(device)).cpu(), special.exp1(u.numpy()), 1e-14, 3e-15
    )
    assert torch.autograd.gradgradcheck(ExponentialIntegral.apply, u[700::400].requires_grad_())


@pytest.mark.parametrize(
    "space", [gm.MMD(2, 24, 1.0), gm.EnergyDistance(2, 24), gm.CramerVonMises(2, 24, 1e6)], ids=repr
)
def test_order_and_repeats_of_samples_do_not_matter(space):
    cloud = np.random.default_rng(0).normal(size=(12, 2))
    points = space.from_samples([cloud, cloud[::-1], np.tile(cloud, (2, 1))])
    assert not space.pairwise(points, points).any()


@pytest.mark.parametrize("space", [gm.EnergyDistance(2, 120), gm.Wasserstein1D(4000)], ids=repr)
def test_tiles_in_both_directions_keep_values_and_gradients(space):
    x, y = (space.random(n, dtype=torch.float64).requires_grad_() for n in (3, 10))
    whole = space.pairwise(x, y)
    one_by_one = torch.stack([space.distance(a, b) for a in x for b in y]).view(3, 10)
    torch.testing.assert_close(whole, one_by_one)
    torch.testing.assert_close(*(torch.autograd.grad(d.square().sum(), (x, y)) for d in (whole, one_by_one)))


def test_kept_distances_are_private_current_and_bounded(monkeypatch):
    monkeypatch.setattr(memo, "_BUDGET", 300)
    kept, calls, x = memo.PairMemo(), [], torch.ones(3)

    def add(a, b):
        calls.append(1)
        return a + b

    kept(add, x, x).zero_()
    assert (kept(add, x.clone(), x) == 2).all()
    assert len(calls) == 1
    for value in (2, 3, 1):
        assert (kept(add, x.fill_(value), x) == 2 * value).all()
    assert len(calls) == 4


def test_gaussians():
    samples, weights = (part[2:] for part in clouds(2))

    def oracle(x, u, y, v, keep=1):
        a, b = (np.cov(s.T, aweights=w, bias=True) * keep for s, w in ((x, u), (y, v)))
        bures = np.trace(a + b - 2 * linalg.sqrtm(linalg.sqrtm(a) @ b @ linalg.sqrtm(a)))
        return np.sqrt(((u @ x - v @ y) ** 2).sum() + bures)

    assert_matches(gm.GaussianWasserstein(2), samples, weights, oracle)
    assert_matches(
        gm.DiagonalGaussianWasserstein(2), samples, weights, lambda *laws: oracle(*laws, np.eye(2))
    )


def test_uncorrelated_gaussians_have_one_distance():
    mean, std = torch.randn(5, 3).double(), torch.rand(5, 3).double() + 0.1
    full, diagonal = gm.GaussianWasserstein(3), gm.DiagonalGaussianWasserstein(3)
    x, y = (
        full.from_moments(mean=mean, covariance=(std**2).diag_embed()),
        diagonal.from_moments(mean=mean, std=std),
    )
    for space in (full, full.chordal):
        torch.testing.assert_close(space.pairwise(x, x), diagonal.pairwise(y, y))


def test_jensen_shannon(dtype, device):
    space = gm.JensenShannon(4)
    counts = np.array([[1, 0, 0, 0], [0, 0, 2, 1], [3, 1, 4, 1], [1e-9, 5, 1, 1], [3, 1, 4.5, 1]])
    points = space.from_counts(counts).to(device, dtype)
    expected = [[jensenshannon(p, q) for q in counts] for p in counts]
    np.testing.assert_allclose(
        space.pairwise(points, points).cpu(), expected, rtol=200 * torch.finfo(dtype).eps
    )
    histograms = space.from_samples([[0, 0.5], [2.5, 4, 2]], [[1, 1], [1, 1, 1]], edges=range(5))
    np.testing.assert_allclose(histograms, space.from_counts(counts[:2]))


def test_jensen_shannon_between_close_points():
    p, q = [0.25, 0.75], [0.25 + 2**-30, 0.75 - 2**-30]
    with mpmath.workdps(50):
        pairs = [(mpmath.mpf(a), mpmath.mpf(b)) for a, b in zip(p + q, q + p, strict=True)]
        expected = float(mpmath.sqrt(sum(a * mpmath.log(2 * a / (a + b)) for a, b in pairs) / 2))
    assert gm.JensenShannon(2).distance(p, q).item() == pytest.approx(expected, rel=1e-6, abs=0)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: gm.Wasserstein1D(2).from_samples([[1], [1, 2]], [[1], [2, -1]]), "Row 1 .* negative weight"),
        (lambda: gm.Wasserstein1D(2).from_samples([[1]], [[0]]), "Row 0 .* only zero weights"),
        (lambda: gm.Wasserstein1D(2).from_samples([[1], [1, 2, 3]]), "Row 1 .* larger size"),
        (lambda: gm.Wasserstein1D(2).from_samples([1, 2]), r"pass \[samples\]"),
        (lambda: gm.Wasserstein1D(2).from_samples([[1], []]), "Row 1 .* n >= 1"),
        (lambda: gm.Wasserstein1D(2).from_samples([[1, np.nan]]), r"Row 1 of samples\[0\] is not finite"),
        (lambda: gm.Wasserstein1D(2).from_samples([[1, 2]], [[1]]), "Row 0 of weights has shape"),
        (lambda: gm.Wasserstein1D(1).check_points([[1, 0], [-1, 0]]), "Row 1 .* negative weight"),
        (lambda: gm.Wasserstein1D(2, p=3), "p=1 or p=2"),
        (lambda: gm.MMD(2, 2, 1.0).from_samples([[1, 2]]), r"must be \(n, 2\)"),
        (lambda: gm.MMD(5, 2, 1.0, gm.Askey()), "valid on R"),
        (lambda: gm.CramerVonMises(1, 2, max_width=0), "positive"),
        (lambda: gm.SlicedWasserstein(1, quantiles=2).check_points([[1, 2], [2, 1]]), "Row 1 .* increasing"),
        (lambda: gm.JensenShannon(2).check_points([[1, 0], [1.5, -0.5]]), "Row 1 .* negative"),
        (lambda: gm.JensenShannon(2).from_samples([[1], [1, 3]], edges=[0, 1, 2]), r"Row 1 of samples\[1\]"),
        (lambda: gm.DiagonalGaussianWasserstein(1).check_points([[0, 1], [0, -1]]), "Row 1 .* negative"),
        (lambda: gm.GaussianWasserstein(2).check_points([[0, 0, 1, 2, 2, 1]]), "Row 0 .* positive"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(ValueError, match=message):
        build()
