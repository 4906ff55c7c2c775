"""Every space that the library ships keeps the contract that it asks of users' spaces."""

import pickle
from contextlib import suppress

import pytest
import torch
from gpytorch.kernels import ScaleKernel

import gpytorch_metric as gm

from ..devices import strict_devices
from .manifold_catalogue import MANIFOLDS
from .metric_catalogue import METRICS, points_of


def with_chordal_forms(spaces):
    for space in spaces:
        yield space
        with suppress(NotImplementedError):
            if space.chordal is not space:
                yield space.chordal


def test_every_exported_space_is_listed():
    exported = {value for value in map(vars(gm).get, gm.__all__) if isinstance(value, type)}
    spaces = {kind for kind in exported if issubclass(kind, gm.Space)} - {gm.Space}
    assert spaces - {type(space) for space in MANIFOLDS + METRICS} == set()


@pytest.mark.parametrize("space", list(with_chordal_forms(MANIFOLDS + METRICS)), ids=repr)
def test_contract(space):
    gm.testing.check_space(space, points_of(space, 30))


@pytest.mark.parametrize("space", list(with_chordal_forms(METRICS)), ids=repr)
def test_new_tensors_follow_the_points(space, device):
    x = points_of(space, 5).to(device)
    with strict_devices():
        assert space.pairwise(x, x).device == device


@pytest.mark.parametrize("space", list(with_chordal_forms(METRICS)), ids=repr)
def test_fit_observe_and_pickle(space, dtype, device):
    if space.validity < gm.Validity.NEGATIVE_TYPE:
        with pytest.raises(gm.InvalidKernelError):
            gm.MetricKernel(space, gm.Exponential())
        return
    smooth = space.validity == gm.Validity.HILBERTIAN
    kernel = ScaleKernel(gm.MetricKernel(space, gm.Matern(1.5 if smooth else 0.5)))
    x = points_of(space, 24).to(device, dtype)
    y = space.pairwise(x, x[:1])[:, 0].atan() + 0.05 * torch.randn_like(x[:, 0])
    model = gm.MetricGP(x[:16], y[:16], kernel, noise=0.01)
    gm.fit(model)
    model(x[20:])
    model.observe(x[16:20], y[16:20])

    r = space.pairwise(x.double(), x.double()).clamp_max(1e100) / kernel.base_kernel.lengthscale.double()
    gram = kernel.outputscale * ((1 + 3**0.5 * r) * (-(3**0.5) * r).exp() if smooth else (-r).exp())
    constant = model.mean_module.constant
    weights = torch.linalg.solve(gram[:20, :20] + 0.01 * torch.eye(20).to(gram), gram[:20, 20:])
    expected = constant + (y[:20] - constant).double() @ weights
    for each in (model, pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(each(x[20:]).mean, expected.to(dtype), rtol=1e-5, atol=1e-5)
