"""The saved cases that import BoTorch."""

from functools import partial

import torch
from botorch.models.transforms import Normalize
from gpytorch.kernels import ScaleKernel

import gpytorch_metric as gm

from .case import Case
from .cases import sphere_data, trained


def build(count, outputs, known_noise, transform):
    x, y = sphere_data(count)
    y, batch = torch.stack([50 + 9 * y, x[:, 0]], -1)[:, :outputs], torch.Size([outputs] * (outputs > 1))
    kernel = gm.ChordalKernel(
        gm.Euclidean(3) if transform else gm.Sphere(2), gm.Matern(1.5), batch_shape=batch
    )
    return gm.botorch.SingleTaskGP(
        x,
        y,
        torch.rand_like(y) / 10 + 0.01 if known_noise else None,
        covar_module=ScaleKernel(kernel, batch_shape=batch),
        input_transform=Normalize(3) if transform else None,
    )


def make(outputs, known_noise, transform):
    model, x = trained(build(12, outputs, known_noise, transform)), sphere_data(3)[0]
    model.posterior(x)
    return model, x, x.new_full((1, outputs), 0.2) if known_noise else None


def ask(model, x, noise):
    before = model.posterior(x)
    answers = {"mean": before.mean, "variance": before.variance}
    after = model.observe(x[:1], before.mean.detach()[:1] + 1, noise).posterior(x)
    return answers | {"later mean": after.mean, "later variance": after.variance}


CASES = {
    f"SingleTaskGP {name}": Case(partial(make, *options), ask, partial(build, 4, *options))
    for name, options in {
        "plain": (1, False, False),
        "known noise": (1, True, False),
        "two outputs, transformed": (2, False, True),
    }.items()
}
