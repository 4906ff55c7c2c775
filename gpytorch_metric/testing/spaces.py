"""Test a space against everything that kernels and models assume of it."""

import copy
import math
import pickle
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ..inputs import as_floats
from ..profiles import Askey
from ..spaces import Space, as_space
from ..spaces.discrete.classification import classify
from ..validity import Validity

_RANDOM_POINTS, _MOST_POINTS, _FEW_POINTS = 40, 200, 6
_FLOAT32_TOLERANCE = 1e-3
# Finite differences step this share of the way to another point, which keeps every linear constraint.
_STEP, _SLOPE_TOLERANCE = 1e-6, 1e-3


def _require(condition: Any, fault: str) -> None:
    if not condition:
        raise AssertionError(fault)


def _worst(values: Tensor) -> tuple[int, ...]:
    return tuple(int(index) for index in torch.unravel_index(values.argmax(), values.shape))


class _Checks:
    """Each public method is one check, on float64 points on the CPU."""

    def __init__(
        self, space: Space, x: Tensor, maps: Sequence[Callable[[Tensor], Tensor]], tolerance: float
    ) -> None:
        self.space, self.x, self.maps, self.tolerance = space, x, maps, tolerance
        self.few = x[:_FEW_POINTS]
        space.check_points(x)
        self.matrix = space.pairwise(x, x).detach()
        _require(
            self.matrix.shape == (len(x), len(x)),
            f"pairwise gave shape {tuple(self.matrix.shape)} for {len(x)} points. distance must broadcast, "
            "and reduce only the last dimension.",
        )
        if self.matrix.isnan().any():
            raise AssertionError(f"The distance between points {_worst(self.matrix.isnan().int())} is NaN.")
        self.corner = self.matrix[:_FEW_POINTS, :_FEW_POINTS]
        self.scale = float(self.matrix[self.matrix.isfinite()].abs().max())

    def _agree(self, found: Tensor, expected: Tensor, what: str, tolerance: float = 0.0) -> None:
        _require(
            found.shape == expected.shape, f"{what}: shape {tuple(found.shape)}, not {tuple(expected.shape)}."
        )
        found = found.detach().to(expected)
        # Kernels see an infinite distance as a huge one, which keeps their gradients finite.
        apart = expected.isinf() & (found > self.scale / _STEP)
        error = (found - expected).abs().where(~apart, 0).nan_to_num(math.inf)
        if (error > max(tolerance, self.tolerance) * self.scale).any():
            at = _worst(error)
            raise AssertionError(f"{what}: {found[at]:.9g} at {at}, not {expected[at]:.9g}.")

    def _accepts(self, x: Tensor) -> bool:
        try:
            self.space.check_points(x)
        except ValueError:
            return False
        return True

    def _routes(self, x: Tensor, y: Tensor) -> Iterator[tuple[str, Tensor]]:
        """All pairs, in each way that the library computes them."""
        space = self.space
        yield "pairwise", space.pairwise(x, y)
        yield "distance", space.distance(x.unsqueeze(-2), y.unsqueeze(-3))
        x, y = space.prepare(x), space.prepare(y)
        yield "prepared_pairwise", space.prepared_pairwise(x, y)
        yield "prepared_distance", space.prepared_distance(x.unsqueeze(-2), y.unsqueeze(-3))

    def axioms(self) -> None:
        d = self.matrix
        _require(self.scale > 0, "Every finite distance is zero.")
        self._agree(d, d.abs(), "A distance is negative")
        self._agree(d.diagonal(), torch.zeros_like(d[0]), "The distance from a point to itself")
        self._agree(d, d.T, "The distance is not symmetric")
        excess = (d[:, None] - d[:, :, None] - d).nan_to_num(0)
        i, j, k = _worst(excess)
        _require(
            excess[i, j, k] <= self.tolerance * self.scale,
            f"The triangle inequality fails: from point {i} to point {k} is {d[i, k]:.9g}, but by way of "
            f"point {j} only {d[i, j] + d[j, k]:.9g}. Is this a squared distance?",
        )

    def invariances(self) -> None:
        for number, move in enumerate(self.maps):
            moved = move(self.x.clone())
            self._agree(self.space.pairwise(moved, moved), self.matrix, f"After invariance {number}")

    def validity(self) -> None:
        d = self.matrix.maximum(self.matrix.T).clone().fill_diagonal_(0)
        declared = Validity(self.space.validity)
        if declared >= Validity.NEGATIVE_TYPE:
            found = classify(d.numpy(), self.tolerance)
            _require(found >= declared, f"It declares {declared.name}, but these points are {found.name}.")
        if (support := self.space.compact_support) is not None:
            for share in (1, 0.3, 0.1, 0.03):
                radius = share * min(support.largest, 10 * self.scale)
                lowest = torch.linalg.eigvalsh(Askey(support.dimension)(d / radius))[0]
                _require(
                    lowest >= -self.tolerance * len(d),
                    f"It declares {support}, but Askey's profile of radius {radius:.3g} has the eigenvalue "
                    f"{lowest:.3g}.",
                )

    def embedding(self) -> None:
        with suppress(NotImplementedError):
            chordal = self.space.chordal
            _require(chordal.validity == Validity.HILBERTIAN, "The chordal form is not declared Hilbertian.")
            embedded = self.space.embed(self.few)
            gaps = (embedded[:, None] - embedded).norm(dim=-1).detach()
            self._agree(chordal.pairwise(self.few, self.few), gaps, "The chordal distance against embed")

    def batches(self) -> None:
        order = torch.arange(24, device="cpu") % len(self.x)
        rows, columns = order[:6].view(2, 1, 3), order[6:18].view(3, 4)
        for i, j in ((rows, columns), (rows[0, 0], columns), (order[:1], order), (order[:0], order[:2])):
            for left, right in ((i, j), (j, i)):
                expected = self.matrix[left.unsqueeze(-1), right.unsqueeze(-2)]
                x, y = self.x[left], self.x[right]
                for name, found in self._routes(x, y):
                    self._agree(found, expected, f"{name} of shapes {tuple(x.shape)} and {tuple(y.shape)}")
                _require(
                    x.equal(self.x[left]) and y.equal(self.x[right]), "The points were changed in place."
                )
        self._agree(self.space.distance(self.x[0], self.x[1]), self.matrix[0, 1], "distance of two flat rows")

    def float_types(self) -> None:
        for dtype in (torch.float64, torch.float32):
            for name, found in self._routes(self.few.to(dtype), self.few.to(dtype)):
                _require(found.dtype == dtype, f"{name} gave {found.dtype} for {dtype} points.")
                self._agree(found, self.corner, f"{name} in {dtype}", _FLOAT32_TOLERANCE)

    def _awkward_points(self) -> Tensor:
        """Poles, antipodes and matrices with repeated eigenvalues, if the space can tell that it has them."""
        width = self.x.shape[-1]
        side = math.isqrt(width)
        pole = self.x.new_zeros(width)
        pole[0] = 1
        identity = self.x.new_zeros(width)
        # The last columns, because poses and Gaussians end with their matrix.
        identity[width - side**2 :: side + 1] = 1
        candidates = (pole, -pole, identity, 2 * identity, identity + pole, 0 * pole)
        accepted = [point[None] for point in candidates if self._accepts(point[None])]
        return torch.cat([self.few, *accepted]) if len(accepted) < len(candidates) else self.few

    def gradients(self) -> None:
        for dtype in (torch.float64, torch.float32):
            for points in (self.x, self._awkward_points()):
                x = points.to(dtype, copy=True).requires_grad_()
                for name, found in self._routes(x, x):
                    if not found.requires_grad:
                        continue
                    total = found[~found.isinf()].sum()
                    (gradient,) = torch.autograd.grad(total, x, retain_graph=True, materialize_grads=True)
                    bad = ~gradient.isfinite().all(-1)
                    _require(
                        not bad.any(),
                        f"The gradient of {name} in {dtype} is not finite at {x[bad][:1].tolist()}. Equal "
                        "points and repeated eigenvalues are the usual causes: use torch.linalg.vector_norm, "
                        "not the root of a sum, and atan2, not acos.",
                    )
        self._slopes()

    def _slopes(self) -> None:
        step, others = (self.few.roll(1, 0) - self.few) * _STEP, self.x.flip(0)[:_FEW_POINTS]
        before, middle, after = (self.few + count * step for count in (1, 2, 3))
        if not all(map(self._accepts, (before, middle, after))):
            return
        distances = self.space.pairwise(middle.requires_grad_(), others)
        if not distances.requires_grad:
            return
        behind = (distances - self.space.pairwise(before, others)).detach()
        ahead = (self.space.pairwise(after, others) - distances).detach()
        allowed = _SLOPE_TOLERANCE * (_STEP * self.scale + ahead.abs())
        # At a kink the two sides disagree, and neither is the gradient.
        smooth = ((ahead - behind).abs() < allowed) & (distances > _SLOPE_TOLERANCE * self.scale)
        (gradient,) = torch.autograd.grad(distances[smooth].sum(), middle, materialize_grads=True)
        error = ((gradient * step).sum(-1) - ((ahead + behind) / 2).where(smooth, 0).sum(-1)).abs()
        wrong = error > allowed.where(smooth, 0).sum(-1)
        _require(
            not wrong.any(), f"The gradient at point {wrong.int().argmax()} is not the slope of the distance."
        )

    def _has_log(self, x: Tensor, y: Tensor) -> bool:
        """A space may refuse a pair, such as two points in different components."""
        try:
            self.space.log(x, y)
        except ValueError:
            return False
        return True

    def geodesics(self) -> None:
        space, x, y = self.space, self.few, self.few.roll(1, 0)
        try:
            space.geodesics()
        except TypeError:
            return
        joined = [row for row in range(len(x)) if self._has_log(x[row], y[row])]
        if not joined:
            return
        x, y = x[joined], y[joined]
        zeros, vectors = x.new_zeros(len(x)), space.log(x, y)
        _require(vectors.shape == x.shape, f"log gave shape {tuple(vectors.shape)} for {tuple(x.shape)}.")
        self._agree(space.distance(space.exp(x, vectors), y), zeros, "From exp(x, log(x, y)) to y")
        self._agree(space.distance(space.exp(x, space.log(x, x)), x), zeros, "From exp(x, log(x, x)) to x")
        # A Hilbertian distance may be a chord, which does not add up along a geodesic.
        if space.validity != Validity.HILBERTIAN:
            third, whole = space.exp(x, vectors / 3), space.distance(x, y).detach()
            self._agree(space.distance(x, third), whole / 3, "A third of the way along a geodesic")
        others = self.few[[row for row, point in enumerate(self.few) if self._has_log(x[0], point)]]
        near = space.exp(x[:1], space.log(x[:1], others) / 4).detach()
        weights = torch.arange(1, len(near) + 1).to(x)
        mean = space.mean(near, weights)
        pull = (weights / weights.sum()) @ space.log(mean, near)
        self._agree(space.distance(space.exp(mean, pull), mean), zeros[0], "The mean logarithm at the mean")
        start = x.clone().requires_grad_()
        if (end := space.exp(start, space.log(start, x))).requires_grad:
            (gradient,) = torch.autograd.grad(end.sum(), start, materialize_grads=True)
            _require(gradient.isfinite().all(), "The gradient of exp or log is not finite at equal points.")

    def devices(self) -> None:
        for device in ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",):
            x = self.few.to(device)
            space = copy.deepcopy(self.space)
            if isinstance(space, torch.nn.Module):
                space.to(device)
            advice = "Give every new tensor the device of the points, as in torch.ones(3, device=x.device)."
            try:
                # A tensor made without a device now lands on one that holds no data, so no GPU is needed.
                with torch.device("meta"):
                    results = list(self._routes(x, x))
            except (RuntimeError, NotImplementedError) as error:
                raise AssertionError(f"{advice} ({error})") from error
            for name, found in results:
                _require(found.device == x.device, f"{name} left the device of the points. {advice}")
                self._agree(found, self.corner, f"{advice} {name} on {device}")

    def pickling(self) -> None:
        try:
            restored = pickle.loads(pickle.dumps(self.space))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise AssertionError(f"Define classes and functions at the top of a module. ({error})") from error
        for how, space in (("pickling", restored), ("a deep copy", copy.deepcopy(self.space))):
            self._agree(space.pairwise(self.few, self.few), self.corner, f"After {how}")
            _require(space.validity == self.space.validity, f"The validity changed after {how}.")

    def bad_points(self) -> None:
        x = self.few.clone()
        x[1, -1] = math.nan
        _require(not self._accepts(x), "check_points accepts NaN. Call super().check_points(x).")
        if (width := self.space.width) is not None:
            _require(width == x.shape[-1], f"The width is {width}, but a point has {x.shape[-1]} numbers.")
            _require(
                not self._accepts(self.few.repeat(1, 2)), "check_points accepts rows of the wrong width."
            )

    def random(self) -> None:
        with suppress(NotImplementedError):
            for dtype in (torch.float64, torch.float32):
                x, again = (_random(self.space, _FEW_POINTS, 0, dtype) for _ in range(2))
                _require(x.dim() == 2 and len(x) == _FEW_POINTS, f"random gave shape {tuple(x.shape)}.")
                _require(x.dtype == dtype, f"random gave {x.dtype} when asked for {dtype}.")
                _require(x.equal(again), "random does not take its numbers from the generator.")
                self.space.check_points(x)


