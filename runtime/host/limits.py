"""Finds how many cores and how much memory and cache this process may use."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_USUAL_CACHE_BYTES = 32 << 20


def usable_cores() -> int:
    """The cores that this process may run on, or fewer if a cgroup's quota would throttle that many."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _cgroups("cpu"):
        version_1 = group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"
        match _numbers(group / "cpu.max") or _numbers(*version_1):
            case [quota, period] if quota > 0 and period > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def usable_memory() -> int:
    """The bytes of physical memory, or fewer if a cgroup sets a limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for group in _cgroups("memory"):
        limits += _numbers(group / "memory.max") or _numbers(group / "memory.limit_in_bytes")
    return min(limits)


def last_level_cache_bytes() -> int:
    sizes = []
    for path in _CACHES.glob("index*/size"):
        with contextlib.suppress(OSError, ValueError):
            sizes.append(int(path.read_text().strip().removesuffix("K")) * 1024)
    return max(sizes, default=_USUAL_CACHE_BYTES)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroups, of version 1 or 2, and of those above, whose limits bind too."""
    try:
        lines = os.fsdecode(_MEMBERSHIP.read_bytes()).splitlines()
    except OSError:
        return
    for line in lines:
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (_CGROUPS / controllers / folder for folder in (group, *group.parents))


def _numbers(*paths: Path) -> list[int]:
    """The numbers in some files, or none if one is missing or says `max`."""
    try:
        return [int(word) for path in paths for word in path.read_text().split()]
    except (OSError, ValueError):
        return []
