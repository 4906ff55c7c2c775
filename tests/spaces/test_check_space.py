"""Each check catches the mistake that it is there for."""

import re

import pytest
import torch

import gpytorch_metric as gm

from ..processes import run_python


class Plane(gm.Space):
    validity = gm.Validity.HILBERTIAN

    def distance(self, x, y):
        return torch.linalg.vector_norm(x - y, dim=-1)


class Squared(Plane):
    validity = gm.Validity.NEGATIVE_TYPE

    def distance(self, x, y):
        return (x - y).square().sum(-1)


class Uphill(Plane):
    def distance(self, x, y):
        return super().distance(x, y) + (x - y)[..., 0] / 2


class Boastful(Plane):
    def distance(self, x, y):
        return (x - y).abs().sum(-1)


class TooFlat(Boastful):
    validity = gm.Validity.NEGATIVE_TYPE
    compact_support = gm.CompactSupport(1, 100.0)


class WrongEmbedding(Plane):
    def embed(self, x):
        return 2 * x


class Unbatched(Plane):
    def pairwise(self, x, y):
        return super().distance(x[:, None], y[None])


class AlwaysDouble(Plane):
    def distance(self, x, y):
        return super().distance(x, y).double()


class BareRoot(Plane):
    def distance(self, x, y):
        return (x - y).square().sum(-1).sqrt()


class HalfDetached(Plane):
    def distance(self, x, y):
        return (super().distance(x, y) + super().distance(x, y).detach()) / 2


class OnDefaultDevice(Plane):
    def distance(self, x, y):
        return super().distance(x, y * torch.ones(2, dtype=x.dtype))


class Trusting(Plane):
    def check_points(self, x):
        pass


class Unseeded(Plane):
    def random(self, n, generator=None, **options):
        return torch.randn(n, 2, **options)


class LogEuclideanByEigh(Plane):
    def check_points(self, x):
        super().check_points(x)
        if not (torch.linalg.eigvalsh(x.unflatten(-1, (2, 2))) > 0).all():
            raise ValueError("not positive definite")

    def distance(self, x, y):
        spectra = (torch.linalg.eigh(side.unflatten(-1, (2, 2))) for side in (x, y))
        return super().distance(*((q * w.log().unsqueeze(-2) @ q.mT).flatten(-2) for w, q in spectra))


def failed_checks(space, points=None, **options):
    with pytest.raises(AssertionError) as error:
        gm.testing.check_space(space, torch.randn(60, 2) if points is None else points, **options)
    return set(re.findall(r"^- (\w+):", str(error.value), re.MULTILINE))


@pytest.mark.parametrize(
    ("space", "check"),
    [
        (Squared(), "axioms"),
        (Boastful(), "validity"),
        (TooFlat(), "validity"),
        (WrongEmbedding(), "embedding"),
        (Unbatched(), "batches"),
        (AlwaysDouble(), "float_types"),
        (BareRoot(), "gradients"),
        (HalfDetached(), "gradients"),
        (OnDefaultDevice(), "devices"),
        (gm.MetricSpace(lambda x, y: (x - y).norm(dim=-1)), "pickling"),
        (Trusting(), "bad_points"),
        (Unseeded(), "random"),
    ],
    ids=str,
)
def test_one_mistake_fails_one_check(space, check):
    assert failed_checks(space) == {check}
    gm.testing.check_space(space, torch.randn(10, 2), skip=[check])


def test_asymmetry():
    assert "axioms" in failed_checks(Uphill())


def test_repeated_eigenvalues_are_tried_without_being_given():
    roots = torch.randn(10, 2, 4)
    assert "gradients" in failed_checks(LogEuclideanByEigh(), (roots @ roots.mT).flatten(1))


def test_invariances():
    gm.testing.check_space(Plane(), torch.randn(9, 2).numpy(), invariances=[lambda x: 3 - x.flip(-1)])
    assert failed_checks(Plane(), invariances=[torch.abs]) == {"invariances"}


def test_bad_arguments():
    with pytest.raises(ValueError, match="no random points"):
        gm.testing.check_space(Plane())
    with pytest.raises(ValueError, match="no checks named"):
        gm.testing.check_space(gm.Sphere(), skip=["gradient"])
    with pytest.raises(ValueError, match="at least 3"):
        gm.testing.check_space(Plane(), torch.zeros(2, 2))


def test_needs_no_pytest():
    run_python(
        "-c",
        "import sys; sys.modules['pytest'] = None\nimport gpytorch_metric as gm\n"
        "gm.testing.check_space(gm.Sphere())",
    )
