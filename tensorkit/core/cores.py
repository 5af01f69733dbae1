"""How many cores the process may use."""

from __future__ import annotations

import math
import os
import sys
from pathlib import Path

__all__ = ["usable_cores"]


def usable_cores(root: Path = Path("/")) -> int:
    """The least of the CPU affinity, the cgroup quotas under `root` and `OMP_NUM_THREADS`."""
    affinity = getattr(os, "sched_getaffinity", None)
    limits = [len(affinity(0)) if affinity else os.cpu_count() or 1]
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if requested.isdecimal() and int(requested) > 0:
        limits.append(int(requested))
    elif _is_dask_task():
        limits.append(1)
    return min(limits + _cgroup_quotas(root))


def _is_dask_task() -> bool:
    """Dask has a task running on each core, but tells only workers under a nanny so."""
    try:
        sys.modules["distributed"].get_worker()
    except (KeyError, AttributeError, ValueError):
        return False
    return True


def _cgroup_quotas(root: Path) -> list[int]:
    """The CPU quota, in whole cores, of each cgroup that holds this process."""
    quotas = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 2 names no controller and keeps both numbers in one file.
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            words = " ".join(_read(mount / folder / name) for name in files).split()
            if len(words) == 2 and words[0].isdecimal():
                quotas.append(max(1, math.ceil(int(words[0]) / int(words[1]))))
    return quotas


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
