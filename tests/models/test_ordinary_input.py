"""Data frames whose columns move, and numbers that a float32 model cannot hold."""

import numpy as np
import pandas as pd
import pytest
import torch

import gpytorch_metric as gm

from ..oracle import assert_close, sphere_data


def flat_kernel(width):
    return gm.MetricKernel(gm.Euclidean(width), gm.Matern(2.5))


MODELS = {
    "exact": lambda x, y: gm.MetricGP(x, y, flat_kernel(2), noise=0.01),
    "empty": lambda x, y: gm.MetricGP(None, None, flat_kernel(2), noise=0.01).observe(x, y),
    "local": lambda x, y: gm.LocalGP(x, y, flat_kernel(2), noise=0.01),
    "recursive": lambda x, y: gm.RecursiveGP(flat_kernel(2), x, noise=0.01).observe(x, y),
}


@pytest.mark.parametrize("kind", MODELS)
def test_named_columns_are_matched_by_name(kind):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 2)), columns=["east", "north"])
    swapped, y = frame[["north", "east"]], np.sin(frame.east)
    named, plain = (MODELS[kind](x[:20], y[:20]).eval() for x in (frame, frame.to_numpy()))
    named = MODELS[kind](frame.to_numpy()[:3], y[:3]).load_checkpoint(named.checkpoint())
    named.observe(swapped[20:], y[20:])
    plain.observe(frame.to_numpy()[20:], y[20:])
    assert_close(named(swapped).mean, plain(frame.to_numpy()).mean)
    assert_close(named(swapped.iloc[3]).mean, plain(frame.to_numpy()[3]).mean)
    with pytest.raises(ValueError, match="lacks the columns"):
        named(swapped.rename(columns={"east": "x"}))


@pytest.mark.parametrize("kind", [np.float64, np.int64])
def test_a_float32_model_refuses_times_that_it_would_merge(kind):
    start = 1_772_323_200
    model = gm.MetricGP(torch.tensor([float(start)]), torch.zeros(1), flat_kernel(1), noise=0.01).eval()
    times = (start + 10 * np.arange(20)).astype(kind)
    for call in (lambda: model.observe(times, np.ones(20)), lambda: model(times)):
        with pytest.raises(ValueError, match=r"Row 1 of x .* model.double\(\)"):
            call()
    assert len(model.double().observe(times, np.ones(20)).train_inputs[0].unique()) == 20


def test_a_float32_model_rounds_large_numbers_that_are_far_apart():
    x = np.random.default_rng(0).normal(size=20) * 1e12
    model = gm.MetricGP(x[:10].astype("f4"), torch.zeros(10), flat_kernel(1), noise=0.01)
    assert_close(
        model.observe(x[10:], np.ones(10)).train_inputs[0].flatten() / 1e12, torch.tensor(x / 1e12), 1e-6
    )


def test_a_checkpoint_does_not_lift_a_window():
    saved = gm.MetricGP(np.arange(20.0), np.ones(20), flat_kernel(1)).checkpoint()
    with pytest.raises(ValueError, match="window"):
        gm.MetricGP(None, None, flat_kernel(1), window=10).load_checkpoint(saved)


def test_forgetting_needs_the_time_that_has_passed():
    with pytest.raises(ValueError, match="dt="):
        gm.RecursiveGP(flat_kernel(1), np.arange(5.0), forgetting=0.1).observe(1.0, 1.0).observe(2.0, 1.0)


def test_a_float32_model_refuses_a_small_site_far_from_the_origin():
    model = gm.MetricGP(torch.full((1, 2), 5e6), torch.zeros(1), flat_kernel(2), noise=0.01)
    with pytest.raises(ValueError, match="subtract an origin"):
        model.observe(5e6 + np.random.default_rng(0).uniform(0, 0.01, (9, 2)), np.ones(9))
    repeated = gm.MetricGP(torch.full((1, 2), 0.1), torch.zeros(1), flat_kernel(2), noise=0.01)
    assert len(repeated.observe(np.full((2, 2), 0.1), np.ones(2)).train_targets) == 3


def test_designs_and_diagnostics_match_columns_by_name():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 2)) * [1, 3], columns=["east", "north"])
    model = MODELS["exact"](frame[:20], np.sin(frame.east[:20])).eval()
    sides = frame[["north", "east"]], frame.to_numpy()
    assert_close(*(gm.design.variance_reduction(model, x, targets=x[25:]) for x in sides))
    assert_close(*(gm.diagnostics.cover(model, x, 5).radii for x in sides))


def test_a_batch_of_outputs_takes_one_point_with_a_number_for_each():
    x, y = sphere_data(6)
    targets, pair = torch.stack((y, -2 * y)), torch.Size([2])

    def build(count):
        kernel = gm.ChordalKernel(gm.Sphere(2), gm.Matern(1.5), batch_shape=pair)
        return gm.MetricGP(x[:count], targets[:, :count], kernel).eval()

    model = build(4).observe(x[4], targets[:, 4]).observe(x[5].numpy(), targets[:, 5].tolist())
    assert_close(model(-x).mean, build(6)(-x).mean)


def test_gaps_outside_the_masking_policy_name_that_policy():
    x, y = sphere_data(6)
    y[2] = torch.nan
    model = gm.MetricGP(x, y.nan_to_num(), gm.ChordalKernel(gm.Sphere(2), gm.Matern(1.5))).eval()
    model.train_targets = y
    with pytest.raises(ValueError, match=r"Row 2 of y.*observation_nan_policy"):
        model(x)
