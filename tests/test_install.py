"""The package installs and works where its dependencies have moved on."""

from .processes import run_python

WITHOUT_TORCHSCRIPT = """
import sys, torch
vars(torch.jit).pop("script", None)
before = set(vars(torch.jit))

import gpytorch_metric as gm
assert "geoopt" not in sys.modules
import geoopt

space, ball = gm.SPD(2), geoopt.PoincareBall()
x = space.random(3, dtype=torch.float64)
torch.testing.assert_close(space.to_geoopt().projx(x), x)
matrices = space.to_matrix(x)
torch.testing.assert_close(geoopt.linalg.sym_inv_sqrtm1(matrices).matrix_power(2), matrices.inverse())
gm.ChordalKernel(ball, gm.Matern(2.5))(ball.expmap0(torch.randn(4, 2))).to_dense()
assert set(vars(torch.jit)) == before
"""


def test_geoopt_works_without_torchscript_and_torch_is_left_alone():
    run_python("-c", WITHOUT_TORCHSCRIPT)
