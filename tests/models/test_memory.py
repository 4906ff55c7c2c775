import pytest

from ..memory import PeakMemory
from ..oracle import assert_close, dense_posterior, log_likelihood, sphere_data


def test_a_training_step_holds_about_one_matrix(build):
    model = build(*sphere_data(2000))
    with PeakMemory() as memory:
        loss = log_likelihood(model)
        loss.backward()
    assert 2000**2 * 8 < memory.peak < 1.6 * 2000**2 * 8
    assert memory.alive < 2000 * 8 * 20


@pytest.mark.parametrize("with_gradient", [False, True])
def test_many_test_points_take_little_more_than_their_results(build, with_gradient):
    model, test = build(*sphere_data(200)), sphere_data(100_000)[0].requires_grad_(with_gradient)
    with PeakMemory() as memory:
        found = model(test)
        noisy = model.likelihood(found).variance
        if with_gradient:
            found.mean.sum().backward()
    assert memory.peak < 100_000 * 200 * 8 * 0.6
    mean, covariance = dense_posterior(model, test[-3:])
    assert_close(found.mean[-3:], mean)
    assert_close(noisy[-3:], covariance.diagonal() + 0.01)
    assert_close(found[-3:].covariance_matrix, covariance)
