"""The words that the launcher, the pool and the kernels share during one call."""

from enum import IntEnum

__all__ = ["Frame"]


class Frame(IntEnum):
    STOP = 0  # Set by a refusal or an interruption; no more tasks start.
    INTERRUPTED = 1  # A signal handler raised.
    SPREAD = 2  # The address of the pool's `spread`.
    POOL = 3
    THREAD_STATE = 4  # Python's, while the GIL is released; else 0.
    NEXT_POLL = 5  # When to look for signals next, in ticks.
    # While a program is repeated: how far a trial of the pool has come, and its two best times.
    TRIAL, SHARED_TICKS, ALONE_TICKS = 6, 7, 8
    THREAD = 9  # Which thread made the call, while the GIL is released.
    # The body of a loop has a frame of its own, with only these two, STOP, SPREAD and the bases.
    ROOT = 10  # The address of the call's frame.
    SHOULD_STOP = 11  # The address of the pool's `should_stop`.
    BASES = 12  # From here on: the address of the workspace, then that of each argument.
