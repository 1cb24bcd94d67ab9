"""The cores and memory that this process may use, inside a container too."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path

from opkiln._platform import IS_LINUX

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def cores() -> int:
    if not IS_LINUX:
        return os.cpu_count() or 1
    limits = [len(os.sched_getaffinity(0))]
    for group in _groups("cpu"):
        quota = _words(group / "cpu.max") or [
            *_words(group / "cpu.cfs_quota_us"),
            *_words(group / "cpu.cfs_period_us"),
        ]
        if len(quota) == 2 and quota[0].isdecimal():
            limits.append(math.ceil(int(quota[0]) / int(quota[1])))
    return min(limits)


def free_memory() -> int:
    import psutil

    limits = [psutil.virtual_memory().available]
    for group in _groups("memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        used = _words(group / "memory.current") or _words(group / "memory.usage_in_bytes")
        if limit and used and limit[0].isdecimal():
            words = _words(group / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=False))
            # Usage counts the page cache, which the kernel gives back on demand.
            prefix = "total_" if "total_inactive_file" in stat else ""
            cached = sum(int(stat.get(prefix + key, 0)) for key in ("inactive_file", "active_file"))
            limits.append(int(limit[0]) - int(used[0]) + cached)
    return min(limits)


def free_tasks(wanted: int) -> int:
    """Returns how many more processes and threads may be started, up to `wanted`."""
    import resource

    limits = [wanted]
    for group in _groups("pids"):
        limit, used = _words(group / "pids.max"), _words(group / "pids.current")
        if limit and used and limit[0].isdecimal():
            limits.append(int(limit[0]) - int(used[0]))
    allowed, user = resource.getrlimit(resource.RLIMIT_NPROC)[0], os.getuid()
    on_machine = sum(int(word.partition("/")[2] or 0) for word in _words(Path("/proc/loadavg")))
    if user and 0 <= allowed < on_machine + wanted:  # only then is the user's share worth counting
        import psutil

        found = (process.info for process in psutil.process_iter(["uids", "num_threads"]))
        limits.append(
            allowed - sum(p["num_threads"] or 0 for p in found if p["uids"] and p["uids"].real == user)
        )
    return min(limits)


def _groups(controller: str) -> Iterator[Path]:
    """Yields this process's control group and all above it, under version 1 and version 2."""
    for line in _words(_MEMBERSHIP):
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (_CGROUPS / controllers / folder for folder in (group, *group.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").split()
    except OSError:
        return []
