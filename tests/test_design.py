import pytest
import torch
from gpytorch.likelihoods import BernoulliLikelihood

import gpytorch_metric as gm

from .devices import strict_devices
from .oracle import StockGP, assert_close, dense_posterior, metric_gp, our_kernel, sphere_data


def noise_function(x):
    return 0.01 + x[..., 2] ** 2


def variances(model, x, points):
    return dense_posterior(model, points, x, torch.zeros_like(x[:, 0]))[1].diagonal()


def refit_reductions(model, x, candidates, targets, weights):
    before = variances(model, x, targets)
    return torch.stack(
        [(before - variances(model, torch.cat([x, u[None]]), targets)) @ weights for u in candidates]
    )


@pytest.mark.parametrize("known", [0, 20])
@pytest.mark.parametrize("target_count", [1, 9, None])
def test_greedy_picks_equal_those_of_refits(known, target_count, device):
    (x, y), (candidates, _) = sphere_data(known, device=device), sphere_data(25, device=device)
    model = metric_gp(x, y, noise_function)
    targets = target_count and sphere_data(target_count, device=device)[0]
    weights = torch.rand(target_count or 25, dtype=x.dtype, device=device)
    every_target = candidates if targets is None else targets
    found = gm.design.variance_reduction(model, candidates, targets, weights=weights)
    assert_close(found, refit_reductions(model, x, candidates, every_target, weights))
    picks = gm.design.by_variance_reduction(model, candidates, 6, targets, weights=weights, repeats=True)
    for index, point, gain in zip(*picks, strict=True):
        expected = refit_reductions(model, x, candidates, every_target, weights)
        assert index == expected.argmax() and point.equal(candidates[index])
        assert_close(gain, expected.max())
        x = torch.cat([x, point[None]])


def test_largest_variance(device):
    (x, y), (candidates, _) = sphere_data(10, device=device), sphere_data(40, device=device)
    model = metric_gp(x, y, noise_function)
    picks = gm.design.by_largest_variance(model, candidates, 8)
    for point, gain in zip(picks.points, picks.gains, strict=True):
        assert_close(gain, variances(model, x, candidates).max())
        x = torch.cat([x, point[None]])


def test_without_noise_known_points_and_duplicates_gain_nothing():
    x, y = sphere_data(10)
    candidates = torch.cat([x[:3], sphere_data(2)[0].repeat(2, 1)])
    picks = gm.design.by_variance_reduction(metric_gp(x, y, 0.0), candidates, 7)
    assert sorted(picks.indices.tolist()) == list(range(7))
    assert (picks.gains[:2] > 1e-3).all() and not picks.gains[2:].any()


def test_any_model_gives_the_same_design():
    (x, y), (candidates, _) = sphere_data(20), sphere_data(30)
    expected = gm.design.variance_reduction(metric_gp(x, y), candidates)
    recursive = gm.RecursiveGP(our_kernel(), x, noise=0.01).observe(x, y)
    for model in (StockGP(x, y).eval(), recursive, metric_gp(x, y, torch.full_like(y, 0.01))):
        assert_close(gm.design.variance_reduction(model, candidates.numpy(), noise=0.01), expected, 1e-7)


def test_gradients_reach_the_candidates():
    model, targets = metric_gp(*sphere_data(10), noise_function), sphere_data(5)[0]
    candidates = sphere_data(3)[0].requires_grad_()
    assert torch.autograd.gradcheck(lambda x: gm.design.variance_reduction(model, x, targets), candidates)


def test_no_tensor_is_made_on_the_default_device(dtype):
    x, y = sphere_data(10, dtype=dtype)
    model = metric_gp(x, y)
    with strict_devices():
        assert gm.design.by_variance_reduction(model, x, 3, x[:2]).gains.dtype == dtype


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, x: gm.design.by_largest_variance(model, x, 6, noise=0.1), "Cannot pick 6 of 5"),
        (lambda model, x: gm.design.variance_reduction(model, x), "Pass noise="),
        (lambda model, x: gm.design.variance_reduction(model, x, noise=-1), "negative"),
        (lambda model, x: gm.design.variance_reduction(model, x[:0], noise=1), "no candidates"),
        (lambda model, x: gm.design.variance_reduction(model, x, noise=1, weights=-x[:, 0].abs()), "weights"),
        (lambda model, x: gm.design.variance_reduction(model, 2 * x, noise=1), "Row 0"),
    ],
)
def test_bad_input(call, message):
    x, y = sphere_data(5)
    with pytest.raises(ValueError, match=message):
        call(metric_gp(x, y, y.abs()), x)


def test_classes_have_no_noise_to_design_or_calibrate_with():
    x, y = sphere_data(20)
    model = gm.LatentGP(x, (y > y.median()).double(), our_kernel(), BernoulliLikelihood())
    for call in (
        lambda: gm.design.by_variance_reduction(model, x, 2),
        lambda: gm.plot.calibration(model),
        lambda: gm.plot.calibration(model, x, model.train_targets),
    ):
        with pytest.raises(ValueError, match="not its function plus Gaussian noise"):
            call()
    covariance = model(x).covariance_matrix
    best = (covariance.square().sum(0) / (covariance.diagonal() + 2)).argmax()
    assert gm.design.by_variance_reduction(model, x, 1, noise=2.0).indices[0] == best
