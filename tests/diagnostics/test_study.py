import pickle
import re

import pytest
import torch
from torch.testing import assert_close

import gpytorch_metric as gm
from gpytorch_metric.diagnostics import Study, convergence_study, wrong_noise_study

from ..devices import strict_devices
from ..processes import ROOT, run_script
from ..spaces.manifold_catalogue import MANIFOLDS
from ..spaces.metric_catalogue import METRICS, points_of
from .problems import NOISE, SCALE, SPHERE, matern, points_on, posterior_covariance, rkhs_function, weights


def seeded():
    return torch.Generator().manual_seed(1)


def first_coordinate(x):
    return x[:, 0]


def valid_kernel(space):
    if space.validity >= gm.Validity.NEGATIVE_TYPE:
        return gm.MetricKernel(space, gm.Exponential())
    try:
        return gm.ChordalKernel(space, gm.Matern(1.5))
    except NotImplementedError:
        return gm.ExtrinsicKernel(lambda x: x, gm.Matern(1.5))


@pytest.mark.parametrize("space", MANIFOLDS + METRICS, ids=repr)
def test_variance_never_rises(space):
    """Lemma 9, from separate fits: the sequential path subtracts squares, and could not show a rise."""
    kernel, points = valid_kernel(space).double(), points_of(space, 20)
    x, noise = points[torch.randint(12, (10,))], 0.01 + torch.rand(10).double()
    with torch.no_grad():
        fits = [gm.MetricGP(x[:n], 0 * noise[:n], kernel, noise=noise[:n]).eval() for n in range(1, 11)]
        variances = torch.stack([kernel(points, diag=True), *(fit(points).variance for fit in fits)])
    assert (variances.diff(dim=0) <= 1e-12).all() and (variances.diff(dim=0).amin(1) < 0).all()
    study = convergence_study(space, kernel, first_coordinate, x, noise, points=points, runs=1)
    assert_close(study.sup_variance[0], variances[1:].amax(1))


def test_repeats_at_one_point():
    point = points_on(SPHERE, 1)
    study = convergence_study(SPHERE, matern(), first_coordinate, point.repeat(500, 1), NOISE, points=point)
    expected = SCALE * NOISE / (study.counts.double() * SCALE + NOISE)
    assert_close(study.sup_variance, expected.expand(5, -1), rtol=1e-8, atol=0)
    assert study.rates()["sup_variance"] == pytest.approx(-1, abs=1e-3)


def test_every_column_is_a_refit_and_what_watch_gives(monkeypatch):
    monkeypatch.setattr("gpytorch_metric.diagnostics.study.chunk_entries", lambda _: 40 * 7)
    (function, _, _), x, points = rkhs_function(), points_on(SPHERE, 40), points_on(SPHERE, 30)

    def noise(z):
        return 0.01 + z[:, 2].square()

    options = {"points": points, "runs": 1, "mean": 0.5, "assumed_noise": NOISE, "generator": seeded()}
    study = convergence_study(SPHERE, matern(), function, x, noise, **options)
    y = function(x) + noise(x).sqrt() * torch.randn(40, generator=seeded(), dtype=torch.float64)
    model = gm.MetricGP(None, None, matern(), mean=0.5, noise=NOISE).eval()
    watch = model.watch(points)
    for n in range(1, 41):
        errors = (0.5 + (y[:n] - 0.5) @ weights(x[:n], points) - function(points)).abs()
        variance = posterior_covariance(x[:n], points).diagonal()
        coverage = (errors <= 1.959964 * variance.sqrt()).double().mean()
        expected = torch.stack((variance.max(), errors.square().mean().sqrt(), errors.max(), coverage))
        assert_close(torch.stack([curve[0, n - 1] for curve in vars(study).values()]), expected)
        model.observe(x[n - 1], y[n - 1])
        assert_close(study.sup_error[0, n - 1], (watch.mean - function(points)).abs().max())


def test_rates_are_those_of_power_laws():
    n = torch.arange(1.0, 201).double().expand(2, -1)
    study = Study(3 * n**-0.8, n**-0.4, (5 - n).relu(), n)
    assert study.rates() == pytest.approx({"sup_variance": -0.8, "l2_error": -0.4, "sup_error": -torch.inf})
    assert "rate n^-0.80" in str(pickle.loads(pickle.dumps(study)))


def test_a_wrong_noise_still_converges_but_misstates_its_error():
    function, _, _ = rkhs_function()
    options = {"noise": 1.0, "n": 400, "runs": 3, "points": 200}
    studies = wrong_noise_study(
        SPHERE, matern(), function, factors=(0.02, 1, 10), generator=seeded(), **options
    )
    right = convergence_study(SPHERE, matern(), function, generator=seeded(), **options)
    assert_close(studies[1].sup_error, right.sup_error)
    assert all(study.rates()["l2_error"] < -0.05 for study in studies.values())
    assert studies[0.02].coverage[:, -1].mean() < 0.6 < 0.93 < right.coverage[:, -1].mean()
    assert (studies[0.02].sup_variance[:, -1] < studies[10].sup_variance[:, -1]).all()


def test_types_and_devices(device, dtype):
    kernel, points = matern().to(device, dtype), points_on(SPHERE, 9).to(device, dtype)
    with strict_devices():
        study = convergence_study(SPHERE, kernel, first_coordinate, n=20, points=points)
        assert study.rates()["sup_variance"] < 0
    assert (study.l2_error.device, study.l2_error.dtype, study.l2_error.shape) == (device, dtype, (5, 20))


@pytest.mark.parametrize(
    ("match", "options"),
    [
        ("n must", {"n": 0}),
        ("runs must", {"runs": 0}),
        ("points must", {"points": 0}),
        ("points is empty", {"points": []}),
        ("negative", {"noise": -1.0}),
        ("must give n rows", {"sampler": lambda n, generator: points_on(SPHERE, 3)}),
        ("unit vector", {"sampler": torch.ones(5, 3)}),
    ],
)
def test_refusals(match, options):
    with pytest.raises(ValueError, match=match):
        convergence_study(SPHERE, matern(), first_coordinate, **options)


def test_the_example(tmp_path):
    sizes = ("--n", 500, "--runs", 3, "--points", 300)
    printed = run_script(ROOT / "examples" / "consistency.py", *sizes, cwd=tmp_path)
    variance, error = (
        [float(rate) for rate in re.findall(rf"{name}: \S+ rate n\^(\S+)", printed)]
        for name in ("sup_variance", "sup_error")
    )
    assert len(variance) == 7 and max(variance[:5]) < -0.4 and max(error[:5]) < -0.2
    left = [float(value) for value in re.findall(r"sup_variance: (\S+),", printed)]
    # The prior variance is 1, and one sample at an isolated point leaves K s^2 / (K + s^2).
    assert left[5] > 0.5 and left[6] == pytest.approx(0.04 / 1.04, rel=0.01)
    assert (tmp_path / "consistency.png").stat().st_size > 50_000
