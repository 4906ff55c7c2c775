"""The contracts that every model keeps, whatever its family."""

import copy
import io
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import gpytorch
import torch
from torch import Tensor

from ..models.base import Model

#: From points and targets to a new model of them.
Build = Callable[[Tensor, Tensor], Model]

_LEAST_POINTS = 12
# The threads share this many calls of `observe`, however large the data is.
_WRITES = 12


class _Trial:
    """A way to build models, data for them, and what they are asked."""

    def __init__(self, build: Build, x: Tensor, y: Tensor, tolerance: float) -> None:
        self._build, self.x, self.y, self.tolerance = build, x[3:], y[3:], tolerance
        self.queries, self.half = x[:3], len(self.x) // 2

    def build(self, rows: Any = slice(None)) -> Any:
        return self._build(self.x[rows].clone(), self.y[rows].clone()).eval()

    def used(self) -> Any:
        """A model of the first half, with whatever a prediction leaves behind."""
        model = self.build(slice(self.half))
        self.answer(model)
        return model

    def finish(self, model: Any) -> Any:
        return model.observe(self.x[self.half :], self.y[self.half :])

    def answer(self, model: Model) -> Tensor:
        with torch.no_grad():
            prediction = model(self.queries)
            return torch.stack((prediction.mean, prediction.variance))

    def require_equal(self, found: Tensor, expected: Tensor) -> None:
        allowed = self.tolerance * expected.abs().amax(-1, keepdim=True)
        if found.shape != expected.shape or not ((found - expected).abs() <= allowed).all():
            raise AssertionError(f"expected {expected.tolist()}, but got {found.tolist()}")

    def require_fresh(self, model: Model, rows: Any = slice(None)) -> None:
        self.require_equal(self.answer(model), self.answer(self.build(rows)))


def observing_equals_building(trial: _Trial) -> None:
    model, half = trial.used(), trial.half
    trial.answer(model.observe(trial.x[half], trial.y[half]))
    trial.require_fresh(model.observe(trial.x[half + 1 :], trial.y[half + 1 :]))


def forgetting_equals_building(trial: _Trial) -> None:
    model = trial.finish(trial.used())
    if model.keeps_data:
        trial.answer(model)
        trial.require_fresh(model.forget([0, -1]), slice(1, -1))
        trial.require_fresh(model.forget(slice(None)).observe(trial.x, trial.y))


def a_changed_hyperparameter_is_used_or_refused(trial: _Trial) -> None:
    model, fresh = trial.used(), trial.build(slice(trial.half))
    for parameter in (*model.parameters(), *fresh.parameters()):
        parameter.data.add_(0.1)
    if model.keeps_data:
        trial.require_equal(trial.answer(model), trial.answer(fresh))
    else:
        _require_error(RuntimeError, lambda: trial.answer(model))


def a_refused_call_changes_nothing(trial: _Trial) -> None:
    model = trial.used()
    for x, y in ((trial.x[:2], trial.y[:3]), (trial.x[:2], trial.y[:2] * torch.nan), (trial.x / 0, trial.y)):
        _require_error(ValueError, lambda x=x, y=y: model.observe(x, y))  # type: ignore[misc]
    trial.require_fresh(trial.finish(model))


def threads_lose_nothing(trial: _Trial) -> None:
    model = trial.used()
    parts = torch.arange(trial.half, len(trial.x)).tensor_split(min(len(trial.x) - trial.half, _WRITES))
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda rows: trial.answer(model.observe(trial.x[rows], trial.y[rows])), parts))
    trial.require_fresh(model)


def solver_settings_change_nothing(trial: _Trial) -> None:
    settings = gpytorch.settings
    with settings.fast_pred_var(), settings.max_cholesky_size(0), settings.lazily_evaluate_kernels(False):
        found = trial.answer(trial.finish(trial.used()))
    trial.require_equal(found, trial.answer(trial.build()))


def prior_mode_gives_the_prior(trial: _Trial) -> None:
    model = trial.used()
    with gpytorch.settings.prior_mode():
        found = trial.answer(model)
    prior = model.forward(trial.queries)
    trial.require_equal(found, torch.stack((prior.mean, prior.variance)))


