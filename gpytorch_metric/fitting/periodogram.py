"""Periods at which residuals repeat. The likelihood's peaks are too narrow for a grid to find them all."""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d

# Times are rounded to this many cells.
_CELLS = 2**16
# The shortest period has at least this many cells.
_CELLS_PER_CYCLE = 4
# Frequencies for each cycle in the data.
_OVERSAMPLING = 8
_PEAKS = 4
# The strongest line may be an overtone.
_MULTIPLES = (1, 2, 3)
# A trend hides weak cycles, so the residuals are also taken from the mean of this many on each side.
_NEIGHBOURS = 8


def likely_periods(times: Tensor, residual: Tensor, shortest: float) -> Tensor:
    """The periods of the periodogram's highest peaks, and their first multiples.

    :param times: ``(n,)``, not all equal, in any order and at any spacing.
    :param shortest: The times' least spacing. Under twice that, periods are aliases of longer ones.
    """
    times, order = times.double().sort()
    residual, length = residual[order].nan_to_num()[None], times[-1] - times[0]
    level = avg_pool1d(residual, 2 * _NEIGHBOURS + 1, 1, _NEIGHBOURS, count_include_pad=False)
    cells = ((times - times[0]) / length * _CELLS).round().long()
    binned = residual.new_zeros(2, _CELLS + 1).index_add_(1, cells, torch.cat((residual, residual - level)))
    cycles = min(max(length.item() / (2 * shortest), 1), _CELLS / _CELLS_PER_CYCLE)
    power = torch.fft.rfft(binned, _OVERSAMPLING * _CELLS)[:, : round(_OVERSAMPLING * cycles) + 2].abs()
    inner = power[:, 1:-1]
    peaks = inner * ((inner >= power[:, :-2]) & (inner > power[:, 2:]))
    periods = _OVERSAMPLING * length / (peaks.topk(_PEAKS).indices.unique() + 1)
    return periods.outer(periods.new_tensor(_MULTIPLES)).flatten()