def _random(space: Space, count: int, seed: int, dtype: torch.dtype) -> Tensor:
    return space.random(count, generator=torch.Generator().manual_seed(seed), dtype=dtype, device="cpu")


#: The names of the checks, in the order in which they run.
CHECKS = tuple(name for name in vars(_Checks) if not name.startswith("_"))


def check_space(
    space: Any,
    points: Any = None,
    *,
    invariances: Sequence[Callable[[Tensor], Tensor]] = (),
    tolerance: float = 1e-7,
    skip: Collection[str] = (),
    seed: int = 0,
) -> None:
    """Test the contract of a space on a sample of points.

    Passing proves nothing about other points: a declared class still needs its theorem.

    :param space: The space, or a geoopt manifold.
    :param points: Rows ``(n, D)`` to test on, of which the first 200 are used; by default ``space.random``.
        Include the awkward ones.
    :param invariances: Maps of rows ``(n, D) -> (n, D)`` that should keep all distances.
    :param tolerance: The error allowed in float64, as a share of the largest distance.
    :param skip: The names of checks to leave out, such as ``"pickling"``.
    :param seed: Decides the random points.
    :raises AssertionError: Listing each check that fails.
    :raises ValueError: For an unknown check, or fewer than three points.
    """
    space, skip = as_space(space), {skip} if isinstance(skip, str) else set(skip)
    if unknown := skip - set(CHECKS):
        raise ValueError(f"There are no checks named {sorted(unknown)}. Choose from {CHECKS}.")
    if points is None:
        try:
            points = _random(space, _RANDOM_POINTS, seed, torch.float64)
        except NotImplementedError:
            raise ValueError(
                f"{space!r} has no random points. Pass some: check_space(space, points)."
            ) from None
    x = as_floats(points, "points").detach().to("cpu", torch.float64, copy=True)[:_MOST_POINTS]
    x = x.unsqueeze(-1) if x.dim() == 1 else x
    if x.dim() != 2 or len(x) < 3:
        raise ValueError(f"check_space needs at least 3 points in rows, (n, D), not shape {tuple(x.shape)}.")
    failures: dict[str, Exception] = {}
    with torch.enable_grad():
        checks = _Checks(space, x, invariances, tolerance)
        for name in (name for name in CHECKS if name not in skip):
            try:
                getattr(checks, name)()
            except Exception as error:
                failures[name] = error
    if failures:
        lines = [
            f"- {name}: {error if isinstance(error, AssertionError) else repr(error)}"
            for name, error in failures.items()
        ]
        raise AssertionError("\n".join([f"{space!r} fails these checks:", *lines])) from next(
            iter(failures.values())
        )
