import copy
import pickle

import gpytorch
import pytest
import torch
from gpytorch.kernels import ScaleKernel

import gpytorch_metric as gm

from ..oracle import SPHERE, assert_close, metric_gp, our_kernel, sphere_data
from .test_outputs import Multitask, task_data

KERNELS = {
    "chordal": our_kernel,
    "intrinsic": lambda: ScaleKernel(gm.IntrinsicMaternKernel(SPHERE, 1.5)),
    "sum": lambda: our_kernel() + gm.ChordalKernel(SPHERE, gm.Gaussian()),
    "product": lambda: our_kernel() * gm.ChordalKernel(gm.Euclidean(1), gm.Matern(2.5), active_dims=[2]),
}


def assert_has_moments(samples, expected):
    scale = expected.variance.max()
    assert_close((samples.mean(0) - expected.mean).flatten() / scale.sqrt(), scale.new_zeros(()), 0.06)
    assert_close(samples.flatten(1).T.cov() / scale, expected.covariance_matrix / scale, 0.12)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("count", [0, 15])
def test_paths_have_the_posteriors_moments(name, count, device):
    (x, y), (test, _) = sphere_data(count, device=device), sphere_data(8, device=device)
    model = gm.MetricGP(x, y, KERNELS[name](), mean=0.4, noise=y.abs() / 5).eval()
    test = torch.cat([test, x[:3]])
    assert_has_moments(model.sample_paths(4000, features=2048)(test), model(test))


@pytest.mark.parametrize("style", ["kronecker", "batch"])
def test_paths_of_several_outputs(style):
    model, test = Multitask(*task_data(15), style).eval(), sphere_data(5)[0]
    assert_has_moments(model.sample_paths(4000, features=1024)(test), model(test))


def test_paths_are_fixed_differentiable_functions():
    model, test = metric_gp(*sphere_data(15)), sphere_data(2, 4)[0].requires_grad_()
    paths = model.sample_paths(3, features=64, generator=torch.Generator().manual_seed(1))
    again = model.sample_paths(3, features=64, generator=torch.Generator().manual_seed(1))
    values = paths(test)
    model.observe(*sphere_data(3)).likelihood.noise = 0.5
    assert values.shape == (3, 2, 4)
    for twin in (paths, again, copy.deepcopy(paths), pickle.loads(pickle.dumps(paths))):
        assert_close(twin(test[1, 1:]), values[:, 1, 1:])
    assert torch.autograd.gradcheck(paths, test)


def test_a_batch_of_models_draws_independent_paths():
    x, y = sphere_data(10)
    values = metric_gp(x, torch.stack([y, y])).sample_paths(2000, features=64)(sphere_data(1)[0])
    assert values.shape == (2000, 2, 1) and values[..., 0].T.corrcoef()[0, 1].abs() < 0.1


@pytest.mark.parametrize(
    "kernel", [gpytorch.kernels.RBFKernel(), gm.GeodesicKernel(SPHERE, gm.Exponential())]
)
def test_kernels_without_features_name_the_alternatives(kernel):
    with pytest.raises(NotImplementedError, match="ChordalKernel"):
        gm.MetricGP(*sphere_data(5), kernel).sample_paths(2)
