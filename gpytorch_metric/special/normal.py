"""The density of independent normal errors."""

import math

import torch
from torch import Tensor


def log_normal(squares: Tensor, variance: Tensor) -> Tensor:
    """The log-density of centred Gaussian errors, from their squares."""
    return torch.addcdiv((variance * (2 * math.pi)).log(), squares, variance) * -0.5
