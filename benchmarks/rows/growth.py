"""Time and peak memory at ten times the usual size.

The peer is tensorkit at the usual size, with its figure multiplied by the growth of the work. So a
ratio under one means that the figure grows faster than the work.
"""

from __future__ import annotations

import gc
import tracemalloc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from benchmarks.case import OURS, Case, Sizes
from benchmarks.contestants import SCALED
from benchmarks.fresh import in_new_process
from benchmarks.measure import Effort, measure, watch_first_call
from benchmarks.models.network import Network
from benchmarks.models.series import Series
from benchmarks.rows.signatures import backprop_case, signature_case
from benchmarks.rows.sweep.operators import WORKS
from benchmarks.rows.training import new_fit_case

__all__ = ["GROUP", "cases"]

GROUP = "growth"
_FACTOR = 10
# A figure that is exactly in step with the work would fall on either side of 1.
_TARGET = 0.8
# Work that has left the caches is as fast as it can be if it keeps up with a copy.
_COPY_SHARE = 0.9


@dataclass(frozen=True)
class _Growing:
    """`at` gives the case at a size. The work and the data go with these powers of it."""

    at: Callable[[int], Case]
    usual: int
    power: int = 1
    memory_power: int = 1


def _operator(name: str, shapes: str, usual: int, axis: Any = ..., **powers: int) -> _Growing:
    def at(size: int) -> Case:
        given = shapes.replace("n", str(size))
        return WORKS[name].case(Sizes(), given, axis, "float32", "views")

    return _Growing(at, usual, **powers)


_GROWING = (
    _operator("tanh", "n", 10**6),
    _operator("add", "nx50 50", 20_000),
    _operator("sum_reduce", "nx1000", 1000, 0),
    _operator("var", "1000xn", 1000, 1),
    _operator("argmax", "nx8", 100_000, 1),
    _operator("softmax", "nx1000", 1000, 1),
    _operator("softmax", "100xn", 10_000, 1),
    _operator("softmax", "nx1000", 1000, 0),
    _operator("transpose 1,0", "nx1000", 1000),
    _operator("take", "nx64 n<n", 10_000, 0),
    _operator("concatenate", "nx40 nx60", 10_000, 1),
    _operator("matmul", "nx256 256x256", 256),
    _operator("matmul", "256xn nx256", 256),
    _operator("matmul", "256x256 256xn", 256),
    _operator("matmul", "nxn nxn", 200, power=3, memory_power=2),
    _operator("scan of an Elman cell", "32x48 32xnx48 48x48", 100),
    _operator("attention", "2xnx4x16 " * 3, 200, power=2),
    _operator("causal attention", "2xnx4x16 " * 3, 200, power=2),
    _Growing(lambda n: signature_case((n, 50, 4), 4), 64),
    _Growing(lambda n: signature_case((8, n, 4), 4), 200),
    _Growing(lambda n: signature_case((n, 50, 4), 4, "words"), 64),
    _Growing(lambda n: backprop_case((n, 50, 4), 4, Sizes()), 64),
    _Growing(lambda n: backprop_case((8, n, 4), 4, Sizes()), 200),
    _Growing(lambda n: new_fit_case(Network((64, 128, 128, 10)), 64, n), 100),
    _Growing(lambda n: new_fit_case(Network((64, 128, 128, 10)), n, 20), 64),
    _Growing(lambda n: new_fit_case(Network((64, n, 10)), 64, 50), 256),
    _Growing(lambda n: new_fit_case(Series("LSTM", 64, n), 32, 6), 60),
    _Growing(lambda n: new_fit_case(Series("Conv1d", 32, n), 32, 6), 100),
    _Growing(lambda n: new_fit_case(Series("attention", 32, n), 8, 4), 50, power=2),
)


def _held_at_most(call: Callable[[], Any]) -> int:
    """The bytes of arrays, as all our storage is: what a first call keeps, and a second adds."""
    tracemalloc.start()
    call()
    gc.collect()
    arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
    kept = sum(each.size for each in tracemalloc.take_snapshot().filter_traces([arrays]).traces)
    tracemalloc.clear_traces()
    call()
    added = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return kept + added


def _peak_bytes(index: int, size: int) -> int:
    held, operands = watch_first_call(_GROWING[index].at(size), OURS, _held_at_most)
    return held + operands


def _measure(index: int, unit: str, contestant: str, effort: Effort) -> dict[str, list[float]]:
    growing = _GROWING[index]
    size = growing.usual * (_FACTOR if contestant == OURS else 1)
    if unit == "seconds":
        power, figures = growing.power, measure(growing.at(size), OURS, effort)[""]
    else:
        power, figures = growing.memory_power, [in_new_process(partial(_peak_bytes, index, size))]
    return {"": [each * (1 if contestant == OURS else _FACTOR**power) for each in figures]}


def cases(_: Sizes) -> Iterator[Case]:
    """A seed changes nothing, since the sizes must keep their proportion."""
    for unit, (index, growing) in product(("seconds", "bytes"), enumerate(_GROWING)):
        large, is_time = growing.at(growing.usual * _FACTOR), unit == "seconds"
        is_copy = is_time and not large.flops and large.bytes_moved
        yield Case(
            group=GROUP,
            work=f"{'time' if is_time else 'memory'} of {large.work}",
            detail=f"{large.detail.removesuffix(', views')}, from {growing.usual:,}",
            inputs=large.inputs,
            reference=large.reference,
            entries=dict.fromkeys((OURS, SCALED)),
            bytes_moved=large.bytes_moved * is_time,
            flops=large.flops * is_time,
            target=_TARGET,
            copy_share=_COPY_SHARE if is_copy else None,
            unit=unit,
            measure=partial(_measure, index, unit),
        )
