"""The exponent of a power law."""

import math

import torch
from torch import Tensor


def exponent(values: Tensor, first: int, last: int) -> float:
    """The least-squares slope of ``log values[n - 1]`` against ``log n``, for ``first <= n <= last``.

    Each ``n`` has the weight ``1 / n``, so that every octave counts the same. A fall to zero is ``-inf``.
    """
    logs = values[first - 1 : last].double().log()
    if not logs.isfinite().all():
        return -math.inf
    counts = torch.arange(first, last + 1, dtype=logs.dtype, device=logs.device)
    weights = counts.reciprocal() / counts.reciprocal().sum()
    centred = counts.log() - weights @ counts.log()
    return float((weights * centred) @ (logs - logs[0]) / (weights @ centred.square()))
