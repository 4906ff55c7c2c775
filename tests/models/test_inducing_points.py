"""Learned inducing points stay on their manifold, whichever optimiser moves them."""

import copy
import pickle

import gpytorch
import pytest
import torch
from gpytorch.kernels import InducingPointKernel, MaternKernel, ScaleKernel

import gpytorch_metric as gm

SPHERE = gm.Sphere(2)


def chordal(space=SPHERE, **options):
    return ScaleKernel(gm.ChordalKernel(space, gm.Matern(2.5), **options))


class Variational(gpytorch.models.ApproximateGP):
    def __init__(self, inducing, kernel, features=None):
        distribution = gpytorch.variational.CholeskyVariationalDistribution(len(inducing))
        super().__init__(gpytorch.variational.VariationalStrategy(self, inducing, distribution))
        self.kernel, self.features = kernel, features or torch.nn.Identity()

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(0 * x[..., 0], self.kernel(self.features(x)))


class Sparse(gm.ExactGP):
    def __init__(self, x, y, count):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.kernel = InducingPointKernel(chordal(), x[:count].clone(), self.likelihood)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(0 * x[..., 0], self.kernel(x))


def trained(model, x, steps=6):
    elbo = gpytorch.mlls.VariationalELBO(gpytorch.likelihoods.GaussianLikelihood(), model, len(x)).to(x)
    optimizer = torch.optim.Adam(elbo.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        (-elbo(model(x), x[:, 1].sin())).backward()
        optimizer.step()
    return model


def off_sphere(points):
    return (points.detach().norm(dim=-1) - 1).abs().max()


@pytest.mark.parametrize(
    "space",
    [
        SPHERE,
        gm.SpecialOrthogonal(3),
        gm.SpecialEuclidean(3),
        gm.Hyperbolic(2),
        gm.ProjectiveSpace(2),
        gm.LogEuclideanSPD(2),
        gm.LogCholeskySPD(2),
        gm.Grassmann(4, 2),
        gm.Stiefel(4, 2),
        gm.Simplex(2),
    ],
    ids=repr,
)
def test_adam_moves_them_along_the_manifold(space, dtype, device):
    x = space.random(30, dtype=dtype).to(device)
    model = trained(Variational(x[:6].clone(), chordal(space)), x)
    points = model.variational_strategy.inducing_points.detach()
    space.check_points(points)
    assert (points - x[:6]).abs().max() > 0.05
    with torch.no_grad():
        assert model.eval()(x).mean.isfinite().all()


def test_only_the_columns_of_the_manifold_are_held():
    x = torch.cat((5 * torch.rand(30, 1), SPHERE.random(30)), -1).double()
    kernel = chordal(active_dims=[1, 2, 3]) * MaternKernel(active_dims=[0])
    points = trained(Variational(x[:6].clone(), kernel), x).variational_strategy.inducing_points
    assert off_sphere(points[:, 1:]) < 1e-14
    assert 0.01 < (points[:, 0] - x[:6, 0]).abs().max() < 1


def test_points_that_reach_the_kernel_through_a_function_stay_free():
    x = SPHERE.random(30, dtype=torch.float64)
    model = Variational(2 * x[:6], chordal(), lambda rows: torch.nn.functional.normalize(rows, dim=-1))
    assert off_sphere(trained(model, x).variational_strategy.inducing_points) > 0.5


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_on_the_manifold_and_train_on(clone):
    x = SPHERE.random(30, dtype=torch.float64)
    model = trained(Variational(x[:6].clone(), chordal()), x).eval()
    assert off_sphere(model.state_dict()["variational_strategy.inducing_points"]) < 1e-14
    assert b"kernels.inducing" not in pickle.dumps(model)
    assert off_sphere(trained(clone(model).train(), x).variational_strategy.inducing_points) < 1e-14


def test_points_that_start_off_the_manifold_are_refused():
    x = SPHERE.random(30, dtype=torch.float64)
    with pytest.raises(ValueError, match="start inducing points on it"):
        trained(Variational(2 * x[:6], chordal()), x)


@pytest.mark.filterwarnings("ignore::gpytorch_metric.ConvergenceWarning")
def test_fit_learns_them_and_gains_by_it():
    x = SPHERE.random(150, dtype=torch.float64)
    y = (3 * x[:, 0]).sin() + x[:, 2] + 0.05 * torch.randn(150)
    fixed, learned = (Sparse(x, y, 12).double() for _ in range(2))
    fixed.kernel.inducing_points.requires_grad_(False)
    before, after = (gm.fit(model, progress=False, max_iterations=40) for model in (fixed, learned))
    assert off_sphere(learned.kernel.inducing_points) < 1e-14
    assert after.log_likelihood > before.log_likelihood + 5
