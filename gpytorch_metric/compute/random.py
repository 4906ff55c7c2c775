"""Random numbers that follow the data's device, whichever device the user's generator is on."""

from collections.abc import Sequence

import torch
from torch import Tensor


def drawn_seed(generator: torch.Generator | None) -> int:
    """A seed from ``generator``, or from torch's global one."""
    device = "cpu" if generator is None else generator.device
    return int(torch.randint(2**62, (), generator=generator, device=device))


def standard_normal(shape: Sequence[int], like: Tensor, generator: torch.Generator | None) -> Tensor:
    """Independent standard normal numbers of ``like``'s dtype, on its device."""
    device = like.device if generator is None else generator.device
    return torch.randn(tuple(shape), generator=generator, dtype=like.dtype, device=device).to(like.device)


def weighted_indices(chances: Tensor, count: int, generator: torch.Generator | None) -> Tensor:
    """``count`` indices with the given probabilities, in random order, one from each equal share of them."""
    device = chances.device if generator is None else generator.device
    shares = torch.randperm(count, generator=generator, device=device)
    places = (shares + torch.rand(count, generator=generator, dtype=chances.dtype, device=device)) / count
    return torch.searchsorted(chances.cumsum(0)[:-1], places.to(chances.device))
