"""The filter's parts against autograd, SciPy and dense algebra."""

import math

import numpy as np
import pytest
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel
from scipy.spatial.transform import Rotation
from torch.autograd.functional import jacobian

import gpytorch_metric as gm
from gpytorch_metric.linalg.filtering import RootGaussian, information_update, root_of_sum, updated_mean
from gpytorch_metric.tracking import ContourTracker, SurfaceTracker
from gpytorch_metric.tracking.filter import measurement, motion
from gpytorch_metric.tracking.filter.geometry import Spatial, exponential
from gpytorch_metric.tracking.filter.state import Moment, State

from . import scenes
from .scenes import NOISE


def running(dim, **options):
    """A model and a state with a shape, a heading and rates."""
    if dim == 2:
        tracker, frames = (
            ContourTracker(NOISE, orientation=0.3, **options),
            scenes.manoeuvre(count=60, scans=19),
        )
    else:
        rotation = Rotation.from_rotvec([0.1, 0.2, 0.3]).as_matrix()
        tracker, frames = (
            SurfaceTracker(NOISE, orientation=rotation, basis=40, **options),
            scenes.tumble(scans=6),
        )
    for frame in frames:
        tracker.step(frame.points)
    model, state = tracker._now()[:2]
    return model.with_interval(1.0), State(*(x.clone() for x in state))


@pytest.mark.parametrize("filled", [False, True])
@pytest.mark.parametrize("dim", [2, 3])
def test_measurement_jacobian_is_autograds(dim, filled):
    model, state = running(dim)
    mean = state.mean.clone()
    mean[:, model.angle] += 0.2
    points = mean[:, None, :dim] + 4 * torch.nn.functional.normalize(torch.randn(1, 9, dim).double(), dim=-1)

    def found(mean, points):
        return measurement.residuals(model, state, mean, points - mean[:, None, :dim], filled)

    in_state, in_points = jacobian(lambda *x: found(*x).error[0], (mean, points))
    torch.testing.assert_close(found(mean, points).design[0], -in_state[:, 0], atol=1e-10, rtol=0)
    torch.testing.assert_close(found(mean, points).normal[0], in_points.sum((1, 2)), atol=1e-10, rtol=0)


@pytest.mark.parametrize("kind", ["free", "nose"])
@pytest.mark.parametrize("dim", [2, 3])
def test_transition_jacobian_is_autograds(dim, kind):
    model, state = running(dim, motion=kind)
    centre, expected, _ = motion.transition(model, state, 0.7)

    def moved(mean):
        result = motion.transition(model, model.absorbed(state._replace(mean=mean)), 0.7)[0]
        if dim == 2:
            return result.mean[0, :6]
        turn = (centre.reference.mT @ result.reference)[0]
        angle = torch.stack((turn[2, 1], turn[0, 2], turn[1, 0]))
        return torch.cat((result.mean[0, :3], angle, result.mean[0, 6:12]))

    torch.testing.assert_close(
        jacobian(moved, state.mean)[:, 0, : model.kinematic], expected[0], atol=1e-9, rtol=0
    )


@pytest.mark.parametrize("angle", [0, 1e-9, 1e-5, 0.3, 3.1])
def test_rotations_agree_with_scipy(angle):
    vector = np.array([2, -3, 6]) / 7 * angle
    rotation, right = exponential(torch.tensor(vector)[None])
    np.testing.assert_allclose(rotation[0], Rotation.from_rotvec(vector).as_matrix(), atol=1e-14)
    change = Rotation.from_rotvec(vector).inv() * Rotation.from_rotvec(vector + 1e-6 * np.eye(3))
    np.testing.assert_allclose(right[0], change.as_rotvec().T / 1e-6, atol=1e-6)
    np.testing.assert_allclose(
        Spatial().between(torch.eye(3).double()[None], rotation)[0], vector, atol=1e-12
    )


@pytest.mark.parametrize("count", [3, 30])
def test_update_is_the_gain_form(count):
    mean, root, design, error = (
        torch.randn(*shape).double() for shape in [(8,), (8, 8), (count, 8), (count,)]
    )
    prior, noise = RootGaussian(mean, root.triu()), torch.rand(count).double() + 0.1
    covariance = prior.root @ prior.root.T
    innovation = design @ covariance @ design.T + noise.diag()
    gain = covariance @ design.T @ innovation.inverse()
    after, log_density = information_update(prior, design, error, noise, triangular=True)
    torch.testing.assert_close(after.mean, mean + gain @ error)
    torch.testing.assert_close(updated_mean(prior, design @ prior.root, error, noise), after.mean)
    torch.testing.assert_close(after.root @ after.root.T, covariance - gain @ innovation @ gain.T)
    torch.testing.assert_close(
        log_density, torch.distributions.MultivariateNormal(0 * error, innovation).log_prob(error)
    )
    assert not after.root.tril(-1).any()


def test_root_of_a_sum_whose_product_is_singular_in_rounding():
    root = root_of_sum(torch.ones(2, 1).double(), 1e-10 * torch.eye(2).double())
    assert root[1, 1].item() == pytest.approx(2**0.5 * 1e-10)


