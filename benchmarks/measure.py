"""Checks a contestant's result against the reference, and then times it."""

from __future__ import annotations

import os
import time
import timeit
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from benchmarks.case import Case, Run, aligned
from benchmarks.shared import remembered

__all__ = ["Effort", "MismatchError", "compare", "measure", "time_call", "watch_first_call"]

_NAP, _MOST_NAPS = 0.005, 60
_LEAST_BATCHES = 3


class MismatchError(Exception):
    """A contestant's result is not that of the reference."""


@dataclass(frozen=True)
class Effort:
    """How many batches are timed, and for how long each one should last; and how many `splits` of a
    data set are scored. If it `is_one_thread`, so is every contestant, and times are CPU times."""

    batches: int
    batch_seconds: float
    splits: int = 2
    is_one_thread: bool = False

    @property
    def clock(self) -> Callable[[], float]:
        return _cpu_seconds if self.is_one_thread else time.perf_counter


def _cpu_seconds() -> float:
    """Of this process, and of its children that have ended."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def _let_threads_rest() -> None:
    """Those of BLAS spin for a while after a product, and would slow the contestant."""
    for _ in range(_MOST_NAPS):
        start = time.process_time()
        time.sleep(_NAP)
        if time.process_time() - start < _NAP / 10:
            return


def time_call(
    call: Callable[[], Any], effort: Effort, clock: Callable[[], float] | None = None
) -> list[float]:
    """The seconds that one call takes in each batch. Finding the batch size is the warm-up."""
    timer, calls = timeit.Timer(call, timer=clock or effort.clock), 1
    while (elapsed := timer.timeit(calls)) < effort.batch_seconds / 2:
        calls *= 2
    calls = max(1, round(calls * effort.batch_seconds / elapsed))
    # One call that outlasts all the batches together has its own noise averaged out.
    is_long = elapsed > effort.batches * effort.batch_seconds
    batches = min(effort.batches, _LEAST_BATCHES) if is_long else effort.batches
    return [seconds / calls for seconds in timer.repeat(batches, calls)]


def compare(name: str, result: Any, expected: np.ndarray, dtype: Any, tolerance: float) -> None:
    """Raises unless each error is within `tolerance` epsilons of the value plus a typical one.

    The typical value allows for cancellation. Integers must be equal.
    """
    result = np.asarray(result)
    if (result.shape, result.dtype) != (expected.shape, dtype):
        raise MismatchError(
            f"{name}: gave {result.dtype} of shape {result.shape}, "
            f"not {np.dtype(dtype)} of shape {expected.shape}"
        )
    epsilon = 0 if result.dtype.kind in "biu" else float(ml_dtypes.finfo(dtype).eps)
    magnitude = np.abs(expected)
    is_close = np.abs(result - expected) <= tolerance * epsilon * (magnitude + magnitude.mean())
    if not is_close.all():
        index = tuple(np.argwhere(~is_close)[0].tolist())
        raise MismatchError(
            f"{name}: {np.count_nonzero(~is_close)} of {result.size} values are wrong; "
            f"at {index} it gave {result[index]}, not {expected[index]}"
        )


def _operands(case: Case) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    """The inputs, which are the same for every contestant, the reference, and `out`."""
    inputs = case.inputs(np.random.default_rng(zlib.crc32(case.name.encode())))
    widened = (each.astype(np.float64) if each.dtype.kind == "f" else each for each in inputs)
    key = f"{case.name} {[each.shape for each in inputs]}"
    expected = remembered(key, lambda: case.reference(*widened))
    dtype = case.dtype if expected.dtype.kind == "f" else expected.dtype
    return inputs, expected, aligned(expected.shape, dtype, case.out_padding)


def _check(case: Case, contestant: str, run: Run, expected: np.ndarray, out: np.ndarray) -> None:
    out.fill(np.nan if expected.dtype.kind == "f" else np.iinfo(out.dtype).max)
    returned = run.call()
    name = f"{contestant} {run.variant}".strip() + f" on {case.name}"
    result = returned if run.result is None else run.result
    compare(name, result, expected, out.dtype, case.tolerance)


def measure(case: Case, contestant: str, effort: Effort) -> dict[str, list[float]]:
    """The batch times of each of a contestant's variants."""
    if case.measure:
        return case.measure(contestant, effort)
    inputs, expected, out = _operands(case)
    times = {}
    for run in case.entries[contestant](*inputs, out=out):
        run.call()
        _check(case, contestant, run, expected, out)
        _let_threads_rest()
        times[run.variant] = [seconds / case.steps for seconds in time_call(run.call, effort)]
        # By now the calls may take a faster path than the first ones did.
        _check(case, contestant, run, expected, out)
    return times


def watch_first_call[T](
    case: Case, contestant: str, watch: Callable[[Callable[[], Any]], T]
) -> tuple[T, int]:
    """What `watch` finds when it makes a contestant's first call, and the bytes of the operands.

    The call is that of its first variant, and is checked afterwards.
    """
    inputs, expected, out = _operands(case)
    run = next(iter(case.entries[contestant](*inputs, out=out)))
    _let_threads_rest()
    found = watch(run.call)
    _check(case, contestant, run, expected, out)
    return found, sum(each.nbytes for each in (*inputs, out))
