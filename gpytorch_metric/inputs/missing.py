"""Targets that are NaN because they are missing, under GPyTorch's ``observation_nan_policy``."""

import gpytorch
from torch import Tensor

HOW_TO_SKIP = 'To skip missing targets, work inside `with gpytorch.settings.observation_nan_policy("mask"):`.'


def masks_missing() -> bool:
    """Whether the user has told GPyTorch to take a NaN target as a missing one."""
    return gpytorch.settings.observation_nan_policy.value() != "ignore"


def has_missing(targets: Tensor) -> bool:
    """Whether some of these new targets are missing, under a policy that allows it."""
    return masks_missing() and bool(targets.isnan().any())


def observed_rows(targets: Tensor, has_gaps: bool = False) -> Tensor | None:
    """The places of the flat targets that are present in every batch, if missing ones are to be skipped.

    :param has_gaps: Whether they came under a policy that skips them, which then holds for good.
    """
    if not (has_gaps or masks_missing()):
        return None
    missing = targets.isnan().reshape(-1, targets.shape[-1])
    per_batch = gpytorch.settings.observation_nan_policy.value() == "fill"
    if per_batch and not missing.equal(missing[:1].expand_as(missing)):
        raise NotImplementedError("Batches with different missing targets need one model each.")
    return (~missing.any(0)).nonzero().squeeze(-1)
