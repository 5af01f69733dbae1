"""What the machine allows: the time of a threaded copy, and the rate of fused multiply-adds.

The kernels repeat their work inside one call, so that the figures hold no cost of calling.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import tensorkit as tk
from benchmarks.case import aligned
from benchmarks.contestants import core_count
from benchmarks.entries import bind
from benchmarks.measure import Effort, compare, time_call
from tensorkit.functional.basic import mul_add

__all__ = ["copy_seconds", "fma_rate"]

_BYTES_A_CALL = 32 << 20
_LINE = 16
# Enough independent sums to cover the latency of two FMA units, and few enough for 16 registers.
_CHAINS = 12
_STEPS = 500_000


@tk.kernel
def _copy_repeatedly(k: Any, x: Any, out: Any, repeats: Any, *, streams: bool) -> None:
    target = out.streaming(True) if streams else out
    for _ in k.tasks(1, unroll=4):
        for _ in k.range(repeats):
            for i in k.lanes(x.shape[0]):
                target[i] = x[i]


@tk.kernel
def _multiply_add(k: Any, x: Any, out: Any, steps: Any) -> None:
    """`x` has a row for each chain and one for the factor. `out` gets the chains' ends."""
    for _ in k.tasks(1):
        factor = x[_CHAINS, k.lane]
        chains = [k.variable(x[row, k.lane]) for row in range(_CHAINS)]
        for _ in k.range(steps):
            for chain in chains:
                chain.value = mul_add(chain.value, factor, factor)
        for row, chain in enumerate(chains):
            out[row, k.lane] = chain.value


def _cores(effort: Effort) -> int:
    return 1 if effort.is_one_thread else core_count()


def _operator(name: str, launch: Callable[[Any, Any], Any]) -> tk.Operator:
    """An operator of its own for each thread, so that no two threads share a plan."""
    return tk.Operator(name, shape=lambda x: x, kernel=launch)


def _seconds_together(calls: Sequence[Callable[[], Any]], effort: Effort) -> float:
    """The time in which all `calls` are made once, each on a thread of its own."""
    for call in calls:
        call()
    with ThreadPoolExecutor(len(calls)) as pool:

        def together() -> None:
            others = [pool.submit(call) for call in calls[1:]]
            calls[0]()
            for other in others:
                other.result()

        return statistics.median(time_call(together, effort))


def copy_seconds(bytes_moved: int, effort: Effort) -> float:
    """The time for all cores to read half of `bytes_moved` and write the other half.

    It is the best of plain stores, stores that bypass the caches, and the C library's copy.
    """
    cores = _cores(effort)
    count = max(_LINE, bytes_moved // (8 * cores) // _LINE * _LINE)
    copied = 8 * cores * count
    repeats = max(1, cores * _BYTES_A_CALL // copied)
    pairs = [(aligned((count,), "float32"), aligned((count,), "float32")) for _ in range(cores)]
    for source, _ in pairs:
        np.random.default_rng(0).random(dtype=np.float32, out=source)

    def kernel_calls(streams: bool) -> list[Callable[[], Any]]:
        def launch(x: Any, out: Any) -> Any:
            return _copy_repeatedly(x, out, repeats, streams=streams)

        return [bind(_operator("copy", launch), [x], out) for x, out in pairs]

    library_calls = [lambda pair=pair: np.copyto(pair[1], pair[0]) for pair in pairs]
    ways = (kernel_calls(False), repeats), (kernel_calls(True), repeats), (library_calls, 1)
    times = []
    for calls, copies in ways:
        source, out = pairs[0]
        out.fill(np.nan)
        times.append(_seconds_together(calls, effort) / copies)
        compare("copy", out, source, "float32", tolerance=0)
    return min(times) * bytes_moved / copied


def fma_rate(dtype: str, effort: Effort) -> float:
    """Floating-point operations a second on all cores, with two to a fused multiply-add."""
    calls, outs = [], []
    for _ in range(_cores(effort)):
        x, out = aligned((_CHAINS + 1, 64), dtype), aligned((_CHAINS + 1, 64), dtype)
        x[...] = np.random.default_rng(0).uniform(0.25, 0.75, x.shape)
        operator = _operator("multiply_add", lambda x, out: _multiply_add(x, out, _STEPS))
        calls.append(bind(operator, [x], out))
        outs.append(out)
    seconds = _seconds_together(calls, effort)
    # Only the lanes that ran have left a value.
    return 2 * _STEPS * sum(int(np.count_nonzero(out)) for out in outs) / seconds
