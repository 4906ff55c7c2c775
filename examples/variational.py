"""A variational GP on rotations, whose inducing points are trained on the manifold by plain Adam."""

import gpytorch
import torch

import gpytorch_metric as gm

TRAINING, HELD_OUT, INDUCING, BATCH, STEPS = 5000, 1000, 12, 256, 300

torch.manual_seed(0)
rotations = gm.SpecialOrthogonal(3)
x = rotations.random(TRAINING + HELD_OUT, dtype=torch.float64)
# A response that peaks at two orientations.
peaks = rotations.random(2, dtype=torch.float64)
truth = (-rotations.pairwise(x, peaks).square()).exp() @ x.new_tensor([3.0, -2.0])
y = truth + 0.05 * torch.randn_like(truth)


class VariationalGP(gpytorch.models.ApproximateGP):
    def __init__(self, inducing, learn):
        distribution = gpytorch.variational.CholeskyVariationalDistribution(len(inducing))
        strategy = gpytorch.variational.VariationalStrategy(self, inducing, distribution, learn)
        super().__init__(strategy)
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = gpytorch.kernels.ScaleKernel(gm.ChordalKernel(rotations, gm.Matern(2.5)))

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


for learn in (False, True):
    model = VariationalGP(x[:INDUCING].clone(), learn)
    elbo = gpytorch.mlls.VariationalELBO(gpytorch.likelihoods.GaussianLikelihood(), model, TRAINING).double()
    optimizer = torch.optim.Adam(elbo.parameters(), lr=0.03)
    for batch in torch.randint(TRAINING, (STEPS, BATCH)):
        optimizer.zero_grad()
        (-elbo(model(x[batch]), y[batch])).backward()
        optimizer.step()

    errors = model.eval()(x[TRAINING:]).mean - truth[TRAINING:]
    matrices = model.variational_strategy.inducing_points.unflatten(-1, (3, 3))
    drift = (matrices.mT @ matrices - torch.eye(3)).abs().max()
    label = "Learned" if learn else "Fixed"
    print(
        f"{label} inducing points: RMSE {errors.square().mean().sqrt():.3f}, off the manifold by {drift:.0e}"
    )
