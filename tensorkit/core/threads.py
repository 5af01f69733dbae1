"""The state of the CPU thread pool, and how many threads the process may use."""

from __future__ import annotations

import ctypes
import math
import os
import sys
from pathlib import Path

from tensorkit.core.alignment import align_up
from tensorkit.core.shape import integer

__all__ = ["MAX_THREADS", "THREAD_BYTES", "ThreadPool", "default_threads_number"]

MAX_THREADS = 1024
# Two cache lines, because processors fetch lines in pairs.
THREAD_BYTES = 128
_STATE_BYTES = (MAX_THREADS + 8) * THREAD_BYTES


class ThreadPool:
    """The memory through which the threads cooperate. `kernels` supplies the loop that they run.

    The first word is the number of threads, the caller included. All the rest is zero while no
    worker has started; workers start with the first job that is worth sharing.
    """

    def __init__(self) -> None:
        memory = ctypes.create_string_buffer(_STATE_BYTES + THREAD_BYTES)
        # Workers may still be spinning on this memory while the interpreter shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(memory))
        self.address = align_up(ctypes.addressof(memory), THREAD_BYTES)
        self._threads = ctypes.c_int64.from_address(self.address)
        self._threads.value = default_threads_number()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_workers)

    @property
    def threads_number(self) -> int:
        return self._threads.value

    def resize(self, threads: int) -> None:
        """Share later jobs among `threads` threads. Workers beyond that number sleep."""
        count = integer(threads, "set_threads_number", "the number of threads", minimum=1)
        if count > MAX_THREADS:
            raise ValueError(f"set_threads_number: {count} is above the limit of {MAX_THREADS}")
        self._threads.value = count

    def _forget_workers(self) -> None:
        ctypes.memset(self.address + THREAD_BYTES, 0, _STATE_BYTES - THREAD_BYTES)

    def __repr__(self) -> str:
        return f"<ThreadPool of {self.threads_number} threads>"


def default_threads_number(root: Path = Path("/")) -> int:
    """The least of the CPU affinity, the cgroup quotas under `root` and `OMP_NUM_THREADS`."""
    affinity = getattr(os, "sched_getaffinity", None)
    limits = [len(affinity(0)) if affinity else os.cpu_count() or 1, MAX_THREADS]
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
