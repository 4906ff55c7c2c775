"""The estimators among scikit-learn's checks and tools."""

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel

import gpytorch_metric as gm

pytest.importorskip("sklearn")

from sklearn.datasets import make_regression
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.model_selection import GridSearchCV
from sklearn.utils.estimator_checks import parametrize_with_checks

SPHERE = gm.Sphere(2)


def matern(nu=1.5, **options):
    return ScaleKernel(gm.ChordalKernel(SPHERE, gm.Matern(nu), **options)).double()


def readings(count):
    x = SPHERE.random(count, dtype=torch.float64).numpy()
    return x, np.sin(3 * x[:, 0]) + 0.05 * np.random.default_rng(0).normal(size=count)


# Many of the checks fit targets that are pure noise.
@pytest.mark.filterwarnings("ignore::gpytorch_metric.ConvergenceWarning")
@parametrize_with_checks([gm.sklearn.GPRegressor(), gm.sklearn.GPClassifier(optimize=False)])
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("names", [["land", "sea"], [30, 10, 20]])
def test_the_classifier_takes_any_labels(names):
    x = SPHERE.random(260, dtype=torch.float64).numpy()
    labels = np.array(names)[x[:, : len(names)].argmax(-1)]
    frame = pd.DataFrame(x, columns=list("xyz"))
    classifier = gm.sklearn.GPClassifier(matern()).fit(frame[:80], labels[:80])
    chances = classifier.predict_proba(frame[80:])
    assert classifier.classes_.tolist() == sorted(names) and classifier.score(frame[80:], labels[80:]) > 0.88
    np.testing.assert_allclose(chances.sum(-1), 1)
    assert -np.log(chances[labels[80:, None] == classifier.classes_]).mean() < 0.25
    with pytest.raises(ValueError, match="only one class"):
        classifier.fit(x, labels[[0] * 260])


def test_the_default_kernel_covers_on_a_small_wide_table():
    covered = []
    for seed in range(4):
        x, y = make_regression(400, 30, n_informative=8, noise=40, random_state=seed)
        mean, std = gm.sklearn.GPRegressor().fit(x[:75], y[:75]).predict(x[75:], True, noisy=True)
        covered.append(np.abs(y[75:] - mean) < 1.96 * std)
    assert np.mean(covered) > 0.87


def test_the_default_kernel_finds_the_column_that_matters_in_any_units():
    rng = np.random.default_rng(0)
    x = np.column_stack((rng.uniform(size=(200, 4)), np.ones(200)))
    y = np.sin(9 * x[:, 0]) + 0.05 * rng.normal(size=200)
    plain, scaled = (
        gm.sklearn.GPRegressor().fit(own[:80], y[:80]).predict(own[80:])
        for own in (x, x * [1e6, 1, 1e-5, 30, 7])
    )
    np.testing.assert_allclose(plain, scaled, atol=2e-3)
    assert np.std(plain - np.sin(9 * x[80:, 0])) < 0.05


def test_predictions_equal_scikit_learns():
    (x, y), (new, _), kernel = readings(40), readings(5), matern()
    kernel.outputscale, kernel.base_kernel.lengthscale = 2.0, 0.5
    ours = gm.sklearn.GPRegressor(kernel, mean=0.0, noise=0.01, optimize=False).fit(x, y)
    theirs = GaussianProcessRegressor(2.0 * kernels.Matern(0.5, nu=1.5), alpha=0.01, optimizer=None).fit(x, y)
    for option in ("return_std", "return_cov"):
        for own, other in zip(
            *(model.predict(new, **{option: True}) for model in (ours, theirs)), strict=True
        ):
            np.testing.assert_allclose(own, other, atol=1e-7)
    mean, covariance = theirs.predict(new, return_cov=True)
    np.testing.assert_allclose(ours.predict(new, True, noisy=True)[1] ** 2, covariance.diagonal() + 0.01)
    draws = ours.sample_y(new, 20_000)
    np.testing.assert_allclose(draws.mean(1), mean, atol=0.03)
    np.testing.assert_allclose(np.cov(draws), covariance, atol=0.03)


def test_a_search_over_kernels_leaves_them_alone():
    rough, smooth = matern(0.5), matern(2.5)
    search = GridSearchCV(gm.sklearn.GPRegressor(), {"kernel": [rough, smooth]}, cv=2).fit(*readings(80))
    assert search.best_params_["kernel"] is smooth and search.best_score_ > 0.9
    assert not any(parameter.any() for parameter in smooth.parameters())


