"""A threaded `fit` against the same on one thread, while other processes keep all cores busy."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from benchmarks.case import OURS, Case, Sizes
from benchmarks.contestants import ONE_THREAD, core_count
from benchmarks.measure import Effort, measure
from benchmarks.rows import series, training

__all__ = ["GROUP", "busy_cores", "cases"]

GROUP = "stress"
# Threads may take 1.3 times as long as one does.
_TARGET = 0.77
# A batch must span many of the scheduler's turns, or the median would be one that was left alone.
_LONGER = 30
# It ends with its parent, even if that is killed.
_SPIN = """
import os, sys
print(flush=True)
while os.getppid() == int(sys.argv[1]):
    sum(range(100_000))
"""


@contextlib.contextmanager
def busy_cores() -> Iterator[list[subprocess.Popen[bytes]]]:
    command = sys.executable, "-c", _SPIN, str(os.getpid())
    with contextlib.ExitStack() as stack:
        children = []
        for _ in range(core_count()):
            child = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(child.kill)
            child.stdout.readline()
            children.append(child)
        yield children


def _under_load(case: Case, contestant: str, effort: Effort) -> dict[str, list[float]]:
    import tensorkit as tk

    backend = tk.Backend.instance()
    threads = backend.threads_number
    backend.set_threads_number(1 if contestant == ONE_THREAD else threads)
    try:
        with busy_cores():
            longer = replace(
                effort, batch_seconds=_LONGER * effort.batch_seconds, is_one_thread=False
            )
            return measure(case, OURS, longer)
    finally:
        backend.set_threads_number(threads)


def cases(sizes: Sizes) -> Iterator[Case]:
    recipes = training.TINY, training.SMALL, training.MEDIUM, series.MIDDLE_LSTM
    for recipe in recipes:
        network = recipe.network
        drawn = (series.drawn if recipe is series.MIDDLE_LSTM else training.drawn)(network, sizes)
        fields = {"group": GROUP, "tolerance": training.TOLERANCE}
        case = training.training_case("fit", replace(recipe, network=drawn), sizes, {}, **fields)
        yield replace(
            case,
            entries=dict.fromkeys((OURS, ONE_THREAD)),
            flops=0,
            target=_TARGET,
            measure=partial(_under_load, case),
        )