def a_missing_target_is_no_observation(trial: _Trial) -> None:
    targets = trial.y[trial.half :].clone()
    targets[-1] = torch.nan
    with gpytorch.settings.observation_nan_policy("mask"):
        trial.require_fresh(trial.used().observe(trial.x[trial.half :], targets), slice(-1))


def inference_mode_leaves_no_trace(trial: _Trial) -> None:
    model = trial.used()
    with torch.inference_mode():
        trial.answer(model.observe(trial.x[trial.half : -1], trial.y[trial.half : -1]))
    trial.require_fresh(model.observe(trial.x[-1], trial.y[-1]))


def a_copy_is_independent(trial: _Trial) -> None:
    model = trial.used()
    trial.require_fresh(trial.finish(copy.deepcopy(model)))
    trial.require_fresh(model, slice(trial.half))


def a_fantasy_equals_building(trial: _Trial) -> None:
    model = trial.used()
    trial.require_fresh(model.get_fantasy_model(trial.x[trial.half :], trial.y[trial.half :]))
    trial.require_fresh(model, slice(trial.half))


def a_watch_follows(trial: _Trial) -> None:
    model = trial.used()
    watch = model.watch(trial.queries)
    trial.finish(model)
    trial.require_equal(torch.stack((watch.mean, watch.variance)), trial.answer(trial.build()))


def a_write_through_data_is_seen(trial: _Trial) -> None:
    model = trial.used()
    if model.keeps_data:
        rows = slice(trial.half, 2 * trial.half)
        model.train_inputs[0].data.copy_(trial.x[rows])
        model.train_targets.data.copy_(trial.y[rows])
        trial.require_fresh(model, rows)


def a_checkpoint_resumes(trial: _Trial) -> None:
    file = io.BytesIO()
    torch.save(trial.used().checkpoint(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True, map_location=trial.x.device)
    trial.require_fresh(trial.finish(trial.build(slice(-5, None)).load_checkpoint(state)))


def a_damaged_checkpoint_is_refused(trial: _Trial) -> None:
    state, model = trial.build().checkpoint(), trial.used()
    next(value for name, value in state["state_dict"].items() if "constraint" not in name).add_(1e-6)
    _require_error(ValueError, lambda: model.load_checkpoint(state))
    trial.require_fresh(model, slice(trial.half))


def _require_error(kind: type[Exception], call: Callable[[], object]) -> None:
    try:
        call()
    except kind:
        return
    raise AssertionError(f"expected a {kind.__name__}")


_CONTRACTS = (
    observing_equals_building,
    forgetting_equals_building,
    a_changed_hyperparameter_is_used_or_refused,
    a_refused_call_changes_nothing,
    threads_lose_nothing,
    solver_settings_change_nothing,
    prior_mode_gives_the_prior,
    a_missing_target_is_no_observation,
    inference_mode_leaves_no_trace,
    a_copy_is_independent,
    a_fantasy_equals_building,
    a_watch_follows,
    a_write_through_data_is_seen,
    a_checkpoint_resumes,
    a_damaged_checkpoint_is_refused,
)


def check_model(build: Build, x: Tensor, y: Tensor, *, tolerance: float = 1e-7) -> None:
    """Check that a kind of model keeps the library's guarantees.

    Each check brings a model into some state, by observing, forgetting, threads, errors or a checkpoint,
    and compares it with one that is built afresh.

    :param build: From points and targets to a new model with one output, always with the same
        hyperparameters, and with no module of an earlier model.
    :param x: At least 12 distinct points, ``(n, D)``. A few dozen are enough.
    :param y: Their targets, ``(n,)``.
    :param tolerance: The relative difference in means and variances that counts as rounding.
    :raises AssertionError: Naming the first contract that is broken.
    :raises ValueError: For fewer than 12 points, or other shapes.
    """
    if x.dim() != 2 or y.shape != x.shape[:1] or len(x) < _LEAST_POINTS:
        raise ValueError(f"Pass x of shape (n, D) and y of shape (n,), with n of at least {_LEAST_POINTS}.")
    for contract in _CONTRACTS:
        try:
            contract(_Trial(build, x, y, tolerance))
        except AssertionError as error:
            raise AssertionError(f"Not true that {contract.__name__.replace('_', ' ')}: {error}") from error
