"""Small models of every kind that transforms take and that can be frozen."""

import gpytorch
import torch
from gpytorch.kernels import LinearKernel, MaternKernel, MultitaskKernel, ScaleKernel

import gpytorch_metric as gm

SPHERE = gm.Sphere(2)


def points(count, space=SPHERE, device="cpu"):
    return space.random(count, dtype=torch.float64).to(device)


def chordal(nu=2.5, space=SPHERE, **options):
    return ScaleKernel(gm.ChordalKernel(space, gm.Matern(nu), **options))


def height_squared(x):
    return x[..., 2] ** 2


class Subclass(gm.ExactGP):
    def __init__(self, x, y, kernel, features=None):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.level, self.kernel = gpytorch.means.LinearMean(x.shape[-1]), kernel
        self.features = features or torch.nn.Identity()
        self.to(x)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(self.level(x), self.kernel(self.features(x)))


def _with_functionals(x, y):
    model = gm.MetricGP(x, y, chordal()).observe(gm.Gradient(x[:3]), torch.linalg.cross(x[:3], x[3:6]))
    return model.observe(gm.Average(x[6:12].view(2, 3, 3)), y[:2])


def _low_rank(x, y):
    many = points(300, device=x.device)
    return gm.MetricGP(many, many[:, 0].exp(), LinearKernel(), mean=gm.Trend())


def _nonstationary(x, y):
    model = gm.MetricGP(x, y, gm.NonstationaryKernel(chordal().base_kernel)).eval()
    model(x[:1])
    for parameter in model.covar_module.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model


MODELS = {
    "nonstationary": _nonstationary,
    "plain": lambda x, y: gm.MetricGP(x, y, chordal(), noise=0.01),
    "learned nu": lambda x, y: gm.MetricGP(x, y, chordal(2.2, learn_nu=True)),
    "intrinsic": lambda x, y: gm.MetricGP(x, y, gm.IntrinsicMaternKernel(SPHERE), mean=height_squared),
    "trend": lambda x, y: gm.MetricGP(x, y, chordal(), mean=gm.Trend([0, 1])),
    "product": lambda x, y: gm.MetricGP(x, y, chordal() * MaternKernel(active_dims=[2]) + chordal(1.5)),
    "batch": lambda x, y: gm.MetricGP(x, torch.stack((y, y * y)), chordal(batch_shape=[2])),
    "tasks": lambda x, y: gm.MetricGP(x, x[:, :2], MultitaskKernel(chordal(), 2)),
    "field": lambda x, y: gm.MetricGP(x, torch.linalg.cross(x, x.flip(1)), gm.VectorFieldKernel(SPHERE)),
    "low rank": _low_rank,
    "functionals": _with_functionals,
    "subclass": lambda x, y: Subclass(x, y, chordal()),
    "features": lambda x, y: Subclass(x, y, chordal(space=gm.Euclidean(2)), torch.nn.Linear(3, 2)),
    "fantasy": lambda x, y: gm.MetricGP(x[2:], y[2:], chordal()).eval().get_fantasy_model(x[:2], x[:2, :2]),
    "recursive": lambda x, y: gm.RecursiveGP(chordal(), x[:9], height_squared, 0.01).observe(x, y),
}


def model_of(name, device="cpu"):
    x = points(14, device=device)
    return MODELS[name](x, x[:, 0].sin() + x[:, 2]).eval()


def moments(model, x):
    prediction = model(x)
    return torch.stack((prediction.mean, prediction.variance))


def differences(function, x, step=1e-4):
    """The Jacobian by central differences of fourth order."""

    def slope(axis):
        near, far = (function(x + k * step * axis) - function(x - k * step * axis) for k in (1, 2))
        return (8 * near - far) / (12 * step)

    axes = torch.eye(x.numel(), dtype=x.dtype, device=x.device).view(-1, *x.shape)
    return torch.stack(list(map(slope, axes)), -1).unflatten(-1, x.shape).detach()


def assert_close(found, expected, share):
    assert found.shape == expected.shape
    assert (found - expected).abs().max() <= share * expected.abs().max()