@pytest.mark.parametrize("limit", [10_000, 50])
def test_a_named_trend_and_known_variances(limit):
    x, y = readings(120)
    frame = pd.DataFrame(x, columns=list("xyz")).assign(height=np.random.default_rng(1).normal(size=120))
    y = y + 4 * frame.height
    model = gm.sklearn.GPRegressor(matern(active_dims=[0, 1, 2]), gm.Trend(["height"]), exact_limit=limit)
    model.fit(frame[:100], y[:100], variances=np.full(100, 0.002))
    assert isinstance(model.model_, gm.MetricGP if limit > 100 else gm.LocalGP)
    mean, std = model.predict(frame[100:], return_std=True, noisy=True)
    assert np.abs(mean - y[100:]).max() < 0.4 and (np.abs(mean - y[100:]) < 4 * std).all()


def test_masked_targets_are_refused():
    x, y = readings(5)
    with pytest.raises(ValueError, match="NaN"):
        gm.sklearn.GPRegressor().fit(x, np.ma.array(y, mask=[0, 1, 0, 0, 0]))


def test_large_data_has_covariances_and_samples():
    x, y = readings(1210)
    large = gm.sklearn.GPRegressor(matern(), exact_limit=1000).fit(x[10:], y[10:])
    noise, mean = large.model_.likelihood.noise.item(), large.model_.mean_module.constant.item()
    exact = gm.sklearn.GPRegressor(large.kernel_, mean, noise, optimize=False).fit(x[10:], y[10:])
    (found, covariance), (wanted, truth) = (own.predict(x[:10], return_cov=True) for own in (large, exact))
    scale = truth.diagonal().max()
    np.testing.assert_allclose(found, wanted, atol=0.3 * scale**0.5)
    np.testing.assert_allclose(covariance, truth, atol=0.1 * scale)
    draws = large.sample_y(x[:10], 4000)
    np.testing.assert_allclose(np.cov(draws), truth, atol=0.2 * scale)
    np.testing.assert_array_equal(draws, large.sample_y(x[:10], 4000))


def test_dates_and_levels_are_read_alike_in_fit_and_predict():
    days, soil = pd.date_range("2020-01-01", periods=60), np.array(["clay", "sand", "loam"] * 20)
    table = pd.DataFrame({"day": days, "soil": soil})
    y = np.sin(np.arange(60) / 6) + 2 * (soil == "sand") + np.random.default_rng(0).normal(0, 0.05, 60)
    regressor = gm.sklearn.GPRegressor(mean=gm.Trend(["soil"])).fit(table[::2], y[::2])
    assert regressor.score(table[1::2].astype({"day": "M8[s]", "soil": "category"}), y[1::2]) > 0.98
    assert regressor.result_.estimates["soil[sand]"][0] == pytest.approx(2, abs=0.1)
    with pytest.raises(ValueError, match="Row 0 of x has the level 'peat'"):
        regressor.predict(table.replace("clay", "peat"))
    with pytest.raises(ValueError, match="time zone"):
        regressor.predict(table.assign(day=days.tz_localize("UTC")))
    classifier = gm.sklearn.GPClassifier(optimize=False).fit(days.values[:, None], days.day > 15)
    assert classifier.score(days.values.astype("M8[D]")[:, None], days.day > 15) == 1


def test_a_search_reaches_the_values_of_a_copy_of_the_kernel():
    x, name = np.random.default_rng(0).random((60, 2)), "kernel__base_kernel__lengthscale"
    kernel = ScaleKernel(gm.ChordalKernel(gm.Euclidean(2), gm.Matern(1.5)))
    regressor, before = (
        gm.sklearn.GPRegressor(kernel, noise=1e-4, optimize=False),
        kernel.base_kernel.lengthscale,
    )
    search = GridSearchCV(regressor, {name: [1e-4, 0.3, 1e4]}, cv=3, error_score="raise").fit(
        x, np.sin(9 * x[:, 0])
    )
    assert search.best_params_[name] == 0.3
    regressor.set_params(**{name: 2.0, "kernel__outputscale": 3, "kernel__base_kernel": RBFKernel()})
    found = regressor.get_params()
    assert (found[name], found["kernel__outputscale"]) == pytest.approx((2, 3))
    assert isinstance(regressor.kernel.base_kernel, RBFKernel) and kernel.base_kernel.lengthscale == before
    with pytest.raises(ValueError, match=name):
        regressor.set_params(kernel__lengthscale=1.0)
