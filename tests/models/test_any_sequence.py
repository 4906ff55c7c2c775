"""Random sequences of calls, good and bad, always leave the posterior of a dense refit."""

import copy
import pickle
import random

import pytest
import torch

import gpytorch_metric as gm

from ..oracle import assert_close, assert_refit, dense_posterior, log_likelihood, our_kernel, sphere_data


class Tracked:
    """A model beside plain copies of what it should hold."""

    def __init__(self, model, x, y, noise, window, choose):
        self.model, self.data, self.window, self.choose = model, [x, y, noise], window, choose
        self.handle = None

    def new_data(self, count=None):
        x, y = sphere_data(self.choose.choice([0, 1, 1, 2, 9]) if count is None else count)
        return [tensor.to(self.data[0].dtype) for tensor in (x, y, torch.rand_like(y) + 1e-3)]

    def grown(self, new):
        return [torch.cat(pair)[-(self.window or 10**6) :] for pair in zip(self.data, new, strict=True)]

    def observe(self):
        new = self.new_data()
        self.model.observe(*new)
        self.data = self.grown(new)

    def fantasise(self):
        new = self.new_data()
        new[0].requires_grad_(self.choose.random() < 0.3)
        child = self.model.get_fantasy_model(*new)
        return Tracked(child, *(tensor.detach() for tensor in self.grown(new)), self.window, self.choose)

    def forget(self):
        count = len(self.data[0])
        rows = self.choose.sample(range(count), min(count, self.choose.choice([1, 1, 2, 6])))
        self.model.forget(rows)
        self.data = [tensor[[row for row in range(count) if row not in rows]] for tensor in self.data]

    def watch(self):
        self.watched = sphere_data(4)[0].float().double()
        self.handle = self.model.watch(self.watched)

    def set_hyperparameter(self):
        parameter = self.choose.choice(list(self.model.parameters()))
        parameter.data.add_(self.choose.choice([1e-4, 0.3, -0.3]))

    def train(self):
        if len(self.data[0]):
            parameters = list(self.model.parameters())
            for parameter, slope in zip(
                parameters, torch.autograd.grad(log_likelihood(self.model), parameters), strict=True
            ):
                parameter.data.add_(slope, alpha=0.1)
            self.model.eval()

    def cast(self):
        dtype = self.choose.choice([torch.float32, torch.float64])
        self.model.to(dtype)
        self.data = [tensor.to(dtype) for tensor in self.data]

    def save_and_load(self):
        fresh = gm.MetricGP(None, None, our_kernel(), noise=[]).load_checkpoint(self.model.checkpoint())
        twin = self.choose.choice([fresh, copy.deepcopy(fresh), pickle.loads(pickle.dumps(fresh))])
        return Tracked(twin, *self.data, self.window, self.choose)

    def bad_call(self):
        new = self.new_data(3)
        part = self.choose.randrange(3)
        new[part][1] = self.choose.choice([torch.nan, torch.inf] + [-2.0] * (part != 1))
        with pytest.raises(ValueError, match="Row 1"):
            self.choose.choice([self.model.observe, self.model.get_fantasy_model])(*new)
        with pytest.raises(IndexError):
            self.model.forget([0, 10**6])

    def check(self):
        x, y, noise = self.data
        tolerance = 1e-8 if x.dtype == torch.float64 else 1e-5
        assert_refit(self.model, self.new_data(3)[0], tolerance, x=x, y=y, noise=noise)
        if self.handle is not None:
            mean, covariance = dense_posterior(self.model, self.watched, x, y, noise)
            assert_close(self.handle.mean, mean, tolerance)
            assert_close(self.handle.variance, covariance.diagonal(), tolerance)


CALLS = [Tracked.observe] * 3 + [Tracked.forget] * 2
CALLS += [Tracked.fantasise, Tracked.watch, Tracked.set_hyperparameter, Tracked.train, Tracked.cast]
CALLS += [Tracked.save_and_load, Tracked.bad_call]


@pytest.mark.parametrize("seed", range(20))
def test_any_sequence(seed):
    choose = random.Random(seed)
    window, (x, y) = choose.choice([None, 5, 20]), sphere_data(choose.choice([0, 4]))
    model = gm.MetricGP(x, y, our_kernel(), noise=y.abs(), window=window).eval()
    family = [Tracked(model, x, y, y.abs(), window, choose)]
    for _ in range(80):
        relative = choose.choice(CALLS)(choose.choice(family))
        family = [*family, relative][-3:] if relative else family
        if choose.random() < 0.5:
            choose.choice(family).check()
    for member in family:
        member.check()
