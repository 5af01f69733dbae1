"""The state of the CPU thread pool."""

from __future__ import annotations

import ctypes
import os

from tensorkit.core.alignment import align_up
from tensorkit.core.arguments import integer
from tensorkit.core.cores import usable_cores

__all__ = ["MAX_THREADS", "THREAD_BYTES", "ThreadPool"]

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
        self._threads.value = min(usable_cores(), MAX_THREADS)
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
