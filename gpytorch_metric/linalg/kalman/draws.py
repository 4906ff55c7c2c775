"""Draws from the prior of a Markov process."""

import torch
from torch import Tensor

from ..semidefinite import square_root
from .lanes import linear_scan
from .process import Block, Process


@torch.no_grad()
def block_draws(block: Block, times: Tensor, count: int) -> Tensor:
    """Draws ``(times, sites, count)`` at sorted ``times``. A block that never changes has one for all."""
    rounding = torch.finfo(times.dtype).eps
    sites = square_root(block.covariance, block.covariance.diagonal().max(), rounding)
    if block.rate is None:
        return (sites @ times.new_empty(len(sites), count).normal_()).expand(len(times), -1, -1)
    one_site = Process([block._replace(covariance=times.new_ones(1, 1))])
    stationary, gaps = one_site.prior, times.diff(prepend=times[:1] - torch.inf, append=times[-1:])
    identity = torch.eye(block.order, dtype=times.dtype, device=times.device).repeat(len(gaps), 1, 1)
    transitions = one_site.transition(gaps).forward(identity)
    roots = square_root(stationary - transitions @ stationary @ transitions.mT, stationary.max(), rounding)
    white = torch.randn(len(gaps), block.order, len(sites) * count, dtype=times.dtype, device=times.device)
    states = linear_scan(transitions, roots @ white, torch.zeros_like(white[:1]))
    return sites @ states[1:, 0].unflatten(-1, (len(sites), count))