@pytest.mark.parametrize("forgetting", [0.0, 0.1])
def test_prediction_is_the_textbook_one_in_any_number_of_parts(forgetting):
    model, state = running(2, acceleration=0.3, angular_acceleration=0.1, forgetting=forgetting)
    dt, eye, kept = 1.5, torch.eye(3).double(), math.exp(-1.5 * forgetting)
    shape, power = torch.eye(model.count - 6).double(), eye.new_tensor([0.09, 0.09, 0.01]).diag()
    move = torch.block_diag(torch.kron(eye.new_tensor([[1, dt], [0, 1]]), eye), kept * shape)
    noise = torch.block_diag(
        torch.kron(eye.new_tensor([[dt**3 / 3, dt**2 / 2], [dt**2 / 2, dt]]), power), (1 - kept**2) * shape
    )
    found = motion.predict(model, motion.predict(model, state, 0.4), 1.1)
    torch.testing.assert_close(found.mean, state.mean @ move.T)
    torch.testing.assert_close(found.root @ found.root.mT, move @ state.root @ state.root.mT @ move.T + noise)


def test_smoother_is_the_joint_posterior():
    model, first = running(2, acceleration=0.3, angular_acceleration=0.1)
    size, design = model.count, torch.randn(5, model.count).double()
    predicted, error = motion.predict(model, first, 1.0), torch.randn(1, 5).double()
    mean, root = information_update(predicted.gaussian, design, error, error.new_ones(()), triangular=True)[0]
    smoothed = motion.smooth(
        model, [Moment(first, 1.0, 0.0, True)], predicted._replace(mean=mean, root=root)
    )[0]

    move = torch.eye(size).double()
    move[:3, 3:6] = torch.eye(3)
    before, later = (first.root @ first.root.mT)[0], (predicted.root @ predicted.root.mT)[0]
    cross = before @ move.T @ design.T
    gain = cross @ (design @ later @ design.T + torch.eye(5)).inverse()
    torch.testing.assert_close(smoothed.mean[0], first.mean[0] + gain @ error[0])
    torch.testing.assert_close((smoothed.root @ smoothed.root.mT)[0], before - gain @ cross.T)


def test_features_reproduce_the_kernel():
    kernel = gm.ChordalKernel(gm.Circle(), gm.Gaussian()).double()
    kernel.lengthscale = math.pi / 4
    table = ContourTracker(NOISE, kernel, position=[0, 0], size=1, basis=80)._now().model.table
    angles = torch.linspace(0, 2 * math.pi, len(table), dtype=torch.float64)
    expected = torch.exp(((angles[:, None] - angles).cos() - 1) / (math.pi / 4) ** 2)
    torch.testing.assert_close(table[:, :-2] @ table[:, :-2].T, expected, atol=1e-9, rtol=0)


def scaled(kernel, lengthscale):
    kernel.lengthscale = lengthscale
    kernel = ScaleKernel(kernel)
    kernel.outputscale = 0.15
    return kernel


@pytest.mark.parametrize(
    "kernel",
    [
        scaled(gm.ChordalKernel(gm.Circle(360), gm.Matern(2.5)), 30),
        scaled(gm.ChordalKernel(gm.Sphere(1), gm.Gaussian()), 0.2),
        scaled(gm.GeodesicKernel(gm.Circle(), gm.Exponential()), 2),
        scaled(gm.GeodesicKernel(gm.Circle(), gm.Wendland(2)), 1.5),
        scaled(gm.IntrinsicMaternKernel(gm.Circle(), 1.5), 0.7),
        scaled(MaternKernel(1.5), 0.7),
        scaled(gm.ChordalKernel(gm.Circle(), gm.Matern(1.5)), 0.5)
        + scaled(gm.ChordalKernel(gm.Circle(), gm.Gaussian()), 2),
    ],
)
@pytest.mark.parametrize("symmetry", [None, "both"])
def test_any_kernel_on_the_circle(kernel, symmetry):
    tracker = ContourTracker(NOISE, kernel, symmetry=symmetry)
    frames = scenes.manoeuvre(count=50, scans=18)
    assert scenes.mean_iou(tracker, frames, skip=15) > 0.88
    tracker.score([frame.points for frame in frames[:2]]).backward()
    assert all(parameter.grad.isfinite().all() for parameter in tracker.parameters())


def test_intrinsic_kernel_on_the_sphere():
    kernel = scaled(gm.IntrinsicMaternKernel(gm.Sphere(2), 1.5), 0.6)
    assert scenes.mean_iou(SurfaceTracker(NOISE, kernel, basis=100), scenes.tumble(scans=20), 0.1) > 0.85


@pytest.mark.parametrize("dim", [2, 3])
def test_score_has_the_gradient_of_finite_differences(dim):
    frames = scenes.manoeuvre(count=40, scans=6) if dim == 2 else scenes.tumble(60, scans=3)
    tracker = ContourTracker(NOISE) if dim == 2 else SurfaceTracker(NOISE, basis=20)
    scans = [frame.points for frame in frames]
    score = tracker.score(scans)
    score.backward()
    for parameter in tracker.parameters():
        sides = []
        for change in (1e-6, -2e-6, 1e-6):
            parameter.data += change
            sides.append(tracker.score(scans).item())
        assert parameter.grad.item() == pytest.approx((sides[0] - sides[1]) / 2e-6, rel=1e-3, abs=1e-4)
    for scan in scans:
        tracker.step(scan)
    assert tracker.log_likelihood.item() == pytest.approx(score.item())


@pytest.mark.parametrize("noise", [NOISE / 10, NOISE * 20])
def test_fit_finds_the_noise(noise):
    scans = [frame.points for frame in scenes.manoeuvre(count=100, scans=12)]
    tracker = ContourTracker(noise)
    before = tracker.score(scans)
    assert tracker.fit(scans, steps=16).score(scans) > before
    assert 0.5 * NOISE < tracker.noise < 1.5 * NOISE
