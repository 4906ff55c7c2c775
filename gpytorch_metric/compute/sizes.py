"""How work is cut up on each device, and whether it fits there."""

import math
from collections.abc import Iterator
from functools import cache

import torch

from .memory import free_bytes

# Asking the system costs more than a small job does.
_ALWAYS_FITS_BYTES = 2**26
# Beside its results, a job holds the temporaries of one tile, and gaps that the allocator cannot fill.
_TILES_AT_WORK, _ALLOCATOR_SLACK = 16, 1.05
#: A fit of up to this many observations runs on the host: on a card it would wait for its launches.
MOST_HOST_ROWS = 256
#: A tracker of up to this many objects runs on the host, for the same reason.
MOST_HOST_OBJECTS = 64


def tile_entries(device: torch.device) -> int:
    """Entries of one elementwise tile: within a CPU's cache, or enough to hide a GPU's launch cost."""
    return 2**16 if device.type == "cpu" else 2**22


def tile_entries_like(points: torch.Tensor) -> int:
    """``tile_entries`` for the type of ``points``: a tile holds twice as many float32 numbers."""
    return tile_entries(points.device) * (2 if points.dtype == torch.float32 else 1)


def chunk_entries(device: torch.device) -> int:
    """Entries of one block of right-hand sides, wide enough for matrix products to reach full speed."""
    return 2**21 if device.type == "cpu" else 2**27


def panel_rows(device: torch.device, size: int) -> int:
    """Rows in one panel of a Cholesky factor of the given size."""
    if device.type != "cpu":
        return 2048
    return 256 if size <= 256 else 192


def largest_batched_svd(device: torch.device) -> float:
    """The side of the largest matrices whose SVD takes no call of its own for each."""
    return torch.inf if device.type == "cpu" else 32


def memory_streams(matrix: torch.Tensor) -> int:
    """Into how many batches to cut the product of a row and a matrix, which a CPU's BLAS gives one core."""
    large = matrix.numel() > 2**21 and matrix.device.type == "cpu"
    return min(torch.get_num_threads(), len(matrix)) if large else 1


def column_streams(matrix: torch.Tensor) -> int:
    """``memory_streams`` for the product of a matrix and a column, in equal batches of rows."""
    large = matrix.numel() > 3 * 2**16 and matrix.is_cpu
    return math.gcd(torch.get_num_threads(), matrix.shape[0]) if large else 1


@cache
def keep_freed_tiles() -> None:
    """Spare each tile the page faults that are a third of a fit's time.

    glibc hands memory back to the system once twice the largest block that it has freed lies unused.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def spans(start: int, stop: int, step: int) -> Iterator[slice]:
    """Cut ``start:stop`` into slices of at most ``step``, and at least one, index."""
    step = max(step, 1)
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


def require_memory(
    entries: float, like: torch.Tensor, purpose: str, remedy: str, widest: float = math.inf
) -> None:
    """Refuse a job that needs ``entries`` numbers of ``like``'s type when its device has no room.

    :param widest: The entries of its largest block. On a card, that of a small job is far less than a tile.
    """
    needed = entries * like.element_size()
    if needed <= _ALWAYS_FITS_BYTES:
        return
    tile = min(tile_entries(like.device), entries, widest)
    needed = needed * _ALLOCATOR_SLACK + _TILES_AT_WORK * tile * like.element_size()
    available, limit = free_bytes(like.device)
    if needed > available:
        raise MemoryError(
            f"{purpose} needs {needed / 1e9:,.2f} GB, and {available / 1e9:,.2f} GB are free {limit}. "
            + remedy
        )


def require_host_memory(entries: float, purpose: str, remedy: str) -> None:
    """``require_memory`` for numbers that NumPy holds in float64."""
    require_memory(entries, torch.empty(0, dtype=torch.float64, device="cpu"), purpose, remedy)
