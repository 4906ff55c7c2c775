import io
from pathlib import Path

import numpy as np
import pytest
import torch
from gpytorch.kernels import ScaleKernel

import gpytorch_metric as gm

from ..oracle import SPHERE, assert_close, our_kernel, sphere_data


def blank(nu=1.5, **options):
    return gm.LocalGP(*sphere_data(2), ScaleKernel(gm.ChordalKernel(SPHERE, gm.Matern(nu))), **options)


@pytest.mark.parametrize("per_point", [False, True])
def test_a_checkpoint_resumes(per_point, dtype, device):
    (x, y), noise = sphere_data(200, dtype=dtype), 0.01 + torch.rand(200) / 10
    model = gm.LocalGP(
        x[:150], y[:150], our_kernel(), noise=noise[:150] if per_point else None, size=np.int64(9)
    )
    model.search, file = "greedy", io.BytesIO()
    torch.save(model.checkpoint(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed = blank(noise=[1.0, 1.0] if per_point else None).to(device).load_checkpoint(state)
    more = [x[150:], y[150:], *([noise[150:]] if per_point else [])]
    expected = model.observe(*more)(x[::20])
    found = resumed.observe(*(part.to(device) for part in more))(x[::20].to(device))
    assert_close(found.mean, expected.mean.to(device), 1e-6)
    assert_close(found.variance, expected.variance.to(device), 1e-6)


def test_a_checkpoint_of_another_kernel_is_refused_whole():
    model = blank(nu=2.5)
    with pytest.raises(ValueError, match="kernel has other values"):
        model.load_checkpoint(gm.LocalGP(*sphere_data(50), our_kernel(), size=5).checkpoint())
    assert len(model.train_targets) == 2 and model.size != 5


def test_format_1_opens():
    saved = torch.load(Path(__file__).parent.parent / "saved" / "local_format_1.pt", weights_only=True)
    assert_close(blank().load_checkpoint(saved["checkpoint"])(saved["queries"]).mean, saved["mean"])
