"""How much more memory this process may take: on its card, or within the machine's and its own limits."""

import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

# For each version of Linux's control groups: the folder, the limit, the use, and the file cache within it.
_VERSION_1 = (
    "memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    "total_inactive_file total_active_file",
)
_VERSION_2 = ("", "memory.max", "memory.current", "inactive_file active_file")


def free_bytes(device: torch.device) -> tuple[float, str]:
    """The bytes that can still be allocated, and the words for what limits them."""
    if device.type == "cuda":
        reusable = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + reusable, f"on {device}"
    rooms = [(psutil.virtual_memory().available, f"on {device}")]
    if sys.platform == "linux":
        rooms += [
            (_free_in_container(), "within the container's limit"),
            (_free_under_ulimit(), "under ulimit"),
        ]
    room, limit = min(rooms)
    return max(room, 0), limit


def _free_under_ulimit() -> float:
    process = psutil.Process()
    used = process.memory_info()
    limits = (
        (process.rlimit(psutil.RLIMIT_AS)[0], used.vms),
        (process.rlimit(psutil.RLIMIT_DATA)[0], used.data),
    )
    return min((limit - size for limit, size in limits if limit != psutil.RLIM_INFINITY), default=math.inf)


def _free_in_container(root: Path = Path("/")) -> float:
    """The least room in the process's control group and in those above it."""
    rooms = [math.inf]
    for folder, limit, usage, cache in _control_groups(root):
        # A group that is not mounted has no files, and one without a limit says "max".
        with suppress(OSError, ValueError):
            room = int((folder / limit).read_text()) - int((folder / usage).read_text())
            counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            # The kernel drops cached files before it ends a process.
            rooms.append(room + sum(int(counts.get(name, 0)) for name in cache.split()))
    return min(rooms)


def _control_groups(root: Path) -> Iterator[tuple[Path, str, str, str]]:
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            mount, limit, usage, cache = _VERSION_1 if controllers else _VERSION_2
            group = Path(path.lstrip("/"))
            for folder in (group, *group.parents):
                yield root / "sys/fs/cgroup" / mount / folder, limit, usage, cache
