"""What `inference/gpytorch_internals.py` expects to find in its callers' frames."""

import pytest
import torch
from gpytorch import settings
from gpytorch.kernels import ScaleKernel

import gpytorch_metric as gm
from gpytorch_metric.inference import gpytorch_internals

from .oracle import SPHERE, log_likelihood, metric_gp, sphere_data


def test_a_lazy_evaluation_keeps_the_active_dims_where_we_look():
    kernel = ScaleKernel(gm.ChordalKernel(SPHERE, gm.Matern(1.5), active_dims=[0, 1, 2]))
    with pytest.raises(ValueError, match="unit vector"):
        kernel(torch.ones(2, 4)).to_dense()
    assert kernel.active_dims.tolist() == [0, 1, 2]


def test_the_marginal_likelihood_asks_for_our_size_as_it_masks(monkeypatch):
    monkeypatch.setattr(gpytorch_internals._MaskedNormal, "log_prob", lambda _, value: value.new_tensor(6.0))
    x, y = sphere_data(6)
    with settings.observation_nan_policy("mask"):
        assert log_likelihood(metric_gp(x, y.index_fill(0, torch.tensor(0), torch.nan))) == 1
